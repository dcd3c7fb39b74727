//! The fixture for one route from Kafka to booblik, from its first record to the checker's verdict.
//!
//! The fixture sees everything from outside. It reads Kafka back, and whenever a relay ends it
//! records the group's offsets together with what booblik holds.

use std::collections::{BTreeMap, BTreeSet};
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{env, fs};

use booblik_relay::core::position::Position;
use booblik_sim::brokers::booblik::{Broker, Server};
use booblik_sim::checker::{Violation, check};
use booblik_sim::history::message::Message;
use booblik_sim::history::{Entry, Fact, Fault, Records};
use booblik_sim::plan::bug::Bug;
use booblik_sim::plan::crash_point::CrashPoint;
use booblik_sim::plan::{Setup, ToBooblik};
use booblik_sim::real::cluster::{Cluster, Configs, free_port};
use booblik_sim::real::read_back::read_messages;
use booblik_sim::real::victim::{PARKED, Victim};
use fault_tests::{Relay, meanwhile, output, produce, topics, until};
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use rdkafka::producer::BaseProducer;
use rdkafka::{ClientConfig, Offset, TopicPartitionList};
use rustix::process::Signal;
use tempfile::{NamedTempFile, TempDir};

use crate::new_topic_name;
use crate::scene::{PARTITIONS, WINDOW_RECORDS};

pub(super) const SEGMENT_BYTES: u16 = 60_000;
/// Turns retention off, because the records' timestamps are years old.
pub(super) const KEEP: Configs = &[("retention.ms", "-1")];
pub(super) const WAIT: Duration = Duration::from_secs(30);

pub(super) struct Bridge {
    pub(super) kafka: Arc<Cluster>,
    pub(super) topic: String,
    pub(super) broker: Broker,
    pub(super) port: u16,
    pub(super) producer: BaseProducer,
    pub(super) bug: Option<Bug>,
    pub(super) envelope: bool,
    /// A consumer that reads and sets the group's offsets, but never joins the group.
    observer: BaseConsumer,
    server: Mutex<Option<Server>>,
    state: TempDir,
    numbers: AtomicU32,
    facts: Mutex<Vec<Fact>>,
    /// For each of booblik's partitions, the offset up to which its records are among the facts.
    recorded: Mutex<[u64; PARTITIONS as usize]>,
}

impl Bridge {
    pub(super) fn new(kafka: Arc<Cluster>, configs: Configs) -> Self {
        let (topic, port) = (new_topic_name(), free_port().unwrap());
        kafka.create_topic(&topic, PARTITIONS as usize, &[configs, KEEP].concat()).unwrap();
        let broker = Broker::new(SEGMENT_BYTES.into(), None);
        broker.set_partitions("in", PARTITIONS as usize);
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", &kafka.bootstrap);
        Self {
            producer: config.clone().set("enable.idempotence", "true").create().unwrap(),
            observer: config
                .set("group.id", &topic)
                .set("enable.auto.commit", "false")
                .create()
                .unwrap(),
            server: Mutex::new(Some(Server::start(broker.clone(), ("127.0.0.1", port)).unwrap())),
            bug: env::var("PLANTED_BUG").ok().map(|name| name.parse().unwrap()),
            envelope: false,
            state: tempfile::tempdir().unwrap(),
            numbers: AtomicU32::new(0),
            facts: Mutex::new(vec![Fact::BooblikPartitions(PARTITIONS)]),
            recorded: Mutex::default(),
            kafka,
            topic,
            broker,
            port,
        }
    }

    /// Makes records with unique values, and with twenty keys for each partition.
    pub(super) fn messages(&self, count: u32) -> Vec<Message> {
        let first = self.numbers.fetch_add(count, Ordering::Relaxed);
        let message = |number: u32| Message {
            partition: number % PARTITIONS,
            timestamp_ms: 1_700_000_000_000 + i64::from(number),
            key: Some(format!("é{}", number % (20 * PARTITIONS)).into_bytes()),
            value: Some(number.to_string().into_bytes()),
            ..Message::default()
        };
        (first..first + count).map(message).collect()
    }

    pub(super) fn new_producer(&self, configs: Configs) -> BaseProducer {
        let mut config = ClientConfig::new();
        config.extend(configs.iter().map(|&(name, value)| (name.to_owned(), value.to_owned())));
        config
            .set("bootstrap.servers", &self.kafka.bootstrap)
            .set("enable.idempotence", "true")
            .create()
            .unwrap()
    }

    pub(super) fn produce(&self, count: u32) {
        produce(&self.producer, &self.topic, &self.messages(count));
    }

    /// Produces up to 5,000 records a second while `work` runs.
    pub(super) fn under_load<T>(&self, work: impl FnOnce() -> T) -> T {
        meanwhile(|| self.produce(30), work)
    }

    pub(super) fn restart_booblik(&self, meanwhile: impl FnOnce()) {
        let mut server = self.server.lock().unwrap();
        *server = None;
        self.meets(Fault::BooblikRestart);
        meanwhile();
        *server = Some(Server::start(self.broker.clone(), ("127.0.0.1", self.port)).unwrap());
    }

    /// Records a fault. The progress is recorded first, because what a fault may repeat depends on
    /// what was committed when it struck.
    pub(super) fn meets(&self, fault: Fault) {
        self.record_progress();
        self.record(Fact::Fault(fault));
    }

    pub(super) fn record(&self, fact: Fact) {
        self.facts.lock().unwrap().push(fact);
    }

    fn list(&self, offsets: [Offset; PARTITIONS as usize]) -> TopicPartitionList {
        let mut list = TopicPartitionList::new();
        for (partition, offset) in (0..).zip(offsets) {
            list.add_partition_offset(&self.topic, partition, offset).unwrap();
        }
        list
    }

    /// Commits offsets, as if an earlier consumer of the group had left them.
    pub(super) fn inherit(&self, offsets: [u32; PARTITIONS as usize]) {
        let list = self.list(offsets.map(|next| Offset::Offset(next.into())));
        until(|| "a commit".to_owned(), || self.observer.commit(&list, CommitMode::Sync).ok());
        self.record(Fact::Inherited(
            (0..).zip(offsets.map(|next| Position::bare(next.into()))).collect(),
        ));
    }

    /// Deletes the topic, and makes it again with `count` new records, whose values it returns.
    pub(super) fn remake(&self, count: u32) -> Vec<Vec<u8>> {
        self.kafka.delete_topic(&self.topic).unwrap();
        self.kafka.create_topic(&self.topic, PARTITIONS as usize, KEEP).unwrap();
        let messages = self.messages(count);
        produce(&self.new_producer(&[]), &self.topic, &messages);
        messages.into_iter().filter_map(|it| it.value).collect()
    }

    /// Replaces the topic as `remake` does, and then gives the group its old offsets back.
    pub(super) fn replace_log(&self, count: u32) {
        let offsets =
            self.observer.committed_offsets(self.list([Offset::Invalid; _]), WAIT).unwrap();
        self.remake(count);
        until(|| "a commit".to_owned(), || self.observer.commit(&offsets, CommitMode::Sync).ok());
    }

    /// The offsets that the group has committed.
    pub(super) fn committed(&self) -> Vec<u64> {
        let ask = || self.observer.committed_offsets(self.list([Offset::Invalid; _]), WAIT).ok();
        let answer = until(|| "the group's offsets".to_owned(), ask);
        answer.elements().iter().filter_map(|it| it.offset().to_raw()?.try_into().ok()).collect()
    }

    pub(super) fn ends(&self) -> Vec<u64> {
        let end = |partition: u32| {
            // Otherwise the client may remember that the partition had no leader.
            let soon = Duration::from_secs(3);
            self.observer.fetch_metadata(Some(&self.topic), soon).ok()?;
            self.observer.fetch_watermarks(&self.topic, partition.cast_signed(), soon).ok()
        };
        let end = |partition| until(|| "an end".to_owned(), || end(partition)).1.cast_unsigned();
        (0..PARTITIONS).map(end).collect()
    }

    pub(super) fn catches_up(&self, relay: &Relay) {
        let ends = self.ends();
        until(
            || format!("{ends:?} after:\n{}", relay.log()),
            || (self.committed() == ends).then_some(()),
        );
    }

    fn stored_from(&self, partition: u32, first: u64) -> Vec<Vec<u8>> {
        self.broker
            .with_log("in", partition, |log| log.payloads(first).map(<[u8]>::to_vec).collect())
            .unwrap()
    }

    /// What booblik holds, sorted, repeats included.
    pub(super) fn stored(&self) -> Vec<Vec<u8>> {
        let mut all: Vec<_> =
            (0..PARTITIONS).flat_map(|partition| self.stored_from(partition, 0)).collect();
        all.sort();
        all
    }

    /// Records the group's offsets and what booblik holds. The offsets are read first, so booblik
    /// must already hold all that they cover.
    pub(super) fn record_progress(&self) {
        let offsets = (0..).zip(self.committed()).collect();
        for (partition, first) in (0..).zip(&mut *self.recorded.lock().unwrap()) {
            let records =
                Records { partition, first: *first, payloads: self.stored_from(partition, *first) };
            *first = records.offsets().end;
            self.record(Fact::Stored(records));
        }
        self.record(Fact::Committed { relay: None, offsets });
    }

    fn victim(&self, park_at: Option<CrashPoint>, skip: u32) -> Command {
        let victim = Victim { park_at, skip, bug: self.bug, journal: false, relay: Vec::new() };
        victim.command(env!("CARGO_BIN_EXE_victim").as_ref())
    }

    fn boot(&self, command: &mut Command, flags: &str) -> Relay {
        self.record(Fact::Booted);
        Relay::spawn(self.configure(command, flags))
    }

    /// Runs a command other than `run`, expects `status`, and returns all that it wrote.
    #[track_caller]
    pub(super) fn ask(&self, arguments: &str, status: i32) -> String {
        output(self.configure(&mut crate::shipped(), arguments), status)
    }

    fn configure<'a>(&self, command: &'a mut Command, flags: &str) -> &'a mut Command {
        command.env_clear().envs(topics(self.port, &self.kafka.bootstrap, &self.topic)).envs([
            ("RELAY_DIRECTION", "kafka-to-booblik"),
            ("KAFKA_GROUP", &self.topic),
            ("RELAY_WINDOW_RECORDS", &WINDOW_RECORDS.to_string()),
            ("RELAY_ENVELOPE", &self.envelope.to_string()),
        ]);
        // This direction has no Kafka producer, and the relay would warn of the idle setting.
        command.env_remove("RELAY_PRODUCER");
        command.env("STATE_DIR", self.state.path()).args(flags.split_whitespace())
    }

    /// Starts the shipped binary. No bug can be planted in that, so a test with a bug starts the
    /// victim instead.
    pub(super) fn start(&self, flags: &str) -> Relay {
        self.boot(&mut self.bug.map_or_else(crate::shipped, |_| self.victim(None, 0)), flags)
    }

    /// Runs until caught up, expects `status`, and returns the log.
    #[track_caller]
    pub(super) fn catch_up(&self, flags: &str, status: i32) -> String {
        let log = self.start(&format!("--until-caught-up {flags}")).exits(status);
        self.record_progress();
        log
    }

    /// Starts a relay, lets it pass a crash point `skip` times, and kills it there the next time.
    pub(super) fn crash_at(&self, point: CrashPoint, skip: u32) {
        let output = NamedTempFile::new().unwrap();
        let relay = self.boot(self.victim(Some(point), skip).stdout(output.reopen().unwrap()), "");
        let is_parked = || fs::read_to_string(&output).unwrap().contains(PARKED).then_some(());
        until(|| format!("{point} after:\n{}", relay.log()), is_parked);
        self.kill(relay);
    }

    pub(super) fn kill(&self, relay: Relay) {
        drop(relay);
        self.record_progress();
        self.record(Fact::Crashed(None));
    }

    pub(super) fn stop(&self, relay: Relay) -> String {
        relay.signal(Signal::TERM);
        let log = relay.exits(0);
        self.record_progress();
        log
    }

    pub(super) fn violations(&self) -> Vec<Violation> {
        let mut logs = BTreeMap::<_, Vec<_>>::new();
        for message in read_messages(&self.kafka.bootstrap, &self.topic).unwrap() {
            logs.entry(message.partition).or_default().push(message);
        }
        let produced = (0..).zip(self.ends()).map(|(partition, end)| Fact::Produced {
            partition,
            messages: logs.remove(&partition).unwrap_or_default(),
            end,
        });
        let facts = produced
            .chain(self.facts.lock().unwrap().drain(..))
            .chain([Fact::Ended { unready: Vec::new() }])
            .map(|fact| Entry { at_ms: 0, fact })
            .collect::<Vec<_>>();
        let setup = Setup {
            segment_bytes: SEGMENT_BYTES,
            window_records: WINDOW_RECORDS,
            to_booblik: Some(ToBooblik { envelope: self.envelope, ..ToBooblik::default() }),
            ..Setup::default()
        };
        check(&setup, &facts)
    }

    /// Lets the relay catch up, stops it, requires every guarantee, and returns how many records repeated.
    #[track_caller]
    pub(super) fn finish(&self, relay: Relay) -> usize {
        self.catches_up(&relay);
        let log = self.stop(relay);
        assert_eq!(self.violations(), [], "{log}");
        let stored = self.stored();
        let distinct = BTreeSet::from_iter(&stored).len();
        println!("{distinct} records arrived, and {} repeats", stored.len() - distinct);
        stored.len() - distinct
    }
}
