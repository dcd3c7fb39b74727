//! What librdkafka's errors mean for a record, and what an operator can do about them.

use rdkafka::error::{KafkaError, RDKafkaErrorCode};

use crate::decide::delivery::Failure;

pub(super) fn failure(error: &KafkaError, topic: &str) -> Failure {
    use RDKafkaErrorCode::{
        Fatal, MessageBatchTooLarge, MessageSizeTooLarge, PurgeInflight, PurgeQueue,
    };
    match error.rdkafka_error_code() {
        Some(MessageSizeTooLarge | MessageBatchTooLarge) => Failure::TooLarge,
        Some(PurgeQueue | PurgeInflight | Fatal) => Failure::Abandoned,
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
        Code::InvalidRecord => {
            "a compacted topic refuses records without a key, and booblik's have none: set cleanup.policy=delete"
        }
        Code::TopicAuthorizationFailed | Code::ClusterAuthorizationFailed => {
            "allow the relay to describe the topic and write to it"
        }
        _ => "see the Kafka brokers' logs",
    };
    format!("topic {topic}: {code}; {remedy}")
}
