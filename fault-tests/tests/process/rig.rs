use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::ops::Range;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

use booblik_sim::broker::{Broker, DEFAULT_SEGMENT_BYTES, Log, Server};
use booblik_sim::read_back::{Arrival, read_topic};
use booblik_sim::victim::Killed;
use rdkafka::mocking::MockCluster;
use rdkafka::producer::DefaultProducerContext;
use rustix::process::{Pid, Signal, kill_process};
use tempfile::{NamedTempFile, TempDir};

pub(crate) const RELAY: &str = env!("CARGO_BIN_EXE_relay-under-test");

/// booblik's topic `in` and Kafka's topic `out`, with three partitions each.
pub(crate) struct Rig {
    pub(crate) broker: Broker,
    pub(crate) server: Server,
    pub(crate) kafka: MockCluster<'static, DefaultProducerContext>,
    pub(crate) state: TempDir,
}

/// Sixteen bytes with their header.
pub(crate) fn payloads(partition: u32, offsets: Range<u64>) -> Vec<String> {
    offsets.map(|offset| format!("{partition}:{offset:06}")).collect()
}

/// Waits for something that must happen. The deadline is only there to end a failing test.
pub(crate) fn until<T>(what: impl Fn() -> String, mut poll: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(60);
    loop {
        if let Some(value) = poll() {
            return value;
        }
        assert!(Instant::now() < deadline, "waited in vain for {}", what());
        std::thread::sleep(Duration::from_millis(10));
    }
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
        command
            .env_clear()
            .args(flags.split_whitespace())
            .env("STATE_DIR", self.state.path())
            .envs([
                ("RELAY_DIRECTION", "booblik-to-kafka"),
                ("BOOBLIK_PORT", &self.server.address().port().to_string()),
                ("BOOBLIK_TOPIC", "in"),
                ("KAFKA_BOOTSTRAP", &self.kafka.bootstrap_servers()),
                ("KAFKA_TOPIC", "out"),
                ("HTTP_PORT", "0"),
            ]);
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

pub(crate) struct Relay {
    child: Killed,
    log: NamedTempFile,
}

impl Relay {
    pub(crate) fn spawn(command: &mut Command) -> Self {
        let log = NamedTempFile::new().unwrap();
        Self { child: Killed(command.stderr(File::create(&log).unwrap()).spawn().unwrap()), log }
    }

    pub(crate) fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap()
    }

    pub(crate) fn logs(&self, text: &str) {
        until(
            || format!("{text:?} in:\n{}", self.log()),
            || self.log().contains(text).then_some(()),
        );
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child.0), signal).unwrap();
    }

    #[track_caller]
    pub(crate) fn exits(mut self, status: i32) -> String {
        let path = self.log.path().to_owned();
        let exit = until(
            || format!("an exit after:\n{}", fs::read_to_string(&path).unwrap()),
            || self.child.0.try_wait().unwrap(),
        );
        assert_eq!(exit.code(), Some(status), "{}", self.log());
        self.log()
    }

    pub(crate) fn http(&self) -> TcpStream {
        let address = || Some(self.log().split_once("http=")?.1.split_once('\n')?.0.to_owned());
        TcpStream::connect(until(|| self.log(), address)).unwrap()
    }

    pub(crate) fn get(&self, path: &str) -> (u16, String) {
        let (mut stream, mut reply) = (self.http(), String::new());
        write!(stream, "GET {path} HTTP/1.1\r\nhost: relay\r\n\r\n").unwrap();
        stream.read_to_string(&mut reply).unwrap();
        (reply[9..12].parse().unwrap(), reply.split_once("\r\n\r\n").unwrap().1.to_owned())
    }

    pub(crate) fn becomes_ready(&self) {
        until(|| self.get("/ready").1, || (self.get("/ready").0 == 200).then_some(()));
    }

    pub(crate) fn becomes_unready(&self, reason: &str) {
        let says_so = || matches!(self.get("/ready"), (503, body) if body.contains(reason));
        until(|| format!("{reason:?} in {:?}", self.get("/ready")), || says_so().then_some(()));
    }

    pub(crate) fn stats(&self) -> serde_json::Value {
        serde_json::from_str(&self.get("/stats").1).unwrap()
    }

    pub(crate) fn positions(&self) -> Vec<u64> {
        self.stats()["partitions"]
            .as_array()
            .unwrap()
            .iter()
            .map(|partition| partition["position"].as_u64().unwrap())
            .collect()
    }

    pub(crate) fn checkpoints(&self, positions: &[u64]) {
        until(
            || format!("{positions:?} in {}\n{}", self.stats(), self.log()),
            || (self.positions() == positions).then_some(()),
        );
    }
}

#[track_caller]
pub(crate) fn assert_says(log: &str, texts: &[&str]) {
    assert!(
        log.lines().any(|line| texts.iter().all(|text| line.contains(text))),
        "no line has all of {texts:?} in:\n{log}"
    );
}
