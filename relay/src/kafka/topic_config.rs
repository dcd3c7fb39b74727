//! The settings by which a Kafka topic refuses a record for what it is.

use std::collections::BTreeMap;

use crate::core::Cause;
use crate::format::envelope::{Envelope, NO_TIMESTAMP};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TopicConfig {
    pub is_compacted: bool,
    pub max_message_bytes: Option<usize>,
    /// How far a timestamp may lie before and after the broker's clock.
    before_max_ms: Option<u64>,
    after_max_ms: Option<u64>,
}

impl TopicConfig {
    pub fn new(settings: &BTreeMap<String, String>) -> Self {
        let text = |name: &str| settings.get(name).map_or("", String::as_str);
        // Kafka before 3.6 has one limit for both sides, and 3.x falls back on it.
        let limit = |side: &str| {
            let limit = |side| text(&format!("message.timestamp.{side}.max.ms")).parse().ok();
            let limits = [limit(side), limit("difference")].into_iter().flatten();
            limits.min().filter(|_| text("message.timestamp.type") != "LogAppendTime")
        };
        Self {
            is_compacted: text("cleanup.policy").contains("compact"),
            max_message_bytes: text("max.message.bytes").parse().ok(),
            before_max_ms: limit("before"),
            after_max_ms: limit("after"),
        }
    }

    /// Why the topic refuses a record at time `now_ms`, other than for its size.
    pub fn flaw(self, record: &Envelope, now_ms: i64) -> Option<Cause> {
        let ms = record.timestamp_ms;
        let max_ms = if ms > now_ms { self.after_max_ms } else { self.before_max_ms };
        if self.is_compacted && record.key.is_none() {
            return Some(Cause::NoKey);
        }
        (ms != NO_TIMESTAMP && max_ms.is_some_and(|max_ms| ms.abs_diff(now_ms) > max_ms))
            .then_some(Cause::Timestamp { ms, now_ms, max_ms })
    }
}
