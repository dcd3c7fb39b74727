//! `RELAY_STATE=kafka`. What a `read_committed` consumer gets must equal what booblik has.

mod handover;
mod kills;
mod markers;
mod outages;
mod policies;
mod state;

use std::collections::BTreeMap;
use std::process::Command;
use std::time::Duration;

use booblik_sim::real::cluster::Configs;
use booblik_sim::real::read_back::count_written;
use fault_tests::{Relay, output, until};
use rdkafka::ClientConfig;
use rdkafka::producer::{BaseProducer, Producer};
use rustix::process::Signal;

use crate::journal::source;
use crate::scene::Scene;

const COMPACT: Configs = &[("cleanup.policy", "compact")];
const DEADLINE: Duration = Duration::from_secs(60);

impl Scene {
    /// Makes a command run as a replica. The state directory does not exist, unless a test sets
    /// another.
    fn replica_of(&self, mut command: Command) -> Command {
        command.env("RELAY_STATE", "kafka").env("STATE_DIR", self.state.path().join("none"));
        command
    }

    pub(crate) fn replica_command(&self) -> Command {
        self.replica_of(self.shipped_command())
    }

    fn replica(&self) -> Relay {
        Relay::spawn(&mut self.replica_command())
    }

    /// Runs a command of the relay, and expects its exit status.
    #[track_caller]
    pub(crate) fn tool(&self, arguments: &str, status: i32) -> String {
        output(self.replica_command().args(arguments.split(' ')), status)
    }

    fn state_topic(&self) -> String {
        self.topics().state_topic()
    }

    /// A producer that has fenced `id`, and begun a transaction.
    fn transactor(&self, id: &str) -> BaseProducer {
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", &self.kafka.bootstrap).set("transactional.id", id);
        config.set("transaction.timeout.ms", "600000");
        let producer: BaseProducer = config.create().unwrap();
        producer.init_transactions(DEADLINE).and_then(|()| producer.begin_transaction()).unwrap();
        producer
    }

    /// Each source partition's offsets, in the order in which they arrived.
    fn offsets(&self) -> BTreeMap<u32, Vec<u64>> {
        let mut offsets = BTreeMap::<_, Vec<_>>::new();
        for record in self.arrivals().iter().map(source) {
            offsets.entry(record.partition).or_default().push(record.first);
        }
        offsets
    }

    /// Lets the replicas catch up, and stops them. Every record must then be in Kafka once. Returns
    /// how many records were aborted.
    #[track_caller]
    pub(crate) fn finish(&self, replicas: impl IntoIterator<Item = Relay>) -> usize {
        let (replicas, ends) = (Vec::from_iter(replicas), self.ends());
        reach(&replicas, &ends);
        for replica in &replicas {
            replica.signal(Signal::TERM);
        }
        for replica in replicas {
            replica.exits(0);
        }
        // `verify` reads past every open transaction, so a consumer that comes after it sees every
        // record.
        let verified = self.tool("verify --json", 0);
        let (mut offsets, total) = (self.offsets(), ends.iter().sum::<u64>());
        for (partition, end) in (0..).zip(ends) {
            let mut offsets = offsets.remove(&partition).unwrap_or_default();
            if !self.setup.mirror {
                offsets.sort_unstable();
            }
            let wrong = (0..).zip(&offsets).find(|(expected, offset)| expected != *offset);
            assert_eq!((wrong, offsets.len() as u64), (None, end), "partition {partition}");
        }
        assert!(
            offsets.is_empty() && verified.contains(r#""duplicates":0,"foreign":0"#),
            "{verified}"
        );
        let aborted = count_written(&self.kafka.bootstrap, &self.topic).unwrap()
            - usize::try_from(total).unwrap();
        println!("{total} records arrived once each, and {aborted} were aborted");
        aborted
    }
}

/// The partitions that a replica says it has, and their positions.
fn assignment(replica: &Relay) -> BTreeMap<usize, u64> {
    let stats = replica.stats();
    let entry = |it: &serde_json::Value| {
        (
            usize::try_from(it["partition"].as_u64().unwrap()).unwrap(),
            it["position"].as_u64().unwrap(),
        )
    };
    stats["partitions"].as_array().unwrap().iter().map(entry).collect()
}

/// Waits until each replica has an assignment, each partition has one owner, and each position has
/// reached its entry in `ends`.
#[track_caller]
fn reach(replicas: &[Relay], ends: &[u64]) {
    let assignments = || replicas.iter().map(assignment).collect::<Vec<_>>();
    let is_so = || {
        let assignments = assignments();
        let has_reached = |(at, end)| matches!(assignments.iter().filter_map(|it| it.get(&at)).collect::<Vec<_>>()[..], [next] if next >= end);
        assignments.iter().all(|it| !it.is_empty()) && ends.iter().enumerate().all(has_reached)
    };
    let logs = || replicas.iter().map(Relay::log).collect::<Vec<_>>().join("\n");
    until(
        || format!("{ends:?} in {:?} after:\n{}", assignments(), logs()),
        || is_so().then_some(()),
    );
}
