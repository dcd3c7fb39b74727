//! The fixture for one route from booblik to Kafka, from its first record to the checker's verdict.

use std::collections::BTreeSet;
use std::ops::Deref;
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::{env, fs};

use booblik_relay::core::position::Positions;
use booblik_relay::core::topics::Topics;
use booblik_relay::format::checkpoint;
use booblik_sim::brokers::booblik::{Broker, DEFAULT_SEGMENT_BYTES, Server};
use booblik_sim::checker::{Violation, check};
use booblik_sim::history::{Fact, Fault, Records};
use booblik_sim::inject::port_recorder::append_fact;
use booblik_sim::plan::Setup;
use booblik_sim::plan::bug::Bug;
use booblik_sim::plan::crash_point::CrashPoint;
use booblik_sim::real::cluster::{Cluster, Configs, free_port};
use booblik_sim::real::read_back::{Arrival, read_topic};
use booblik_sim::real::victim::{PARKED, Victim};
use fault_tests::{Relay, meanwhile, payloads, shared_file, topics, until};
use rustix::process::Signal;
use tempfile::{NamedTempFile, TempDir};

use crate::{journal, new_topic_name};

pub(crate) const PARTITIONS: u32 = 3;
pub(crate) const WINDOW_RECORDS: u16 = 2000;

/// booblik's topic `in` and a Kafka topic of its own, with three partitions each.
pub(crate) struct Scene {
    pub(crate) kafka: Arc<Cluster>,
    pub(crate) topic: String,

    pub(crate) setup: Setup,
    pub(crate) bug: Option<Bug>,
    pub(crate) state: TempDir,
    pub(crate) broker: Broker,
    port: u16,
    server: Mutex<Option<Server>>,
    journal: Arc<NamedTempFile>,
    /// What the topic held when it was deleted.
    deleted: Mutex<Vec<Arrival>>,
}

impl Scene {
    pub(crate) fn new(kafka: Arc<Cluster>, mirror: bool, configs: Configs) -> Self {
        let scene = Self::without_topic(kafka, mirror);
        scene.create_topic(configs);
        scene
    }

    pub(crate) fn without_topic(kafka: Arc<Cluster>, mirror: bool) -> Self {
        let broker = Broker::new(DEFAULT_SEGMENT_BYTES, None);
        broker.set_partitions("in", PARTITIONS as usize);
        let port = free_port().unwrap();
        Self {
            kafka,
            topic: new_topic_name(),
            port,
            server: Mutex::new(Some(Server::start(broker.clone(), ("127.0.0.1", port)).unwrap())),
            setup: Setup { mirror, window_records: WINDOW_RECORDS, ..Setup::default() },
            bug: env::var("PLANTED_BUG").ok().map(|name| name.parse().unwrap()),
            state: tempfile::tempdir().unwrap(),
            broker,
            journal: shared_file(),
            deleted: Mutex::default(),
        }
    }

    pub(crate) fn create_topic(&self, configs: Configs) {
        self.kafka.create_topic(&self.topic, PARTITIONS as usize, configs).unwrap();
    }

    /// Deletes the Kafka topic. Call this only while the relay has nothing to send, because records
    /// that arrive during the deletion would vanish unseen.
    pub(crate) fn delete_topic(&self) {
        let arrivals = self.arrivals();
        *self.deleted.lock().unwrap() = arrivals;
        self.kafka.delete_topic(&self.topic).unwrap();
    }

    /// booblik closes its connections, and refuses new ones until `meanwhile` has returned.
    pub(crate) fn restart_booblik(&self, meanwhile: impl FnOnce()) {
        let mut server = self.server.lock().unwrap();
        *server = None;
        meanwhile();
        // Another test's child holds a copy of the old socket between its fork and its exec.
        let start = || Server::start(self.broker.clone(), ("127.0.0.1", self.port)).ok();
        *server = Some(until(|| "booblik's port".to_owned(), start));
    }

    pub(crate) fn record(&self, fact: Fact) {
        append_fact(self.journal.as_file(), fact).unwrap();
    }

    /// Appends records that are padded to at least `bytes`.
    pub(crate) fn append(&self, partition: u32, count: usize, bytes: usize) -> Records {
        self.append_sized(partition, &vec![bytes; count])
    }

    pub(crate) fn append_sized(&self, partition: u32, sizes: &[usize]) -> Records {
        let first = self.ends()[partition as usize];
        let pad = |(payload, &bytes): (String, &usize)| {
            let mut payload = payload.into_bytes();
            payload.resize(bytes.max(payload.len()), b'.');
            payload
        };
        let payloads = payloads(partition, first..first + sizes.len() as u64)
            .into_iter()
            .zip(sizes)
            .map(pad)
            .collect();
        let records = Records { partition, first, payloads };
        self.record(Fact::Appended(records.clone()));
        self.broker.with_log("in", partition, |log| log.append(&records.payloads)).unwrap();
        records
    }

    pub(crate) fn append_to_all(&self, count: usize, bytes: usize) {
        (0..PARTITIONS).for_each(|partition| drop(self.append(partition, count, bytes)));
    }

    pub(crate) fn ends(&self) -> Vec<u64> {
        let end = |partition| self.broker.with_log("in", partition, |log| log.end()).unwrap();
        (0..PARTITIONS).map(end).collect()
    }

    /// Appends up to 10,000 records a second while `work` runs.
    pub(crate) fn under_load<T>(&self, work: impl FnOnce() -> T) -> T {
        meanwhile(|| self.append_to_all(20, 0), work)
    }

    pub(crate) fn victim(&self, park_at: Option<CrashPoint>, skip: u32, journal: bool) -> Command {
        let victim = Victim { park_at, skip, bug: self.bug, journal, relay: Vec::new() };
        self.configured(victim.command(env!("CARGO_BIN_EXE_victim").as_ref()))
    }

    fn configured(&self, mut command: Command) -> Command {
        let Setup { mirror, skip_bad_records, window_records, .. } = self.setup;
        command.env_clear().envs(topics(self.port, &self.kafka.bootstrap, &self.topic));
        command.env("STATE_DIR", self.state.path()).envs([
            ("RELAY_PARTITIONING", if mirror { "mirror" } else { "kafka" }),
            ("RELAY_ON_BAD_RECORD", if skip_bad_records { "skip" } else { "halt" }),
            ("RELAY_WINDOW_RECORDS", &window_records.to_string()),
        ]);
        command
    }

    /// The command for the shipped binary. No bug can be planted in that, so a test with a bug gets
    /// the victim instead.
    pub(crate) fn shipped_command(&self) -> Command {
        if self.bug.is_some() {
            return self.victim(None, 0, false);
        }
        self.configured(crate::shipped())
    }

    pub(crate) fn recorded_command(&self) -> Command {
        self.victim(None, 0, true)
    }

    pub(crate) fn boot(&self, command: &mut Command, has_recorder: bool) -> Incarnation<'_> {
        self.record(Fact::Booted);
        let before = if has_recorder { None } else { self.checkpoint() };
        Incarnation {
            scene: self,
            relay: Relay::spawn_onto(command, &self.journal).0,
            has_recorder,
            before,
        }
    }

    pub(crate) fn shipped(&self) -> Incarnation<'_> {
        self.boot(&mut self.shipped_command(), false)
    }

    /// Starts the relay's own `main` and adapters, with a recorder at its ports.
    pub(crate) fn recorded(&self) -> Incarnation<'_> {
        self.boot(&mut self.recorded_command(), true)
    }

    /// Starts a relay, lets it pass a crash point `skip` times, and kills it there the next time.
    pub(crate) fn crash_at(
        &self,
        point: CrashPoint,
        skip: u32,
        meanwhile: impl FnOnce(&Incarnation),
    ) {
        let output = NamedTempFile::new().unwrap();
        let incarnation =
            self.boot(self.victim(Some(point), skip, true).stdout(output.reopen().unwrap()), true);
        meanwhile(&incarnation);
        let is_parked = || fs::read_to_string(&output).unwrap().contains(PARKED).then_some(());
        until(|| format!("{point} after:\n{}", incarnation.log()), is_parked);
        incarnation.end(drop, Fact::Crashed(Some(point)));
    }

    pub(crate) fn topics(&self) -> Topics {
        Topics { booblik_topic: "in".to_owned(), kafka_topic: self.topic.clone() }
    }

    pub(crate) fn checkpoint(&self) -> Option<Positions> {
        let bytes = fs::read(self.state.path().join("in.checkpoint")).ok()?;
        Some(checkpoint::decode(&bytes, &self.topics()).unwrap())
    }

    pub(crate) fn arrivals(&self) -> Vec<Arrival> {
        self.kafka.wait_for_leaders(&self.topic).unwrap();
        let held = read_topic(&self.kafka.bootstrap, &self.topic).unwrap();
        [self.deleted.lock().unwrap().clone(), held].concat()
    }

    pub(crate) fn violations(&self, arrivals: &[Arrival]) -> Vec<Violation> {
        let journal = fs::read_to_string(self.journal.path()).unwrap();
        check(&self.setup, &journal::history(&journal, arrivals))
    }

    /// Requires every guarantee, and returns the partition and offset of each repeat, sorted.
    #[track_caller]
    pub(crate) fn judge(&self) -> Vec<(u32, u64)> {
        let arrivals = self.arrivals();
        let violations: Vec<_> =
            self.violations(&arrivals).iter().map(Violation::to_string).collect();
        if !violations.is_empty() {
            let kept = format!("{}/{}.journal", env!("CARGO_TARGET_TMPDIR"), self.topic);
            fs::copy(self.journal.path(), &kept).unwrap();
            panic!("{}\nThe journal is in {kept}", violations.join("\n"));
        }
        let is_mirrored = |arrival: &Arrival| {
            arrival.partition.cast_unsigned() == journal::source(arrival).partition
        };
        assert!(
            !self.setup.mirror || arrivals.iter().all(is_mirrored),
            "a record changed its partition"
        );
        let mut seen = BTreeSet::new();
        let places = arrivals.iter().map(journal::source).map(|it| (it.partition, it.first));
        let mut repeats: Vec<_> = places.filter(|&place| !seen.insert(place)).collect();
        repeats.sort_unstable();
        println!("{} records arrived, and {} repeats", seen.len(), repeats.len());
        repeats
    }
}

/// A relay's process, from its start to its end.
pub(crate) struct Incarnation<'a> {
    scene: &'a Scene,
    relay: Relay,
    has_recorder: bool,
    /// Without a recorder, the checkpoint that the relay found at its start.
    before: Option<Positions>,
}

impl Deref for Incarnation<'_> {
    type Target = Relay;

    fn deref(&self) -> &Relay {
        &self.relay
    }
}

impl Incarnation<'_> {
    /// Records a fault. From now on, a record whose delivery this incarnation doubts may repeat.
    pub(crate) fn meets(&self, fault: Fault) {
        self.scene.record(Fact::Fault(fault));
    }

    pub(crate) fn catches_up(&self) {
        self.checkpoints(&self.scene.ends());
        self.becomes_ready();
    }

    pub(crate) fn kill(self) {
        self.end(drop, Fact::Crashed(None));
    }

    pub(crate) fn stop(self) {
        self.scene.record(Fact::Stopping);
        self.signal(Signal::TERM);
        self.end(|relay| drop(relay.exits(0)), Fact::Exited(Ok(())));
    }

    /// Lets the relay catch up, stops it, and judges the scene.
    #[track_caller]
    pub(crate) fn finish(self) -> Vec<(u32, u64)> {
        let scene = self.scene;
        self.catches_up();
        self.stop();
        scene.judge()
    }

    fn end(self, wait: impl FnOnce(Relay), how: Fact) {
        let Self { scene, relay, has_recorder, before } = self;
        wait(relay);
        let facts = (!has_recorder).then(|| journal::from_outside(before, scene.checkpoint()));
        facts.into_iter().flatten().chain([how]).for_each(|fact| scene.record(fact));
    }
}
