//! Kafka, through librdkafka: a producer, a member of a consumer group, and a reader.

mod context;
mod errors;
mod group;
mod headers;
mod producer;
mod queue;
mod reader;

use std::time::Duration;

use rdkafka::ClientContext;
use rdkafka::client::Client;
use rdkafka::config::{ClientConfig, RDKafkaLogLevel};
use rdkafka::error::RDKafkaErrorCode;
use rdkafka::metadata::{MetadataPartition, MetadataTopic};

use self::errors::explain;
pub use self::group::KafkaGroup;
pub use self::producer::{KafkaProducer, KafkaSink};

/// For each blocking question.
const DEADLINE: Duration = Duration::from_secs(4);

#[derive(Clone, Debug)]
pub struct KafkaOptions {
    pub bootstrap: String,
    /// Partition n goes to n modulo the topic's count, instead of being spread over all.
    pub mirror: bool,
    pub provenance_headers: bool,
    pub group: String,
}

struct Partitions {
    /// Never zero.
    count: u32,
    /// Those that have a leader.
    led: Vec<i32>,
}

impl KafkaOptions {
    /// What every client starts from.
    fn config(&self) -> ClientConfig {
        let mut config = ClientConfig::new();
        config
            .set("bootstrap.servers", &self.bootstrap)
            .set("client.id", "booblik-relay")
            .set("socket.keepalive.enable", "true")
            .set("socket.nagle.disable", "true")
            .set_log_level(RDKafkaLogLevel::Warning);
        config
    }

    /// Blocks until Kafka answers.
    fn partitions(
        &self,
        client: &Client<impl ClientContext>,
        topic: &str,
    ) -> Result<Partitions, String> {
        let metadata = client.fetch_metadata(Some(topic), DEADLINE).map_err(|error| {
            format!(
                "{} does not answer ({error}); check that Kafka runs at KAFKA_BOOTSTRAP",
                self.bootstrap
            )
        })?;
        let found = metadata.topics().first();
        match (
            found.and_then(MetadataTopic::error).map(RDKafkaErrorCode::from),
            found.map(MetadataTopic::partitions),
        ) {
            (None, Some(all @ [_, ..])) => Ok(Partitions {
                count: u32::try_from(all.len()).map_err(|error| error.to_string())?,
                led: all.iter().filter(|it| it.leader() >= 0).map(MetadataPartition::id).collect(),
            }),
            (code, _) => {
                Err(explain(code.unwrap_or(RDKafkaErrorCode::UnknownTopicOrPartition), topic))
            }
        }
    }
}
