//! Sends librdkafka's own log and errors to the debug log.
//!
//! librdkafka repeats itself, and the pipeline reports each failure that matters once.

use rdkafka::ClientContext;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::error::KafkaError;

#[derive(Default)]
pub(super) struct Context<T> {
    pub(super) own: T,
}

impl<T: Send + Sync> ClientContext for Context<T> {
    fn log(&self, _: RDKafkaLogLevel, facility: &str, text: &str) {
        tracing::debug!(facility, text, "librdkafka");
    }

    fn error(&self, error: KafkaError, text: &str) {
        tracing::debug!(error = error.to_string(), text, "librdkafka");
    }
}
