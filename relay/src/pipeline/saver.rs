//! Stores the window's positions, one save at a time, each after the dead letters that it passes.
//!
//! A slow save is reported and never abandoned: a rename that finished after a later one would
//! take the position back. Meanwhile the window fills, and sending stops.

use std::convert::Infallible;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout_at};

use super::ports::{DeadLetters, OffsetStore, StoreError};
use super::shared::Shared;
use crate::decide::checkpoint::Positions;
use crate::decide::event::{Event, Origin, Part};

/// The least time between saves while nothing waits for one. It spares the disk under a trickle.
pub const PACE: Duration = Duration::from_millis(50);
const SLOW_DISK: &str = "the state directory has not answered for 5 s; check its disk";

pub(super) struct Saver<'a, S, L> {
    shared: &'a Shared<'a>,
    store: S,
    letters: &'a L,
}

impl<'a, S: OffsetStore, L: DeadLetters> Saver<'a, S, L> {
    pub(super) fn new(shared: &'a Shared<'a>, store: S, letters: &'a L) -> Self {
        Self { shared, store, letters }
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
            self.store_letters().await;
            let (began, next_save) = (Instant::now(), Instant::now() + PACE);
            if let Err(error) = watched(shared, self.store.save(&snapshot.positions)).await {
                shared.trouble(Part::Checkpoint, error);
                sleep(backoff.delay()).await;
                continue;
            }
            backoff.reset();
            shared.emit(Event::SaveTook(began.elapsed()));
            shared.change(|window| window.saved(&snapshot));
            shared.emit(Event::Checkpointed { positions: snapshot.positions });
            while !shared.is_pressed()
                && timeout_at(next_save, shared.wake_saver.notified()).await.is_ok()
            {}
        }
    }

    async fn store_letters(&self) {
        let (shared, letters) = (self.shared, self.shared.letters.take());
        if letters.is_empty() {
            return;
        }
        let store = async || {
            shared.unready_if_slow(Part::DeadLetters, SLOW_DISK, self.letters.store(&letters)).await
        };
        shared.retry(Part::DeadLetters, store).await;
        for letter in letters {
            shared.emit(Event::DeadLettered { partition: letter.partition, loss: letter.loss() });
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
                Err(StoreError::Refused(reason) | StoreError::Damaged(reason)) => {
                    return Err(reason);
                }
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
        SLOW_DISK,
        "the group's coordinator has not answered for 5 s; check Kafka's brokers",
    );
    shared
        .unready_if_slow(Part::Checkpoint, reason, call)
        .await
        .inspect(|_| shared.working(Part::Checkpoint))
}
