//! One partition in the hands of a replica.
//!
//! An attempt confirms ownership, fences, reads the position, and relays from there in transactions.
//! Any failure ends the attempt and drops its producer, its window and its connection together. So
//! nothing is believed about a failed transaction: the next attempt reads what became of it.
//!
//! Nor is a commit believed. Each transaction stores the last proven position beside its own, and
//! where its records are. They are read back while the next one is sent, and before that commits.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::convert::Infallible;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{try_join, try_join_all};
use tokio::time::{Instant, sleep};

use super::RunError;
use super::follower::Follower;
use super::ports::{DeadLetters, Dial, Disk, StartMark, StateTopic, StoreError, Transactor};
use super::read_back::leftovers;
use super::replica::Replica;
use super::sender::{self, KAFKA_STALLED};
use super::shared::{ANSWER_DEADLINE, STALL, Shared};
use super::survey::INTERVAL;
use super::takeover::records;
use super::tenure::Share;
use super::transaction::{Failed, PACE, Refusal, Transaction};
use crate::decide::batch::Position;
use crate::decide::event::{Event, Part};
use crate::decide::progress::Progress;
use crate::decide::proof::Spans;
use crate::decide::send_limit::SendLimit;

const UNPROVEN: &str =
    "Kafka has confirmed a commit that its log does not show; fencing, and reading it back again";
const SLOW: &str = "Kafka has taken over 5 s to hand the partition over; check its brokers";

pub(super) struct Owner<'a, 's, D, T, F: Disk, L, M> {
    replica: &'a Replica<'a, D, T, F, L, M>,
    share: &'a Share<'s>,
    partition: u32,
    part: Part,
    /// The record that made an earlier attempt fail.
    refusal: Option<Refusal>,
    /// Why the last takeover failed, which says more about a slow one than that it is slow.
    obstacle: Option<String>,
    /// The records of a transaction that failed before its position was written.
    abandoned: Spans,
    limit: Cell<SendLimit>,
}

impl<'a, 's, D: Dial, T: StateTopic, F: Disk, L: DeadLetters, M: StartMark>
    Owner<'a, 's, D, T, F, L, M>
{
    pub(super) fn new(
        replica: &'a Replica<'a, D, T, F, L, M>,
        share: &'a Share<'s>,
        partition: u32,
    ) -> Self {
        let part = Part::Transaction(partition);
        Self {
            replica,
            share,
            partition,
            part,
            refusal: None,
            obstacle: None,
            abandoned: Spans::new(),
            limit: Cell::new(SendLimit::TRANSACTIONS),
        }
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
                Err(Failed::Store(error)) => return Err(error.into()),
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
            taken = shared.unready_if_slow(self.part, slow, replica.take_over(partition, batch_bytes)) => taken,
        };
        self.obstacle = taken.as_ref().err().map(StoreError::to_string);
        let (producer, position, origin) = taken?;
        // As with a file, this shows that the store takes writes, and keeps the position near its end.
        let progress = replica.progress(position, None);
        replica.store.commit(&producer, partition, &progress).await?;
        // A second copy of an earlier commit can have committed some of them.
        let torn = replica.read_back(&std::mem::take(&mut self.abandoned), Duration::ZERO).await;
        replica.repeated(partition, torn.ok().flatten().map_or(0, |fates| fates.committed));
        replica.started(partition).await;
        shared.open([(partition, position)].into(), origin);

        let end = replica.logs.get(&partition).map_or(0, |log| log.end);
        let target = shared.settings.until_caught_up.then_some(end);
        let follower =
            Follower::new(shared, &replica.ports.dial, partition, position, target).run().shared();
        let follow = follower.clone().then(|()| std::future::pending::<Infallible>());
        let result = tokio::select! {
            biased;
            result = self.transact(shared, &producer, progress, batch_bytes, follower) => result,
            never = follow => match never {},
            never = sender::watch(shared, Part::Kafka, &producer) => match never {},
        };
        self.abandoned = producer.take_spans();
        result.map(|()| shared.has_halted())
    }

    /// One transaction after another. The share is given back only once the last is proven.
    async fn transact(
        &mut self,
        shared: &Shared<'_>,
        producer: &T::Producer,
        mut stored: Progress,
        batch_bytes: usize,
        followed: impl Future<Output = ()> + Clone,
    ) -> Result<(), Failed> {
        let Self { replica, share, partition, part, .. } = *self;
        let (mut due, mut known) = (Instant::now(), BTreeSet::new());
        loop {
            let max_bytes = self.limit.get().bytes();
            // When no record follows soon, the proof is stored by itself.
            let empty_at = stored.unproven.as_ref().map(|_| Instant::now() + PACE);
            let sending = async {
                let gather = async {
                    shared.pace(due).await;
                    Transaction::gather(shared, part, self.refusal, max_bytes, empty_at).await
                };
                let transaction = tokio::select! {
                    biased;
                    () = share.ending() => return Ok(None),
                    transaction = gather => transaction,
                    () = followed.clone().then(|()| shared.drained()) => return Ok(None),
                };
                // Letters that are known already need not keep the transaction open.
                shared.store_letters(&replica.ports.letters).await;
                let began = Instant::now();
                let flushed = transaction.flush(producer, batch_bytes, &replica.on_their_way).await;
                if flushed.is_err() {
                    shared.answered(&self.limit, 0, transaction.bytes, began.elapsed());
                }
                flushed.map(|()| Some((transaction, began, began.elapsed())))
            };
            let (proven, sent) = try_join(self.prove(&stored), sending).await?;

            let snapshot = shared.window().snapshot().filter(|_| sent.is_some());
            let newest = snapshot.as_ref().and_then(|it| it.positions.get(&partition).copied());
            shared.store_letters(&replica.ports.letters).await;
            let (flushed, spans) = (Instant::now(), producer.take_spans());
            self.count_leftovers(&spans, &mut known).await?;
            if newest.is_some() || stored.unproven.is_some() {
                stored = replica.progress(proven, newest.map(|newest| (newest, spans)));
                let commit = replica.store.commit(producer, partition, &stored);
                shared.unready_if_slow(part, KAFKA_STALLED, commit).await?;
                snapshot.inspect(|snapshot| shared.saved(snapshot, flushed));
                shared.emit(Event::Checkpointed { positions: [(partition, stored.proven)].into() });
            }
            shared.working(part);

            let Some((transaction, began, flush_took)) = sent else { return Ok(()) };
            let bytes = transaction.bytes;
            if bytes > 0 {
                shared.answered(&self.limit, bytes, bytes, flush_took + flushed.elapsed());
            }
            // One that the limit has cut short has left records waiting.
            due = if bytes >= max_bytes { began } else { began + PACE };
            if transaction.committed() {
                self.refusal = None;
            }
        }
    }

    /// The newest stored position, once the records before it are seen to be committed.
    async fn prove(&self, stored: &Progress) -> Result<Position, Failed> {
        if let Some((_, spans)) = &stored.unproven
            && let Some(fates) = self.replica.read_back(spans, ANSWER_DEADLINE).await?
            && fates.committed < records(spans)
        {
            return Err(UNPROVEN.to_owned().into());
        }
        Ok(stored.newest())
    }

    /// If Kafka dropped the marker of an earlier producer's last transaction, this producer's first
    /// commit in that partition takes its records along. `known` are the partitions that it has written to.
    async fn count_leftovers(
        &self,
        spans: &Spans,
        known: &mut BTreeSet<u32>,
    ) -> Result<(), String> {
        let replica = self.replica;
        let new = spans.iter().filter(|&(&at, _)| replica.reads_back.get() && known.insert(at));
        let counts = new.map(async |(&at, span)| {
            replica.if_allowed(leftovers(&replica.ports.topic, at, span.offsets.start).await)
        });
        let count = try_join_all(counts).await?.into_iter().flatten().sum();
        replica.repeated(self.partition, count);
        Ok(())
    }
}
