//! Stores the window's positions, one save at a time.
//!
//! A slow save is reported and never abandoned: a rename that finished after a later one would
//! take the position back. Meanwhile the window fills, and sending stops.

use std::convert::Infallible;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout_at};

use super::ports::{OffsetStore, StoreError};
use super::shared::Shared;
use crate::decide::checkpoint::Positions;
use crate::decide::event::{Event, Origin, Part};

/// The least time between saves while nothing waits for one. It spares the disk under a trickle.
pub const PACE: Duration = Duration::from_millis(50);

pub(super) struct Saver<'a, S> {
    shared: &'a Shared<'a>,
    store: S,
}

impl<'a, S: OffsetStore> Saver<'a, S> {
    pub(super) fn new(shared: &'a Shared<'a>, store: S) -> Self {
        Self { shared, store }
    }

    pub(super) async fn load(&mut self) -> Result<(Positions, Origin), String> {
        self.unless_refused(async |store| store.load().await).await
    }

    pub(super) async fn save_first(&mut self, positions: &Positions) -> Result<(), String> {
        self.unless_refused(async |store| store.save(positions).await).await
    }

    /// Once records flow even a refusal is retried, since an exit would only repeat the window.
    pub(super) async fn run(&mut self) -> Infallible {
        let shared = self.shared;
        let mut backoff = shared.backoff();
        loop {
            let Some(snapshot) = shared.window().snapshot() else {
                shared.wake_saver.notified().await;
                continue;
            };
            let next_save = Instant::now() + PACE;
            if let Err(error) = watched(shared, self.store.save(&snapshot.positions)).await {
                shared.trouble(Part::Checkpoint, error);
                sleep(backoff.delay()).await;
                continue;
            }
            backoff.reset();
            shared.change(|window| window.saved(&snapshot));
            shared.emit(Event::Checkpointed { positions: snapshot.positions });
            while !shared.is_pressed()
                && timeout_at(next_save, shared.wake_saver.notified()).await.is_ok()
            {}
        }
    }

    async fn unless_refused<T>(
        &mut self,
        call: impl AsyncFn(&mut S) -> Result<T, StoreError>,
    ) -> Result<T, String> {
        let mut backoff = self.shared.backoff();
        loop {
            match watched(self.shared, call(&mut self.store)).await {
                Ok(answer) => return Ok(answer),
                Err(StoreError::Refused(reason)) => return Err(reason),
                Err(StoreError::Unavailable(reason)) => {
                    self.shared.trouble(Part::Checkpoint, reason)
                }
            }
            sleep(backoff.delay()).await;
        }
    }
}

async fn watched<T>(
    shared: &Shared<'_>,
    call: impl Future<Output = Result<T, StoreError>>,
) -> Result<T, StoreError> {
    let (reason, _) = shared.settings.direction.order(
        "the state directory has not answered for 5 s; check its disk",
        "the group's coordinator has not answered for 5 s; check Kafka's brokers",
    );
    shared
        .unready_if_slow(Part::Checkpoint, reason, call)
        .await
        .inspect(|_| shared.working(Part::Checkpoint))
}
