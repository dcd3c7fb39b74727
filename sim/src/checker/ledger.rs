//! Lists every record that the source ever held, and what became of each. A record's number is its
//! index in that list.
//!
//! A rewind gives a partition a new log, which shares its first part with the previous log. The
//! relay may still hold records and positions of an earlier log, so the ledger keeps all logs.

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
    pub(super) is_keyless: bool,
    pub(super) is_too_far_ahead: bool,
    /// Kafka did not keep its transaction whole, so later records may arrive before it.
    pub(super) is_torn: bool,
    /// The relay need not deliver this record: the record precedes the start, or a policy skipped
    /// it, or it came with a rewind that no fingerprint could reveal.
    pub(super) is_excused: bool,
    pub(super) landings: u32,
    /// How often the record may reach Kafka: once, unless it precedes the start, and once more for
    /// each cause of a repeat.
    pub(super) allowed_landings: u32,
    pub(super) is_acknowledged: bool,
}

impl Record {
    /// Whether a checkpoint may pass this record.
    pub(super) fn is_settled(&self) -> bool {
        self.is_acknowledged || self.is_excused
    }

    pub(super) fn name(&self) -> String {
        format!("p{} offset {}", self.partition, self.offset)
    }
}

#[derive(Clone, Default)]
struct Log {
    /// The record number at each offset, including the records that were removed.
    numbers: Vec<usize>,
    /// All records before this offset are known to be settled.
    settled: usize,
}

#[derive(Default)]
struct Partition {
    earlier: Vec<Log>,
    current: Log,
    /// The log's end offset after each rewind.
    cuts: Vec<u64>,
    /// The relay cannot notice replaced records below this offset, because a rewind happened while
    /// its imported position stood here without a fingerprint.
    blind_below: u64,
}

impl Partition {
    fn logs(&self) -> impl Iterator<Item = &Log> {
        self.earlier.iter().chain([&self.current])
    }
}

#[derive(Default)]
pub(super) struct Ledger {
    /// All records, in the order in which they were appended.
    pub(super) records: Vec<Record>,
    /// For each partition, the highest record number that has reached the destination.
    pub(super) newest: BTreeMap<u32, usize>,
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
                is_reuse: partition.earlier.iter().any(|log| index(offset) < log.numbers.len()),
                is_excused: offset < partition.blind_below,
                allowed_landings: 1,
                is_no_envelope: !payload.starts_with(b"\xB0KE"),
                is_keyless: !payload.starts_with(b"["),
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

    /// Excuses the records that a rewind put before `position`, if the last of them has been
    /// removed. No fingerprint can reveal such a rewind. `docs/guarantees.md` states this limit.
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

    /// The log's end offset after each rewind of a partition.
    pub(super) fn cuts(&self, partition: u32) -> &[u64] {
        self.partitions.get(&partition).map_or(&[], |partition| &partition.cuts)
    }

    /// The numbers of all records that have ever had this offset.
    pub(super) fn at(&self, partition: u32, offset: u64) -> Vec<usize> {
        let logs = self.partitions.get(&partition).into_iter().flat_map(Partition::logs);
        logs.filter_map(|log| log.numbers.get(index(offset)).copied()).collect()
    }

    pub(super) fn ends_at(&self, partition: u32, position: Position) -> bool {
        let numbers = self.current(partition);
        numbers.len() as u64 == position.next && fits(&self.records, numbers, position)
    }

    /// Checks that the relay may save a position: the position must match some log in which every
    /// earlier record is settled. The error holds the first unsettled record, or `None` if the
    /// position matches no log.
    pub(super) fn check_position(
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

/// Whether a position lies within a log, and its fingerprint does not contradict that log.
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
