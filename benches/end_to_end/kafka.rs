//! A new, empty topic for one run, and the means to see what arrives in it.

use std::io::{BufRead, BufReader, Write, read_to_string};
use std::net::TcpStream;
use std::process::{Command, Stdio};
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, ensure};
use booblik_sim::real::cluster::Cluster;
use booblik_sim::real::victim::KillOnDrop;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::mocking::MockCluster;
use rdkafka::{ClientConfig, Message, Offset, TopicPartitionList};
use rustix::process::{Pid, Signal, kill_process};

use crate::payload;
use crate::workload::{Destination, Workload};

/// How long nothing may arrive before the missing records count as lost.
pub(crate) const PATIENCE: Duration = Duration::from_secs(60);
const MOCK_TOPIC: &str = "out";

enum Host<'a> {
    Mock(KillOnDrop),
    Real(&'a Cluster),
}

pub(crate) struct Kafka<'a> {
    pub(crate) bootstrap: String,
    pub(crate) topic: String,
    partitions: i32,
    consumer: BaseConsumer,
    host: Host<'a>,
}

pub(crate) fn serve_mock(partitions: i32, round_trip_ms: u64) -> anyhow::Result<()> {
    let cluster = MockCluster::new(1)?;
    cluster.create_topic(MOCK_TOPIC, partitions, 1)?;
    cluster.broker_round_trip_time(1, Duration::from_millis(round_trip_ms))?;
    println!("{}", cluster.bootstrap_servers());
    crate::child::wait_for_parent()
}

impl<'a> Kafka<'a> {
    pub(crate) fn name(real: Option<&Cluster>) -> &'static str {
        if real.is_some() { "real Kafka" } else { "mock cluster" }
    }

    pub(crate) fn new(real: Option<&'a Cluster>, workload: &Workload) -> anyhow::Result<Self> {
        let Workload { partitions, round_trip_ms, .. } = *workload;
        let (host, bootstrap, topic) = if let Some(cluster) = real {
            let topic = format!("out-{}", payload::now_micros());
            cluster.create_topic(&topic, partitions.into(), &[("file.delete.delay.ms", "0")])?;
            (Host::Real(cluster), cluster.bootstrap.clone(), topic)
        } else {
            let mut command = Command::new(std::env::current_exe()?);
            command
                .args(["mock", &partitions.to_string(), &round_trip_ms.to_string()])
                .stdin(Stdio::piped())
                .stdout(Stdio::piped());
            let mut mock = KillOnDrop(command.spawn()?);
            let line =
                mock.0.stdout.take().and_then(|output| BufReader::new(output).lines().next());
            (
                Host::Mock(mock),
                line.context("the mock cluster did not start")??,
                MOCK_TOPIC.to_owned(),
            )
        };
        let consumer = ClientConfig::new()
            .set("bootstrap.servers", &bootstrap)
            .set("group.id", "bench")
            .set("enable.auto.commit", "false")
            // The mock cluster does not wake a fetch that it holds.
            .set("fetch.wait.max.ms", if real.is_some() { "100" } else { "1" })
            .set("fetch.queue.backoff.ms", "5")
            .create()?;
        let kafka = Self { bootstrap, topic, partitions: partitions.into(), consumer, host };
        // A broker names itself as a new partition's leader a moment before it acts as one.
        let count = (0..50)
            .find_map(|_| kafka.count().inspect_err(|_| sleep(Duration::from_millis(100))).ok());
        ensure!(count.map_or_else(|| kafka.count(), Ok)? == 0, "a new topic is not empty");
        Ok(kafka)
    }

    fn each_partition(&self, at: Offset) -> anyhow::Result<TopicPartitionList> {
        let mut list = TopicPartitionList::new();
        for partition in 0..self.partitions {
            list.add_partition_offset(&self.topic, partition, at)?;
        }
        Ok(list)
    }

    /// The records that are no longer there. The mock cluster keeps only 5 MiB of a partition.
    pub(crate) fn dropped(&self) -> anyhow::Result<u64> {
        self.sum(Offset::Beginning)
    }

    fn sum(&self, which: Offset) -> anyhow::Result<u64> {
        let found = self.consumer.offsets_for_times(self.each_partition(which)?, PATIENCE)?;
        let number = |offset: Offset| offset.to_raw().and_then(|raw| u64::try_from(raw).ok());
        let sum = found
            .elements()
            .iter()
            .map(|partition| number(partition.offset()))
            .sum::<Option<u64>>();
        sum.context("Kafka does not name a partition's offsets")
    }

    /// Reads `count` of a workload's records, each whole and none twice, and returns how many
    /// microseconds after its writing it saw each.
    pub(crate) fn read(&self, workload: &Workload, count: u64) -> anyhow::Result<Vec<u64>> {
        self.consumer.assign(&self.each_partition(Offset::Beginning)?)?;
        let mut delays = vec![None; workload.records.try_into()?];
        for missing in (1..=count).rev() {
            let message = self.consumer.poll(PATIENCE);
            let message = message
                .with_context(|| format!("{missing} of {count} records never arrived"))??;
            let found = message.payload().and_then(|payload| {
                let (number, written) = payload::read(payload, workload.bytes)?;
                Some((delays.get_mut(usize::try_from(number).ok()?)?, written))
            });
            let (delay, written) = found.context("a record arrived that nobody wrote")?;
            let earlier = delay.replace(payload::now_micros().saturating_sub(written));
            ensure!(earlier.is_none(), "a record arrived twice");
        }
        ensure!(
            self.consumer.poll(Duration::from_millis(200)).is_none(),
            "a record too many arrived"
        );
        self.consumer.unassign()?;
        Ok(delays.into_iter().flatten().collect())
    }
}

impl Destination for Kafka<'_> {
    fn count(&self) -> anyhow::Result<u64> {
        self.sum(Offset::End)
    }

    fn freeze(&self, is_frozen: bool) -> anyhow::Result<()> {
        match &self.host {
            Host::Mock(mock) => {
                let signal = if is_frozen { Signal::STOP } else { Signal::CONT };
                Ok(kill_process(Pid::from_child(&mock.0), signal)?)
            }
            Host::Real(cluster) if is_frozen => cluster.nodes[0].freeze(),
            Host::Real(cluster) => cluster.nodes[0].thaw(),
        }
    }
}

/// Markers take offsets too, so the relay at this port is asked what it has committed. Reading the
/// topic afterwards shows whether that was true.
pub(crate) struct Committed<'a>(pub(crate) u16, pub(crate) &'a Kafka<'a>);

impl Destination for Committed<'_> {
    fn count(&self) -> anyhow::Result<u64> {
        let Ok(mut relay) = TcpStream::connect(("127.0.0.1", self.0)) else { return Ok(0) };
        relay.set_read_timeout(Some(PATIENCE))?;
        relay.write_all(b"GET /stats HTTP/1.0\r\n\r\n")?;
        let reply = read_to_string(relay)?;
        let stats: serde_json::Value =
            serde_json::from_str(reply.split_once("\r\n\r\n").unwrap_or_default().1)?;
        stats["relayed"].as_u64().context("/stats has no count")
    }

    fn freeze(&self, is_frozen: bool) -> anyhow::Result<()> {
        self.1.freeze(is_frozen)
    }
}

impl Drop for Kafka<'_> {
    fn drop(&mut self) {
        if let Host::Real(cluster) = self.host {
            cluster.delete_topic(&self.topic).ok();
        }
    }
}
