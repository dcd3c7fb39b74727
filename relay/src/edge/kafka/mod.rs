//! Kafka, through librdkafka: a producer, a member of a consumer group, a reader, and the state topic.

mod admin;
mod context;
mod errors;
mod group;
mod headers;
mod offsets;
mod producer;
mod queue;
mod reader;
mod settings;
mod state;

use std::time::Duration;

use rdkafka::client::Client;
use rdkafka::config::{ClientConfig, RDKafkaLogLevel};
use rdkafka::error::RDKafkaErrorCode;
use rdkafka::metadata::{MetadataPartition, MetadataTopic};

use self::context::Context;
use self::errors::explain;
pub use self::group::KafkaGroup;
pub use self::producer::{KafkaProducer, KafkaSink};
pub use self::settings::ClientSettings;
pub use self::state::KafkaState;

/// For each blocking question.
const DEADLINE: Duration = Duration::from_secs(4);

#[derive(Clone)]
pub struct KafkaOptions {
    pub bootstrap: String,
    /// Partition n goes to n modulo the topic's count, instead of being spread over all.
    pub mirror: bool,
    pub provenance_headers: bool,
    pub group: String,
    pub client: ClientSettings,
}

struct Partitions {
    /// Never zero.
    count: u32,
    /// Those that have a leader.
    led: Vec<i32>,
    /// The fewest replicas that any has.
    replicas: usize,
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
        client: &Client<Context<impl Send + Sync>>,
        topic: &str,
    ) -> Result<Partitions, String> {
        self.describe(client, topic)?.map_err(|code| explain(code, topic))
    }

    /// The same, with the topic's own error apart.
    fn describe(
        &self,
        client: &Client<Context<impl Send + Sync>>,
        topic: &str,
    ) -> Result<Result<Partitions, RDKafkaErrorCode>, String> {
        let metadata = client.fetch_metadata(Some(topic), DEADLINE).map_err(|error| {
            let (code, text) = client
                .context()
                .last_error()
                .unwrap_or_else(|| (error.rdkafka_error_code(), error.to_string()));
            let (verb, remedy) = match code {
                Some(RDKafkaErrorCode::Authentication) => {
                    ("refuses the login", "check the user, the password and sasl.mechanism")
                }
                // Under TLS 1.3 a refused certificate shows only after the handshake, as a broken connection.
                _ if code == Some(RDKafkaErrorCode::SSL) || text.contains("SSL alert") => (
                    "fails TLS",
                    "check the trusted authorities, the host's name and the client's certificate",
                ),
                _ => (
                    "does not answer",
                    "check that Kafka runs at KAFKA_BOOTSTRAP, and security.protocol",
                ),
            };
            format!("{} {verb} ({text}); {remedy}", self.bootstrap)
        })?;
        client.context().forget_error();
        let found = metadata.topics().first();
        let code = found.and_then(MetadataTopic::error).map(RDKafkaErrorCode::from);
        let (None, Some(all @ [_, ..])) = (code, found.map(MetadataTopic::partitions)) else {
            return Ok(Err(code.unwrap_or(RDKafkaErrorCode::UnknownTopicOrPartition)));
        };
        Ok(Ok(Partitions {
            count: u32::try_from(all.len()).map_err(|error| error.to_string())?,
            led: all.iter().filter(|it| it.leader() >= 0).map(MetadataPartition::id).collect(),
            replicas: all.iter().map(|it| it.replicas().len()).min().unwrap_or(1),
        }))
    }
}
