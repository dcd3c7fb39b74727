//! Every record that booblik ever held, and what became of it.
//!
//! A rewind gives a partition a new log that shares its first part with the one before. The relay
//! may still hold records and positions of an earlier log, so all of them are kept.

use std::collections::BTreeMap;

use booblik_relay::core::position::{Fingerprint, Position};

use crate::history::Records;
use crate::history::message::has_refused_timestamp;

#[derive(Default)]
#[expect(clippy::struct_excessive_bools, reason = "independent facts, each set once")]
pub(super) struct Record {
    pub(super) partition: u32,
    pub(super) offset: u64,
    pub(super) appended_ms: u64,
    fingerprint: (usize, u32),
    /// Its offset once belonged to another record.
    pub(super) is_reuse: bool,
    pub(super) is_destroyed: bool,
    pub(super) is_removed: bool,
    pub(super) is_corrupt: bool,
    pub(super) is_oversize: bool,
    pub(super) is_no_envelope: bool,
    pub(super) is_too_far_ahead: bool,
    /// Kafka did not keep its transaction whole, so later records may arrive before it.
    pub(super) is_torn: bool,
    /// The relay does not owe it: it precedes the start, a policy skipped it, or no fingerprint could show it.
    pub(super) is_excused: bool,
    pub(super) landings: u32,
    /// How often it may land: once, unless it precedes the start, and once more for each cause.
    pub(super) allowed_landings: u32,
    pub(super) is_acknowledged: bool,
}

impl Record {
    pub(super) fn is_settled(&self) -> bool {
        self.is_acknowledged || self.is_excused
    }

    pub(super) fn name(&self) -> String {
        format!("p{} offset {}", self.partition, self.offset)
    }
}

#[derive(Clone, Default)]
struct Log {
    /// Record numbers by offset, removed ones included.
    numbers: Vec<usize>,
    /// All records before this offset are known to be settled.
    settled: usize,
}

#[derive(Default)]
struct Partition {
    earlier: Vec<Log>,
    current: Log,
    /// The end that each rewind left.
    cuts: Vec<u64>,
    /// A rewind took place while the position, imported at this offset, had no fingerprint yet.
    blind_below: u64,
}

impl Partition {
    fn logs(&self) -> impl Iterator<Item = &Log> {
        self.earlier.iter().chain([&self.current])
    }

    /// No position in an earlier log lies beyond this.
    fn reach(&self) -> u64 {
        self.earlier.iter().map(|log| log.numbers.len() as u64).max().unwrap_or(0)
    }
}

#[derive(Default)]
pub(super) struct Ledger {
    /// In the order they were appended.
    pub(super) records: Vec<Record>,
    by_payload: BTreeMap<Vec<u8>, usize>,
    partitions: BTreeMap<u32, Partition>,
}

fn index(offset: u64) -> usize {
    usize::try_from(offset).unwrap_or(usize::MAX)
}

impl Ledger {
    pub(super) fn append(&mut self, records: &Records, at_ms: u64) {
        let partition = self.partitions.entry(records.partition).or_default();
        for (offset, payload) in records.offsets().zip(&records.payloads) {
            partition.current.numbers.push(self.records.len());
            self.by_payload.insert(payload.clone(), self.records.len());
            self.records.push(Record {
                partition: records.partition,
                offset,
                appended_ms: at_ms,
                fingerprint: (payload.len(), crc32c::crc32c(payload)),
                is_reuse: offset < partition.reach(),
                is_excused: offset < partition.blind_below,
                allowed_landings: 1,
                is_no_envelope: !payload.starts_with(b"\xB0KE"),
                is_too_far_ahead: has_refused_timestamp(payload),
                ..Record::default()
            });
        }
    }

    pub(super) fn mark(&mut self, partition: u32, offset: u64, mark: fn(&mut Record)) {
        if let Some(&number) = self.current(partition).get(index(offset)) {
            mark(&mut self.records[number]);
        }
    }

    /// Where the new record before a position has been removed, no fingerprint can give the rewind
    /// away, so the new records before that position are not owed. The docs state this limit.
    pub(super) fn excuse_hidden(&mut self, partition: u32, position: u64) {
        for log in self.partitions.get(&partition).into_iter().flat_map(Partition::logs) {
            if let Some(before @ [.., last]) = log.numbers.get(..index(position))
                && self.records[*last].is_removed
            {
                for &number in before {
                    self.records[number].is_excused |= self.records[number].is_reuse;
                }
            }
        }
    }

    pub(super) fn rewind(&mut self, partition: u32, end: u64, imported: Option<u64>) {
        let partition = self.partitions.entry(partition).or_default();
        partition.earlier.push(partition.current.clone());
        partition.cuts.push(end);
        let Log { numbers, settled } = &mut partition.current;
        for number in numbers.split_off(index(end).min(numbers.len())) {
            self.records[number].is_destroyed = true;
        }
        *settled = numbers.len().min(*settled);
        partition.blind_below = partition.blind_below.max(imported.unwrap_or(0));
    }

    pub(super) fn find(&self, payload: &[u8]) -> Option<usize> {
        self.by_payload.get(payload).copied()
    }

    /// The numbers of those records that booblik has held.
    pub(super) fn numbers(&self, records: &Records) -> Vec<usize> {
        records.payloads.iter().filter_map(|payload| self.find(payload)).collect()
    }

    pub(super) fn partitions(&self) -> Vec<u32> {
        self.partitions.keys().copied().collect()
    }

    pub(super) fn current(&self, partition: u32) -> &[usize] {
        self.partitions.get(&partition).map_or(&[], |partition| &partition.current.numbers)
    }

    /// The end that each rewind of a partition left.
    pub(super) fn cuts(&self, partition: u32) -> &[u64] {
        self.partitions.get(&partition).map_or(&[], |partition| &partition.cuts)
    }

    /// The records that have ever had an offset.
    pub(super) fn at(&self, partition: u32, offset: u64) -> Vec<usize> {
        let logs = self.partitions.get(&partition).into_iter().flat_map(Partition::logs);
        logs.filter_map(|log| log.numbers.get(index(offset)).copied()).collect()
    }

    pub(super) fn ends_at(&self, partition: u32, position: Position) -> bool {
        let numbers = self.current(partition);
        numbers.len() as u64 == position.next && fits(&self.records, numbers, position)
    }

    /// A position is earned if some log that it fits has only settled records before it. If not,
    /// this gives the record that stands in the way, where there is such a log at all.
    pub(super) fn is_earned(
        &mut self,
        partition: u32,
        position: Position,
    ) -> Result<(), Option<&Record>> {
        let (partition, mut obstacle) = (self.partitions.entry(partition).or_default(), None);
        for Log { numbers, settled } in partition.earlier.iter_mut().chain([&mut partition.current])
        {
            if fits(&self.records, numbers, position) {
                *settled += numbers[*settled..]
                    .iter()
                    .take_while(|&&number| self.records[number].is_settled())
                    .count();
                if *settled >= index(position.next) {
                    return Ok(());
                }
                obstacle = Some(&self.records[numbers[*settled]]);
            }
        }
        Err(obstacle)
    }
}

fn fits(records: &[Record], log: &[usize], position: Position) -> bool {
    match (log.get(..index(position.next)), position.before) {
        (Some([.., last]), Fingerprint::Record { size, crc }) => {
            records[*last].fingerprint == (size as usize, crc)
        }
        (before, fingerprint) => {
            before.is_some() && !matches!(fingerprint, Fingerprint::Record { .. })
        }
    }
}
