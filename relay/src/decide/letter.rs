//! Dead letters: bad records with their origin and cause, a line of JSON each. `docs/repair.md`
//! describes the format.

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::batch::{Batch, Fingerprint, HEADER_BYTES, Position};
use super::envelope::{Envelope, NO_TIMESTAMP};
use super::event::{Cause, Loss};
use super::route::{Direction, Route};

const VERSION: u32 = 1;

/// Consecutive records with one flaw.
#[derive(Clone, Debug)]
pub struct Letter {
    pub partition: u32,
    pub batch: Batch,
    pub cause: Cause,
}

#[derive(Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Line {
    pub version: u32,
    pub source: String,
    pub booblik_topic: String,
    pub kafka_topic: String,
    pub partition: u32,
    pub offset: u64,
    pub cause: String,
    pub detail: String,
    pub timestamp_ms: Option<i64>,
    pub key: Option<String>,
    pub headers: Vec<(String, Option<String>)>,
    pub value: Option<String>,
}

impl Line {
    fn of(direction: Direction, route: &Route) -> Self {
        Self {
            version: VERSION,
            source: direction.order("booblik", "kafka").0.to_owned(),
            booblik_topic: route.booblik_topic.clone(),
            kafka_topic: route.kafka_topic.clone(),
            ..Self::default()
        }
    }

    pub fn is_of(&self, direction: Direction, route: &Route) -> bool {
        let ours = Self::of(direction, route);
        (self.version, &self.source, &self.booblik_topic, &self.kafka_topic)
            == (VERSION, &ours.source, &ours.booblik_topic, &ours.kafka_topic)
    }
}

impl Letter {
    /// For the record that `frames` starts with, which is whole and fails its checksum.
    pub fn corrupt(partition: u32, offset: u64, frames: &[u8]) -> Option<Self> {
        let before @ Fingerprint::Record { size, .. } = Fingerprint::of(frames)? else {
            return None;
        };
        let frame = Bytes::copy_from_slice(frames.get(..HEADER_BYTES + size as usize)?);
        let batch = Batch::of(offset, Position { next: offset + 1, before }, frame);
        Some(Self { partition, batch, cause: Cause::Corrupt })
    }

    pub fn loss(&self) -> Loss {
        Loss { offsets: self.batch.first()..self.batch.end().next, cause: self.cause }
    }

    pub fn write(
        &self,
        direction: Direction,
        route: &Route,
        out: &mut Vec<u8>,
    ) -> serde_json::Result<()> {
        let text = |bytes: Option<&[u8]>| bytes.map(|bytes| BASE64_STANDARD.encode(bytes));
        for (offset, record) in self.batch.records() {
            let from_kafka =
                Envelope::salvage(record).filter(|_| direction == Direction::KafkaToBooblik);
            let record = from_kafka.unwrap_or(Envelope::plain(record));
            let line = Line {
                partition: self.partition,
                offset,
                cause: self.cause.name().to_owned(),
                detail: self.cause.to_string(),
                timestamp_ms: Some(record.timestamp_ms).filter(|&ms| ms != NO_TIMESTAMP),
                key: text(record.key),
                headers: record
                    .headers
                    .iter()
                    .map(|&(name, it)| (name.to_owned(), text(it)))
                    .collect(),
                value: text(record.value),
                ..Line::of(direction, route)
            };
            serde_json::to_writer(&mut *out, &line)?;
            out.push(b'\n');
        }
        Ok(())
    }
}
