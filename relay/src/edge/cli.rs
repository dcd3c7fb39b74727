//! The command line. Every flag has a variable, and the flag wins.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::error::ErrorKind;
use clap::{Arg, ArgAction, CommandFactory, FromArgMatches, Parser};
use tracing::Level;

use super::kafka::KafkaOptions;
use super::tcp::TcpDial;
use super::values::{self, Port, number, switch, topic, word};
use crate::decide::codec::Ack;
use crate::decide::placement::KeyHash;
use crate::decide::route::{Direction, Route, check_booblik_topic, check_kafka_topic};
use crate::pipeline::settings::{OnLoss, OnRewind, Settings, Start};

const ON_LOSS: &[(&str, OnLoss)] = &[("halt", OnLoss::Halt), ("skip", OnLoss::Skip)];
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

/// The value of a setting that has one choice. It cannot be `()`, which clap takes for no flag.
#[derive(Clone, Copy, Debug)]
struct OnlyChoice;

const EXAMPLE: &str = "Examples:
  booblik-relay --direction booblik-to-kafka --booblik-topic orders \\
    --kafka-bootstrap localhost:19092 --kafka-topic orders --state-dir state
  booblik-relay --direction kafka-to-booblik --booblik-topic mirrored \\
    --kafka-bootstrap localhost:19092 --kafka-topic orders --envelope";
const TO_KAFKA: &str = "booblik-to-kafka only";
const TO_BOOBLIK: &str = "kafka-to-booblik only";

/// Carries a topic from booblik to Apache Kafka or back, at least once, through any crash.
#[derive(Debug, Parser)]
#[command(name = "booblik-relay", version, override_usage = "booblik-relay [run] [OPTIONS]", after_help = EXAMPLE)]
#[expect(clippy::struct_excessive_bools, reason = "they are the flags")]
pub struct Cli {
    /// booblik-to-kafka or kafka-to-booblik (required)
    #[arg(long, env = "RELAY_DIRECTION", value_parser = word(DIRECTIONS, &[]))]
    direction: Direction,
    /// booblik's topic (required)
    #[arg(long, env = "BOOBLIK_TOPIC", value_parser = topic(check_booblik_topic))]
    booblik_topic: String,
    /// Kafka's topic (required)
    #[arg(long, env = "KAFKA_TOPIC", value_parser = topic(check_kafka_topic))]
    kafka_topic: String,
    /// Kafka's brokers, as host:port with commas between (required)
    #[arg(long, env = "KAFKA_BOOTSTRAP", value_parser = values::brokers)]
    kafka_bootstrap: String,
    /// booblik's host [default: 127.0.0.1]
    #[arg(long, env = "BOOBLIK_HOST", value_parser = values::host)]
    booblik_host: Option<String>,
    /// booblik's port
    #[arg(long, env = "BOOBLIK_PORT", default_value = "9092", value_parser = values::port)]
    booblik_port: Port,
    /// Where the checkpoint is kept
    #[arg(long, env = "STATE_DIR", help_heading = TO_KAFKA, default_value = "/var/lib/relay", value_parser = values::directory)]
    pub state_dir: PathBuf,

    /// Where to begin when no position is stored: earliest or latest
    #[arg(long, env = "RELAY_START", default_value = "earliest",
        value_parser = word(&[("earliest", Start::Earliest), ("latest", Start::Latest)], &[]))]
    start: Start,
    /// kafka (its default partitioner), or mirror (partition n to n modulo the count, in order)
    #[arg(long = "partitioning", env = "RELAY_PARTITIONING", help_heading = TO_KAFKA, default_value = "kafka", action = ArgAction::Set,
        value_parser = word(&[("kafka", false), ("mirror", true)], &[]))]
    mirror: bool,
    /// Add the headers booblik.topic, booblik.partition and booblik.offset
    #[arg(long, env = "RELAY_PROVENANCE_HEADERS", help_heading = TO_KAFKA)]
    provenance_headers: bool,
    /// booblik's records are envelopes, which keep Kafka's key, headers, timestamp and null value
    #[arg(long, env = "RELAY_ENVELOPE")]
    envelope: bool,
    /// When retention or a hole took records: halt or skip
    #[arg(long, env = "RELAY_ON_GAP", default_value = "halt", value_parser = word(ON_LOSS, &[]))]
    on_gap: OnLoss,
    /// When the log was rewound or replaced: halt or replay
    #[arg(long, env = "RELAY_ON_REWIND", default_value = "halt",
        value_parser = word(&[("halt", OnRewind::Halt), ("replay", OnRewind::Replay)], &[]))]
    on_rewind: OnRewind,
    /// When a record is corrupt, or the other side cannot take it: halt or skip
    #[arg(long, env = "RELAY_ON_BAD_RECORD", default_value = "halt", value_parser = word(ON_LOSS, &["dead-letter"]))]
    on_bad_record: OnLoss,
    /// Exit at the end offsets seen at the start
    #[arg(long, env = "RELAY_UNTIL_CAUGHT_UP")]
    until_caught_up: bool,

    /// Bytes fetched and not yet checkpointed, at most
    #[arg(long, env = "RELAY_WINDOW_BYTES", default_value = "16777216", value_parser = number(4096..=1_u32 << 30))]
    window_bytes: u32,
    /// Records sent and not yet checkpointed, at most: what a crash can repeat
    #[arg(long, env = "RELAY_WINDOW_RECORDS", default_value = "50000", value_parser = number(1..=10_000_000_u32))]
    window_records: u32,
    /// Seconds to wait for acknowledgements after SIGTERM or Ctrl-C
    #[arg(long, env = "RELAY_SHUTDOWN_SECONDS", default_value = "8", value_parser = number(1..=3600_u64))]
    shutdown_seconds: u64,

    /// The address of /health, /ready and /stats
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
    #[arg(long, env = "RELAY_LOG_LEVEL", default_value = "info", value_parser = word(LEVELS, &[]))]
    pub(super) log_level: Level,

    /// The consumer group that holds the position
    #[arg(long, env = "KAFKA_GROUP", default_value = "booblik-relay", help_heading = TO_BOOBLIK)]
    kafka_group: OsString,
    /// forced (2), or written (1), which loses records if booblik's machine loses power
    #[arg(long, env = "BOOBLIK_ACK", default_value = "forced", help_heading = TO_BOOBLIK, value_parser = word(ACKS, &[]))]
    pub booblik_ack: Ack,
    /// How a key picks its partition: fnv1a, or java as booblik's clients before 0.3.0 did
    #[arg(long, env = "RELAY_KEY_HASH", default_value = "fnv1a", help_heading = TO_BOOBLIK, value_parser = word(HASHES, &[]))]
    pub key_hash: KeyHash,

    /// Read so that `kafka` is refused and not ignored.
    #[arg(long, env = "RELAY_STATE", default_value = "file", hide = true, value_parser = word(&[("file", OnlyChoice)], &["kafka"]))]
    state: OnlyChoice,
}

impl Cli {
    /// Reads the arguments that follow the program's name, and the environment. On bad usage it
    /// explains and exits with status 2.
    pub fn read(arguments: impl Iterator<Item = OsString>) -> Self {
        let mut arguments = arguments.peekable();
        arguments.next_if_eq("run");
        let matches = Self::command()
            .no_binary_name(true)
            .args_override_self(true)
            .mut_args(lenient)
            .get_matches_from(arguments);
        let cli = Self::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
        if let (Direction::KafkaToBooblik, Err(reason)) = (cli.direction, cli.group()) {
            let message = format!("invalid value for '--kafka-group <KAFKA_GROUP>': {reason}");
            Self::command().error(ErrorKind::InvalidValue, message).exit();
        }
        cli
    }

    /// The other direction has no group, and takes any value for it.
    fn group(&self) -> Result<String, String> {
        values::text(self.kafka_group.to_str().ok_or("it is not UTF-8")?)
    }

    /// Whether a setting asks for something that this direction does not do.
    pub(super) fn has_idle_settings(&self) -> bool {
        self.direction == Direction::KafkaToBooblik && (self.mirror || self.provenance_headers)
    }

    pub fn settings(&self) -> Settings {
        Settings {
            direction: self.direction,
            envelope: self.envelope,
            route: Route {
                booblik_topic: self.booblik_topic.clone(),
                kafka_topic: self.kafka_topic.clone(),
            },
            start: self.start,
            on_gap: self.on_gap,
            on_rewind: self.on_rewind,
            on_bad_record: self.on_bad_record,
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
            bootstrap: self.kafka_bootstrap.clone(),
            mirror: self.mirror,
            provenance_headers: self.provenance_headers,
            group: self.group().unwrap_or_default(),
        }
    }
}

/// Names the variable in every message about a flag, takes a blank variable for an unset one, and
/// lets a switch have a value, so that a flag can turn off what a variable turned on.
fn lenient(mut arg: Arg) -> Arg {
    let Some(variable) = arg.get_env().map(|name| name.to_string_lossy().into_owned()) else {
        return arg;
    };
    if matches!(arg.get_action(), ArgAction::SetTrue) {
        arg = arg
            .action(ArgAction::Set)
            .num_args(0..=1)
            .default_value("off")
            .default_missing_value("on")
            .value_parser(switch);
    }
    if std::env::var(&variable).is_ok_and(|value| values::clean(&value).is_empty()) {
        arg = arg.env(None);
    }
    arg.value_name(variable).hide_env(true)
}
