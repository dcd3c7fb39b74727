//! Kafka's record batches, as a fetch returns them.
//!
//! A reply stays compressed, and its batches are unpacked one at a time and up to a limit. So the
//! memory that reading takes does not depend on how well the records compress. Nothing in a batch
//! is believed before its checksum is. Formats 0 and 1, which old logs still hold, are read too.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::io::Read;
use std::ops::Range;

use bytes::{Buf, Bytes};

use crate::core::transaction::{BatchHead, Outcome};
use crate::core::{Cause, Loss};
use crate::format::envelope::{NO_TIMESTAMP, field, int32};

/// Every batch starts with its offset and its length, and has its format at a fixed place.
const PREFIX_BYTES: usize = 12;
const FORMAT_AT: usize = 16;
pub(crate) const HEADER_BYTES: usize = 61;
/// A header up to its checksum and its last offset.
const IDENTITY_BYTES: usize = 27;
const CODEC: i16 = 0x07;
const LOG_APPEND_TIME: i16 = 0x08;
pub(crate) const TRANSACTIONAL: i16 = 0x10;
const CONTROL: i16 = 0x20;
/// Java's producer wraps snappy's blocks in this framing.
const XERIAL: &[u8] = b"\x82SNAPPY\0";

/// A record whose header names are still bytes, since brokers let any bytes through.
pub struct Record<'a> {
    pub offset: u64,
    pub timestamp_ms: i64,
    pub key: Option<&'a [u8]>,
    pub value: Option<&'a [u8]>,
    pub headers: Vec<(&'a [u8], Option<&'a [u8]>)>,
}

pub struct RecordBatch {
    pub head: BatchHead,
    /// The epoch of the leader that wrote it, or -1.
    pub leader_epoch: i32,
    bytes: Bytes,
}

/// One partition's part of a fetch reply.
pub struct Batches {
    rest: Bytes,
    /// The offset that was asked for, and then the end of the last batch.
    next: u64,
    is_first: bool,
    high_watermark: u64,
    /// Under `read_committed`: the producer and the first offset of each aborted transaction, in
    /// descending order.
    aborted: Option<Vec<(i64, u64)>>,
    aborting: BTreeSet<i64>,
}

impl Batches {
    pub fn new(
        records: Bytes,
        from: u64,
        high_watermark: u64,
        mut aborted: Option<Vec<(i64, u64)>>,
    ) -> Self {
        if let Some(aborted) = &mut aborted {
            aborted.sort_unstable_by_key(|&(_, first)| std::cmp::Reverse(first));
        }
        let aborting = BTreeSet::new();
        Self { rest: records, next: from, is_first: true, high_watermark, aborted, aborting }
    }

    /// A batch's own offset is outside its checksum, so one that leaves a hole must also fit before
    /// what follows it. Kafka reads its watermark before the records, so any other may end past that.
    fn fits(&self, offsets: &Range<u64>, following: Option<u64>) -> bool {
        if offsets.start <= self.next {
            (self.is_first || offsets.start == self.next) && offsets.end > self.next
        } else {
            offsets.end <= following.unwrap_or(u64::MAX).min(self.high_watermark)
        }
    }

    /// How the rest of the reply begins, as far as it goes. That tells a batch from any other.
    pub fn upcoming(&self) -> &[u8] {
        &self.rest[..self.rest.len().min(IDENTITY_BYTES)]
    }

    fn decide(&mut self, head: &mut BatchHead) {
        let (Some(aborted), Some(producer)) = (&mut self.aborted, head.producer) else { return };
        while let Some((producer, _)) = aborted.pop_if(|(_, first)| *first < head.offsets.end) {
            self.aborting.insert(producer);
        }
        if head.is_marker {
            self.aborting.remove(&producer);
        } else if self.aborting.contains(&producer) {
            head.outcome = Some(Outcome::Abort);
        } else {
            head.outcome = Some(Outcome::Commit);
        }
    }
}

/// The iterator ends before a batch that the reply has cut short, and after one that is damaged.
impl Iterator for Batches {
    type Item = Result<RecordBatch, Loss>;

    fn next(&mut self) -> Option<Self::Item> {
        let length = self.rest.get(8..)?.try_get_u32().ok()? as usize;
        let is_whole = length <= self.rest.len() - PREFIX_BYTES;
        let bytes = is_whole.then(|| self.rest.split_to(PREFIX_BYTES + length))?;
        let following = (&self.rest[..]).try_get_u64().ok();
        let batch = RecordBatch::check(bytes.clone());
        let Some(mut batch) = batch.filter(|it| self.fits(&it.head.offsets, following)) else {
            let ends = following.into_iter().chain(claimed_offsets(&bytes).map(|it| it.end));
            let end = { ends }.find(|end| (self.next + 1..=self.high_watermark).contains(end));
            self.rest.clear();
            let offsets = self.next..end.unwrap_or(self.next + 1);
            return Some(Err(Loss { offsets, cause: Cause::Unreadable }));
        };
        self.decide(&mut batch.head);
        (self.next, self.is_first) = (batch.head.offsets.end, false);
        Some(Ok(batch))
    }
}

/// The offsets that a batch claims to hold. A batch in an old format gives only its last offset.
pub(crate) fn claimed_offsets(bytes: &[u8]) -> Option<Range<u64>> {
    let first = u64::try_from({ bytes }.try_get_i64().ok()?).ok()?;
    let more = if *bytes.get(FORMAT_AT)? < 2 { 0 } else { bytes.get(23..)?.try_get_i32().ok()? };
    Some(first..first + u64::try_from(more).ok()? + 1)
}

impl RecordBatch {
    fn check(bytes: Bytes) -> Option<Self> {
        let offsets = claimed_offsets(&bytes)?;
        let mut head =
            BatchHead { offsets, records: 1, producer: None, is_marker: false, outcome: None };
        if bytes[FORMAT_AT] < 2 {
            let mut crc = flate2::Crc::new();
            crc.update(&bytes[FORMAT_AT..]);
            let is_whole = crc.sum() == (&bytes[PREFIX_BYTES..]).get_u32();
            return is_whole.then_some(Self { head, leader_epoch: -1, bytes });
        }
        let mut header = bytes.get(PREFIX_BYTES..HEADER_BYTES)?;
        let (leader_epoch, format, crc) = (header.get_i32(), header.get_u8(), header.get_u32());
        (format == 2 && crc == crc32c::crc32c(&bytes[21..])).then_some(())?;
        let attributes = header.get_i16();
        head.producer = (attributes & TRANSACTIONAL != 0).then(|| (&bytes[43..]).get_i64());
        head.records = (&bytes[57..]).get_u32().into();
        head.is_marker = attributes & CONTROL != 0;
        let mut batch = Self { head, leader_epoch, bytes };
        if batch.head.is_marker {
            // Its one record has a version and the outcome as its key. Compaction can leave it none.
            let mut outcome = None;
            let mut read = |record: Record| match record.key {
                Some([_, _, 0, 0, ..]) => outcome = Some(Outcome::Abort),
                Some([_, _, 0, 1, ..]) => outcome = Some(Outcome::Commit),
                _ => {}
            };
            batch.records(HEADER_BYTES, &mut read).ok()?;
            batch.head.outcome = outcome;
        }
        Some(batch)
    }

    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    /// Calls `visit` with each record in order. The records that it got before an error are good.
    pub fn records(&self, max_bytes: usize, visit: &mut dyn FnMut(Record)) -> Result<(), Cause> {
        if self.bytes[FORMAT_AT] < 2 {
            return old_records(&self.bytes, max_bytes, visit);
        }
        let mut header = &self.bytes[21..HEADER_BYTES];
        let (attributes, _, first_ms, last_ms) =
            (header.get_i16(), header.get_i32(), header.get_i64(), header.get_i64());
        let unpacked = unpack(attributes, &self.bytes[HEADER_BYTES..], max_bytes)?;
        let (mut rest, mut left) = (&unpacked[..], self.head.offsets.clone());
        for _ in 0..self.head.records {
            let record = record(&mut rest, self.head.offsets.start, first_ms);
            let mut record =
                record.filter(|it| left.contains(&it.offset)).ok_or(Cause::Unreadable)?;
            if attributes & LOG_APPEND_TIME != 0 {
                record.timestamp_ms = last_ms;
            }
            left.start = record.offset + 1;
            visit(record);
        }
        Ok(())
    }
}

fn record<'a>(rest: &mut &'a [u8], first: u64, first_ms: i64) -> Option<Record<'a>> {
    let body = &mut field(rest, varint).ok()??.get(1..)?;
    let timestamp_ms = first_ms.wrapping_add(varint(body)?);
    let offset = first.checked_add_signed(varint(body)?)?;
    let (key, value) = (field(body, varint).ok()?, field(body, varint).ok()?);
    let count = varint(body)?;
    let header = |_| Some((field(body, varint).ok()??, field(body, varint).ok()?));
    let headers = (0..count).map(header).collect::<Option<_>>()?;
    Some(Record { offset, timestamp_ms, key, value, headers })
}

/// A zigzag number, in groups of seven bits.
fn varint(rest: &mut &[u8]) -> Option<i64> {
    let mut number = 0_u64;
    for shift in (0..64).step_by(7) {
        let byte = *rest.split_off_first()?;
        number |= u64::from(byte & 0x7F) << shift;
        if byte < 0x80 {
            return Some((number >> 1).cast_signed() ^ -(number & 1).cast_signed());
        }
    }
    None
}

/// In formats 0 and 1, a compressed message has further ones as its value, and the last one's offset.
fn old_records(
    mut bytes: &[u8],
    max_bytes: usize,
    visit: &mut dyn FnMut(Record),
) -> Result<(), Cause> {
    let (attributes, outer) = old_message(&mut bytes).ok_or(Cause::Unreadable)?;
    if attributes & CODEC == 0 {
        visit(outer);
        return Ok(());
    }
    let unpacked = unpack(attributes, outer.value.unwrap_or_default(), max_bytes)?;
    let (mut rest, mut inner) = (&unpacked[..], Vec::new());
    while !rest.is_empty() {
        inner.push(old_message(&mut rest).ok_or(Cause::Unreadable)?.1);
    }
    let last = inner.last().filter(|_| inner.is_sorted_by(|a, b| a.offset < b.offset));
    let base = last.and_then(|it| outer.offset.checked_sub(it.offset)).ok_or(Cause::Unreadable)?;
    for mut record in inner {
        record.offset += base;
        if attributes & LOG_APPEND_TIME != 0 {
            record.timestamp_ms = outer.timestamp_ms;
        }
        visit(record);
    }
    Ok(())
}

fn old_message<'a>(rest: &mut &'a [u8]) -> Option<(i16, Record<'a>)> {
    let offset = rest.try_get_u64().ok()?;
    let body = &mut field(rest, int32).ok()??.get(4..)?;
    let (format, attributes) = (body.try_get_u8().ok()?, body.try_get_u8().ok()?);
    let timestamp_ms = if format == 0 { NO_TIMESTAMP } else { body.try_get_i64().ok()? };
    let (key, value) = (field(body, int32).ok()?, field(body, int32).ok()?);
    Some((attributes.into(), Record { offset, timestamp_ms, key, value, headers: Vec::new() }))
}

/// Decompresses a batch's records with the codec that its attributes name.
pub fn unpack(attributes: i16, packed: &[u8], max_bytes: usize) -> Result<Cow<'_, [u8]>, Cause> {
    let stream: Box<dyn Read> = match attributes & CODEC {
        0 => return Ok(packed.into()),
        1 => Box::new(flate2::bufread::MultiGzDecoder::new(packed)),
        2 => return unpack_snappy(packed, max_bytes).map(Cow::from),
        3 => Box::new(lz4_flex::frame::FrameDecoder::new(packed)),
        4 => Box::new(zstd::Decoder::with_buffer(packed).map_err(|_| Cause::Unreadable)?),
        _ => return Err(Cause::Unreadable),
    };
    let mut unpacked = Vec::new();
    match stream.take(max_bytes as u64 + 1).read_to_end(&mut unpacked) {
        Ok(bytes) if bytes > max_bytes => Err(Cause::BatchOverLimit { max_bytes }),
        Ok(_) => Ok(unpacked.into()),
        Err(_) => Err(Cause::Unreadable),
    }
}

fn unpack_snappy(packed: &[u8], max_bytes: usize) -> Result<Vec<u8>, Cause> {
    let mut unpacked = Vec::new();
    let mut add = |block: &[u8]| {
        let start = unpacked.len();
        let end = start + snap::raw::decompress_len(block).map_err(|_| Cause::Unreadable)?;
        if end > max_bytes {
            return Err(Cause::BatchOverLimit { max_bytes });
        }
        unpacked.resize(end, 0);
        let written = snap::raw::Decoder::new().decompress(block, &mut unpacked[start..]);
        written.map(drop).map_err(|_| Cause::Unreadable)
    };
    match packed.strip_prefix(XERIAL).and_then(|rest| rest.get(8..)) {
        None => add(packed)?,
        Some(mut blocks) => {
            while !blocks.is_empty() {
                add(field(&mut blocks, int32)?.unwrap_or_default())?;
            }
        }
    }
    Ok(unpacked)
}
