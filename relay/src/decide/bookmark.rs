//! The fingerprint of a position in Kafka, and the note that keeps it beside the committed offset.
//! `docs/to-booblik.md` describes the format.

use super::batch::{Fingerprint, Position};

const NOTE: &str = "booblik-relay 1 ";

/// It covers what the relay reads with and without envelopes, so that setting can change.
pub fn checksum(timestamp_ms: i64, key: Option<&[u8]>, value: Option<&[u8]>) -> u32 {
    [&timestamp_ms.to_be_bytes()[..], key.unwrap_or_default(), value.unwrap_or_default()]
        .into_iter()
        .fold(0, crc32c::crc32c_append)
}

/// The checksum of the record before a position, if that is known.
pub fn before(position: Position) -> Option<u32> {
    match position.before {
        Fingerprint::Record { crc, .. } if position.next > 0 => Some(crc),
        _ => None,
    }
}

pub fn note(position: Position) -> String {
    before(position).map(|crc| format!("{NOTE}{crc:08x}")).unwrap_or_default()
}

/// Any other consumer's note, or none, gives an offset without a fingerprint.
pub fn position(next: u64, note: &str) -> Position {
    let crc = note.strip_prefix(NOTE).and_then(|crc| u32::from_str_radix(crc, 16).ok());
    Position {
        next,
        before: crc.map_or(Fingerprint::Unknown, |crc| Fingerprint::Record { size: 0, crc }),
    }
}
