//! Judges a history from Kafka to booblik, by what Kafka held, what booblik wrote and what the
//! group committed. A relay's word counts only for what it skipped, and why it halted or ended.

mod arrivals;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::ops::Range;

use booblik_relay::decide::event::{Cause, Halt, Loss, Release};
use booblik_relay::pipeline::RunError;

use self::arrivals::Arrival;
use super::endings::SLACK_MS;
use super::{Judge, Verdict};
use crate::guarantee::Guarantee::{
    BoundedDuplicates, NoEarlyCheckpoint, NoLoss, NoSilentSkip, NoTruncatedReplay, Progress,
};
use crate::history::{Fact, Fault};
use crate::plan::{Action, Setup, ToBooblik};
use crate::process::SHUTDOWN_MS;

/// A Kafka partition and an offset in it.
type Place = (u32, u64);

struct Record {
    key: Option<Vec<u8>>,
    bytes: usize,
    /// The place in the history at which it was produced.
    entry: usize,
    /// The relay does not owe it: it precedes the start, or a policy skipped it.
    is_excused: bool,
    /// booblik has had it, if only until a power cut.
    was_written: bool,
}

#[derive(Default)]
struct Partition {
    records: BTreeMap<u64, Record>,
    log: Range<u64>,
    committed: Option<u64>,
    /// All records before this offset are known to be written or excused.
    earned: u64,
    /// An inherited offset that lay beyond the log.
    beyond: Option<u64>,
    may_go_back: bool,
    halt: Option<u64>,
}

#[derive(Default)]
struct Life {
    booted_entry: usize,
    stopping_ms: Option<u64>,
    has_halted: bool,
}

#[derive(Default)]
pub(super) struct Checker {
    setup: Setup,
    to_booblik: ToBooblik,
    verdict: Verdict,
    partitions: BTreeMap<u32, Partition>,
    by_payload: BTreeMap<Vec<u8>, Place>,
    booblik_partitions: u32,
    arrivals: Vec<Arrival>,
    lives: BTreeMap<u8, Life>,
    shares: BTreeMap<u8, Vec<u32>>,
    first_commit_entry: Option<usize>,
    /// How many windows there is cause to repeat.
    windows: u64,
    /// Something has happened that can keep a relay from draining.
    may_stall: bool,
}

impl Judge for Checker {
    fn verdict(&mut self) -> &mut Verdict {
        &mut self.verdict
    }

    fn read(&mut self, fact: &Fact) {
        let ((fact, relay), (entry, now_ms)) = (fact.bare(), self.verdict.now);
        match fact {
            Fact::Produced { partition, messages, end } => {
                let log = self.partitions.entry(*partition).or_default();
                log.log.end = *end;
                for message in messages {
                    let (key, payload) =
                        (message.key.clone(), message.payload(self.to_booblik.envelope));
                    let is_excused = log.beyond.is_some_and(|beyond| message.offset < beyond);
                    let record =
                        Record { key, bytes: payload.len(), entry, is_excused, was_written: false };
                    log.records.insert(message.offset, record);
                    self.by_payload.insert(payload, (*partition, message.offset));
                }
            }
            Fact::Expired { partition, start } => self.partition(*partition).log.start = *start,
            Fact::Inherited(positions) => {
                for (&partition, position) in positions {
                    let partition = self.partition(partition);
                    partition.beyond = Some(position.next).filter(|&next| next > partition.log.end);
                    partition.committed = Some(position.next);
                    partition.excuse(0..position.next, |_| true);
                }
            }
            Fact::Listed(count) => self.booblik_partitions = *count,
            Fact::Stored(records) => self.stored(records),
            Fact::Rewound { partition, end } => self.lost_tail(*partition, *end),
            // Its fault is recorded only when it ends, which may be after a stop has given up.
            Fact::Step(Action::Delay { ms: 1000.. }) => self.may_stall = true,
            Fact::Assigned(shares) => self.shares.clone_from(shares),
            Fact::Committed { relay, offsets } => offsets
                .iter()
                .for_each(|(&partition, &next)| self.committed(*relay, partition, next)),
            Fact::Skipped { partition, loss }
                if self.has_cause(*partition, loss) && self.skips(loss) =>
            {
                self.partition(*partition).excuse(loss.offsets.clone(), |_| true)
            }
            Fact::Skipped { partition, loss } => {
                self.broken(NoLoss, format!("p{partition} skipped without cause or policy: {loss}"))
            }
            Fact::Replaying { partition, position } => {
                if !self.setup.replay_rewinds
                    || self.partition(*partition).beyond != Some(*position)
                {
                    self.broken(
                        BoundedDuplicates,
                        format!("p{partition} replays without cause or policy"),
                    );
                }
                self.partition(*partition).may_go_back = true;
            }
            Fact::Halted { partition, halt } => self.halted(relay, *partition, halt),
            Fact::Booted => {
                *self.lives.entry(relay).or_default() =
                    Life { booted_entry: entry, ..Life::default() };
            }
            Fact::Stopping => self.lives.entry(relay).or_default().stopping_ms = Some(now_ms),
            Fact::Crashed(_) => self.windows += 1,
            Fact::Released(release) => {
                self.windows += u64::from(*release != Release::Drained && self.may_stall)
            }
            Fact::Exited(result) => self.exited(relay, result),
            Fact::Fault(fault) => self.fault(*fault),
            Fact::Panicked(message) => self.broken(Progress, format!("a task panicked: {message}")),
            Fact::Ended { unready } => self.ended(unready),
            _ => {}
        }
    }
}

impl Partition {
    fn excuse(&mut self, offsets: Range<u64>, is_so: impl Fn(&Record) -> bool) {
        self.records.range_mut(offsets).for_each(|(_, record)| record.is_excused |= is_so(record));
    }

    fn first_owed(&self, offsets: Range<u64>) -> Option<(u64, &Record)> {
        let mut records = self.records.range(offsets.start.min(offsets.end)..offsets.end);
        records.find(|(_, it)| !it.was_written && !it.is_excused).map(|(&offset, it)| (offset, it))
    }
}

impl Checker {
    pub(super) fn new(setup: &Setup, to_booblik: ToBooblik) -> Self {
        Self { setup: setup.clone(), to_booblik, ..Self::default() }
    }

    fn partition(&mut self, partition: u32) -> &mut Partition {
        self.partitions.entry(partition).or_default()
    }

    fn fault(&mut self, fault: Fault) {
        use Fault::{BooblikRestart, Delay, Reset, Silence, SlowDisk};
        self.windows += match fault {
            Reset | Silence => 1,
            BooblikRestart | Delay | SlowDisk => self.lives.len() as u64,
            _ => 0,
        };
        self.may_stall |= matches!(
            fault,
            BooblikRestart
                | Delay
                | Reset
                | Silence
                | SlowDisk
                | Fault::RefusedConnect
                | Fault::PartitionUnavailable
                | Fault::DiskFull
                | Fault::DiskIoError
                | Fault::Outage
                | Fault::SessionExpired
                | Fault::LostCommit
                | Fault::LostCommitReply
                | Fault::SlowCommit
        );
    }

    fn committed(&mut self, relay: Option<u8>, number: u32, next: u64) {
        let owns = |relay| self.shares.get(&relay).is_some_and(|share| share.contains(&number));
        if let Some(relay) = relay.filter(|&relay| !owns(relay)) {
            self.broken(
                NoTruncatedReplay,
                format!("#{relay} moved p{number}, which is not its own"),
            );
        }
        let first_entry = *self.first_commit_entry.get_or_insert(self.verdict.now.0);
        let start_latest = self.setup.start_latest && self.setup.imported.is_none();
        let partition = self.partition(number);
        match partition.committed.replace(next) {
            None => {
                partition.excuse(0..next.min(partition.log.start), |_| true);
                partition.excuse(0..next, |record| start_latest && record.entry < first_entry);
            }
            Some(was) if next < was && partition.may_go_back => {
                (partition.may_go_back, partition.beyond, partition.earned) = (false, None, 0);
                let owed = partition.log.start.max(next)..;
                partition.records.range_mut(owed).for_each(|(_, it)| it.is_excused = false);
            }
            Some(was) if next < was => {
                return self.broken(
                    NoTruncatedReplay,
                    format!("p{number} went back from {was} to {next}"),
                );
            }
            Some(_) => {}
        }
        let (guarantee, why) = match partition.first_owed(partition.earned..next) {
            None if next <= partition.log.end.max(partition.beyond.unwrap_or(0)) => {
                return partition.earned = next;
            }
            None => (NoEarlyCheckpoint, "lies beyond the log".to_owned()),
            Some((offset, _)) if offset < partition.log.start => {
                (NoSilentSkip, format!("passes offset {offset}, which has expired, in silence"))
            }
            Some((offset, _)) => (
                NoEarlyCheckpoint,
                format!("covers offset {offset}, which booblik has not written"),
            ),
        };
        self.broken(guarantee, format!("committing p{number}={next} {why}"));
    }

    fn skips(&self, loss: &Loss) -> bool {
        if loss.cause == Cause::Expired {
            self.setup.skip_gaps
        } else {
            self.setup.skip_bad_records
        }
    }

    fn has_cause(&self, partition: u32, loss: &Loss) -> bool {
        let Some(partition) = self.partitions.get(&partition) else { return false };
        let all = |is_bad: &dyn Fn(usize) -> bool| {
            loss.offsets
                .clone()
                .all(|at| partition.records.get(&at).is_some_and(|it| is_bad(it.bytes)))
        };
        match loss.cause {
            Cause::Expired => loss.offsets.end <= partition.log.start,
            Cause::NoValue => all(&|bytes| bytes == 0),
            Cause::Oversize { .. } => all(&|bytes| bytes + 8 > self.setup.segment_bytes.into()),
            _ => false,
        }
    }

    fn halted(&mut self, relay: u8, partition: u32, halt: &Halt) {
        let (offset, has_cause) = match halt {
            Halt::Loss(loss) => {
                (loss.offsets.start, self.has_cause(partition, loss) && !self.skips(loss))
            }
            Halt::Rewind(it) => (
                it.position,
                !self.setup.replay_rewinds && self.partition(partition).beyond == Some(it.position),
            ),
        };
        self.partition(partition).halt = Some(offset);
        self.lives.entry(relay).or_default().has_halted = true;
        if !has_cause {
            self.broken(Progress, format!("p{partition} halted without cause: {halt}"));
        }
    }

    fn exited(&mut self, relay: u8, result: &Result<(), RunError>) {
        let Life { booted_entry, stopping_ms, has_halted } = *self.lives.entry(relay).or_default();
        let (is_stopping, until_caught_up) = (stopping_ms.is_some(), self.setup.until_caught_up);
        let is_behind = |number: &u32| {
            let owed =
                self.partitions.get(number).and_then(|it| it.first_owed(it.earned..u64::MAX));
            owed.is_some_and(|(_, record)| record.entry < booted_entry)
        };
        let has_cause = match result {
            // It has left the group by now. With company, the shares may have changed since.
            Ok(()) if until_caught_up => {
                self.lives.len() > 1 || !self.shares.values().flatten().any(is_behind)
            }
            Ok(()) => is_stopping,
            Err(RunError::Refused(_) | RunError::Unfinished) => false,
            Err(RunError::Halted) => until_caught_up && has_halted,
            Err(RunError::Interrupted) => until_caught_up && is_stopping,
            Err(RunError::Undrained(_)) => is_stopping && self.may_stall,
        };
        self.windows += u64::from(matches!(result, Err(RunError::Undrained(_))));
        if !has_cause {
            self.broken(Progress, format!("#{relay} exited without cause: {result:?}"));
        }
        if stopping_ms
            .is_some_and(|since_ms| self.verdict.now.1 > since_ms + SHUTDOWN_MS + SLACK_MS)
        {
            self.broken(Progress, format!("#{relay} outlasted its shutdown deadline"));
        }
    }

    fn ended(&mut self, unready: &[String]) {
        self.judge_arrivals();
        let stuck = self.partitions.iter().find(|(_, it)| {
            let has_reached = |halt| {
                it.committed.is_some_and(|next| {
                    next <= halt && it.records.range(next..halt).next().is_none()
                })
            };
            it.committed != Some(it.log.end) && !it.halt.is_some_and(has_reached)
        });
        if let Some((number, Partition { committed, .. })) = stuck {
            self.broken(
                Progress,
                format!("p{number} has neither caught up nor halted, and stands at {committed:?}"),
            );
        }
        if let Some(reason) = unready.first() {
            self.broken(Progress, format!("a relay never became ready again: {reason}"));
        }
    }
}
