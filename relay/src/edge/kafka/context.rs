//! What every client does with librdkafka's running commentary.
//!
//! The pipeline reports what matters once, so the commentary is for debugging. But rdkafka's errors
//! are bare codes, and the text of the latest one is kept to explain them.

use std::sync::{Mutex, PoisonError};

use rdkafka::ClientContext;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::error::{KafkaError, RDKafkaErrorCode};

type Told = (Option<RDKafkaErrorCode>, String);

#[derive(Default)]
pub(super) struct Context<T> {
    pub(super) own: T,
    last_error: Mutex<Option<Told>>,
}

impl<T> Context<T> {
    pub(super) fn new(own: T) -> Self {
        Self { own, last_error: Mutex::default() }
    }

    pub(super) fn last_error(&self) -> Option<Told> {
        self.last_error.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub(super) fn forget_error(&self) {
        self.last_error.lock().unwrap_or_else(PoisonError::into_inner).take();
    }
}

impl<T: Send + Sync> ClientContext for Context<T> {
    fn log(&self, _: RDKafkaLogLevel, facility: &str, text: &str) {
        tracing::debug!(facility, text, "librdkafka");
    }

    fn error(&self, error: KafkaError, text: &str) {
        tracing::debug!(error = error.to_string(), text, "librdkafka");
        // The count of dead brokers follows each cause, and the timings would make each repeat look like news.
        let (code, text) =
            (error.rdkafka_error_code(), text.split(" (after ").next().unwrap_or(text));
        if code != Some(RDKafkaErrorCode::AllBrokersDown) {
            *self.last_error.lock().unwrap_or_else(PoisonError::into_inner) =
                Some((code, text.to_owned()));
        }
    }
}
