//! A Kafka record, as the models and the tests know it.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Message {
    pub partition: u32,
    pub offset: u64,
    pub timestamp_ms: i64,
    pub key: Option<Vec<u8>>,
    pub headers: Vec<(String, Option<Vec<u8>>)>,
    pub value: Option<Vec<u8>>,
}

impl Message {
    /// Encodes the record as `docs/envelope.md` describes. This avoids the relay's encoder, so that
    /// it can check that encoder.
    pub fn envelope(&self) -> Vec<u8> {
        let number = |count: usize| (count as u64).to_be_bytes()[4..].to_vec();
        let field = |bytes: Option<&[u8]>| {
            bytes.map_or(vec![0xFF; 4], |bytes| [&number(bytes.len()), bytes].concat())
        };
        let mut parts = vec![b"\xB0KE\x01".to_vec(), self.timestamp_ms.to_be_bytes().to_vec()];
        parts.extend([field(self.key.as_deref()), number(self.headers.len())]);
        for (name, value) in &self.headers {
            parts.extend([field(Some(name.as_bytes())), field(value.as_deref())]);
        }
        parts.push(field(self.value.as_deref()));
        parts.concat()
    }

    /// The payload that booblik should get for this record.
    pub fn payload(&self, envelope: bool) -> Vec<u8> {
        if envelope { self.envelope() } else { self.value.clone().unwrap_or_default() }
    }
}

/// The one timestamp that the simulated Kafka refuses.
pub(crate) const REFUSED_TIMESTAMP_MS: i64 = 7_200_000;

pub(crate) fn has_refused_timestamp(payload: &[u8]) -> bool {
    payload.get(4..12) == Some(&REFUSED_TIMESTAMP_MS.to_be_bytes())
}
