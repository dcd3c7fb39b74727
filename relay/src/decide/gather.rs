//! Puts Kafka's records, which come one at a time, into batches.
//!
//! A batch's offsets are consecutive. So each offset that Kafka does not serve, because of
//! compaction, an aborted transaction or a transaction's marker, ends one.

use std::collections::BTreeMap;

use super::batch::{Batch, Fingerprint, HEADER_BYTES, Position};

#[derive(Debug)]
struct Run {
    first: u64,
    end: Position,
    frames: Vec<u8>,
}

#[derive(Debug, Default)]
pub struct Gather {
    runs: BTreeMap<u32, Vec<Run>>,
    bytes: usize,
}

impl Gather {
    /// Adds the record that `write` appends. `crc` is its [`checksum`](super::bookmark::checksum).
    pub fn push(
        &mut self,
        partition: u32,
        offset: u64,
        crc: u32,
        write: impl FnOnce(&mut Vec<u8>),
    ) {
        let runs = self.runs.entry(partition).or_default();
        if runs.last().is_none_or(|run| run.end.next != offset) {
            runs.push(Run { first: offset, end: Position::bare(offset), frames: Vec::new() });
        }
        let Some(Run { end, frames, .. }) = runs.last_mut() else { return };
        let start = frames.len();
        frames.extend([0; HEADER_BYTES]);
        write(frames);
        let size = u32::try_from(frames.len() - start - HEADER_BYTES).unwrap_or(u32::MAX);
        frames[start..][..HEADER_BYTES]
            .copy_from_slice([size.to_be_bytes(), crc.to_be_bytes()].as_flattened());
        *end = Position { next: offset + 1, before: Fingerprint::Record { size, crc } };
        self.bytes += frames.len() - start;
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Each partition's batches, in order.
    pub fn batches(self) -> Vec<(u32, Batch)> {
        // Spare capacity would be memory that the window does not count.
        let batch = |run: Run| Batch::of(run.first, run.end, run.frames.into_boxed_slice().into());
        let of_partition = |(partition, runs): (u32, Vec<_>)| {
            runs.into_iter().map(move |run| (partition, batch(run)))
        };
        self.runs.into_iter().flat_map(of_partition).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_offset_ends_a_batch_and_another_partition_does_not() {
        let mut gather = Gather::default();
        for (partition, offset, record) in [(1, 5, "a"), (0, 6, ""), (1, 6, "bb"), (1, 8, "c")] {
            gather.push(partition, offset, 0, |out| out.extend(record.as_bytes()));
        }
        assert_eq!(gather.bytes(), 36);
        let batches = gather.batches();
        let found: Vec<_> =
            batches.iter().map(|(at, it)| (*at, it.end().next, it.records().collect())).collect();
        let expected: [(_, _, Vec<(_, &[u8])>); 3] =
            [(0, 7, vec![(6, b"")]), (1, 7, vec![(5, b"a"), (6, b"bb")]), (1, 9, vec![(8, b"c")])];
        assert_eq!(found, expected);
    }
}
