//! The settings. Every flag has a variable, and the flag wins.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, ValueEnum};

use super::log::LogFormat;
use super::values::{self, Bootstrap, Port, number, topic, word};
use crate::adapters::kafka::{ClientSettings, KafkaOptions, ProducerChoice};
use crate::booblik::codec::Ack;
use crate::core::address::Address;
use crate::core::key_partitioner::KeyHash;
use crate::core::key_pointer::KeyPointer;
use crate::core::rate::Rate;
use crate::core::{
    Error, Mode, OnBadRecord, OnGap, OnRewind, Result, Settings, Start, Topics,
    check_booblik_topic, check_kafka_topic,
};
use crate::kafka::errors::Remedies;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Direction {
    BooblikToKafka,
    KafkaToBooblik,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum State {
    File,
    Kafka,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Partitioning {
    Kafka,
    Mirror,
}

const TO_KAFKA: &str = "booblik-to-kafka only";
const TO_BOOBLIK: &str = "kafka-to-booblik only";

#[derive(Args)]
#[command(next_help_heading = "Settings")]
#[expect(clippy::struct_excessive_bools, reason = "they are the flags")]
pub struct Cli {
    /// booblik-to-kafka or kafka-to-booblik (required)
    #[arg(long, env = "RELAY_DIRECTION", value_parser = word::<Direction>)]
    direction: Direction,
    /// booblik's topic (required)
    #[arg(long, env = "BOOBLIK_TOPIC", value_parser = topic(check_booblik_topic))]
    booblik_topic: String,
    /// Kafka's topic (required)
    #[arg(long, env = "KAFKA_TOPIC", value_parser = topic(check_kafka_topic))]
    kafka_topic: String,
    /// Kafka's brokers, as host:port with commas between (required, here or in the properties)
    #[arg(long, env = "KAFKA_BOOTSTRAP", value_parser = values::brokers)]
    kafka_bootstrap: Option<Bootstrap>,
    /// A properties file for Kafka's client, as Java's or librdkafka's tools take it
    #[arg(long, env = "KAFKA_PROPERTIES", value_parser = values::path)]
    kafka_properties: Option<PathBuf>,
    #[arg(skip)]
    pub(super) client: ClientSettings,
    /// booblik's host [default: 127.0.0.1]
    #[arg(long, env = "BOOBLIK_HOST", value_parser = values::host)]
    pub(super) booblik_host: Option<String>,
    /// booblik's port
    #[arg(long, env = "BOOBLIK_PORT", default_value = "9092", value_parser = values::port)]
    pub(super) booblik_port: Port,
    /// Where the checkpoint and dead letters are kept
    #[arg(long, env = "STATE_DIR", default_value = "/var/lib/relay", value_parser = values::path)]
    pub state_dir: PathBuf,

    /// Where to begin when no position is stored: earliest or latest
    #[arg(long, env = "RELAY_START", default_value = "earliest",
        value_parser = word::<Start>)]
    start: Start,
    /// Where positions are kept: file, or kafka for exactly-once delivery and replicas
    #[arg(long, env = "RELAY_STATE", help_heading = TO_KAFKA, default_value = "file", 
        value_parser = word::<State>)]
    state: State,
    /// With --state kafka: names the state topic, the group and the transactional ids [default: made from both topics]
    #[arg(long, env = "RELAY_STATE_TOPIC", help_heading = TO_KAFKA, value_parser = topic(check_kafka_topic))]
    state_topic: Option<String>,
    /// kafka (its default partitioner), or mirror (partition n to n modulo the count, in order)
    #[arg(long, env = "RELAY_PARTITIONING", help_heading = TO_KAFKA, default_value = "kafka", 
        value_parser = word::<Partitioning>)]
    partitioning: Partitioning,
    /// A JSON Pointer, such as /customer/id, to the string or number in each record that becomes its key
    #[arg(long, env = "RELAY_KEY_FROM", help_heading = TO_KAFKA, value_parser = values::pointer)]
    key_from: Option<KeyPointer>,
    /// Add headers with each record's source topic, partition and offset; toward booblik, only to envelopes
    #[arg(long, env = "RELAY_PROVENANCE_HEADERS")]
    provenance_headers: bool,
    /// What writes to Kafka: direct, librdkafka, or auto for direct unless a setting or an old broker needs librdkafka
    #[arg(long, env = "RELAY_PRODUCER", help_heading = TO_KAFKA, default_value = "auto", value_parser = word::<ProducerChoice>)]
    producer: ProducerChoice,
    /// booblik's records are envelopes, which keep Kafka's key, headers, timestamp and null value
    #[arg(long, env = "RELAY_ENVELOPE")]
    envelope: bool,
    /// When retention or a hole took records: halt or skip
    #[arg(long, env = "RELAY_ON_GAP", default_value = "halt", value_parser = word::<OnGap>)]
    on_gap: OnGap,
    /// When the log was rewound or replaced: halt or replay
    #[arg(long, env = "RELAY_ON_REWIND", default_value = "halt",
        value_parser = word::<OnRewind>)]
    on_rewind: OnRewind,
    /// When a record is corrupt, or the other side cannot take it: halt, skip or dead-letter
    #[arg(long, env = "RELAY_ON_BAD_RECORD", default_value = "halt", value_parser = word::<OnBadRecord>)]
    on_bad_record: OnBadRecord,
    /// Exit at the end offsets seen at the start
    #[arg(long, env = "RELAY_UNTIL_CAUGHT_UP")]
    until_caught_up: bool,

    /// Bytes fetched and not yet checkpointed, at most
    #[arg(long, env = "RELAY_WINDOW_BYTES", default_value = "12582912", value_parser = number(4096..=1_u32 << 30))]
    window_bytes: u32,
    /// Records sent and not yet checkpointed, at most: what a crash can repeat
    #[arg(long, env = "RELAY_WINDOW_RECORDS", default_value = "50000", value_parser = number(1..=10_000_000_u32))]
    window_records: u32,
    /// Send no more records than this in a second
    #[arg(long, env = "RELAY_MAX_RECORDS_PER_SECOND", value_parser = number(1..=1_u64 << 40))]
    max_records_per_second: Option<u64>,
    /// Send no more bytes than this in a second
    #[arg(long, env = "RELAY_MAX_BYTES_PER_SECOND", value_parser = number(1..=1_u64 << 40))]
    max_bytes_per_second: Option<u64>,
    /// Seconds to wait for acknowledgements after SIGTERM or Ctrl-C
    #[arg(long, env = "RELAY_SHUTDOWN_SECONDS", default_value = "8", value_parser = number(1..=3600_u64))]
    shutdown_seconds: u64,

    /// The address of /health, /ready, /stats and /metrics
    #[arg(long, env = "HTTP_HOST", default_value = "127.0.0.1", value_parser = values::host)]
    pub(super) http_host: String,
    /// Their port; 0 takes any free one
    #[arg(long, env = "HTTP_PORT", default_value = "8080", value_parser = number(0..=u16::MAX))]
    pub(super) http_port: u16,
    /// The relay's name in /stats
    #[arg(long, env = "RELAY_NAME", default_value = "relay", value_parser = values::text)]
    pub(super) name: String,
    /// Show the start of the latest record in /stats
    #[arg(long, env = "RELAY_SHOW_LAST_RECORD")]
    pub(super) show_last_record: bool,
    /// error, warn, info or debug
    #[arg(long, env = "RELAY_LOG_LEVEL", default_value = "info", value_parser = values::level)]
    pub(super) log_level: tracing::Level,
    /// text or json
    #[arg(long, env = "RELAY_LOG_FORMAT", default_value = "text",  value_parser = word::<LogFormat>)]
    pub(super) log_format: LogFormat,

    /// The consumer group that holds the position [default: group.id in the properties, or booblik-relay]
    #[arg(long, env = "KAFKA_GROUP", help_heading = TO_BOOBLIK)]
    kafka_group: Option<OsString>,
    /// forced (2), or written (1), which loses records if booblik's machine loses power
    #[arg(long, env = "BOOBLIK_ACK", default_value = "forced", help_heading = TO_BOOBLIK, value_parser = word::<Ack>)]
    pub booblik_ack: Ack,
    /// How a key picks its partition: fnv1a, or java as booblik's clients before 0.3.0 did
    #[arg(long, env = "RELAY_KEY_HASH", default_value = "fnv1a", help_heading = TO_BOOBLIK, value_parser = word::<KeyHash>)]
    pub key_hash: KeyHash,
}

impl Cli {
    /// Reads the settings of Kafka's client, and checks what no single flag can.
    pub(super) fn complete(&mut self, client_flags: &[String]) -> Result<()> {
        let text = |text: OsString| text.to_string_lossy().into_owned();
        let variables = std::env::vars_os().map(|(name, value)| (text(name), text(value)));
        self.client =
            ClientSettings::read(self.kafka_properties.as_deref(), variables, client_flags)?;
        if self.kafka_bootstrap.is_none() {
            let given = self.client.bootstrap.as_ref().ok_or(Error::usage(
                "KAFKA_BOOTSTRAP is required: set it, or give --kafka-bootstrap",
            ))?;
            self.kafka_bootstrap =
                Some(values::brokers(given).map_err(|error| error.context("bootstrap.servers"))?);
        }
        if self.kafka_bootstrap.as_ref().is_some_and(|it| it.asks_for_tls)
            && !self.client.protocol().ends_with("ssl")
        {
            return Err(Error::usage(
                "one of Kafka's addresses asks for TLS, and security.protocol does not",
            )
            .remedy("set that to SSL or SASL_SSL, with -X or KAFKA_PROPERTIES"));
        }
        if self.state == State::Kafka && self.direction == Direction::KafkaToBooblik {
            return Err(Error::usage("RELAY_STATE=kafka is for booblik-to-kafka: booblik has no transactions, and this direction keeps its position in KAFKA_GROUP anyway").remedy("remove it"));
        }
        if self.state == State::Kafka && self.state_topic_name() == self.kafka_topic {
            return Err(Error::usage("RELAY_STATE_TOPIC is KAFKA_TOPIC")
                .remedy("give the positions a topic of their own"));
        }
        if self.key_from.is_some() && self.envelope && self.direction == Direction::BooblikToKafka {
            return Err(Error::usage(
                "RELAY_KEY_FROM is for plain records, and envelopes bring their own keys",
            )
            .remedy("remove it, or RELAY_ENVELOPE"));
        }
        if self.producer == ProducerChoice::Direct
            && self.direction == Direction::BooblikToKafka
            && let Some(names) = self.client.needs_librdkafka()
        {
            return Err(Error::usage(format!("the direct producer does not have {names}"))
                .remedy("remove that, or set RELAY_PRODUCER to auto"));
        }
        if self.direction == Direction::KafkaToBooblik {
            let group = self.group_name().map_err(|error| error.context("KAFKA_GROUP"))?;
            if self.client.group.as_ref().is_some_and(|other| !other.is_empty() && *other != group)
            {
                self.client
                    .warnings
                    .push(format!("group.id is overridden by KAFKA_GROUP, which is {group:?}"));
            }
        } else if self.client.group.is_some() {
            self.client.ignored.push("group.id".to_owned());
        }
        Ok(())
    }

    pub fn booblik(&self) -> Address {
        let host = self.booblik_host.as_deref().or(self.booblik_port.host.as_deref());
        Address { host: host.unwrap_or("127.0.0.1").to_owned(), port: self.booblik_port.number }
    }

    pub fn dead_letters_dir(&self) -> PathBuf {
        self.state_dir.join("dead-letters")
    }

    /// The other direction has no group, and takes any value for it.
    fn group_name(&self) -> Result<String> {
        let from_file = self.client.group.as_deref().filter(|name| !name.is_empty());
        values::text(match &self.kafka_group {
            Some(name) => name.to_str().ok_or(Error::usage("it is not UTF-8"))?,
            None => from_file.unwrap_or("booblik-relay"),
        })
    }

    /// A warning, if a setting asks for something that this relay does not do.
    pub(super) fn idle_settings(&self) -> Option<&'static str> {
        if self.direction == Direction::KafkaToBooblik
            && (self.partitioning == Partitioning::Mirror || self.key_from.is_some())
        {
            return Some(
                "RELAY_PARTITIONING and RELAY_KEY_FROM have no effect from Kafka to booblik",
            );
        }
        if self.direction == Direction::KafkaToBooblik && self.provenance_headers && !self.envelope
        {
            return Some(
                "RELAY_PROVENANCE_HEADERS has no effect from Kafka to booblik without RELAY_ENVELOPE",
            );
        }
        if self.direction == Direction::KafkaToBooblik && self.producer != ProducerChoice::Auto {
            return Some("RELAY_PRODUCER has no effect from Kafka to booblik");
        }
        (self.state_topic.is_some() && self.state != State::Kafka)
            .then_some("RELAY_STATE_TOPIC has no effect without RELAY_STATE=kafka")
    }

    pub(super) fn topics(&self) -> Topics {
        Topics { booblik_topic: self.booblik_topic.clone(), kafka_topic: self.kafka_topic.clone() }
    }

    fn state_topic_name(&self) -> String {
        self.state_topic.clone().unwrap_or_else(|| self.topics().state_topic())
    }

    /// This is the one place where the mode is chosen.
    fn mode(&self) -> Mode {
        match (self.direction, self.state) {
            (Direction::BooblikToKafka, State::File) => Mode::ToKafka,
            (Direction::BooblikToKafka, State::Kafka) => Mode::ExactlyOnce,
            (Direction::KafkaToBooblik, _) => Mode::ToBooblik,
        }
    }

    pub fn settings(&self) -> Settings {
        Settings {
            mode: self.mode(),
            envelope: self.envelope,
            key_from: self.key_from.clone(),
            provenance_headers: self.provenance_headers,
            topics: self.topics(),
            booblik_address: self.booblik().to_string(),
            group: match self.mode() {
                Mode::ToKafka => String::new(),
                Mode::ExactlyOnce => self.state_topic_name(),
                Mode::ToBooblik => self.group_name().unwrap_or_default(),
            },
            start: self.start,
            on_gap: self.on_gap,
            on_rewind: self.on_rewind,
            on_bad_record: self.on_bad_record,
            rate: Rate { records: self.max_records_per_second, bytes: self.max_bytes_per_second },
            until_caught_up: self.until_caught_up,
            window_bytes: self.window_bytes,
            window_records: self.window_records,
            shutdown_timeout: Duration::from_secs(self.shutdown_seconds),
            seed: fastrand::u64(..),
        }
    }

    pub fn kafka(&self) -> KafkaOptions {
        KafkaOptions {
            bootstrap: self.kafka_bootstrap.clone().unwrap_or_default().addresses,
            client: self.client.clone(),
            mirror: self.partitioning == Partitioning::Mirror,
            remedies: Remedies {
                state_topic: (self.mode() == Mode::ExactlyOnce).then(|| self.state_topic_name()),
            },

            producer: self.producer,
            group: self.group_name().unwrap_or_default(),
        }
    }
}
