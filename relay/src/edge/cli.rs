//! The settings. Every flag has a variable, and the flag wins.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgAction, Args};
use tracing::Level;

use super::kafka::{ClientSettings, KafkaOptions};
use super::tcp::TcpDial;
use super::values::{self, Bootstrap, Port, number, topic, word};
use crate::decide::codec::Ack;
use crate::decide::placement::KeyHash;
use crate::decide::route::{Direction, Route, check_booblik_topic, check_kafka_topic};
use crate::decide::throttle::Rate;
use crate::pipeline::settings::{OnBadRecord, OnGap, OnRewind, Settings, Start};

const ON_GAP: &[(&str, OnGap)] = &[("halt", OnGap::Halt), ("skip", OnGap::Skip)];
const ON_BAD_RECORD: &[(&str, OnBadRecord)] = &[
    ("halt", OnBadRecord::Halt),
    ("skip", OnBadRecord::Skip),
    ("dead-letter", OnBadRecord::DeadLetter),
];
pub(super) const STARTS: &[(&str, Start)] =
    &[("earliest", Start::Earliest), ("latest", Start::Latest)];
const DIRECTIONS: &[(&str, Direction)] = &[
    ("booblik-to-kafka", Direction::BooblikToKafka),
    ("kafka-to-booblik", Direction::KafkaToBooblik),
];
const ACKS: &[(&str, Ack)] =
    &[("forced", Ack::Forced), ("written", Ack::Written), ("2", Ack::Forced), ("1", Ack::Written)];
const HASHES: &[(&str, KeyHash)] =
    &[("fnv1a", KeyHash::Fnv1a), ("fnv-1a", KeyHash::Fnv1a), ("java", KeyHash::Java)];
const LEVELS: &[(&str, Level)] = &[
    ("error", Level::ERROR),
    ("warn", Level::WARN),
    ("info", Level::INFO),
    ("debug", Level::DEBUG),
];

const TO_KAFKA: &str = "booblik-to-kafka only";
const TO_BOOBLIK: &str = "kafka-to-booblik only";

#[derive(Args)]
#[command(next_help_heading = "Settings")]
#[expect(clippy::struct_excessive_bools, reason = "they are the flags")]
pub struct Cli {
    /// booblik-to-kafka or kafka-to-booblik (required)
    #[arg(long, env = "RELAY_DIRECTION", value_parser = word(DIRECTIONS))]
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
    client: ClientSettings,
    /// booblik's host [default: 127.0.0.1]
    #[arg(long, env = "BOOBLIK_HOST", value_parser = values::host)]
    booblik_host: Option<String>,
    /// booblik's port
    #[arg(long, env = "BOOBLIK_PORT", default_value = "9092", value_parser = values::port)]
    booblik_port: Port,
    /// Where the checkpoint and dead letters are kept
    #[arg(long, env = "STATE_DIR", default_value = "/var/lib/relay", value_parser = values::path)]
    pub state_dir: PathBuf,

    /// Where to begin when no position is stored: earliest or latest
    #[arg(long, env = "RELAY_START", default_value = "earliest",
        value_parser = word(STARTS))]
    start: Start,
    /// Where positions are kept: file, or kafka for exactly-once delivery and replicas
    #[arg(long = "state", env = "RELAY_STATE", help_heading = TO_KAFKA, default_value = "file", action = ArgAction::Set,
        value_parser = word(&[("file", false), ("kafka", true)]))]
    exactly_once: bool,
    /// With --state kafka: names the state topic, the group and the transactional ids [default: made from both topics]
    #[arg(long, env = "RELAY_STATE_TOPIC", help_heading = TO_KAFKA, value_parser = topic(check_kafka_topic))]
    state_topic: Option<String>,
    /// kafka (its default partitioner), or mirror (partition n to n modulo the count, in order)
    #[arg(long = "partitioning", env = "RELAY_PARTITIONING", help_heading = TO_KAFKA, default_value = "kafka", action = ArgAction::Set,
        value_parser = word(&[("kafka", false), ("mirror", true)]))]
    mirror: bool,
    /// Add the headers booblik.topic, booblik.partition and booblik.offset
    #[arg(long, env = "RELAY_PROVENANCE_HEADERS", help_heading = TO_KAFKA)]
    provenance_headers: bool,
    /// booblik's records are envelopes, which keep Kafka's key, headers, timestamp and null value
    #[arg(long, env = "RELAY_ENVELOPE")]
    envelope: bool,
    /// When retention or a hole took records: halt or skip
    #[arg(long, env = "RELAY_ON_GAP", default_value = "halt", value_parser = word(ON_GAP))]
    on_gap: OnGap,
    /// When the log was rewound or replaced: halt or replay
    #[arg(long, env = "RELAY_ON_REWIND", default_value = "halt",
        value_parser = word(&[("halt", OnRewind::Halt), ("replay", OnRewind::Replay)]))]
    on_rewind: OnRewind,
    /// When a record is corrupt, or the other side cannot take it: halt, skip or dead-letter
    #[arg(long, env = "RELAY_ON_BAD_RECORD", default_value = "halt", value_parser = word(ON_BAD_RECORD))]
    on_bad_record: OnBadRecord,
    /// Exit at the end offsets seen at the start
    #[arg(long, env = "RELAY_UNTIL_CAUGHT_UP")]
    until_caught_up: bool,

    /// Bytes fetched and not yet checkpointed, at most
    #[arg(long, env = "RELAY_WINDOW_BYTES", default_value = "16777216", value_parser = number(4096..=1_u32 << 30))]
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
    #[arg(long, env = "RELAY_LOG_LEVEL", default_value = "info", value_parser = word(LEVELS))]
    pub(super) log_level: Level,
    /// text or json
    #[arg(long = "log-format", env = "RELAY_LOG_FORMAT", default_value = "text", action = ArgAction::Set, value_parser = word(&[("text", false), ("json", true)]))]
    pub(super) logs_json: bool,

    /// The consumer group that holds the position [default: group.id in the properties, or booblik-relay]
    #[arg(long, env = "KAFKA_GROUP", help_heading = TO_BOOBLIK)]
    kafka_group: Option<OsString>,
    /// forced (2), or written (1), which loses records if booblik's machine loses power
    #[arg(long, env = "BOOBLIK_ACK", default_value = "forced", help_heading = TO_BOOBLIK, value_parser = word(ACKS))]
    pub booblik_ack: Ack,
    /// How a key picks its partition: fnv1a, or java as booblik's clients before 0.3.0 did
    #[arg(long, env = "RELAY_KEY_HASH", default_value = "fnv1a", help_heading = TO_BOOBLIK, value_parser = word(HASHES))]
    pub key_hash: KeyHash,
}

impl Cli {
    /// Reads the settings of Kafka's client, and checks what no single flag can.
    pub(super) fn complete(&mut self, client_flags: &[String]) -> Result<(), String> {
        let text = |text: OsString| text.to_string_lossy().into_owned();
        let variables = std::env::vars_os().map(|(name, value)| (text(name), text(value)));
        self.client =
            ClientSettings::read(self.kafka_properties.as_deref(), variables, client_flags)?;
        if self.kafka_bootstrap.is_none() {
            let given = self
                .client
                .bootstrap
                .as_ref()
                .ok_or("KAFKA_BOOTSTRAP is required: set it, or give --kafka-bootstrap")?;
            self.kafka_bootstrap = Some(
                values::brokers(given).map_err(|error| format!("bootstrap.servers: {error}"))?,
            );
        }
        if self.kafka_bootstrap.as_ref().is_some_and(|it| it.asks_for_tls)
            && !self.client.protocol().ends_with("ssl")
        {
            return Err("one of Kafka's addresses asks for TLS, and security.protocol does not; set that to SSL or SASL_SSL, with -X or KAFKA_PROPERTIES".to_owned());
        }
        if self.exactly_once && self.direction == Direction::KafkaToBooblik {
            return Err("RELAY_STATE=kafka is for booblik-to-kafka: booblik has no transactions, and this direction keeps its position in KAFKA_GROUP anyway; remove it".to_owned());
        }
        if self.exactly_once && self.state_topic() == self.kafka_topic {
            return Err(
                "RELAY_STATE_TOPIC is KAFKA_TOPIC; give the positions a topic of their own"
                    .to_owned(),
            );
        }
        if self.direction == Direction::KafkaToBooblik {
            let group = self.group().map_err(|error| format!("KAFKA_GROUP: {error}"))?;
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

    pub fn letters_dir(&self) -> PathBuf {
        self.state_dir.join("dead-letters")
    }

    /// The other direction has no group, and takes any value for it.
    fn group(&self) -> Result<String, String> {
        let from_file = self.client.group.as_deref().filter(|name| !name.is_empty());
        values::text(match &self.kafka_group {
            Some(name) => name.to_str().ok_or("it is not UTF-8")?,
            None => from_file.unwrap_or("booblik-relay"),
        })
    }

    /// A warning, if a setting asks for something that this relay does not do.
    pub(super) fn idle_settings(&self) -> Option<&'static str> {
        if self.direction == Direction::KafkaToBooblik && (self.mirror || self.provenance_headers) {
            return Some(
                "RELAY_PARTITIONING and RELAY_PROVENANCE_HEADERS have no effect from Kafka to booblik",
            );
        }
        (self.state_topic.is_some() && !self.exactly_once)
            .then_some("RELAY_STATE_TOPIC has no effect without RELAY_STATE=kafka")
    }

    fn route(&self) -> Route {
        Route { booblik_topic: self.booblik_topic.clone(), kafka_topic: self.kafka_topic.clone() }
    }

    pub fn state_topic(&self) -> String {
        self.state_topic.clone().unwrap_or_else(|| self.route().state_topic())
    }

    pub fn settings(&self) -> Settings {
        let TcpDial { host, port } = self.dial();
        Settings {
            direction: self.direction,
            envelope: self.envelope,
            exactly_once: self.exactly_once,
            route: self.route(),
            booblik_address: format!("{host}:{port}"),
            keeper: match self.direction {
                Direction::KafkaToBooblik => self.group().unwrap_or_default(),
                Direction::BooblikToKafka if self.exactly_once => self.state_topic(),
                Direction::BooblikToKafka => String::new(),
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

    pub fn dial(&self) -> TcpDial {
        let host = self
            .booblik_host
            .as_deref()
            .or(self.booblik_port.host.as_deref())
            .unwrap_or("127.0.0.1");
        TcpDial { host: host.to_owned(), port: self.booblik_port.number }
    }

    pub fn kafka(&self) -> KafkaOptions {
        KafkaOptions {
            bootstrap: self.kafka_bootstrap.clone().unwrap_or_default().addresses,
            client: self.client.clone(),
            mirror: self.mirror,
            provenance_headers: self.provenance_headers,
            group: self.group().unwrap_or_default(),
        }
    }
}
