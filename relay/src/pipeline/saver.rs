//! Stores the window's positions, one save at a time, each after the dead letters that it passes.
//!
//! A slow save is reported and never abandoned: a rename that finished after a later one would
//! take the position back. Meanwhile the window fills, and sending stops.

use std::convert::Infallible;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout_at};

use super::RunError;
use super::ports::{DeadLetters, OffsetStore, StoreError};
use super::shared::Shared;
use crate::decide::checkpoint::Positions;
use crate::decide::event::{Event, Origin, Part};
use crate::decide::window::Snapshot;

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

    pub(super) async fn load(&mut self) -> Result<(Positions, Origin), RunError> {
        let shared = self.shared;
        shared
            .unless_refused(Part::Checkpoint, async || watched(shared, self.store.load()).await)
            .await
    }

    /// Stores the first positions before anything is sent. Storing what was just read shows that the
    /// store takes writes, and makes durable a checkpoint that a killed relay only renamed.
    pub(super) async fn begin(
        &mut self,
        positions: Positions,
        origin: Origin,
    ) -> Result<(), RunError> {
        let shared = self.shared;
        let save = async || watched(shared, self.store.save(&positions)).await;
        shared.unless_refused(Part::Checkpoint, save).await?;
        shared.open(positions, origin);
        Ok(())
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
            shared.store_letters(self.letters).await;
            let began = Instant::now();
            if let Err(error) = watched(shared, self.store.save(&snapshot.positions)).await {
                shared.trouble(Part::Checkpoint, error);
                sleep(backoff.delay()).await;
                continue;
            }
            backoff.reset();
            shared.working(Part::Checkpoint);
            shared.saved(&snapshot, began);
            shared.emit(Event::Checkpointed { positions: snapshot.positions });
            shared.pace(began + PACE).await;
        }
    }
}

/// The steps of a save that a transaction has too.
impl Shared<'_> {
    /// Starts the window at positions that are stored.
    pub(super) fn open(&self, positions: Positions, origin: Origin) {
        for (&partition, &position) in &positions {
            self.change(|window| window.open(partition, position));
        }
        self.emit(Event::Started { positions, origin });
    }

    pub(super) async fn store_letters(&self, store: &impl DeadLetters) {
        let letters = self.letters.take();
        if letters.is_empty() {
            return;
        }
        let store = async || {
            self.unready_if_slow(Part::DeadLetters, SLOW_DISK, store.store(&letters)).await
        };
        self.retry(Part::DeadLetters, store).await;
        for letter in letters {
            self.emit(Event::DeadLettered { partition: letter.partition, loss: letter.loss() });
        }
    }

    pub(super) fn saved(&self, snapshot: &Snapshot, began: Instant) {
        self.emit(Event::SaveTook(began.elapsed()));
        self.change(|window| window.saved(snapshot));
    }

    /// Lets more gather for the next save, unless something waits for it.
    pub(super) async fn pace(&self, until: Instant) {
        while !self.is_pressed() && timeout_at(until, self.wake_saver.notified()).await.is_ok() {}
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
    shared.unready_if_slow(Part::Checkpoint, reason, call).await
}
