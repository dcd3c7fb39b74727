//! Membership of a consumer group: join, work on the assigned partitions until they are revoked, and
//! join again.
//!
//! After a rebalance the relay forgets the records that it had in flight, and starts each assigned
//! partition from its stored position. So a late acknowledgement has no position left to move.
use std::future::pending;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{LocalBoxFuture, Shared};
use tokio::time::{Instant, timeout, timeout_at};
use tokio_util::sync::CancellationToken;

use super::Context;
use crate::core::{Component, Event, Release, RunError};
use crate::ports::{Membership, Revocation};

/// Leaving the group only spares the other members a wait, so it gets little time.
const LEAVE: Duration = Duration::from_secs(2);
const WAITING: &str =
    "waiting for the group to share out its partitions, which takes 10 s after a member has died";

/// How the work on an assignment ended.
pub(crate) enum AssignmentEnd {
    CaughtUp,
    Released(Release),
}

/// The partitions that the group has given to this member, until the next rebalance.
pub(crate) struct Assignment<'a> {
    pub(crate) partitions: Vec<u32>,
    shutdown: CancellationToken,
    revoked: Shared<LocalBoxFuture<'a, Revocation>>,
}

impl Assignment<'_> {
    /// The assignment of one of the partitions, which can also be ended by itself.
    pub(crate) fn only(&self, partition: u32) -> (Self, CancellationToken) {
        let stop = self.shutdown.child_token();
        (
            Self {
                partitions: vec![partition],
                shutdown: stop.clone(),
                revoked: self.revoked.clone(),
            },
            stop,
        )
    }

    /// Ends when the relay is shut down, or the group revokes the partitions.
    pub(crate) async fn ended(&self) {
        tokio::select! { biased; () = self.shutdown.cancelled() => {}, _ = self.revoked.clone() => {} }
    }

    /// Ends when another member may have the partitions already.
    pub(crate) async fn lost(&self) {
        if self.revoked.clone().await == Revocation::Asked {
            pending::<()>().await;
        }
    }

    /// How work that has nothing left in flight gives the partitions back. Another thread may tell of a loss at
    /// any moment, so the work can end of it before [`lost`](Self::lost) does.
    pub(crate) fn drained_unless_lost(&self, if_lost: Release) -> Release {
        self.lost().now_or_never().map_or(Release::Drained, |()| if_lost)
    }
}

/// Calls `work` for one assignment after another, until the shutdown or until one has caught up.
pub(crate) async fn for_each_assignment(
    context: &Context<'_>,
    group: &impl Membership,
    mut work: impl AsyncFnMut(&Assignment<'_>) -> Result<AssignmentEnd, RunError>,
) -> Result<(), RunError> {
    let Context { health, shutdown, settings, .. } = context;
    let attend =
        async {
            let join =
                async || health.degraded_if_slow(Component::Group, WAITING, group.join()).await;
            while let Some(partitions) =
                context.unless_stopped(health.retry(Component::Group, &join)).await
            {
                let revoked = group.revoked().boxed_local().shared();
                let release =
                    match work(&Assignment { partitions, shutdown: shutdown.clone(), revoked })
                        .await?
                    {
                        AssignmentEnd::CaughtUp => return Ok(()),
                        AssignmentEnd::Released(_) if shutdown.is_cancelled() => break,
                        AssignmentEnd::Released(release) => release,
                    };
                if release == Release::Forgotten {
                    timeout(LEAVE, group.leave()).await.ok();
                }
                health.emit(Event::Released(release));
            }
            context.stopped()
        };
    // Leaving must fit into what the drain has left of the shutdown's time.
    let mut deadline = None;
    let note_deadline = async {
        shutdown.cancelled().await;
        deadline = Some(Instant::now() + settings.shutdown_timeout);
        pending().await
    };
    let result =
        tokio::select! { biased; never = note_deadline => never, result = attend => result };
    timeout_at(deadline.into_iter().fold(Instant::now() + LEAVE, Instant::min), group.leave())
        .await
        .ok();
    result
}
