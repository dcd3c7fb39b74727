//! What librdkafka's errors mean for a record, and what an operator can do about them.

use std::cell::Cell;
use std::fmt::Display;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};

use crate::core::{Error, Failure};
use crate::kafka::errors::Remedies;

pub(super) fn failure(error: &KafkaError, topic: &str) -> Failure {
    match error.rdkafka_error_code() {
        Some(Code::MessageSizeTooLarge | Code::MessageBatchTooLarge) => Failure::TooLarge,
        Some(Code::PurgeQueue | Code::PurgeInflight | Code::Fatal) => Failure::Abandoned,
        Some(Code::InvalidDifferentRecord) => Failure::Bystander,
        Some(code @ (Code::InvalidRecord | Code::InvalidTimestamp)) => {
            Failure::Invalid { is_timestamp: code == Code::InvalidTimestamp }
        }
        Some(code) => Failure::Refused(Remedies::default().explain(code, topic).to_string()),
        None => Failure::Refused(error.to_string()),
    }
}

impl Remedies {
    pub(super) fn explain_error(&self, error: &KafkaError, topic: &str) -> Error {
        error
            .rdkafka_error_code()
            .map_or_else(|| Error::retry(error), |code| self.explain(code, topic))
    }
}

pub(super) fn cannot_start(error: impl Display) -> Error {
    Error::retry(error).context("cannot start Kafka's client")
}

/// Whether an error says only that some broker cannot be reached. librdkafka keeps trying, and may
/// not need that broker at all.
pub(super) fn is_about_a_connection(error: &KafkaError) -> bool {
    let KafkaError::MessageConsumption(code) = error else { return false };
    matches!(code, Code::AllBrokersDown | Code::BrokerTransportFailure | Code::OperationTimedOut)
        || matches!(code, Code::Resolve | Code::Authentication | Code::SSL)
}

/// rdkafka's only way to say that a broker's text is not UTF-8 is to unwind. That is caught here,
/// and kept out of the log.
pub(super) fn if_utf8<T>(read: impl FnOnce() -> T) -> Option<T> {
    thread_local!(static IS_READING: Cell<bool> = const { Cell::new(false) });
    static HUSH: Once = Once::new();
    HUSH.call_once(|| {
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            if !IS_READING.get() {
                report(info);
            }
        }));
    });
    IS_READING.set(true);
    let text = panic::catch_unwind(AssertUnwindSafe(read)).ok();
    IS_READING.set(false);
    text
}
