//! Writes a record batch in Kafka's format 2, copying each record once.
//!
//! `kafka-protocol` has an encoder too, but that allocates for each record and drops repeated header names.

use std::io::{self, Write};

use bytes::BufMut;

use super::config::Compression;
use crate::core::Batch;
use crate::core::window::Chunk;
use crate::format::envelope::{Envelope, PROVENANCE};
use crate::kafka::record_batch::{HEADER_BYTES, TRANSACTIONAL};
use crate::kafka::record_format::RecordFormat;

/// The most that a record needs beside its booblik bytes and its provenance headers.
pub const FRAMING_BYTES: usize = 24;
/// The checksum lies just before this byte, and covers everything from here on.
const CHECKED_FROM: usize = 21;

/// Who writes a batch. A partition tells a repeat from a new batch by these and the sequence number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Identity {
    pub id: i64,
    pub epoch: i16,
}

/// Consecutive records of one `send`, for one Kafka partition. The chunk's `sequence` is the place of
/// its first record in that send.
#[derive(Clone, Debug)]
pub struct Part {
    pub ticket: u64,
    pub chunk: Chunk,
    /// When it was sent, which is the timestamp of records that are not envelopes.
    pub timestamp_ms: i64,
}

pub struct Encoder<'a> {
    pub format: &'a RecordFormat,
    pub compression: Compression,
    pub identity: Identity,
    pub is_transactional: bool,
}

impl Encoder<'_> {
    /// `sequence` is the first record's number, and `capacity` is at least the records' encoded size.
    pub fn encode(&self, sequence: i32, parts: &[Part], capacity: usize) -> Vec<u8> {
        let mut out = Vec::with_capacity(HEADER_BYTES + capacity);
        out.resize(HEADER_BYTES, 0);
        let (mut count, mut first_ms, mut max_ms) = (0, None, i64::MIN);
        for Part { chunk, timestamp_ms, .. } in parts {
            let provenance =
                self.format.provenance.as_ref().map(|topic| provenance(topic, chunk.partition));
            if provenance.is_none() && !self.format.has_keys() {
                let delta_ms = timestamp_ms.wrapping_sub(*first_ms.get_or_insert(*timestamp_ms));
                max_ms = max_ms.max(*timestamp_ms);
                count = put_values(&mut out, count, delta_ms, &chunk.batch);
                continue;
            }
            let mut digits = itoa::Buffer::new();
            for (offset, record) in chunk.batch.records() {
                let record = self.format.open(record);
                let ms = if self.format.is_envelope { record.timestamp_ms } else { *timestamp_ms };
                max_ms = max_ms.max(ms);
                let delta_ms = ms.wrapping_sub(*first_ms.get_or_insert(ms));
                let provenance = provenance.as_deref().map(|it| (it, digits.format(offset)));
                put_record(
                    &mut out,
                    count,
                    delta_ms,
                    self.format.key(&record).as_deref(),
                    &record,
                    provenance,
                );
                count += 1;
            }
        }
        let mut attributes = if self.is_transactional { TRANSACTIONAL } else { 0 };
        // Records that do not shrink stay as they are, so that no limit on size is passed.
        if let Ok(Some(packed)) = pack(self.compression, &out[HEADER_BYTES..])
            && HEADER_BYTES + packed.len() < out.len()
        {
            out.splice(HEADER_BYTES.., packed);
            attributes |= self.compression as i16;
        }

        let (length, mut header) = (out.len() as u64, &mut out[..HEADER_BYTES]);
        // The broker sets the first offset, and the leader's epoch after the length.
        header.put_i64(0);
        header.put_uint(length - 12, 4);
        header.put_i32(-1);
        header.put_u8(2);
        header.put_u32(0);
        header.put_i16(attributes);
        header.put_i32(count - 1);
        header.put_i64(first_ms.unwrap_or(max_ms));
        header.put_i64(max_ms);
        header.put_i64(self.identity.id);
        header.put_i16(self.identity.epoch);
        header.put_i32(sequence);
        header.put_i32(count);
        let crc = crc32c::crc32c(&out[CHECKED_FROM..]);
        out[CHECKED_FROM - 4..CHECKED_FROM].copy_from_slice(&crc.to_be_bytes());
        out
    }
}

/// The provenance headers as far as the offset's digits, which are all that differs between records.
fn provenance(topic: &str, partition: u32) -> Vec<u8> {
    let (mut out, [topic_name, partition_name, offset_name]) = (Vec::new(), PROVENANCE);
    for text in [topic_name, topic, partition_name, &partition.to_string(), offset_name] {
        put_field(&mut out, Some(text.as_bytes()));
    }
    out
}

/// Writes records that have only a value, as [`put_record`] would but faster, and returns the index after them.
fn put_values(out: &mut Vec<u8>, mut index: i32, delta_ms: i64, batch: &Batch) -> i32 {
    // The attributes, the null key and the count of headers take a byte each.
    let same_bytes = 3 + varint_bytes(delta_ms);
    for (_, value) in batch.records() {
        put_varint(out, length(same_bytes + varint_bytes(index.into()) + field_bytes(Some(value))));
        out.push(0);
        put_varint(out, delta_ms);
        put_varint(out, index.into());
        put_field(out, None);
        put_field(out, Some(value));
        out.push(0);
        index += 1;
    }
    index
}

fn put_record(
    out: &mut Vec<u8>,
    index: i32,
    delta_ms: i64,
    key: Option<&[u8]>,
    Envelope { headers, value, .. }: &Envelope<'_>,
    provenance: Option<(&[u8], &str)>,
) {
    let count = length(headers.len() + provenance.map_or(0, |_| PROVENANCE.len()));
    let own =
        headers.iter().map(|(name, it)| field_bytes(Some(name.as_bytes())) + field_bytes(*it));
    let added =
        provenance.map_or(0, |(start, end)| start.len() + field_bytes(Some(end.as_bytes())));
    let numbers = 1 + varint_bytes(delta_ms) + varint_bytes(index.into()) + varint_bytes(count);
    let bytes = numbers + field_bytes(key) + field_bytes(*value) + own.sum::<usize>() + added;

    put_varint(out, length(bytes));
    out.push(0);
    put_varint(out, delta_ms);
    put_varint(out, index.into());
    put_field(out, key);
    put_field(out, *value);
    put_varint(out, count);
    for (name, value) in headers {
        put_field(out, Some(name.as_bytes()));
        put_field(out, *value);
    }
    if let Some((start, end)) = provenance {
        out.extend_from_slice(start);
        put_field(out, Some(end.as_bytes()));
    }
}

fn length(bytes: usize) -> i64 {
    (bytes as u64).cast_signed()
}

/// The length -1 stands for null.
#[inline]
fn put_field(out: &mut Vec<u8>, field: Option<&[u8]>) {
    put_varint(out, field.map_or(-1, |bytes| length(bytes.len())));
    field.inspect(|bytes| out.extend_from_slice(bytes));
}

fn field_bytes(field: Option<&[u8]>) -> usize {
    field.map_or(1, |bytes| varint_bytes(length(bytes.len())) + bytes.len())
}

fn zigzag(number: i64) -> u64 {
    ((number << 1) ^ (number >> 63)).cast_unsigned()
}

/// A zigzag number, in groups of seven bits.
#[inline]
fn put_varint(out: &mut Vec<u8>, number: i64) {
    let mut rest = zigzag(number);
    while rest >= 0x80 {
        out.push(rest.to_le_bytes()[0] | 0x80);
        rest >>= 7;
    }
    out.push(rest.to_le_bytes()[0]);
}

fn varint_bytes(number: i64) -> usize {
    (zigzag(number) | 1).ilog2() as usize / 7 + 1
}

fn pack(compression: Compression, records: &[u8]) -> io::Result<Option<Vec<u8>>> {
    Ok(Some(match compression {
        Compression::None => return Ok(None),
        Compression::Gzip => {
            let mut gzip =
                flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
            gzip.write_all(records).and_then(|()| gzip.finish())?
        }
        Compression::Snappy => snap::raw::Encoder::new().compress_vec(records)?,
        Compression::Lz4 => {
            let mut lz4 = lz4_flex::frame::FrameEncoder::new(Vec::new());
            lz4.write_all(records)?;
            lz4.finish()?
        }
        Compression::Zstd => zstd::bulk::compress(records, zstd::DEFAULT_COMPRESSION_LEVEL)?,
    }))
}
