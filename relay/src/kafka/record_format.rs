//! What Kafka record each of booblik's records becomes, whichever producer sends it.

use crate::core::Cause;
use crate::format::envelope::Envelope;

/// More than a request needs beside its records.
const REQUEST_OVERHEAD_BYTES: usize = 1024;
/// More than the provenance headers need beside the topic's name.
const PROVENANCE_BYTES: usize = 100;

#[derive(Clone, Debug, Default)]
pub struct RecordFormat {
    pub is_envelope: bool,
    /// The booblik topic, if records get provenance headers.
    pub provenance: Option<String>,
    /// The operator's `max.request.size`.
    pub max_request_bytes: Option<usize>,
}

impl RecordFormat {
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
        (record.len() + self.provenance_bytes() > self.request_room()?)
            .then_some(Cause::OverRequestSize { bytes: record.len() })
    }
}
