//! What the source and the destination alone show: whether a record is invented, repeated, late or missing.
//!
//! The simulator, the tests on real Kafka and `crash-test` all get these answers from here. They differ in
//! what else they know, and therefore in what they excuse.

use super::ledger::{Ledger, Record};

/// What one arrival in the destination is. Each number is that of a record in the ledger.
pub(super) enum Landing {
    /// The source never held this payload at this place.
    Invented,
    InOrder(usize),
    /// The record arrives for the first time, and after a later record of its partition.
    Late {
        number: usize,
        after: usize,
    },
    Repeat(usize),
}

impl Ledger {
    /// Counts the arrival of a payload that should be the source's record at this place.
    pub(super) fn land(&mut self, partition: u32, offset: u64, payload: &[u8]) -> Landing {
        let is_there = |&number: &usize| {
            (self.records[number].partition, self.records[number].offset) == (partition, offset)
        };
        let Some(number) = self.find(payload).filter(is_there) else { return Landing::Invented };
        let (record, newest) =
            (&mut self.records[number], self.newest.entry(partition).or_default());
        record.landings += 1;
        *newest = number.max(*newest);
        if record.landings > 1 {
            Landing::Repeat(number)
        } else if *newest > number && !record.is_excused && !record.is_destroyed && !record.is_torn
        {
            Landing::Late { number, after: *newest }
        } else {
            Landing::InOrder(number)
        }
    }

    /// The records of a partition's current log that have not arrived, and that nothing excuses.
    pub(super) fn missing(&self, partition: u32) -> impl DoubleEndedIterator<Item = &Record> {
        let records = self.current(partition).iter().map(|&number| &self.records[number]);
        records.filter(|record| record.landings == 0 && !record.is_excused)
    }
}
