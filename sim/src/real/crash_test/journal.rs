//! Keeps a scenario's history, and has the checker read it as it grows.

use std::collections::{BTreeMap, VecDeque};

use booblik_relay::core::position::{Position, Positions};
use tokio::time::Instant;

use crate::checker::outside::{Outside, Rules};
use crate::history::{Entry, Fact, Fault};

/// The history keeps this many of the last bytes of the program's output. The checker reads all of it.
const MAX_OUTPUT_BYTES: usize = 256 << 10;

/// What a record or a line costs in memory, besides its bytes.
const OVERHEAD_BYTES: usize = 64;
/// A fault that strikes again within this time is not recorded again.
const SAME_FAULT_MS: u64 = 1000;

pub(super) struct Journal {
    pub(super) checker: Outside,
    began: Instant,
    entries: Vec<Entry>,
    /// Each line, with the number of entries that came before it.
    output: VecDeque<(usize, u64, String)>,
    output_bytes: usize,
    last_fault: Option<(Fault, u64)>,
    /// How much has arrived in the destination.
    pub(super) written_bytes: usize,

    pub(super) committed: Positions,
    /// How many faults the brokers have reported.
    pub(super) struck: usize,
}

impl Journal {
    pub(super) fn new(rules: Rules) -> Self {
        Self {
            checker: Outside::new(rules),
            began: Instant::now(),
            entries: Vec::new(),
            output: VecDeque::new(),
            output_bytes: 0,
            written_bytes: 0,
            last_fault: None,
            committed: BTreeMap::new(),
            struck: 0,
        }
    }

    pub(super) fn now_ms(&self) -> u64 {
        self.began.elapsed().as_millis().try_into().unwrap_or(u64::MAX)
    }

    /// Records what a broker has reported. A broker knows a written record only by its place in the destination.
    pub(super) fn observe(&mut self, fact: Fact) {
        match fact {
            Fact::Stored(records) => {
                self.written_bytes +=
                    records.payloads.iter().map(|it| it.len() + OVERHEAD_BYTES).sum::<usize>();
                self.checker
                    .identify(records, Fact::Landed)
                    .into_iter()
                    .for_each(|it| self.record(it));
            }
            Fact::TakenBack(records) => self
                .checker
                .identify(records, Fact::TakenBack)
                .into_iter()
                .for_each(|it| self.record(it)),
            // An idle program makes many fetches that get nothing, and they would crowd the history.
            Fact::Fetched { ref offsets, .. } if offsets.is_empty() => {
                self.checker.read(&Entry { at_ms: self.now_ms(), fact })
            }
            Fact::Committed { offsets, .. } => {
                let before = self.committed.clone();
                self.committed
                    .extend(offsets.into_iter().map(|(at, next)| (at, Position::bare(next))));
                if self.committed != before {
                    self.record(Fact::SaveCompleted(self.committed.clone()));
                }
            }
            Fact::Fault(fault) => {
                self.struck += 1;
                if self.last_fault.is_none_or(|(last, at_ms)| {
                    last != fault || at_ms + SAME_FAULT_MS < self.now_ms()
                }) {
                    self.last_fault = Some((fault, self.now_ms()));
                    self.record(fact);
                }
            }
            fact => self.record(fact),
        }
    }

    pub(super) fn record(&mut self, fact: Fact) {
        let entry = Entry { at_ms: self.now_ms(), fact };
        self.checker.read(&entry);
        let Fact::Logged(line) = entry.fact else { return self.entries.push(entry) };
        self.output_bytes += line.len() + OVERHEAD_BYTES;
        self.output.push_back((self.entries.len(), entry.at_ms, line));
        while self.output_bytes > MAX_OUTPUT_BYTES
            && let Some((.., oldest)) = self.output.pop_front()
        {
            self.output_bytes -= oldest.len() + OVERHEAD_BYTES;
        }
    }

    /// Returns the checker, and the history with the kept output in its place.
    pub(super) fn close(self) -> (Outside, Vec<Entry>) {
        let lines = self
            .output
            .into_iter()
            .map(|(index, at_ms, line)| (index, Entry { at_ms, fact: Fact::Logged(line) }));
        let mut all: Vec<_> = lines.chain(self.entries.into_iter().enumerate()).collect();
        all.sort_by_key(|(index, _)| *index);
        (self.checker, all.into_iter().map(|(_, entry)| entry).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_last_of_the_output_is_kept_and_in_its_place() {
        let (mut journal, line) =
            (Journal::new(Rules::default()), |number| Fact::Logged(format!("{number:960}")));
        (0..1000).for_each(|number| journal.record(line(number)));
        journal.record(Fact::Booted);
        journal.record(line(1000));
        let facts: Vec<_> = journal.close().1.into_iter().map(|entry| entry.fact).collect();
        assert!(facts.into_iter().eq((745..1000).map(line).chain([Fact::Booted, line(1000)])));
    }
}
