//! Kafka. librdkafka produces, and is the member of a consumer group. All reading goes through `wire`.

mod admin;
mod context;
mod errors;
mod group;
mod offsets;
mod producer;
mod queue;
mod read_back;
mod reader;
mod refusals;
mod settings;
mod state;
mod wire;

use std::time::Duration;

use rdkafka::config::{ClientConfig, RDKafkaLogLevel};

pub use self::errors::Remedies;
pub use self::group::KafkaGroup;
pub use self::producer::{KafkaProducer, KafkaSink};
pub use self::refusals::now_ms;
pub use self::settings::ClientSettings;
pub use self::state::KafkaState;
pub use self::wire::Brokers;

/// How long Kafka may take to answer one request.
const DEADLINE: Duration = Duration::from_secs(4);

#[derive(Clone)]
pub struct KafkaOptions {
    pub bootstrap: String,
    /// Partition n goes to n modulo the topic's count, instead of being spread over all.
    pub mirror: bool,
    pub provenance_headers: bool,
    pub group: String,
    pub client: ClientSettings,
    pub remedies: Remedies,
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
}
