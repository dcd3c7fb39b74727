//! What librdkafka's errors mean for a record, and what an operator can do about them.

use std::cell::Cell;
use std::fmt::Display;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::types::RDKafkaRespErr;

use crate::core::{Error, Failure};

/// An error code of the wire protocol. librdkafka has the same numbers, and a text for each.
pub(super) fn code(number: i16) -> Code {
    RDKafkaRespErr::try_from(i32::from(number)).map_or(Code::Unknown, Into::into)
}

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

/// Words the remedies for Kafka's errors, so that they name the settings that the route really uses.
#[derive(Clone, Default)]
pub struct Remedies {
    /// In exactly once: the name of the state topic, and so of the group.
    pub state_topic: Option<String>,
}

impl Remedies {
    pub(super) fn group(&self) -> &str {
        self.state_topic.as_deref().unwrap_or("KAFKA_GROUP")
    }

    pub(super) fn explain(&self, code: Code, topic: &str) -> Error {
        let (group, is_state) = (self.group(), self.state_topic.as_deref() == Some(topic));
        let setting = if is_state { "RELAY_STATE_TOPIC" } else { "KAFKA_TOPIC" };
        let remedy = match code {
            Code::UnknownTopicOrPartition | Code::UnknownTopic | Code::UnknownPartition => {
                &format!("create the topic, or correct {setting}")
            }
            Code::GroupAuthorizationFailed => &format!("allow the relay to read the group {group}"),
            Code::InconsistentGroupProtocol => {
                &format!("the members of {group} must share the range or roundrobin assignor")
            }
            Code::InvalidSessionTimeout => {
                "set session.timeout.ms to a value that the brokers allow"
            }
            Code::UnknownMemberId => {
                "a relay or another consumer owns the group's partitions; after a kill, it does for 10 s more"
            }
            Code::TransactionalIdAuthorizationFailed => {
                "allow the relay to write with the transactional ids that start with the state topic's name"
            }
            Code::Fenced | Code::ProducerFenced | Code::InvalidProducerEpoch => {
                "another replica has taken the partition, or the transaction took longer than transaction.timeout.ms"
            }
            Code::InvalidTransactionTimeout => {
                "set transaction.timeout.ms to a value that the brokers allow"
            }
            Code::CoordinatorNotAvailable => {
                "check Kafka's brokers; with fewer than three, lower transaction.state.log.replication.factor and transaction.state.log.min.isr"
            }
            Code::TopicAuthorizationFailed | Code::ClusterAuthorizationFailed => {
                "allow the relay to describe the topic, and to write or read it"
            }
            _ => "see the Kafka brokers' logs",
        };
        Error::retry(format!("topic {topic}: {code}")).remedy(remedy)
    }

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
