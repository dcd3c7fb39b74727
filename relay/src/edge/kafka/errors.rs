//! What librdkafka's errors mean for a record, and what an operator can do about them.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::types::RDKafkaRespErr;

use crate::decide::delivery::Failure;

/// An error code of the wire protocol. librdkafka has the same numbers, and a text for each.
pub(super) fn code(number: i16) -> RDKafkaErrorCode {
    RDKafkaRespErr::try_from(i32::from(number)).map_or(RDKafkaErrorCode::Unknown, Into::into)
}

pub(super) fn failure(error: &KafkaError, topic: &str) -> Failure {
    use RDKafkaErrorCode::{
        Fatal, InvalidDifferentRecord, InvalidRecord, InvalidTimestamp, MessageBatchTooLarge,
        MessageSizeTooLarge, PurgeInflight, PurgeQueue,
    };
    match error.rdkafka_error_code() {
        Some(MessageSizeTooLarge | MessageBatchTooLarge) => Failure::TooLarge,
        Some(PurgeQueue | PurgeInflight | Fatal) => Failure::Abandoned,
        Some(InvalidDifferentRecord) => Failure::Bystander,
        Some(code @ (InvalidRecord | InvalidTimestamp)) => {
            Failure::Invalid { is_timestamp: code == InvalidTimestamp }
        }
        Some(code) => Failure::Refused(explain(code, topic)),
        None => Failure::Refused(error.to_string()),
    }
}

pub(super) fn explain(code: RDKafkaErrorCode, topic: &str) -> String {
    use RDKafkaErrorCode as Code;
    let remedy = match code {
        Code::UnknownTopicOrPartition | Code::UnknownTopic | Code::UnknownPartition => {
            "create the topic, or correct KAFKA_TOPIC"
        }
        Code::GroupAuthorizationFailed => "allow the relay to read the group KAFKA_GROUP",
        Code::InconsistentGroupProtocol => {
            "the members of KAFKA_GROUP must share the range or roundrobin assignor"
        }
        Code::InvalidSessionTimeout => "set session.timeout.ms to a value that the brokers allow",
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
    format!("topic {topic}: {code}; {remedy}")
}

pub(super) fn explain_error(error: &KafkaError, topic: &str) -> String {
    error.rdkafka_error_code().map_or_else(|| error.to_string(), |code| explain(code, topic))
}

/// Whether an error says only that some broker cannot be reached. librdkafka keeps trying, and may
/// not need that broker at all.
pub(super) fn is_about_a_connection(error: &KafkaError) -> bool {
    use RDKafkaErrorCode::{
        AllBrokersDown, Authentication, BrokerTransportFailure, OperationTimedOut, Resolve, SSL,
    };
    matches!(
        error,
        KafkaError::MessageConsumption(
            AllBrokersDown
                | BrokerTransportFailure
                | OperationTimedOut
                | Resolve
                | Authentication
                | SSL
        )
    )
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
