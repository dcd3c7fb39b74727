//! Runs of records, kept as booblik frames them, and the positions between them.
//!
//! A [`Batch`] is never empty, and holds only whole records whose checksums were verified.
//! Splitting one shares the fetch buffer; nothing is copied or allocated per record.

use bytes::{Buf, Bytes};
use serde::{Deserialize, Serialize};

/// A stored record is its size, its CRC-32C and its payload.
pub const HEADER_BYTES: usize = 8;
/// No record is larger than the request that wrote it.
pub const MAX_RECORD_BYTES: usize = 8 << 20;
/// Offsets are signed on the wire.
pub const MAX_OFFSET: u64 = i64::MAX.unsigned_abs();

/// What lies just before a position. Reading it again shows whether the log is still the same one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fingerprint {
    /// Nobody has looked: the position was imported.
    Unknown,
    /// No record: the start of the log, or the end of a hole.
    Absent,
    Record {
        size: u32,
        crc: u32,
    },
}

impl Fingerprint {
    /// The fingerprint of the record that `frames` starts with, if its header is whole.
    pub fn of(frames: &[u8]) -> Option<Self> {
        header(frames).map(|(size, crc)| Self::Record { size, crc })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position {
    pub next: u64,
    pub before: Fingerprint,
}

impl Position {
    /// A position with no record before it.
    pub fn bare(next: u64) -> Self {
        Self { next, before: Fingerprint::Absent }
    }
}

/// What follows the good records of a reply.
#[derive(Debug, PartialEq, Eq)]
pub enum Tail {
    Nothing,
    /// The reply ends inside a record, which takes at least this many bytes with its header.
    Cut {
        needs_bytes: usize,
    },
    /// A whole record whose payload does not match its checksum.
    BadChecksum(Fingerprint),
    /// A record whose checksum shows that it has only this many bytes, and not what its header says.
    WrongSize {
        size: usize,
    },
    /// A header that no record can have.
    Impossible,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Batch {
    first: u64,
    end: Position,
    frames: Bytes,
}

impl Batch {
    /// Takes the good records from the front of a reply to a fetch at `first`.
    pub fn parse(first: u64, frames: &Bytes) -> (Option<Self>, Tail) {
        let (mut end, mut rest) = (Position::bare(first), &frames[..]);
        let tail = loop {
            if rest.is_empty() {
                break Tail::Nothing;
            }
            let Some((size, crc)) = header(rest) else {
                break Tail::Cut { needs_bytes: HEADER_BYTES + 1 };
            };
            if !(1..=MAX_RECORD_BYTES).contains(&(size as usize)) || end.next >= MAX_OFFSET {
                break Tail::Impossible;
            }
            let Some((payload, after)) = split_record(rest) else {
                break Tail::Cut { needs_bytes: HEADER_BYTES + size as usize };
            };
            let before = Fingerprint::Record { size, crc };
            if crc32c::crc32c(payload) != crc {
                let mut sum = 0;
                let matches = |byte: &u8| {
                    sum = crc32c::crc32c_append(sum, &[*byte]);
                    sum == crc
                };
                let last = payload.iter().position(matches);
                break last
                    .map_or(Tail::BadChecksum(before), |last| Tail::WrongSize { size: last + 1 });
            }
            (end, rest) = (Position { next: end.next + 1, before }, after);
        };
        let frames = frames.slice(..frames.len() - rest.len());
        ((!frames.is_empty()).then_some(Self { first, end, frames }), tail)
    }

    /// `frames` holds one record for each offset from `first` up to `end`.
    pub(super) fn of(first: u64, end: Position, frames: Bytes) -> Self {
        Self { first, end, frames }
    }

    pub fn first(&self) -> u64 {
        self.first
    }

    /// The position after the last record.
    pub fn end(&self) -> Position {
        self.end
    }

    pub fn count(&self) -> u64 {
        self.end.next - self.first
    }

    /// With the records' headers.
    pub fn bytes(&self) -> usize {
        self.frames.len()
    }

    pub fn payload_bytes(&self) -> u64 {
        self.bytes() as u64 - HEADER_BYTES as u64 * self.count()
    }

    /// Each record's offset and payload.
    pub fn records(&self) -> impl Iterator<Item = (u64, &[u8])> {
        let mut rest = &self.frames[..];
        (self.first..).map_while(move |offset| {
            let (payload, after) = split_record(rest)?;
            rest = after;
            Some((offset, payload))
        })
    }

    /// How many of its first records have payloads that together fit into `bytes`.
    pub fn fitting(&self, mut bytes: u64) -> u64 {
        if self.payload_bytes() <= bytes {
            return self.count();
        }
        let fit = |(_, record): (u64, &[u8])| {
            bytes.checked_sub(record.len() as u64).map(|left| bytes = left)
        };
        self.records().map_while(fit).count() as u64
    }

    /// Keeps the first `count` records and returns the others, unless either part would be empty.
    pub fn split_off(&mut self, count: u64) -> Option<Self> {
        if count >= self.count() {
            return None;
        }
        let (mut last, mut rest) = (None, &self.frames[..]);
        for _ in 0..count {
            last = Some(rest);
            rest = split_record(rest)?.1;
        }
        let middle = Position { next: self.first + count, before: Fingerprint::of(last?)? };
        let frames = self.frames.split_off(self.frames.len() - rest.len());
        Some(Self { first: middle.next, end: std::mem::replace(&mut self.end, middle), frames })
    }
}

fn header(mut frames: &[u8]) -> Option<(u32, u32)> {
    Some((frames.try_get_u32().ok()?, frames.try_get_u32().ok()?))
}

fn split_record(frames: &[u8]) -> Option<(&[u8], &[u8])> {
    frames.get(HEADER_BYTES..)?.split_at_checked(header(frames)?.0 as usize)
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    pub(crate) fn frames(payloads: &[&[u8]]) -> Vec<u8> {
        let frame = |p: &[u8]| {
            [&u32::try_from(p.len()).unwrap().to_be_bytes(), &crc32c::crc32c(p).to_be_bytes(), p]
                .concat()
        };
        payloads.iter().copied().flat_map(frame).collect()
    }

    pub(crate) fn batch(first: u64, payloads: &[&[u8]]) -> Batch {
        Batch::parse(first, &frames(payloads).into()).0.unwrap()
    }

    #[test]
    fn the_fingerprint_is_the_size_and_the_castagnoli_checksum() {
        let before = Fingerprint::Record { size: 9, crc: 0xE306_9283 };
        assert_eq!(batch(7, &[b"a", b"123456789"]).end(), Position { next: 9, before });
    }

    #[test]
    fn a_cut_tail_is_dropped_and_says_what_it_needs() {
        let whole = frames(&[b"abc", b"defgh"]);
        for (length, count, tail) in [
            (0, None, Tail::Nothing),
            (7, None, Tail::Cut { needs_bytes: 9 }),
            (10, None, Tail::Cut { needs_bytes: 11 }),
            (11, Some(1), Tail::Nothing),
            (23, Some(1), Tail::Cut { needs_bytes: 13 }),
            (24, Some(2), Tail::Nothing),
        ] {
            let (batch, found) = Batch::parse(0, &whole[..length].to_vec().into());
            assert_eq!((batch.map(|batch| batch.count()), found), (count, tail), "{length}");
        }
    }

    #[test]
    fn a_bad_checksum_ends_the_batch_before_it() {
        let mut bytes = frames(&[b"abc", b"def", b"ghi"]);
        bytes[20] ^= 1;
        let tail = Tail::BadChecksum(batch(0, &[b"def"]).end().before);
        assert_eq!(Batch::parse(5, &bytes.into()), (Some(batch(5, &[b"abc"])), tail));
    }

    #[test]
    fn impossible_sizes_and_offsets_are_refused() {
        for size in [0, (8 << 20) + 1, u32::MAX] {
            let bytes = [size.to_be_bytes(), [0; 4]].concat();
            assert_eq!(Batch::parse(0, &bytes.into()), (None, Tail::Impossible));
        }
        assert_eq!(Batch::parse(MAX_OFFSET, &frames(&[b"a"]).into()), (None, Tail::Impossible));
    }

    #[test]
    fn the_parts_of_a_split_equal_batches_fetched_apart() {
        let mut front = batch(10, &[b"a", b"bb", b"ccc"]);
        assert_eq!((front.split_off(0), front.split_off(3)), (None, None));
        assert_eq!(front.split_off(2), Some(batch(12, &[b"ccc"])));
        assert_eq!(front, batch(10, &[b"a", b"bb"]));
        assert_eq!(front.records().collect::<Vec<_>>(), [(10, &b"a"[..]), (11, b"bb")]);
    }
}
