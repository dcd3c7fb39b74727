//! What Kafka record each of booblik's records becomes, whichever producer sends it.

use std::borrow::Cow;

use crate::core::key_pointer::KeyPointer;
use crate::core::{Cause, Settings};
use crate::format::envelope::Envelope;

/// More than a request needs beside its records.
const REQUEST_OVERHEAD_BYTES: usize = 1024;
/// More than the provenance headers need beside the topic's name.
const PROVENANCE_BYTES: usize = 100;

#[derive(Clone, Debug, Default)]
pub struct RecordFormat {
    pub is_envelope: bool,
    pub key_from: Option<KeyPointer>,
    /// The booblik topic, if records get provenance headers.
    pub provenance: Option<String>,
    /// The operator's `max.request.size`.
    pub max_request_bytes: Option<usize>,
}

impl RecordFormat {
    pub fn new(settings: &Settings, max_request_bytes: Option<usize>) -> Self {
        Self {
            is_envelope: settings.envelope,
            key_from: settings.key_from.clone(),
            provenance: settings.provenance_headers.then(|| settings.topics.booblik_topic.clone()),
            max_request_bytes,
        }
    }

    pub fn has_keys(&self) -> bool {
        self.is_envelope || self.key_from.is_some()
    }

    /// The key of a record that is [opened](Self::open).
    #[inline]
    pub fn key<'a>(&self, record: &Envelope<'a>) -> Option<Cow<'a, [u8]>> {
        match &self.key_from {
            Some(pointer) => pointer.key(record.value?),
            None => record.key.map(Cow::Borrowed),
        }
    }

    /// The most that a record of `bytes` takes in a batch, beside its framing. A key that is copied from
    /// the record is no longer than that is.
    pub fn max_bytes(&self, bytes: usize) -> usize {
        bytes + self.key_from.as_ref().map_or(0, |_| bytes) + self.provenance_bytes()
    }

    /// The pipeline sends only envelopes that open, so nothing is lost by treating another as a value.
    pub fn open<'a>(&self, record: &'a [u8]) -> Envelope<'a> {
        if self.is_envelope
            && let Some(envelope) = Envelope::read(record)
        {
            return envelope;
        }
        Envelope::plain(record)
    }

    pub fn provenance_bytes(&self) -> usize {
        self.provenance.as_ref().map_or(0, |topic| topic.len() + PROVENANCE_BYTES)
    }

    /// How many bytes of records a request has room for, under `max.request.size`.
    pub fn request_room(&self) -> Option<usize> {
        self.max_request_bytes.map(|bytes| bytes.saturating_sub(REQUEST_OVERHEAD_BYTES))
    }

    /// Whether a record is too large even for a request of its own. An envelope's framing is no shorter
    /// than Kafka's.
    pub fn oversize(&self, record: &[u8]) -> Option<Cause> {
        let room = self.request_room()?;
        let key = self.key_from.as_ref().and_then(|pointer| pointer.key(record));
        let bytes = record.len() + key.map_or(0, |key| key.len());
        (bytes + self.provenance_bytes() > room).then_some(Cause::OverRequestSize { bytes })
    }
}
