//! Life in a consumer group: join, hold a share until the group wants it back, and join again.
//!
//! Each share is a tenure. Whatever it built is dropped before the relay joins again, so a late
//! acknowledgement has no position left to move.

use std::future::pending;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{self, LocalBoxFuture};
use tokio::time::{Instant, timeout, timeout_at};

use super::RunError;
use super::ports::{Membership, Revocation};
use super::shared::Shared;
use crate::decide::event::{Event, Part, Release};

/// Leaving is a courtesy, so it gets little time.
const LEAVE: Duration = Duration::from_secs(2);
const WAITING: &str =
    "waiting for the group to share out its partitions, which takes 10 s after a member has died";

type Signal<'a, T> = future::Shared<LocalBoxFuture<'a, T>>;

pub(super) enum Tenure {
    CaughtUp,
    Released(Release),
}

pub(super) struct Share<'a> {
    pub(super) partitions: Vec<u32>,
    stop: Signal<'a, Instant>,
    revoked: Signal<'a, Revocation>,
}

impl Share<'_> {
    /// Ends when the relay is stopped, or the group wants the share back.
    pub(super) async fn ending(&self) {
        tokio::select! { biased; _ = self.stop.clone() => {}, _ = self.revoked.clone() => {} }
    }

    /// Ends when another member may have the share already.
    pub(super) async fn lost(&self) {
        if self.revoked.clone().await == Revocation::Asked {
            pending::<()>().await;
        }
    }

    pub(super) fn is_stopping(&self) -> bool {
        self.stop.clone().now_or_never().is_some()
    }
}

/// Holds one share after another, until `stop` ends or one has caught up.
pub(super) async fn serve<T>(
    shared: &Shared<'_>,
    group: &impl Membership,
    stop: impl Future<Output = ()>,
    prepare: impl Future<Output = Result<T, RunError>>,
    hold: impl AsyncFn(&mut T, &Share<'_>) -> Result<Tenure, RunError>,
) -> Result<(), RunError> {
    let settings = shared.settings;
    let stop = stop.map(|()| Instant::now() + settings.shutdown_timeout).boxed_local().shared();
    let serve = async {
        let mut holder = tokio::select! {
            biased;
            _ = stop.clone() => return settings.stopped(),
            holder = prepare => holder?,
        };
        loop {
            let join = async || shared.unready_if_slow(Part::Group, WAITING, group.join()).await;
            let partitions = tokio::select! {
                biased;
                _ = stop.clone() => return settings.stopped(),
                partitions = shared.retry(Part::Group, join) => partitions,
            };
            let revoked = group.revoked().boxed_local().shared();
            let share = Share { partitions, stop: stop.clone(), revoked };
            let release = match hold(&mut holder, &share).await? {
                Tenure::CaughtUp => return Ok(()),
                Tenure::Released(_) if share.is_stopping() => return settings.stopped(),
                Tenure::Released(release) => release,
            };
            if release == Release::Forgotten {
                timeout(LEAVE, group.leave()).await.ok();
            }
            shared.emit(Event::Released(release));
        }
    };
    // The first branch notes the moment of a stop that comes while a revoked share is drained.
    let result = tokio::select! { biased; never = stop.clone().then(|_| pending()) => never, result = serve => result };
    let deadline = stop.peek().into_iter().copied().fold(Instant::now() + LEAVE, Instant::min);
    timeout_at(deadline, group.leave()).await.ok();
    result
}
