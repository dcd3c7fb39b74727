//! Puts Kafka's records, which come one at a time, into batches.
//!
//! A batch's offsets are consecutive. So each offset that Kafka does not serve, because of
//! compaction, an aborted transaction or a transaction's marker, ends one.

use std::collections::BTreeMap;

use crate::core::{Batch, RECORD_OVERHEAD_BYTES, Slot};

/// The records of one batch that is still growing.
#[derive(Debug, Default)]
struct Run {
    first: u64,
    buffer: Vec<u8>,
    slots: Vec<Slot>,
}

#[derive(Debug, Default)]
pub struct BatchBuilder {
    runs: BTreeMap<u32, Vec<Run>>,
    bytes: usize,
}

impl BatchBuilder {
    /// Adds the record that `write` appends. `crc` is its
    /// [`checksum`](crate::format::commit_metadata::checksum).
    pub fn push(
        &mut self,
        partition: u32,
        offset: u64,
        crc: u32,
        write: impl FnOnce(&mut Vec<u8>),
    ) {
        let runs = self.runs.entry(partition).or_default();
        if runs.last().is_none_or(|run| run.first + run.slots.len() as u64 != offset) {
            runs.push(Run { first: offset, ..Run::default() });
        }
        let Some(Run { buffer, slots, .. }) = runs.last_mut() else { return };
        let before = buffer.len();
        write(buffer);
        let [start, end] = [before, buffer.len()].map(|it| u32::try_from(it).unwrap_or(u32::MAX));
        slots.push(Slot { start, size: end - start, crc });
        self.bytes += buffer.len() - before + RECORD_OVERHEAD_BYTES;
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Each partition's batches, in order.
    pub fn batches(self) -> Vec<(u32, Batch)> {
        // Spare capacity would be memory that the window does not count.
        let batch =
            |run: Run| Batch::new(run.first, run.buffer.into_boxed_slice().into(), run.slots);
        let of_partition = |(partition, runs): (u32, Vec<_>)| {
            runs.into_iter().filter_map(move |run| Some((partition, batch(run)?)))
        };
        self.runs.into_iter().flat_map(of_partition).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_offset_ends_a_batch_and_another_partition_does_not() {
        let mut builder = BatchBuilder::default();
        for (partition, offset, record) in [(1, 5, "a"), (0, 6, ""), (1, 6, "bb"), (1, 8, "c")] {
            builder.push(partition, offset, 0, |out| out.extend(record.as_bytes()));
        }
        assert_eq!(builder.bytes(), 36);
        let batches = builder.batches();
        let found: Vec<_> =
            batches.iter().map(|(at, it)| (*at, it.end().next, it.records().collect())).collect();
        let expected: [(_, _, Vec<(_, &[u8])>); 3] =
            [(0, 7, vec![(6, b"")]), (1, 7, vec![(5, b"a"), (6, b"bb")]), (1, 9, vec![(8, b"c")])];
        assert_eq!(found, expected);
    }
}
