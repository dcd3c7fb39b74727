//! Finds out why Kafka's validation has refused records, and whether each is itself at fault.
//!
//! The broker lists the records at fault. But with more than one in a batch librdkafka gives them all
//! the same vague code, so the cause is taken from the topic's settings where the relay may read them.

use std::time::SystemTime;

use crate::core::{Batch, Cause, Failure, Report};
use crate::format::envelope::Envelope;
use crate::kafka::topic_config::TopicConfig;
use crate::pipeline::Content;

const KEYLESS: &str = "a compacted topic refuses records without a key, and booblik's have none unless an envelope gives one; relay into a topic that is not compacted";
const CLOCK: &str =
    "the timestamps are this machine's time, and too far from the brokers'; check the clocks";
const UNKNOWN: &str = "Kafka refuses records as invalid, and does not say which; the relay goes on one record at a time";

pub fn now_ms() -> i64 {
    SystemTime::UNIX_EPOCH
        .elapsed()
        .map_or(0, |since| since.as_millis().try_into().unwrap_or(i64::MAX))
}

/// Replaces each [`Failure::Invalid`] with its cause.
pub(super) fn explain(
    report: &mut Report,
    batch: &Batch,
    content: Content,
    topic_config: TopicConfig,
    topic: &str,
) {
    let is_singled_out = batch.count() == 1 || report.values().any(|it| *it == Failure::Bystander);
    let (refused, now_ms) =
        (|reason| Failure::Refused(format!("topic {topic}: {reason}")), now_ms());
    for (index, (_, record)) in (0..).zip(batch.records()) {
        let Some(&Failure::Invalid { is_timestamp }) = report.get(&index) else { continue };
        let record = content.open(record).unwrap_or(Envelope::plain(record));
        let failure = match topic_config.flaw(&record, now_ms) {
            // Plain records have nothing but a value, so what is refused in one is refused in all.
            _ if content == Content::Values => refused(if is_timestamp { CLOCK } else { KEYLESS }),
            Some(cause) => Failure::Bad(cause),
            None if !is_singled_out => refused(UNKNOWN),
            None if is_timestamp => {
                Failure::Bad(Cause::Timestamp { ms: record.timestamp_ms, now_ms, max_ms: None })
            }
            None => Failure::Bad(Cause::Invalid),
        };
        report.insert(index, failure);
    }
}
