//! A record starts with its number and the time it was written, so that a reader can count and time it.

use std::time::{Duration, Instant, SystemTime};

pub(crate) const STEADY_RATE: u64 = 10_000;
const PER_MILLISECOND: u64 = STEADY_RATE / 1000;

pub(crate) fn now_micros() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros().try_into().unwrap_or(u64::MAX)
}

pub(crate) fn stamp(payload: &mut [u8], number: u64, micros: u64) {
    payload[..8].copy_from_slice(&number.to_be_bytes());
    payload[8..16].copy_from_slice(&micros.to_be_bytes());
}

/// A record's key, which is one of 10,000.
pub(crate) fn key(number: u64) -> Vec<u8> {
    format!("user-{}", number % 10_000).into_bytes()
}

/// Returns a payload's number and time, if the payload is whole.
pub(crate) fn read(payload: &[u8], bytes: usize) -> Option<(u64, u64)> {
    if payload.len() != bytes || payload[16..].iter().any(|&byte| byte != b'.') {
        return None;
    }
    let (number, rest) = payload.split_first_chunk()?;
    Some((u64::from_be_bytes(*number), u64::from_be_bytes(*rest.first_chunk()?)))
}

/// Hands `write` each record at its moment, ten in every millisecond.
pub(crate) fn steadily(records: u64, bytes: usize, mut write: impl FnMut(u64, &[u8])) {
    let (mut payload, began) = (vec![b'.'; bytes], Instant::now());
    for number in 0..records {
        let due = began + Duration::from_millis(number / PER_MILLISECOND);
        std::thread::sleep(due.saturating_duration_since(Instant::now()));
        stamp(&mut payload, number, now_micros());
        write(number, &payload);
    }
}
