//! What every client does with librdkafka's running commentary.
//!
//! The pipeline reports what matters once, so the commentary is for debugging. But rdkafka's errors
//! are bare codes, and the text of the latest one is kept to explain them.

use std::sync::{Mutex, PoisonError};

use rdkafka::ClientContext;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::error::KafkaError;

#[derive(Default)]
pub(super) struct Context<T> {
    pub(super) own: T,
    last_error: Mutex<String>,
}

impl<T> Context<T> {
    pub(super) fn new(own: T) -> Self {
        Self { own, last_error: Mutex::default() }
    }

    pub(super) fn last_error(&self) -> String {
        self.last_error.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }
}

impl<T: Send + Sync> ClientContext for Context<T> {
    fn log(&self, _: RDKafkaLogLevel, facility: &str, text: &str) {
        tracing::debug!(facility, text, "librdkafka");
    }

    fn error(&self, error: KafkaError, text: &str) {
        tracing::debug!(error = error.to_string(), text, "librdkafka");
        text.clone_into(&mut self.last_error.lock().unwrap_or_else(PoisonError::into_inner));
    }
}
