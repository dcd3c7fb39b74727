//! Finds out why Kafka's validation has refused records, and whether each is itself at fault.
//!
//! The broker lists the records at fault. But it gives one code for all of them, so
//! the cause is taken from the topic's settings where the relay may read them.

use super::brokers::Brokers;
use super::record_format::RecordFormat;
use crate::core::{Batch, Cause, Failure, Report};

const KEYLESS: &str = "a compacted topic refuses records without a key, and booblik's have none unless an envelope gives one; set --key-from, or relay into a topic that is not compacted";
const CLOCK: &str =
    "the timestamps are this machine's time, and too far from the brokers'; check the clocks";
const UNKNOWN: &str = "Kafka refuses records as invalid, and does not say which; the relay goes on one record at a time";

impl Brokers {
    /// Replaces each [`Failure::Invalid`] with its cause.
    pub(crate) async fn explain_refusals(
        &self,
        report: &mut Report,
        batch: &Batch,
        format: &RecordFormat,
        topic: &str,
        now_ms: i64,
    ) {
        if !report.values().any(|failure| matches!(failure, Failure::Invalid { .. })) {
            return;
        }
        let topic_config = self.topic_config(topic).await;
        let is_singled_out =
            batch.count() == 1 || report.values().any(|it| *it == Failure::Bystander);
        let refused = |reason| Failure::Refused(format!("topic {topic}: {reason}"));
        for (index, (_, record)) in (0..).zip(batch.records()) {
            let Some(&Failure::Invalid { is_timestamp }) = report.get(&index) else { continue };
            let record = format.open(record);
            let failure = match topic_config.flaw(&record, now_ms) {
                _ if format.key_from.is_some() && !is_timestamp => refused(UNKNOWN),
                // Plain records have nothing but a value, so what is refused in one is refused in all.
                _ if !format.is_envelope => refused(if is_timestamp { CLOCK } else { KEYLESS }),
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
}
