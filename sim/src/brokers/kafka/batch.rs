//! Checks a record batch as a broker does, and makes the markers that end transactions. Nothing here
//! comes from the relay's encoder, so that one mistake cannot hide in both.

use booblik_relay::core::transaction::Outcome;
use booblik_relay::kafka::record_batch::unpack;
use bytes::{Buf, BufMut};
use kafka_protocol::ResponseError::{self, CorruptMessage, InvalidRecord};

use crate::history::message::Message;

/// The most that a batch's records may take once they are decompressed.
const MAX_UNPACKED_BYTES: usize = 100 << 20;
const TRANSACTIONAL: i16 = 0x10;
const CONTROL: i16 = 0x20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Head {
    /// This is negative unless the producer is idempotent.
    pub producer_id: i64,
    pub epoch: i16,
    pub sequence: i32,
    pub count: i32,
    pub is_transactional: bool,
}

/// Reads exactly one batch in format 2. Each message has its place in the batch as its offset.
pub fn parse(batch: &[u8]) -> Result<(Head, Vec<Message>), ResponseError> {
    let (mut head, packed) = batch.split_at_checked(61).ok_or(CorruptMessage)?;
    let (_first_offset, length, _leader_epoch) = (head.get_i64(), head.get_u32(), head.get_i32());
    if length as usize + 12 != batch.len() || head.get_u8() != 2 {
        return Err(InvalidRecord);
    }
    if head.get_u32() != crc32c::crc32c(&batch[21..]) {
        return Err(CorruptMessage);
    }
    let (attributes, last_delta, first_ms, _max_ms) =
        (head.get_i16(), head.get_i32(), head.get_i64(), head.get_i64());
    let head = Head {
        producer_id: head.get_i64(),
        epoch: head.get_i16(),
        sequence: head.get_i32(),
        count: head.get_i32(),
        is_transactional: attributes & TRANSACTIONAL != 0,
    };
    let records = unpack(attributes, packed, MAX_UNPACKED_BYTES).map_err(|_| InvalidRecord)?;
    let mut rest = &records[..];
    let messages: Option<_> = (0..head.count).map(|at| message(&mut rest, at, first_ms)).collect();
    let is_valid = rest.is_empty()
        && attributes & CONTROL == 0
        && head.count > 0
        && head.count - 1 == last_delta
        && (head.producer_id < 0 || head.sequence >= 0);
    Ok((head, messages.filter(|_| is_valid).ok_or(InvalidRecord)?))
}

fn message(rest: &mut &[u8], index: i32, first_ms: i64) -> Option<Message> {
    let body = nullable(rest).ok()??;
    let body = &mut body.get(1..)?;
    let timestamp_ms = first_ms.wrapping_add(number(body)?);
    let offset = number(body).filter(|&delta| delta == i64::from(index))?.cast_unsigned();
    let (key, value) = (nullable(body).ok()?, nullable(body).ok()?);
    let mut headers = Vec::new();
    for _ in 0..u64::try_from(number(body)?).ok()? {
        let name = String::from_utf8_lossy(&nullable(body).ok()??).into_owned();
        headers.push((name, nullable(body).ok()?));
    }
    body.is_empty().then_some(Message { partition: 0, offset, timestamp_ms, key, headers, value })
}

fn nullable(rest: &mut &[u8]) -> Result<Option<Vec<u8>>, ResponseError> {
    let length = number(rest).ok_or(InvalidRecord)?;
    let take = || rest.split_off(..usize::try_from(length).ok()?).map(<[u8]>::to_vec);
    (length != -1).then(take).map(|bytes| bytes.ok_or(InvalidRecord)).transpose()
}

/// Each byte has seven bits of the number, the lowest first. An odd result stands for a negative number.
fn number(rest: &mut &[u8]) -> Option<i64> {
    let last = rest.iter().take(10).position(|byte| byte & 0x80 == 0)?;
    let bits = rest
        .split_off(..=last)?
        .iter()
        .rev()
        .fold(0_u64, |sum, byte| sum << 7 | u64::from(byte & 0x7F));
    let half = (bits / 2).cast_signed();
    Some(if bits % 2 == 0 { half } else { -half - 1 })
}

/// Gives a batch whose header was changed its checksum again.
pub fn seal(batch: &mut [u8]) {
    let crc = crc32c::crc32c(&batch[21..]);
    (&mut batch[17..]).put_u32(crc);
}

pub(super) fn marker(
    producer_id: i64,
    epoch: i16,
    outcome: Outcome,
    now_ms: i64,
) -> (Head, Vec<u8>) {
    let mut batch = vec![0; 8];
    batch.put_u32(66);
    batch.put_slice(&[0, 0, 0, 0, 2, 0, 0, 0, 0]);
    batch.put_i16(TRANSACTIONAL | CONTROL);
    batch.put_i32(0);
    batch.extend([now_ms, now_ms, producer_id].into_iter().flat_map(i64::to_be_bytes));
    batch.put_i16(epoch);
    batch.put_i32(-1);
    batch.put_i32(1);
    // Its one record has 16 bytes: a key with the outcome, and a value with the coordinator's epoch.
    let outcome = u8::from(outcome == Outcome::Commit);
    batch.put_slice(&[32, 0, 0, 0, 8, 0, 0, 0, outcome, 12, 0, 0, 0, 0, 0, 0, 0]);
    seal(&mut batch);
    (Head { producer_id, epoch, sequence: -1, count: 1, is_transactional: true }, batch)
}
