//! Dead letters: bad records with their origin and cause, a line of JSON each. `docs/repair.md`
//! describes the format.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};

use super::envelope::{Envelope, NO_TIMESTAMP};
use crate::core::{Batch, Cause, Loss, Mode, Settings};

const VERSION: u32 = 1;

/// Consecutive records with one flaw.
#[derive(Clone, Debug)]
pub struct DeadLetter {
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
    fn of(Settings { mode, topics, .. }: &Settings) -> Self {
        Self {
            version: VERSION,
            source: mode.order("booblik", "kafka").0.to_owned(),
            booblik_topic: topics.booblik_topic.clone(),
            kafka_topic: topics.kafka_topic.clone(),
            ..Self::default()
        }
    }

    pub fn is_of(&self, settings: &Settings) -> bool {
        let ours = Self::of(settings);
        (self.version, &self.source, &self.booblik_topic, &self.kafka_topic)
            == (VERSION, &ours.source, &ours.booblik_topic, &ours.kafka_topic)
    }
}

impl DeadLetter {
    pub fn loss(&self) -> Loss {
        Loss { offsets: self.batch.offsets(), cause: self.cause }
    }

    pub fn write(&self, settings: &Settings, out: &mut Vec<u8>) -> serde_json::Result<()> {
        let text = |bytes: Option<&[u8]>| bytes.map(|bytes| BASE64_STANDARD.encode(bytes));
        for (offset, record) in self.batch.records() {
            let from_kafka = Envelope::salvage(record).filter(|_| settings.mode == Mode::ToBooblik);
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
                ..Line::of(settings)
            };
            serde_json::to_writer(&mut *out, &line)?;
            out.push(b'\n');
        }
        Ok(())
    }
}
