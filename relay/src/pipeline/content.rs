//! What the records in a window are, and which of them no destination could take.

use crate::booblik::codec::largest_record_bytes;
use crate::core::key_pointer::KeyPointer;
use crate::core::{Batch, Cause, Peer, Settings};
use crate::format::envelope::{Envelope, KAFKA_PROVENANCE, MAX_HEADERS, NO_TIMESTAMP};

/// More than the provenance headers take in an envelope, beside the topic's name.
const PROVENANCE_BYTES: usize = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Content<'a> {
    /// Plain values from booblik, which may hold any bytes.
    Values,
    /// Values from booblik that are JSON, and have their key at this place.
    Keyed(&'a KeyPointer),
    /// Envelopes from booblik, which are unwrapped before they are sent.
    Envelopes,
    /// Records from Kafka, held as envelopes. booblik gets each envelope `whole`, or else only its value.
    /// The two limits leave room for provenance headers.
    FromKafka { whole: bool, max_bytes: usize, max_headers: usize },
}

impl<'a> Content<'a> {
    pub fn of(settings @ Settings { envelope, topics, .. }: &'a Settings) -> Self {
        let added = usize::from(settings.provenance_headers && *envelope);
        match settings.mode.source() {
            Peer::Booblik if *envelope => Self::Envelopes,
            Peer::Booblik => settings.key_from.as_ref().map_or(Self::Values, Self::Keyed),
            Peer::Kafka => Self::FromKafka {
                whole: *envelope,
                max_bytes: largest_record_bytes(&topics.booblik_topic)
                    - added * (PROVENANCE_BYTES + topics.kafka_topic.len()),
                max_headers: MAX_HEADERS as usize - added * KAFKA_PROVENANCE.len(),
            },
        }
    }

    /// The Kafka record that a record of the window stands for, but for a key that lies inside its value.
    pub fn open(self, record: &[u8]) -> Option<Envelope<'_>> {
        match self {
            Self::Values | Self::Keyed(_) => Some(Envelope::plain(record)),
            _ => Envelope::read(record),
        }
    }

    /// The size that a batch's records have in booblik.
    pub fn booblik_bytes(self, batch: &Batch) -> u64 {
        if let Self::FromKafka { whole: false, .. } = self {
            batch
                .records()
                .filter_map(|(_, record)| Some(self.open(record)?.value?.len() as u64))
                .sum()
        } else {
            batch.payload_bytes()
        }
    }

    pub fn flaw(self, record: &[u8]) -> Option<Cause> {
        if let Self::Keyed(pointer) = self {
            return pointer.key(record).is_none().then_some(Cause::NoKeyField);
        }
        let Self::FromKafka { whole, max_bytes, max_headers } = self else {
            return self.open(record).is_none().then_some(Cause::NoEnvelope);
        };
        let Some(Envelope { value, headers, .. }) = self.open(record) else {
            return Some(Cause::HeaderName);
        };
        match if whole { record } else { value.unwrap_or_default() }.len() {
            0 => Some(Cause::NoValue),
            bytes => (bytes > max_bytes || headers.len() > max_headers)
                .then_some(Cause::Oversize { bytes }),
        }
    }

    /// Whether a record would be refused for the same cause as another was, where that can be seen.
    pub fn shares_flaw(self, cause: Cause, record: &[u8]) -> Option<bool> {
        if cause == Cause::NoKeyField {
            return Some(self.flaw(record).is_some());
        }
        let record = self.open(record);
        Some(match cause {
            Cause::NoEnvelope => record.is_none(),
            Cause::NoKey => record.is_none_or(|it| it.key.is_none()),
            Cause::Timestamp { ms, now_ms, max_ms: Some(max_ms) } => record.is_none_or(|it| {
                let own_ms = it.timestamp_ms;
                own_ms != NO_TIMESTAMP
                    && own_ms.cmp(&now_ms) == ms.cmp(&now_ms)
                    && own_ms.abs_diff(now_ms) > max_ms
            }),
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::batch::tests::batch;
    use crate::core::window::Chunk;

    fn wrapped(value: Option<&[u8]>) -> Vec<u8> {
        let mut bytes = Vec::new();
        Envelope { value, ..Envelope::plain(b"") }.write(&mut bytes);
        bytes
    }

    #[test]
    fn each_content_has_its_own_flaws() {
        let values: [Option<&[u8]>; 4] = [None, Some(b""), Some(&[1; 25]), Some(&[1; 26])];
        let [null, empty, largest, oversize] = values.map(wrapped);
        let batch = batch(0, &[&null, &empty, &largest, &oversize, b"junk"]);
        let runs = |content: Content| -> Vec<_> {
            let runs = Chunk { partition: 0, sequence: 0, batch: batch.clone() }
                .runs(|_, record| content.flaw(record));
            runs.into_iter().map(|(run, flaw)| (run.batch.count(), flaw)).collect()
        };
        let (over, junk) =
            (|bytes| (1, Some(Cause::Oversize { bytes })), (1, Some(Cause::HeaderName)));
        assert_eq!(runs(Content::Values), [(5, None)]);
        assert_eq!(runs(Content::Envelopes), [(4, None), (1, Some(Cause::NoEnvelope))]);
        assert_eq!(
            runs(Content::FromKafka { whole: false, max_bytes: 25, max_headers: 0 }),
            [(2, Some(Cause::NoValue)), (1, None), over(26), junk]
        );
        assert_eq!(
            runs(Content::FromKafka { whole: true, max_bytes: 25, max_headers: 0 }),
            [(2, None), over(49), over(50), junk]
        );
    }

    #[test]
    fn a_waiting_record_shares_a_flaw_only_if_kafka_would_refuse_it_too() {
        let shares = |cause, key, timestamp_ms| {
            let mut bytes = Vec::new();
            Envelope { timestamp_ms, key, ..Envelope::plain(b"v") }.write(&mut bytes);
            Content::Envelopes.shares_flaw(cause, &bytes)
        };
        assert_eq!(
            [None, Some(&b"k"[..])].map(|key| shares(Cause::NoKey, key, 0)),
            [Some(true), Some(false)]
        );
        let ahead = Cause::Timestamp { ms: 200, now_ms: 100, max_ms: Some(10) };
        assert_eq!(
            [111, 110, 50].map(|ms| shares(ahead, None, ms)),
            [true, false, false].map(Some)
        );
    }
}
