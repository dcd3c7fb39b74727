//! Judges any program from outside, by what the source held, what the program fetched, what the destination
//! got, and how the program ended. It reads a history as that grows, so that the harness knows what to wait for.
//!
//! The facts are named as for a relay into Kafka. In the other direction the two brokers change places.
//!
//! A missing record is *lost* once a later one has arrived, and the program's fetches show that it will not come
//! back for it. Otherwise the program has only stopped, which breaks progress unless it had cause.

mod obstacle;
#[cfg(test)]
mod tests;
mod verdicts;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use booblik_relay::core::position::{Position, Positions};

use self::obstacle::{Obstacle, Routine};
use super::ledger::Ledger;
use super::outputs::Landing;
use crate::history::{Entry, Fact, Fault, Records};
use crate::plan::guarantee::Guarantee::{
    self, ExactlyOnce, NoEarlyCheckpoint, NoInvention, NoLoss, NoSilentSkip, NoTruncatedReplay,
    Order, Progress,
};

/// A record that arrives more often than this, with no fault and no restart between, will never stop arriving.
const MAX_LANDINGS: u32 = 5;

/// What the program promises, and what it is allowed.
#[derive(Clone, Copy, Debug, Default, clap::Args)]
#[expect(clippy::struct_excessive_bools, reason = "they are independent flags")]
pub struct Rules {
    /// Fail a repeat, instead of only counting it
    #[arg(long)]
    pub exactly_once: bool,
    /// Fail unless the records of each source partition first arrive in their order
    #[arg(long)]
    pub ordered: bool,
    /// Let the program exit at any fault, because something restarts it in production
    #[arg(long)]
    pub supervised: bool,
    /// Let the program skip records that cannot be carried, if one line of its output has their first and last offset
    #[arg(long)]
    pub may_skip: bool,
}

/// The first breach of a guarantee, and the partitions and offsets of all its breaches.
struct Breach {
    at_ms: u64,
    detail: String,
    places: BTreeSet<(u32, u64)>,
}

#[derive(Default)]
pub struct Outside {
    rules: Rules,
    ledger: Ledger,
    now_ms: u64,
    breaches: BTreeMap<Guarantee, Breach>,
    obstacles: BTreeMap<u32, Obstacle>,
    routine: Routine,
    is_damaged: bool,
    /// The latest fault, if nothing has arrived since.
    last_fault: Option<Fault>,
    /// The positions from which some restart has resumed, and which were therefore saved.
    resumed: BTreeMap<u32, u64>,
    /// Whether a later start has been held to those positions.
    has_resumed: bool,
    /// The lowest offset that was asked for since each partition last grew, and since the program started.
    lowest_fetch: BTreeMap<u32, u64>,
    fetched_from: BTreeMap<u32, u64>,
    /// How often each record has arrived since the program started, or since the faults ended.
    recent: BTreeMap<usize, u32>,
    is_stopping: bool,
    /// How the program has stopped by itself, and whether it had cause. A restart clears this.
    stopped: Option<(String, bool)>,
    last_line: String,
    /// The first long wait, and the records that were missing then.
    stall: Option<Breach>,
    /// How many of the source's records have arrived.
    pub arrived: u64,
    pub repeats: u64,
    /// When a record last arrived, and when one last did so for the first time since the program started.
    pub arrived_ms: u64,
    pub advanced_ms: u64,
}

impl Outside {
    pub fn new(rules: Rules) -> Self {
        Self { rules, ..Self::default() }
    }

    /// Turns what the destination holds into runs of the source's records. Any other payload keeps its place in
    /// the destination, as [`Fact::Stored`].
    pub fn identify(&self, stored: Records, known: fn(Records) -> Fact) -> Vec<Fact> {
        let mut runs: Vec<(bool, Records)> = Vec::new();
        for (at, payload) in stored.offsets().zip(stored.payloads) {
            let found = self.ledger.find(&payload).map(|number| &self.ledger.records[number]);
            let (partition, first) =
                found.map_or((stored.partition, at), |it| (it.partition, it.offset));
            match runs.last_mut() {
                Some((is_known, run))
                    if (*is_known, run.partition, run.offsets().end)
                        == (found.is_some(), partition, first) =>
                {
                    run.payloads.push(payload)
                }
                _ => runs
                    .push((found.is_some(), Records { partition, first, payloads: vec![payload] })),
            }
        }
        runs.into_iter()
            .map(|(is_known, run)| if is_known { known(run) } else { Fact::Stored(run) })
            .collect()
    }

    pub fn read(&mut self, Entry { at_ms, fact }: &Entry) {
        self.now_ms = *at_ms;
        match fact {
            Fact::Appended(records) => {
                self.ledger.append(records, *at_ms);
                self.lowest_fetch.remove(&records.partition);
            }
            Fact::Removed { partition, offsets } => {
                let first =
                    self.ledger.missing(*partition).next().map_or(offsets.end, |it| it.offset);
                self.obstruct(*partition, first..offsets.end, NoSilentSkip);
            }
            Fact::Rewound { partition, end } => {
                self.obstruct(*partition, *end..self.end(*partition), NoSilentSkip);
                self.ledger.rewind(*partition, *end, None);
                self.resumed.remove(partition);
            }
            Fact::Oversize(records) => self.obstruct(records.partition, records.offsets(), NoLoss),
            Fact::Fault(fault) => self.last_fault = Some(*fault),
            Fact::Damaged(is_damaged) => self.is_damaged = *is_damaged,
            Fact::Fetched { partition, offsets } => {
                for lowest in [&mut self.lowest_fetch, &mut self.fetched_from] {
                    let lowest = lowest.entry(*partition).or_insert(offsets.start);
                    *lowest = offsets.start.min(*lowest);
                }
            }
            Fact::Landed(records) => self.on_landed(records),
            Fact::Stored(records) => {
                let detail = "the destination has payloads there that the source never held";
                self.broken(
                    NoInvention,
                    detail,
                    records.offsets().map(|at| (records.partition, at)),
                );
            }
            Fact::TakenBack(records) => {
                for number in self.ledger.numbers(records) {
                    self.ledger.records[number].landings -= 1;
                }
            }
            Fact::Loaded(positions) => {
                self.resumed.extend(positions.iter().map(|(&partition, it)| (partition, it.next)));
            }
            Fact::SaveCompleted(positions) => {
                for (&partition, position) in positions {
                    self.on_committed(partition, position.next);
                }
            }
            Fact::Logged(line) if !line.trim().is_empty() => self.on_logged(line),
            Fact::Booted => {
                self.has_resumed |= self.has_position();
                self.obstacles.values_mut().for_each(|it| it.named_in = None);
                self.fetched_from.clear();
                (self.is_stopping, self.stopped, self.recent) = (false, None, BTreeMap::new());
                (self.arrived_ms, self.advanced_ms, self.last_line) =
                    (*at_ms, *at_ms, String::new());
            }
            Fact::Healed => self.recent.clear(),
            Fact::Stopping => self.is_stopping = true,
            Fact::Crashed(_) if self.is_stopping => {
                self.broken(Progress, "the program did not end after SIGTERM, and was killed", [])
            }
            Fact::Quit { status, is_success } if !self.is_stopping => {
                self.on_quit(status, *is_success)
            }
            Fact::Stalled { ms } => {
                let detail = format!(
                    "the program kept running, and these did not arrive in {} s{}",
                    ms / 1000,
                    self.last_words()
                );
                self.stall = self.stall.take().or(Some(Breach {
                    at_ms: *at_ms,
                    detail,
                    places: self.owed(),
                }));
            }
            _ => {}
        }
    }

    pub fn is_caught_up(&self) -> bool {
        self.ledger.partitions().into_iter().all(|at| self.ledger.missing(at).next_back().is_none())
    }

    /// Whether no partition is still on its way. One that has left records behind may yet come back for them, so
    /// it counts only if they cannot be carried, or with `trusts_holes`.
    pub fn has_settled(&self, trusts_holes: bool) -> bool {
        self.ledger.partitions().into_iter().all(|at| {
            let obstacle = self.obstacles.get(&at);
            self.ledger.missing(at).next_back().is_none()
                || obstacle.is_some_and(|it| it.named_in.is_some())
                || (self.has_gone_on(at) && (trusts_holes || obstacle.is_some()))
        })
    }

    /// Whether something has happened that no relay can be expected to get past.
    pub fn has_cause_to_stop(&self) -> bool {
        self.is_damaged || !self.obstacles.is_empty()
    }

    /// The lowest offset of each partition that has arrived since the program started.
    pub fn landed_from(&self) -> Positions {
        // The records are numbered in their order, and the last entry for a partition stays.
        let records = self.recent.keys().rev().map(|&number| &self.ledger.records[number]);
        records.map(|it| (it.partition, Position::bare(it.offset))).collect()
    }

    /// Whether some restart has shown a saved position.
    pub fn has_position(&self) -> bool {
        self.resumed.values().any(|&next| next > 0)
    }

    /// The offset of a partition's next record.
    pub fn end(&self, partition: u32) -> u64 {
        self.ledger.current(partition).len() as u64
    }

    /// The program's last line, worded to end a sentence.
    pub fn last_words(&self) -> String {
        if self.last_line.is_empty() {
            ", and it wrote nothing".to_owned()
        } else {
            format!("; it last wrote: {}", excerpt(&self.last_line))
        }
    }

    /// Whether the partition's newest record has arrived.
    fn has_gone_on(&self, partition: u32) -> bool {
        self.ledger
            .current(partition)
            .last()
            .is_some_and(|&it| self.ledger.records[it].landings > 0)
    }

    /// The missing records, except in partitions that have halted with cause.
    fn owed(&self) -> BTreeSet<(u32, u64)> {
        let has_halted = |at: &u32| self.obstacles.get(at).is_some_and(|it| it.named_in.is_some());
        let partitions = self.ledger.partitions().into_iter().filter(|at| !has_halted(at));
        partitions
            .flat_map(|at| self.ledger.missing(at))
            .map(|it| (it.partition, it.offset))
            .collect()
    }

    fn broken(
        &mut self,
        guarantee: Guarantee,
        detail: &str,
        places: impl IntoIterator<Item = (u32, u64)>,
    ) {
        let first =
            || Breach { at_ms: self.now_ms, detail: detail.to_owned(), places: BTreeSet::new() };
        self.breaches.entry(guarantee).or_insert_with(first).places.extend(places);
    }

    fn obstruct(&mut self, partition: u32, offsets: Range<u64>, guarantee: Guarantee) {
        self.obstacles
            .extend((!offsets.is_empty()).then(|| (partition, Obstacle::new(offsets, guarantee))));
    }

    fn on_landed(&mut self, records: &Records) {
        (self.arrived_ms, self.last_fault) = (self.now_ms, None);
        for (offset, payload) in records.offsets().zip(&records.payloads) {
            let (place, landing) = (
                [(records.partition, offset)],
                self.ledger.land(records.partition, offset, payload),
            );
            let (Landing::InOrder(number) | Landing::Late { number, .. } | Landing::Repeat(number)) =
                landing
            else {
                continue;
            };
            match landing {
                Landing::Repeat(_) => {
                    self.repeats += 1;
                    self.broken(ExactlyOnce, "these arrived more than once", place);
                    if self.resumed.get(&records.partition).is_some_and(|&resumed| offset < resumed)
                    {
                        self.broken(NoTruncatedReplay, "these arrived again, although an earlier start had resumed beyond them", place);
                    }
                }
                Landing::Late { .. } => {
                    self.broken(Order, "these first arrived after a later record", place)
                }
                _ => {}
            }
            self.arrived += u64::from(!matches!(landing, Landing::Repeat(_)));
            if *self.recent.entry(number).and_modify(|count| *count += 1).or_insert(1) == 1 {
                self.advanced_ms = self.now_ms;
            }
        }
    }

    fn on_committed(&mut self, partition: u32, next: u64) {
        let obstacle = self.obstacles.get(&partition).map_or(0..0, |it| it.offsets.clone());
        let early = self.ledger.missing(partition).map(|it| it.offset).take_while(|&at| at < next);
        let early: Vec<_> =
            early.filter(|at| !obstacle.contains(at)).map(|at| (partition, at)).collect();
        if !early.is_empty() {
            self.broken(
                NoEarlyCheckpoint,
                "the group's offset passed these before booblik had them",
                early,
            );
        }
    }

    fn on_logged(&mut self, line: &str) {
        line.clone_into(&mut self.last_line);
        if self.obstacles.is_empty() {
            self.routine.learn(line);
        }
        if self.routine.has(line) {
            return;
        }
        for (&partition, obstacle) in &mut self.obstacles {
            obstacle.read(line);
            if self.rules.may_skip && obstacle.is_named_whole {
                obstacle
                    .offsets
                    .clone()
                    .for_each(|at| self.ledger.mark(partition, at, |it| it.is_excused = true));
            }
        }
    }

    fn on_quit(&mut self, status: &str, is_success: bool) {
        let how = if is_success { "ended without an error" } else { "stopped with an error" };
        let how = format!("the program {how} ({status}){}", self.last_words());
        let has_cause = self.has_cause_to_stop() && !is_success;
        if !has_cause && !self.rules.supervised {
            let detail = if self.last_fault == Some(Fault::PowerCut) {
                format!(
                    "after a power cut, {how}. The cut undid what was not synced, so sync a new file before its rename"
                )
            } else {
                format!(
                    "at a fault that passes, {how}. If something restarts it in production, add --supervised"
                )
            };
            self.broken(Progress, &detail, []);
        }
        self.stopped = Some((how, has_cause));
    }
}

/// The start of a line of output.
fn excerpt(line: &str) -> String {
    const CHARS: usize = 300;
    line.trim().chars().take(CHARS).chain((line.chars().count() > CHARS).then_some('…')).collect()
}
