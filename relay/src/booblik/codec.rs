//! The client's half of booblik's wire protocol.
//!
//! A reply is decoded in the order it arrives, so that each length is checked before anything is
//! allocated or awaited for it. All integers are big-endian and signed.

use std::collections::BTreeMap;

use bytes::{Buf, BufMut};
use clap::ValueEnum;

use crate::core::{Bounds, MAX_PARTITIONS};

/// The correlation id and the error code, which every reply starts with.
pub const REPLY_HEAD_BYTES: usize = 6;
/// The high watermark and the byte count, which precede the records of a FETCH reply.
pub const FETCH_HEAD_BYTES: usize = 12;
/// The base offset and the log's end.
pub const PRODUCED_BYTES: usize = 16;
/// Twenty bytes a partition, and room for the longest name.
pub const MAX_METADATA_BYTES: usize = 20 * MAX_PARTITIONS as usize + 1024;

/// The most that the description of all of a broker's topics may take.
pub const MAX_LISTING_BYTES: usize = 8 << 20;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ReplyError {
    #[error("booblik says the offset is out of range")]
    OutOfRange,
    #[error(
        "booblik has no such topic or partition; check BOOBLIK_TOPIC against the broker's BOOBLIK_TOPICS"
    )]
    UnknownTopic,
    #[error("booblik says that a record is larger than its segments")]
    TooLarge,
    #[error("booblik says the partition is unavailable; check the broker's disk")]
    Unavailable,
    #[error("booblik refused the request with error {0}; check the broker's log and version")]
    Refused(i16),
    #[error(
        "a reply of {length} bytes where at most {limit} can be right; check that BOOBLIK_HOST and BOOBLIK_PORT name a booblik broker, and that the topic has at most {MAX_PARTITIONS} partitions"
    )]
    Oversized { length: usize, limit: usize },
    #[error(
        "malformed reply: {0}; check that BOOBLIK_HOST and BOOBLIK_PORT name a healthy booblik broker"
    )]
    Malformed(&'static str),
}

impl From<bytes::TryGetError> for ReplyError {
    fn from(_: bytes::TryGetError) -> Self {
        Self::Malformed("it ends early")
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Fetch {
    pub partition: u32,
    pub offset: u64,
    pub max_bytes: usize,
    /// How long the broker may hold the request while it has nothing to send.
    pub wait_millis: u32,
}

/// When booblik answers a PRODUCE request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Ack {
    /// After the records are forced to the disk.
    #[value(alias = "2")]
    Forced = 2,
    /// After they are written, which a power cut can undo.
    #[value(alias = "1")]
    Written = 1,
}

#[derive(Debug)]
pub struct Produce {
    pub partition: u32,
    pub count: usize,
    /// The records, each with its size before it.
    pub records: Vec<u8>,
}

/// The size of the record that fills a request of 8 MiB.
pub fn largest_record_bytes(topic: &str) -> usize {
    8_388_585 - topic.len()
}

pub fn produce_request(id: u32, topic: &str, ack: Ack, produce: &Produce) -> Vec<u8> {
    request(1, 1, id, |body| {
        put_name(body, topic);
        body.put_u32(produce.partition);
        body.put_u8(ack as u8);
        body.put_uint(produce.count as u64, 4);
        body.put_slice(&produce.records);
    })
}

pub fn fetch_request(id: u32, topic: &str, fetch: Fetch) -> Vec<u8> {
    request(2, 2, id, |body| {
        put_name(body, topic);
        body.put_u32(fetch.partition);
        body.put_u64(fetch.offset);
        body.put_uint(fetch.max_bytes as u64, 4);
        body.put_u32(fetch.wait_millis);
        body.put_u32(1); // minBytes
    })
}

pub fn metadata_request(id: u32, topic: &str) -> Vec<u8> {
    request(3, 1, id, |body| {
        body.put_u32(1);
        put_name(body, topic);
    })
}

pub fn listing_request(id: u32) -> Vec<u8> {
    request(3, 1, id, |body| body.put_u32(0))
}

fn request(api: u16, version: u16, id: u32, put_body: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    let mut frame = [&[0; 4][..], &api.to_be_bytes(), &version.to_be_bytes()].concat();
    frame.put_u32(id);
    put_body(&mut frame);
    let length = (frame.len() as u64 - 4).to_be_bytes();
    frame[..4].copy_from_slice(&length[4..]);
    frame
}

fn put_name(body: &mut Vec<u8>, name: &str) {
    body.put_uint(name.len() as u64, 2);
    body.put_slice(name.as_bytes());
}

/// The size of a reply's body, from its length prefix.
pub fn body_bytes(prefix: u32, max_body_bytes: usize) -> Result<usize, ReplyError> {
    let (length, limit) = (prefix as usize, REPLY_HEAD_BYTES + max_body_bytes);
    if length > limit {
        return Err(ReplyError::Oversized { length, limit });
    }
    length
        .checked_sub(REPLY_HEAD_BYTES)
        .ok_or(ReplyError::Malformed("it is shorter than its header"))
}

/// Checks that a reply answers request `id` and is no error.
pub fn reply_head(mut head: &[u8], id: u32, body_bytes: usize) -> Result<(), ReplyError> {
    if head.try_get_u32()? != id {
        return Err(ReplyError::Malformed("it answers another request"));
    }
    match head.try_get_i16()? {
        0 => Ok(()),
        // The connection may be used again, so nothing may be left unread.
        _ if body_bytes > 0 => Err(ReplyError::Malformed("an error has a body")),
        1 => Err(ReplyError::UnknownTopic),
        2 => Err(ReplyError::OutOfRange),
        3 => Err(ReplyError::TooLarge),
        6 => Err(ReplyError::Unavailable),
        code => Err(ReplyError::Refused(code)),
    }
}

#[derive(Debug, PartialEq, Eq)]
pub struct FetchHead {
    /// The records that follow may reach beyond it.
    pub watermark: u64,
    pub record_bytes: usize,
}

pub fn fetch_head(mut head: &[u8], body_bytes: usize) -> Result<FetchHead, ReplyError> {
    let (watermark, record_bytes) = (offset(&mut head)?, head.try_get_u32()? as usize);
    if body_bytes.checked_sub(FETCH_HEAD_BYTES) != Some(record_bytes) {
        return Err(ReplyError::Malformed("its byte count disagrees with its length"));
    }
    Ok(FetchHead { watermark, record_bytes })
}

/// Checks that a PRODUCE reply has room in the log for `count` records.
pub fn produced_body(mut body: &[u8], count: usize) -> Result<(), ReplyError> {
    let (base, end) = (offset(&mut body)?, offset(&mut body)?);
    if end < base + count as u64 {
        return Err(ReplyError::Malformed("it acknowledges fewer records than were sent"));
    }
    Ok(())
}

pub fn metadata_body(mut body: &[u8], topic: &str) -> Result<BTreeMap<u32, Bounds>, ReplyError> {
    let (topics, name_bytes) = (body.try_get_u32()?, usize::from(body.try_get_u16()?));
    let mut body = match body.split_at_checked(name_bytes) {
        Some((name, rest)) if topics == 1 && name == topic.as_bytes() => rest,
        _ => return Err(ReplyError::Malformed("it describes another topic")),
    };
    let mut partitions = BTreeMap::new();
    for _ in 0..body.try_get_u32()? {
        let (id, start, end) = (body.try_get_u32()?, offset(&mut body)?, offset(&mut body)?);
        if start > end {
            return Err(ReplyError::Malformed("a partition starts after its end"));
        }
        if id >= MAX_PARTITIONS || partitions.insert(id, Bounds { start, end }).is_some() {
            return Err(ReplyError::Malformed(
                "a partition is listed twice, or numbered above 4095",
            ));
        }
    }
    if partitions.is_empty() {
        return Err(ReplyError::Malformed("the topic has no partitions"));
    }
    Ok(partitions)
}

/// The names in the description of all topics.
pub fn listing_body(mut body: &[u8]) -> Result<Vec<String>, ReplyError> {
    const CUT: ReplyError = ReplyError::Malformed("it ends early");
    let topic = |body: &mut &[u8]| {
        let name_bytes = usize::from(body.try_get_u16()?);
        let name = String::from_utf8_lossy(body.split_off(..name_bytes).ok_or(CUT)?).into_owned();
        let partition_bytes = 20 * body.try_get_u32()? as usize;
        body.split_off(..partition_bytes).map(|_| name).ok_or(CUT)
    };
    (0..body.try_get_u32()?).map(|_| topic(&mut body)).collect()
}

fn offset(bytes: &mut &[u8]) -> Result<u64, ReplyError> {
    u64::try_from(bytes.try_get_i64()?).map_err(|_| ReplyError::Malformed("an offset is negative"))
}
