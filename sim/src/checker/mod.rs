//! Judges a history against every guarantee. It shares no logic with the relay.

mod ledger;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use booblik_relay::decide::batch::Position;
use booblik_relay::decide::checkpoint::Positions;
use booblik_relay::decide::event::{Cause, Halt, Loss, Rewind};
use booblik_relay::pipeline::RunError;

use self::ledger::{Ledger, Record};
use crate::guarantee::Guarantee::{
    self, BoundedDuplicates, NoEarlyCheckpoint, NoInvention, NoLoss, NoSilentSkip,
    NoTruncatedReplay, Order, Progress,
};
use crate::history::{Entry, Fact, Fault, Records, seconds, show};
use crate::plan::Setup;
use crate::process::SHUTDOWN_MS;

/// A record this old is below the watermark, however that trails.
const PUBLISHED_MS: u64 = 300;
/// The history's clock is coarser than the relay's.
const SLACK_MS: u64 = 100;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Violation {
    pub guarantee: Guarantee,
    /// The place in the history of the entry that shows it.
    pub entry: usize,
    pub at_ms: u64,
    pub detail: String,
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} is broken at {} s: {}", self.guarantee, seconds(self.at_ms), self.detail)
    }
}

/// The first violation of each broken guarantee, earliest first. `setup` is what the operator chose.
pub fn check(setup: &Setup, history: &[Entry]) -> Vec<Violation> {
    let mut checker = Checker { setup: setup.clone(), ..Checker::default() };
    for (index, entry) in history.iter().enumerate() {
        checker.now = (index, entry.at_ms);
        checker.read(&entry.fact);
    }
    if !matches!(history.last(), Some(Entry { fact: Fact::Ended { .. }, .. })) {
        checker.broken(Progress, "the history has no end".to_owned());
    }
    checker.violations
}

/// One run of the relay's process.
#[derive(Default)]
struct Life {
    booted_ms: u64,
    stopping_ms: Option<u64>,
    is_first_start: bool,
    has_saved: bool,
    /// Without one, a producer that is dropped with records outstanding is no cause for a repeat.
    has_kafka_fault: bool,
    halts: BTreeMap<u32, u64>,
}

/// What was sent since a life last made its first save.
#[derive(Default)]
struct Sent {
    numbers: BTreeSet<usize>,
    /// How many windows of it may be left unsaved: none after a clean stop.
    windows: u64,
    replays: BTreeMap<u32, usize>,
}

#[derive(Default)]
struct Checker {
    setup: Setup,
    now: (usize, u64),
    violations: Vec<Violation>,
    ledger: Ledger,
    life: Life,
    /// The last completed save.
    stored: Option<Positions>,
    /// Saves begun since then. A crash may leave any of them.
    begun: Vec<Positions>,
    is_damaged: bool,
    /// Imported positions that have not been saved with a fingerprint yet.
    imported: Positions,
    sent: Sent,
    /// Kafka or the disk has had a fault, so a stop may fail to drain.
    may_stall: bool,
    /// For each partition, the latest record that has landed.
    newest: BTreeMap<u32, usize>,
}

impl Checker {
    fn broken(&mut self, guarantee: Guarantee, detail: String) {
        if self.violations.iter().all(|violation| violation.guarantee != guarantee) {
            self.violations.push(Violation {
                guarantee,
                entry: self.now.0,
                at_ms: self.now.1,
                detail,
            });
        }
    }

    fn read(&mut self, fact: &Fact) {
        match fact {
            Fact::Appended(records) => self.ledger.append(records, self.now.1),
            Fact::Removed { partition, offsets } => offsets.clone().for_each(|offset| {
                self.ledger.mark(*partition, offset, |record| record.is_removed = true)
            }),
            Fact::Corrupted { partition, offset } => {
                self.ledger.mark(*partition, *offset, |record| record.is_corrupt = true)
            }
            Fact::Rewound { partition, end } => self.ledger.rewind(
                *partition,
                *end,
                self.imported.get(partition).map(|position| position.next),
            ),
            Fact::Landed(records) => self.landed(records),
            Fact::Sent(records) => self
                .sent
                .numbers
                .extend(records.payloads.iter().filter_map(|payload| self.ledger.find(payload))),
            Fact::Doubted(records) if self.life.has_kafka_fault => {
                self.mark(records, |record| record.allowed_landings += 1)
            }
            Fact::Acknowledged(records) => {
                self.mark(records, |record| record.is_acknowledged = true)
            }
            Fact::Oversize(records) => self.mark(records, |record| record.is_oversize = true),
            Fact::Inherited(positions) => {
                self.start_at(positions, true);
                (self.stored, self.imported) = (Some(positions.clone()), positions.clone());
            }
            Fact::Damaged(is_damaged) => self.is_damaged = *is_damaged,
            Fact::Loaded(positions) => self.loaded(positions),
            Fact::SaveBegan(positions) => self.saving(positions),
            Fact::SaveCompleted(positions) => self.saved(positions),
            Fact::Booted => self.life = Life { booted_ms: self.now.1, ..Life::default() },
            Fact::Crashed(_) => self.ended_life(false),
            Fact::Stopping => self.life.stopping_ms = Some(self.now.1),
            Fact::Exited(result) => self.exited(result),
            Fact::Skipped { partition, loss } => self.skipped(*partition, loss),
            Fact::Replaying { partition, position } => self.replaying(*partition, *position),
            Fact::Unverified { partition, position } => {
                self.ledger.excuse_hidden(*partition, *position)
            }
            Fact::Halted { partition, halt } => self.halted(*partition, halt),
            Fact::Fault(fault) => self.fault(*fault),
            Fact::Panicked(message) => self.broken(Progress, format!("a task panicked: {message}")),
            Fact::Ended { unready } => self.ended(unready),
            Fact::Doubted(_)
            | Fact::Step(_)
            | Fact::Healed
            | Fact::Fetched { .. }
            | Fact::Said(_) => {}
        }
    }

    fn mark(&mut self, records: &Records, mark: fn(&mut Record)) {
        for payload in &records.payloads {
            if let Some(number) = self.ledger.find(payload) {
                mark(&mut self.ledger.records[number]);
            }
        }
    }

    fn fault(&mut self, fault: Fault) {
        self.life.has_kafka_fault |= fault.is_kafkas();
        self.may_stall |= fault.is_kafkas()
            || matches!(fault, Fault::DiskFull | Fault::DiskIoError | Fault::SlowDisk);
    }

    fn landed(&mut self, records: &Records) {
        for (offset, payload) in records.offsets().zip(&records.payloads) {
            let is_there = |&number: &usize| {
                (self.ledger.records[number].partition, self.ledger.records[number].offset)
                    == (records.partition, offset)
            };
            match self.ledger.find(payload).filter(is_there) {
                Some(number) => self.arrived(number),
                None => self.broken(
                    NoInvention,
                    format!(
                        "as p{} offset {offset}, Kafka got a payload that booblik never held there",
                        records.partition
                    ),
                ),
            }
        }
    }

    fn arrived(&mut self, number: usize) {
        let record = &mut self.ledger.records[number];
        record.landings += 1;
        let newest = *self
            .newest
            .entry(record.partition)
            .and_modify(|newest| *newest = number.max(*newest))
            .or_insert(number);
        if record.landings > record.allowed_landings {
            let detail = format!(
                "{} has arrived {} times, and there is cause for {}",
                record.name(),
                record.landings,
                record.allowed_landings
            );
            self.broken(BoundedDuplicates, detail);
        } else if self.setup.mirror
            && record.landings == 1
            && newest > number
            && !record.is_excused
            && !record.is_destroyed
        {
            let (late, early) = (record.name(), self.ledger.records[newest].name());
            self.broken(Order, format!("{late} first arrived after {early}"));
        }
    }

    /// A life's first save fixes where it starts, and so what it repeats of the life before.
    fn saved(&mut self, positions: &Positions) {
        (self.stored, self.begun) = (Some(positions.clone()), Vec::new());
        self.imported.retain(|partition, imported| positions.get(partition) == Some(imported));
        if std::mem::replace(&mut self.life.has_saved, true) {
            return;
        }
        let Sent { numbers, windows, replays } = std::mem::take(&mut self.sent);
        let (mut repeats, allowed) = (0, windows * u64::from(self.setup.window_records));
        for number in numbers {
            let record = &mut self.ledger.records[number];
            if positions
                .get(&record.partition)
                .is_none_or(|position| record.offset >= position.next)
            {
                record.allowed_landings += u32::from(windows > 0);
                // After a replay, an offset does not tell whether the record was saved.
                repeats += u64::from(!replays.contains_key(&record.partition));
            }
        }
        if repeats > allowed {
            self.broken(
                BoundedDuplicates,
                format!(
                    "{repeats} records were sent and not saved, and there is cause for {allowed}"
                ),
            );
        }
    }

    fn loaded(&mut self, positions: &Positions) {
        let offsets = |positions: &Positions| {
            positions
                .iter()
                .map(|(&partition, position)| (partition, position.next))
                .collect::<Vec<_>>()
        };
        self.life.is_first_start = positions.is_empty();
        let was_saved =
            self.stored.iter().chain(&self.begun).any(|saved| offsets(saved) == offsets(positions));
        if self.is_damaged {
            self.broken(
                NoTruncatedReplay,
                format!("a damaged checkpoint was read as {}", show(positions)),
            );
        } else if !was_saved && (self.stored.is_some() || !positions.is_empty()) {
            let last = self.stored.as_ref().map_or("nothing".to_owned(), show);
            self.broken(
                NoTruncatedReplay,
                format!(
                    "the relay resumed from {}, and the last completed save was {last}",
                    show(positions)
                ),
            );
        }
    }

    /// Records before the start are not owed. From `earliest`, only removed ones may be before it.
    fn start_at(&mut self, positions: &Positions, may_pass_records: bool) {
        for (&partition, position) in positions {
            for number in (0..position.next)
                .flat_map(|offset| self.ledger.at(partition, offset))
                .collect::<Vec<_>>()
            {
                let record = &mut self.ledger.records[number];
                if may_pass_records || record.is_removed {
                    (record.is_excused, record.allowed_landings) = (true, 0);
                }
            }
        }
    }

    /// A save may reach the disk at any instant after it begins, so it is judged then.
    fn saving(&mut self, positions: &Positions) {
        if std::mem::take(&mut self.life.is_first_start) {
            self.start_at(positions, self.setup.start_latest);
        }
        for (&partition, &position) in positions {
            let (guarantee, why) = match self.ledger.is_earned(partition, position) {
                Ok(()) => continue,
                Err(None) => (NoEarlyCheckpoint, "is no position that the log ever had".to_owned()),
                Err(Some(record)) if record.is_reuse || record.is_removed => (
                    NoSilentSkip,
                    format!("passes {}, which was replaced or removed, in silence", record.name()),
                ),
                Err(Some(record)) => (
                    NoEarlyCheckpoint,
                    format!("covers {}, which Kafka has not acknowledged", record.name()),
                ),
            };
            self.broken(guarantee, format!("saving p{partition}={} {why}", position.next));
        }
        self.begun.push(positions.clone());
    }

    /// The records that give cause for a loss, if there is one for each of its offsets.
    fn causes(&self, partition: u32, loss: &Loss) -> Option<Vec<usize>> {
        let has_cause = |&number: &usize| match (&self.ledger.records[number], loss.cause) {
            (record, Cause::Trimmed | Cause::Hole) => record.is_removed,
            (record, Cause::Corrupt) => record.is_corrupt,
            (record, Cause::TooLarge { .. }) => record.is_oversize,
        };
        let at = |offset| {
            Some(
                self.ledger.at(partition, offset).into_iter().filter(has_cause).collect::<Vec<_>>(),
            )
            .filter(|found| !found.is_empty())
        };
        Some(loss.offsets.clone().map(at).collect::<Option<Vec<_>>>()?.concat())
    }

    fn skips(&self, loss: &Loss) -> bool {
        if matches!(loss.cause, Cause::Trimmed | Cause::Hole) {
            self.setup.skip_gaps
        } else {
            self.setup.skip_bad_records
        }
    }

    fn skipped(&mut self, partition: u32, loss: &Loss) {
        let Some(numbers) = self.causes(partition, loss).filter(|_| self.skips(loss)) else {
            return self
                .broken(NoLoss, format!("p{partition} skipped without cause or policy: {loss}"));
        };
        for number in numbers {
            self.ledger.records[number].is_excused = true;
        }
        if matches!(loss.cause, Cause::Trimmed | Cause::Hole) {
            self.ledger.excuse_hidden(partition, loss.offsets.start);
        }
    }

    fn was_rewound(&self, partition: u32, position: u64) -> bool {
        self.ledger.cuts(partition).iter().any(|&end| end < position)
    }

    /// A replay repeats the log, and cannot name the new records that retention has taken from its start.
    fn replaying(&mut self, partition: u32, position: u64) {
        let replays =
            *self.sent.replays.entry(partition).and_modify(|count| *count += 1).or_insert(1);
        if !self.setup.replay_rewinds
            || !self.was_rewound(partition, position)
            || replays > self.ledger.cuts(partition).len()
        {
            self.broken(BoundedDuplicates, format!("p{partition} replays without cause or policy"));
        }
        for record in self.ledger.records.iter_mut().filter(|record| record.partition == partition)
        {
            record.allowed_landings += 1;
            record.is_excused |= record.is_reuse && record.is_removed && record.offset < position;
        }
    }

    fn halted(&mut self, partition: u32, halt: &Halt) {
        let (offset, has_cause) = match halt {
            Halt::Loss(loss) => {
                (loss.offsets.start, !self.skips(loss) && self.causes(partition, loss).is_some())
            }
            Halt::Rewind(Rewind { position, .. }) => {
                (*position, !self.setup.replay_rewinds && self.was_rewound(partition, *position))
            }
        };
        self.life.halts.insert(partition, offset);
        // What was sent behind a refused record is given up, and sent again by the next life.
        self.sent.windows +=
            u64::from(matches!(halt, Halt::Loss(Loss { cause: Cause::TooLarge { .. }, .. })));
        if !has_cause {
            self.broken(Progress, format!("p{partition} halted without cause: {halt}"));
        }
    }

    fn ended_life(&mut self, is_drained: bool) {
        self.sent.windows += u64::from(self.life.has_saved && !is_drained);
        self.life.has_kafka_fault = false;
        if self
            .life
            .stopping_ms
            .take()
            .is_some_and(|since_ms| self.now.1 > since_ms + SHUTDOWN_MS + SLACK_MS)
        {
            self.broken(Progress, "the relay outlasted its shutdown deadline".to_owned());
        }
    }

    fn exited(&mut self, result: &Result<(), RunError>) {
        let (is_stopping, until_caught_up) =
            (self.life.stopping_ms.is_some(), self.setup.until_caught_up);
        let has_cause = match result {
            Ok(()) if until_caught_up => {
                let is_owed = |record: &Record| {
                    record.appended_ms + PUBLISHED_MS <= self.life.booted_ms && !record.is_destroyed
                };
                self.life.halts.is_empty()
                    && self
                        .ledger
                        .records
                        .iter()
                        .all(|record| record.is_settled() || !is_owed(record))
            }
            Ok(()) => is_stopping,
            Err(RunError::Refused(_)) => self.is_damaged,
            Err(RunError::Halted) => until_caught_up && !self.life.halts.is_empty(),
            Err(RunError::Interrupted) => until_caught_up && is_stopping,
            Err(RunError::Undrained(_)) => is_stopping && self.may_stall,
        };
        if !has_cause {
            let how =
                result.as_ref().map_or_else(RunError::to_string, |()| "with success".to_owned());
            self.broken(Progress, format!("the relay exited without cause: {how}"));
        }
        self.ended_life(!matches!(result, Err(RunError::Undrained(_))));
    }

    fn ended(&mut self, unready: &[String]) {
        self.ended_life(true);
        for partition in self.ledger.partitions() {
            let stored = self
                .stored
                .as_ref()
                .and_then(|stored| stored.get(&partition))
                .copied()
                .unwrap_or(Position::bare(0));
            let halt = self.life.halts.get(&partition).copied();
            // A halted position may lie in an earlier log, and then says nothing of reused offsets.
            let is_lost = |record: &&Record| {
                record.offset < stored.next
                    && record.landings == 0
                    && !record.is_excused
                    && (halt.is_none() || !record.is_reuse)
            };
            if let Some(record) = self
                .ledger
                .current(partition)
                .iter()
                .map(|&number| &self.ledger.records[number])
                .find(is_lost)
            {
                self.broken(
                    NoLoss,
                    format!(
                        "{} never reached Kafka, and the checkpoint has passed it",
                        record.name()
                    ),
                );
            }
            if !halt.map_or(self.ledger.ends_at(partition, stored), |offset| offset == stored.next)
            {
                self.broken(
                    Progress,
                    format!(
                        "p{partition} has neither caught up nor halted, and stands at {}",
                        stored.next
                    ),
                );
            }
        }
        if let Some(reason) = unready.first() {
            self.broken(Progress, format!("the relay never became ready again: {reason}"));
        }
    }
}
