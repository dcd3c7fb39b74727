//! Reads a member's share of the Kafka topic into the window.
//!
//! A reader is used until its first error, since Kafka's client goes on past a batch that it cannot
//! decode. A new one starts at the last record that is in the window or committed, to see that the
//! log is still the same. Offsets that a reader passes over without an error hold no committed
//! record, and raise no alarm.

use std::collections::BTreeMap;
use std::future::pending;

use tokio::time::{Instant, sleep};

use super::ports::{Group, Polled, ReadError, Reader};
use super::shared::{STALL, Shared};
use super::survey::INTERVAL;
use crate::decide::batch::{Batch, Position};
use crate::decide::bookmark;
use crate::decide::checkpoint::Positions;
use crate::decide::event::{Cause, Part};

pub(super) struct Intake<'a, G> {
    pub(super) shared: &'a Shared<'a>,
    pub(super) group: &'a G,
    /// How far each partition has come that is still read.
    pub(super) wanted: Positions,
    /// The offsets to stop at, if any. A partition that has none is newer than they are.
    pub(super) targets: Option<&'a BTreeMap<u32, u64>>,
}

impl<G: Group> Intake<'_, G> {
    /// Ends only if there are targets, when each partition has halted or is read up to its own.
    pub(super) async fn run(mut self) {
        let shared = self.shared;
        let mut backoff = shared.backoff();
        while !self.wanted.is_empty() {
            let began = Instant::now();
            // A failure in one partition can follow good records of the others at once.
            let prove = async {
                sleep(INTERVAL).await;
                shared.working(Part::Reader);
                pending().await
            };
            let result =
                tokio::select! { biased; result = self.read() => result, never = prove => never };
            let aligned = match result {
                Ok(None) => Ok(()),
                Ok(rewound) => self.align(rewound).await,
                Err(ReadError::OutOfRange) => self.align(None).await,
                Err(ReadError::Failed(reason)) => Err(reason),
            };
            let Err(reason) = aligned else { continue };
            shared.trouble(Part::Reader, reason);
            if began.elapsed() >= STALL {
                backoff.reset();
            }
            sleep(backoff.delay()).await;
        }
        shared.working(Part::Reader);
        if self.targets.is_none() {
            pending::<()>().await;
        }
    }

    /// Returns when the reader brings records that are no longer wanted, or none is wanted, or
    /// else with a partition whose log is not the one that was read before.
    async fn read(&mut self) -> Result<Option<u32>, ReadError> {
        let from = self
            .wanted
            .iter()
            .map(|(&at, &it)| (at, it.next - u64::from(bookmark::before(it).is_some())));
        let (mut reader, mut is_in_vain) = (self.group.read(&from.collect()), false);
        while !is_in_vain && !self.wanted.is_empty() {
            let Polled { batches, ends } = reader.poll().await?;
            for (partition, mut batch) in batches {
                match self.position(partition) {
                    None => is_in_vain = true,
                    Some(position) if batch.first() >= position.next => {
                        self.take(partition, batch).await
                    }
                    Some(position) => {
                        let rest = batch.split_off(1);
                        if bookmark::before(batch.end()) != bookmark::before(position) {
                            return Ok(Some(partition));
                        }
                        if let Some(rest) = rest {
                            self.take(partition, rest).await;
                        }
                    }
                }
            }
            for (partition, end) in ends {
                self.pass_to(partition, end.min(self.target(partition))).await;
            }
        }
        Ok(None)
    }

    async fn take(&mut self, partition: u32, mut batch: Batch) {
        let target = self.target(partition);
        if batch.first() >= target {
            return self.pass_to(partition, target).await;
        }
        batch.split_off(target - batch.first());
        let (end, hold) = (batch.end(), self.shared.hold(batch.bytes()).await);
        self.shared.admit(partition, batch, hold);
        self.go_on(partition, Some(end).filter(|end| end.next < target));
    }

    fn target(&self, partition: u32) -> u64 {
        self.targets.map_or(u64::MAX, |targets| targets.get(&partition).copied().unwrap_or(0))
    }

    /// The sender may have halted it meanwhile.
    fn position(&mut self, partition: u32) -> Option<Position> {
        if !self.shared.window().is_open(partition) {
            self.wanted.remove(&partition);
        }
        self.wanted.get(&partition).copied()
    }

    fn go_on(&mut self, partition: u32, from: Option<Position>) {
        self.wanted.remove(&partition);
        self.wanted.extend(from.map(|position| (partition, position)));
    }

    /// Moves past the transaction markers at a partition's end. A position before them would show
    /// as lag for good, and as a gap once retention had taken them.
    async fn pass_to(&mut self, partition: u32, end: u64) {
        let from = match self.position(partition) {
            Some(position) if end > position.next => {
                self.shared.jump(partition, Position::bare(end), None).await
            }
            position => position,
        };
        self.go_on(partition, from.filter(|_| self.targets.is_none()));
    }

    /// Finds the partitions whose log does not continue from their position, and applies the policies.
    async fn align(&mut self, rewound: Option<u32>) -> Result<(), String> {
        let (standings, mut has_found) = (self.group.describe().await?, false);
        for (partition, position @ Position { next, .. }) in self.wanted.clone() {
            let Some(log) = standings.get(&partition).and_then(|it| it.log) else { continue };
            let from = if next > log.end || rewound == Some(partition) {
                self.shared.rewind(partition, next, log).await
            } else if next < log.start {
                self.shared.lose(partition, next, Position::bare(log.start), Cause::Expired).await
            } else if next == log.start && bookmark::before(position).is_some() {
                // Retention has taken the record before the position, and nothing that is owed.
                Some(Position::bare(next))
            } else {
                continue;
            };
            has_found = true;
            self.go_on(partition, from);
        }
        let reason = "Kafka says that a log has changed under the relay; checking each position";
        has_found.then_some(()).ok_or_else(|| reason.to_owned())
    }
}
