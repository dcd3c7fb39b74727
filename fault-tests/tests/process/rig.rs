use std::path::PathBuf;
use std::process::Command;

use booblik_sim::brokers::booblik::{Broker, DEFAULT_SEGMENT_BYTES, Log, Server};
use booblik_sim::real::read_back::{Arrival, read_topic};
use fault_tests::{Relay, output, payloads, topics};
use rdkafka::mocking::MockCluster;
use rdkafka::producer::DefaultProducerContext;
use tempfile::TempDir;

pub(crate) const RELAY: &str = env!("CARGO_BIN_EXE_relay-under-test");

/// booblik's topic `in` and Kafka's topic `out`, with three partitions each.
pub(crate) struct Rig {
    pub(crate) broker: Broker,
    pub(crate) server: Server,
    pub(crate) kafka: MockCluster<'static, DefaultProducerContext>,
    pub(crate) state: TempDir,
}

impl Rig {
    pub(crate) fn new() -> Self {
        Self::with_segments(DEFAULT_SEGMENT_BYTES)
    }

    pub(crate) fn with_segments(segment_bytes: usize) -> Self {
        let (broker, kafka) = (Broker::new(segment_bytes, None), MockCluster::new(1).unwrap());
        broker.set_partitions("in", 3);
        kafka.create_topic("out", 3, 1).unwrap();
        let server = Server::start(broker.clone(), "127.0.0.1:0").unwrap();
        Self { broker, server, kafka, state: tempfile::tempdir().unwrap() }
    }

    pub(crate) fn log<T>(&self, partition: u32, change: impl FnOnce(&mut Log) -> T) -> T {
        self.broker.with_log("in", partition, change).unwrap()
    }

    pub(crate) fn append(&self, partition: u32, count: u64) {
        self.log(partition, |log| {
            log.append(&payloads(partition, log.end()..log.end() + count)).unwrap()
        });
    }

    pub(crate) fn file(&self, name: &str) -> PathBuf {
        self.state.path().join(name)
    }

    pub(crate) fn command(&self, flags: &str) -> Command {
        let mut command = Command::new(RELAY);
        command.env_clear().args(flags.split_whitespace()).env("STATE_DIR", self.state.path());
        command.envs(topics(self.server.address().port(), &self.kafka.bootstrap_servers(), "out"));
        command
    }

    /// Replaces `relay.toml` in one step. Its top level has both brokers, and the file's own folder for the state.
    pub(crate) fn write_routes(&self, routes: &str) {
        let (port, bootstrap) = (self.server.address().port(), self.kafka.bootstrap_servers());
        let top = format!(
            "direction = 'booblik-to-kafka'\nbooblik-port = {port}\nkafka-bootstrap = '{bootstrap}'\nstate-dir = '.'\n"
        );
        std::fs::write(self.file("new"), top + routes).unwrap();
        std::fs::rename(self.file("new"), self.file("relay.toml")).unwrap();
    }

    /// A command that has only the file for its settings.
    pub(crate) fn with_routes(&self, flags: &str) -> Command {
        let mut command = Command::new(RELAY);
        command
            .env_clear()
            .args(flags.split_whitespace())
            .env("RELAY_CONFIG", self.file("relay.toml"))
            .env("HTTP_PORT", "0");
        command
    }

    pub(crate) fn start(&self, flags: &str) -> Relay {
        Relay::spawn(&mut self.command(flags))
    }

    /// Runs until caught up, expects `status`, and returns the log.
    #[track_caller]
    pub(crate) fn catch_up(&self, flags: &str, status: i32) -> String {
        self.start(&format!("--until-caught-up {flags}")).exits(status)
    }

    /// Runs a command other than `run`, expects `status`, and returns all that it wrote.
    #[track_caller]
    pub(crate) fn ask(&self, arguments: &str, status: i32) -> String {
        output(&mut self.command(arguments), status)
    }

    #[track_caller]
    pub(crate) fn ask_json(&self, arguments: &str, status: i32) -> serde_json::Value {
        serde_json::from_str(
            self.ask(&format!("{arguments} --json"), status).lines().next().unwrap(),
        )
        .unwrap()
    }

    /// Runs the command that a message names, between backticks.
    #[track_caller]
    pub(crate) fn obey(&self, message: &str) {
        self.ask(message.split('`').nth(1).unwrap().strip_prefix("booblik-relay ").unwrap(), 0);
    }

    pub(crate) fn arrivals(&self) -> Vec<Arrival> {
        read_topic(&self.kafka.bootstrap_servers(), "out").unwrap()
    }

    /// The payloads in Kafka, sorted, repeats included.
    pub(crate) fn arrived(&self) -> Vec<String> {
        let mut arrived: Vec<_> = self
            .arrivals()
            .into_iter()
            .map(|arrival| String::from_utf8(arrival.payload).unwrap())
            .collect();
        arrived.sort();
        arrived
    }
}
