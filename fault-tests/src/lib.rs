//! What the tests share: the relay as a child process, seen as an operator sees it.
//!
//! **Every Rust item here is internal to this workspace.**
#![allow(clippy::unwrap_used, clippy::disallowed_types, clippy::disallowed_methods)]

pub mod pipes;
pub mod scenarios;

use std::cell::OnceCell;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};
use std::net::TcpStream;
use std::ops::Range;
use std::process::Command;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use booblik_relay::booblik::frames;
use booblik_relay::core::Batch;
use booblik_sim::brokers::booblik::stored_record;
use booblik_sim::checker::check;
use booblik_sim::history::Entry;
use booblik_sim::history::message::Message;
use booblik_sim::plan::Plan;
use booblik_sim::real::victim::KillOnDrop;
use booblik_sim::report::timeline;
use booblik_sim::world;
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::NamedTempFile;

/// Payloads that name their own partition and offset. Each takes sixteen bytes with its header.
pub fn payloads(partition: u32, offsets: Range<u64>) -> Vec<String> {
    offsets.map(|offset| format!("{partition}:{offset:06}")).collect()
}

/// The batch that booblik would serve with these records, from offset `first`.
pub fn batch(first: u64, records: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Batch {
    let frames = records.into_iter().flat_map(|record| stored_record(record.as_ref())).collect();
    frames::parse(first, &frames).0.unwrap()
}

/// Waits for something that must happen. The deadline is only there to end a failing test.
pub fn until<T>(what: impl Fn() -> String, mut poll: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(60);
    loop {
        if let Some(value) = poll() {
            return value;
        }
        assert!(Instant::now() < deadline, "waited in vain for {}", what());
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Calls `step` every 6 ms while `work` runs, and 50,000 times at most.
pub fn meanwhile<T>(step: impl Fn() + Sync, work: impl FnOnce() -> T) -> T {
    let (working, done) = mpsc::channel::<()>();
    let (step, pause) = (&step, Duration::from_millis(6));
    std::thread::scope(|scope| {
        scope.spawn(move || {
            (0..50_000)
                .take_while(|_| done.recv_timeout(pause) == Err(RecvTimeoutError::Timeout))
                .for_each(|_| step())
        });
        let _working = working;
        work()
    })
}

/// Writes each message to its partition, and waits until Kafka has them all.
pub fn produce(producer: &BaseProducer, topic: &str, messages: &[Message]) {
    for messages in messages.chunks(20_000) {
        for Message { partition, timestamp_ms, key, headers, value, .. } in messages {
            let insert = |all: OwnedHeaders, (key, value): &(String, Option<Vec<u8>>)| {
                all.insert(Header { key, value: value.as_ref() })
            };
            let record =
                BaseRecord { key: key.as_ref(), payload: value.as_ref(), ..BaseRecord::to(topic) };
            let record = record.partition(partition.cast_signed()).timestamp(*timestamp_ms);
            producer
                .send(record.headers(headers.iter().fold(OwnedHeaders::new(), insert)))
                .unwrap();
        }
        let deadline = Instant::now() + Duration::from_secs(60);
        while producer.in_flight_count() > 0 {
            assert!(Instant::now() < deadline, "Kafka takes no records");
            producer.poll(Duration::from_millis(1));
        }
    }
}

/// The producer under test, which is `RELAY_PRODUCER` as the tests themselves were given it.
pub fn producer() -> String {
    std::env::var("RELAY_PRODUCER").unwrap_or("auto".to_owned())
}

/// The environment variables that make a relay copy booblik's topic `in` into Kafka.
pub fn topics(booblik_port: u16, bootstrap: &str, topic: &str) -> [(&'static str, String); 7] {
    [
        ("RELAY_DIRECTION", "booblik-to-kafka"),
        ("BOOBLIK_PORT", &booblik_port.to_string()),
        ("BOOBLIK_TOPIC", "in"),
        ("KAFKA_BOOTSTRAP", bootstrap),
        ("KAFKA_TOPIC", topic),
        ("HTTP_PORT", "0"),
        ("RELAY_PRODUCER", &producer()),
    ]
    .map(|(name, value)| (name, value.to_owned()))
}

/// Runs a command to its end, expects `status`, and returns its standard output and then its log.
#[track_caller]
pub fn output(command: &mut Command, status: i32) -> String {
    let out = NamedTempFile::new().unwrap();
    let (relay, log) = Relay::spawn_onto(command.stdout(out.reopen().unwrap()), &shared_file());
    let mut child = relay.child;
    let exit = until(|| format!("an exit after:\n{}", log.read()), || child.0.try_wait().unwrap());
    let text = std::fs::read_to_string(out).unwrap() + &log.read();
    assert_eq!(exit.code(), Some(status), "{text}");
    text
}

/// A file that several processes can append to.
pub fn shared_file() -> Arc<NamedTempFile> {
    Arc::new(tempfile::Builder::new().append(true).tempfile().unwrap())
}

/// A running relay, which gets SIGKILL when it is dropped.
pub struct Relay {
    child: KillOnDrop,
    log: Log,
    address: OnceCell<String>,
}

/// One process's part of a log file, without the facts that a port recorder wrote between its
/// lines.
#[derive(Clone)]
pub struct Log(Arc<NamedTempFile>, u64);

impl Log {
    pub fn read(&self) -> String {
        let (mut file, mut bytes) = (File::open(self.0.path()).unwrap(), Vec::new());
        file.seek(SeekFrom::Start(self.1)).and_then(|_| file.read_to_end(&mut bytes)).unwrap();
        // The last line may be only half written.
        let is_logged = |line: &&str| line.ends_with('\n') && !line.starts_with(['\n', '{']);
        String::from_utf8_lossy(&bytes).split_inclusive('\n').filter(is_logged).collect()
    }
}

impl Relay {
    pub fn spawn(command: &mut Command) -> Self {
        Self::spawn_onto(command, &shared_file()).0
    }

    /// Starts a relay whose log is appended to `file`, so that the log can still be read after the
    /// relay has died.
    pub fn spawn_onto(command: &mut Command, file: &Arc<NamedTempFile>) -> (Self, Log) {
        let log = Log(file.clone(), file.as_file().metadata().unwrap().len());
        let child =
            KillOnDrop(command.stderr(file.as_file().try_clone().unwrap()).spawn().unwrap());
        (Self { child, log: log.clone(), address: OnceCell::new() }, log)
    }

    pub fn id(&self) -> u32 {
        self.child.0.id()
    }

    /// The most memory that the relay has used, in MiB.
    pub fn peak_memory(&self) -> u64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.id())).unwrap();
        let kib = status.split_once("VmHWM:").unwrap().1.split_whitespace().next().unwrap();
        kib.parse::<u64>().unwrap() >> 10
    }

    /// The processor time that the relay has used, in hundredths of a second.
    pub fn processor_ticks(&self) -> u64 {
        let stat = std::fs::read_to_string(format!("/proc/{}/stat", self.id())).unwrap();
        stat.rsplit_once(") ")
            .unwrap()
            .1
            .split(' ')
            .skip(11)
            .take(2)
            .map(|it| it.parse::<u64>().unwrap())
            .sum()
    }

    /// One series of `/metrics`, by its name and labels without the prefix.
    pub fn metric(&self, series: &str) -> Option<f64> {
        let prefix = format!("booblik_relay_{series} ");
        self.get("/metrics").1.lines().find_map(|line| line.strip_prefix(&prefix)?.parse().ok())
    }

    pub fn log(&self) -> String {
        self.log.read()
    }

    pub fn logs(&self, text: &str) {
        until(
            || format!("{text:?} in:\n{}", self.log()),
            || self.log().contains(text).then_some(()),
        );
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child.0), signal).unwrap();
    }

    #[track_caller]
    pub fn exits(mut self, status: i32) -> String {
        let exit = until(
            || format!("an exit after:\n{}", self.log.read()),
            || self.child.0.try_wait().unwrap(),
        );
        assert_eq!(exit.code(), Some(status), "{}", self.log());
        self.log()
    }

    pub fn http(&self) -> TcpStream {
        let address = || Some(self.log().split_once("http=")?.1.split_once('\n')?.0.to_owned());
        TcpStream::connect(self.address.get_or_init(|| until(|| self.log(), address))).unwrap()
    }

    pub fn get(&self, path: &str) -> (u16, String) {
        let (mut stream, mut reply) = (self.http(), String::new());
        write!(stream, "GET {path} HTTP/1.1\r\nhost: relay\r\n\r\n").unwrap();
        stream.read_to_string(&mut reply).unwrap();
        (reply[9..12].parse().unwrap(), reply.split_once("\r\n\r\n").unwrap().1.to_owned())
    }

    pub fn becomes_ready(&self) {
        until(|| self.get("/ready").1, || (self.get("/ready").0 == 200).then_some(()));
    }

    /// Waits until one route of several is ready.
    pub fn readies(&self, route: &str) {
        let path = format!("/ready/{route}");
        until(
            || format!("{:?} after:\n{}", self.get(&path), self.log()),
            || (self.get(&path).0 == 200).then_some(()),
        );
    }

    pub fn becomes_unready(&self, reason: &str) {
        let says_so = || matches!(self.get("/ready"), (503, body) if body.contains(reason));
        until(|| format!("{reason:?} in {:?}", self.get("/ready")), || says_so().then_some(()));
    }

    pub fn stats(&self) -> serde_json::Value {
        serde_json::from_str(&self.get("/stats").1).unwrap()
    }

    pub fn relayed(&self) -> u64 {
        self.stats()["relayed"].as_u64().unwrap()
    }

    /// Waits until the destination has acknowledged this many more records.
    pub fn relays(&self, records: u64) {
        let target = self.relayed() + records;
        until(
            || format!("{records} records after:\n{}", self.log()),
            || (self.relayed() >= target).then_some(()),
        );
    }

    pub fn positions(&self) -> Vec<u64> {
        self.stats()["partitions"]
            .as_array()
            .unwrap()
            .iter()
            .map(|partition| partition["position"].as_u64().unwrap())
            .collect()
    }

    pub fn checkpoints(&self, positions: &[u64]) {
        until(
            || format!("{positions:?} in {}\n{}", self.stats(), self.log()),
            || (self.positions() == positions).then_some(()),
        );
    }
}

#[track_caller]
pub fn assert_says(log: &str, texts: &[&str]) {
    assert!(
        log.lines().any(|line| texts.iter().all(|text| line.contains(text))),
        "no line has all of {texts:?} in:\n{log}"
    );
}

/// The history of a plan in which every guarantee must hold.
#[track_caller]
pub fn holds(plan: &Plan) -> Vec<Entry> {
    let history = world::play(plan);
    let violations = check(&plan.setup, &history);
    assert!(
        violations.is_empty(),
        "{}\n{}",
        timeline::trace(&history, &violations),
        plan.to_json()
    );
    history
}
