//! One partition in the hands of a replica.
//!
//! An attempt confirms ownership, fences, reads the position, and relays from there in transactions.
//! Any failure ends the attempt and drops its producer, its window and its connection together. So
//! nothing is believed about a failed transaction: the next attempt reads what became of it.

use std::convert::Infallible;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::time::{Instant, sleep};

use super::RunError;
use super::follower::Follower;
use super::ports::{DeadLetters, Dial, Disk, StateTopic, StoreError};
use super::replica::Replica;
use super::sender;
use super::shared::{STALL, Shared};
use super::survey::{INTERVAL, Survey};
use super::tenure::Share;
use super::topic_store::{POSITION, START};
use super::transaction::{Failed, PACE, Refusal, Transaction};
use crate::decide::batch::Position;
use crate::decide::checkpoint::Positions;
use crate::decide::event::{Event, Origin, Part};

/// How often to look for the start, which partition 0's owner stores, before that is a trouble.
const START_LOOKS: u32 = 50;
const SLOW: &str = "Kafka has taken over 5 s to hand the partition over; check its brokers";

pub(super) struct Owner<'a, 's, D, T, F: Disk, L> {
    replica: &'a Replica<'a, D, T, F, L>,
    share: &'a Share<'s>,
    partition: u32,
    part: Part,
    /// The record that made an earlier attempt fail.
    refusal: Option<Refusal>,
    /// Why the last takeover failed, which says more about a slow one than that it is slow.
    obstacle: Option<String>,
}

impl<'a, 's, D: Dial, T: StateTopic, F: Disk, L: DeadLetters> Owner<'a, 's, D, T, F, L> {
    pub(super) fn new(
        replica: &'a Replica<'a, D, T, F, L>,
        share: &'a Share<'s>,
        partition: u32,
    ) -> Self {
        let part = Part::Transaction(partition);
        Self { replica, share, partition, part, refusal: None, obstacle: None }
    }

    /// Ends when the share does, or the partition has halted or caught up. Returns whether it halted.
    pub(super) async fn run(mut self) -> Result<bool, RunError> {
        let (shared, mut pause) = (self.replica.shared, Duration::ZERO);
        let mut backoff = shared.backoff();
        loop {
            tokio::select! {
                biased;
                () = self.share.ending() => return Ok(false),
                () = sleep(pause) => {}
            }
            // The state topic may have more partitions than booblik.
            if !shared.common.listed.borrow().contains(&self.partition) {
                shared.working(self.part);
                shared.working(Part::Partition(self.partition));
                if shared.settings.until_caught_up
                    && !self.replica.logs.contains_key(&self.partition)
                {
                    return Ok(false);
                }
                pause = INTERVAL;
                continue;
            }
            let (began, batch_bytes) = (Instant::now(), self.replica.batch_bytes.get());
            pause = Duration::ZERO;
            match self.attempt(&shared.sibling(), batch_bytes).await {
                Ok(has_halted) => return Ok(has_halted),
                Err(Failed::Store(StoreError::Unavailable(reason))) => {
                    shared.trouble(self.part, reason);
                    if began.elapsed() >= STALL {
                        backoff.reset();
                    }
                    pause = backoff.delay();
                }
                Err(Failed::Store(error)) => return Err(RunError::Refused(error.to_string())),
                Err(Failed::Record(refusal)) => self.refusal = Some(refusal),
                // This ends: at one byte, every record is alone in its batch.
                Err(Failed::BatchTooLarge) => {
                    let bytes = batch_bytes.div_ceil(2);
                    if bytes < self.replica.batch_bytes.get() {
                        self.replica.batch_bytes.set(bytes);
                        shared.emit(Event::SmallerBatches { bytes });
                    }
                }
            }
        }
    }

    async fn attempt(&mut self, shared: &Shared<'_>, batch_bytes: usize) -> Result<bool, Failed> {
        let Self { replica, share, partition, .. } = *self;
        let slow = self.obstacle.as_deref().unwrap_or(SLOW);
        let taken = tokio::select! {
            biased;
            () = share.ending() => return Ok(false),
            taken = shared.unready_if_slow(self.part, slow, self.take_over(batch_bytes)) => taken,
        };
        self.obstacle = taken.as_ref().err().map(StoreError::to_string);
        let (producer, position, origin) = taken?;
        // As with a file, this shows that the store takes writes, and keeps the position near its end.
        let positions = [(partition, position)].into();
        replica.store.commit(&producer, (partition, POSITION), &positions).await?;
        replica.has_started.set(true);
        replica.started.borrow_mut().insert(partition);
        shared.open(positions, origin);

        let end = replica.logs.get(&partition).map_or(0, |log| log.end);
        let target = shared.settings.until_caught_up.then_some(end);
        let follower =
            Follower::new(shared, partition, position, target).run(&replica.ports.dial).shared();
        let follow = follower.clone().then(|()| std::future::pending::<Infallible>());
        tokio::select! {
            biased;
            result = self.transact(shared, &producer, batch_bytes, follower) => result.map(|()| shared.has_halted()),
            never = follow => match never {},
            never = sender::watch(shared, Part::Kafka, &producer) => match never {},
        }
    }

    async fn take_over(
        &self,
        batch_bytes: usize,
    ) -> Result<(T::Producer, Position, Origin), StoreError> {
        let Self { replica, partition, .. } = *self;
        let producer = replica.store.take(partition, batch_bytes).await?;
        if let Some(position) = replica.store.load(partition).await? {
            return Ok((producer, position, Origin::StateTopic));
        }
        // A partition that appears later is read whole: none of it was there at the start.
        let own = |start: &Positions| start.get(&partition).copied().unwrap_or(Position::bare(0));
        for _ in 0..START_LOOKS {
            let had_started = replica.has_started.get();
            match replica.store.start().await? {
                Some(start) => {
                    let file = replica.ports.files.peek().await.map(|it| it.0).unwrap_or_default();
                    if let Some(mine) =
                        file.get(&partition).filter(|it| it.next != own(&start).next)
                    {
                        return Err(StoreError::Refused(format!(
                            "STATE_DIR has partition {partition} at {}, but a replica without those files began it at {}; stop all replicas, and run `booblik-relay offsets set` with the files' positions",
                            mine.next,
                            own(&start).next
                        )));
                    }
                    return Ok((producer, own(&start), Origin::StateTopic));
                }
                None if had_started => return Err(replica.store.gone()),
                None if partition > 0 => sleep(PACE).await,
                None => {
                    let (mut start, origin) = replica.ports.files.hand_over().await?;
                    if origin == Origin::FirstStart {
                        start = Survey::new(replica.shared, &replica.ports.dial)
                            .first_positions()
                            .await;
                    }
                    replica.store.commit(&producer, (0, START), &start).await?;
                    return Ok((producer, own(&start), origin));
                }
            }
        }
        Err("waiting for the owner of partition 0 to store the start; if it runs already, stop all replicas and run `booblik-relay offsets set`".to_owned().into())
    }

    /// One transaction after another. One that is open is finished before the share is given back.
    async fn transact(
        &mut self,
        shared: &Shared<'_>,
        producer: &T::Producer,
        batch_bytes: usize,
        followed: impl Future<Output = ()> + Clone,
    ) -> Result<(), Failed> {
        let Self { replica, share, partition, part, .. } = *self;
        let mut began = Instant::now().checked_sub(PACE).unwrap_or_else(Instant::now);
        // Each has at least one chunk. They grow only while they are quick, so that a slow link
        // finishes each before its timeout.
        let mut max_bytes = 0;
        loop {
            let gather = async {
                shared.pace(began + PACE).await;
                Transaction::gather(shared, part, self.refusal, max_bytes).await
            };
            let transaction = tokio::select! {
                biased;
                () = share.ending() => return Ok(()),
                transaction = gather => transaction,
                () = followed.clone().then(|()| shared.drained()) => {
                    shared.working(part);
                    return Ok(());
                }
            };
            // Letters that are known already need not keep the transaction open.
            shared.store_letters(&replica.ports.letters).await;
            began = Instant::now();
            transaction.flush(producer, batch_bytes, &replica.on_their_way).await?;
            if let Some(snapshot) = { shared.window().snapshot() } {
                shared.store_letters(&replica.ports.letters).await;
                let flushed = Instant::now();
                replica.store.commit(producer, (partition, POSITION), &snapshot.positions).await?;
                shared.saved(snapshot, flushed);
            }
            max_bytes = if began.elapsed() < STALL {
                max_bytes.max(2 * transaction.bytes)
            } else {
                transaction.bytes / 4
            };
            if transaction.committed() {
                self.refusal = None;
            }
            shared.working(part);
        }
    }
}
