//! Real Apache Kafka in containers, on loopback. `ci/with-kafka` provides the engine and the image.
//!
//! The image's own start script is not used. Any image will do that has `sh` and `java`, and
//! Kafka's jars in `/opt/kafka/libs`.
#![allow(clippy::disallowed_types, clippy::disallowed_methods)]

use std::net::TcpListener;
use std::ops::RangeBounds;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use rdkafka::admin::{AlterConfig, NewTopic, ResourceSpecifier, TopicReplication};
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::metadata::{Metadata, MetadataTopic};
use rdkafka::producer::{BaseProducer, Producer};
use rdkafka::{ClientConfig, TopicPartitionList};
use testcontainers::core::ExecCommand;
use testcontainers::runners::SyncRunner;
use testcontainers::{Container, GenericImage, ImageExt};

use super::admin::Admin;

const DEADLINE: Duration = Duration::from_secs(120);
/// The container's script. It runs Java as a child, because signals from inside a container do not
/// reach its first process.
const START: &str = r#"
echo "$PROPERTIES" >/tmp/kafka.properties
set -f -- -Xmx1G -XX:+UseSerialGC -Dlog4j2.level=WARN -cp '/opt/kafka/libs/*'
quick=-XX:TieredStopAtLevel=1
[ -d /tmp/data ] || java $quick "$@" kafka.tools.StorageTool format -t Ym9vYmxpay1yZWxheS0wMQ -c /tmp/kafka.properties $FORMAT || exit
java ${QUICK:+$quick} "$@" kafka.Kafka /tmp/kafka.properties &
echo $! >/tmp/kafka.pid
wait
"#;

/// A topic's settings, by Kafka's names for them.
pub type Configs<'a> = &'a [(&'a str, &'a str)];

#[derive(Clone, Copy, Debug)]
pub struct Shape {
    /// How many brokers there are. Each is also a controller, and they are numbered from 0.
    pub brokers: usize,
    /// Trades Java's top speed for a quicker start.
    pub is_short_lived: bool,
}

/// Additions to each broker's settings. `listeners` and `protocols` must start with a comma.
#[derive(Default)]
pub struct Extra {
    pub listeners: String,
    pub protocols: String,
    pub properties: String,
    /// Further arguments for the tool that formats the broker's storage.
    pub format: String,
}

pub struct Node {
    container: Container<GenericImage>,
    pub port: u16,
    /// The port of a second listener, which tells its clients to use `proxy_port`. A test may put a
    /// proxy there.
    pub proxied_port: u16,
    pub proxy_port: u16,
}

/// A running cluster. Dropping it removes the containers.
pub struct Cluster {
    pub nodes: Vec<Node>,
    pub bootstrap: String,
}

/// Finds a free port below the range for outgoing connections, so that the port stays free while
/// its broker is down.
pub fn free_port() -> anyhow::Result<u16> {
    static TAKEN: AtomicU32 = AtomicU32::new(0);
    let next =
        |_| std::process::id().wrapping_mul(97).wrapping_add(TAKEN.fetch_add(1, Ordering::Relaxed));
    (0..1000)
        .map(next)
        .filter_map(|number| u16::try_from(20_000 + number % 12_000).ok())
        .find(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok())
        .context("no port is free between 20000 and 32000")
}

impl Node {
    fn start(shape: Shape, id: usize, controllers: &[u16], extra: &Extra) -> anyhow::Result<Self> {
        let image = std::env::var("KAFKA_IMAGE")
            .context("KAFKA_IMAGE is not set; run this through ci/with-kafka")?;
        let (name, tag) = match image.rsplit_once(':') {
            Some((name, tag)) if !tag.contains('/') => (name, tag),
            _ => (image.as_str(), "latest"),
        };
        let (port, proxied_port, proxy_port) = (free_port()?, free_port()?, free_port()?);
        let voters: Vec<_> =
            (0..).zip(controllers).map(|(id, port)| format!("{id}@127.0.0.1:{port}")).collect();
        let Extra { listeners, protocols, properties, format } = extra;
        let properties = format!(
            "process.roles=broker,controller
             node.id={id}
             controller.quorum.voters={voters}
             controller.listener.names=CONTROLLER
             listeners=PLAINTEXT://127.0.0.1:{port},PROXIED://127.0.0.1:{proxied_port},CONTROLLER://127.0.0.1:{controller}{listeners}
             advertised.listeners=PLAINTEXT://127.0.0.1:{port},PROXIED://127.0.0.1:{proxy_port}{listeners}
             listener.security.protocol.map=PLAINTEXT:PLAINTEXT,PROXIED:PLAINTEXT,CONTROLLER:PLAINTEXT{protocols}
             log.dirs=/tmp/data
             log.segment.delete.delay.ms=0
             auto.create.topics.enable=false
             offsets.topic.num.partitions=1
             offsets.topic.replication.factor={brokers}
             transaction.state.log.num.partitions=1
             transaction.state.log.replication.factor={brokers}
             transaction.state.log.min.isr={majority}
             group.initial.rebalance.delay.ms=0
             group.min.session.timeout.ms=2000
             log.cleaner.backoff.ms=500
             broker.heartbeat.interval.ms=500
             broker.session.timeout.ms=60000
             {properties}",
            brokers = shape.brokers,
            majority = shape.brokers / 2 + 1,
            voters = voters.join(","),
            controller = controllers[id],
        );
        let container = GenericImage::new(name, tag)
            .with_entrypoint("sh")
            .with_cmd(["-c", START])
            .with_env_var("PROPERTIES", properties)
            .with_env_var("FORMAT", format)
            .with_env_var("QUICK", if shape.is_short_lived { "yes" } else { "" })
            .with_label("booblik-relay", std::env::var("KAFKA_RUN").unwrap_or_default())
            // `with_network("host")` fails on Podman.
            .with_host_config_modifier(|host| {
                (host.network_mode, host.publish_all_ports) = (Some("host".to_owned()), None);
            })
            .start()
            .with_context(|| format!("cannot start a container of {image}"))?;
        Ok(Self { container, port, proxied_port, proxy_port })
    }

    fn shell(&self, script: &str) -> anyhow::Result<String> {
        let mut run =
            self.container.exec(ExecCommand::new(["sh", "-c", &format!("{script} 2>&1")]))?;
        // Podman gives an exit code of 0 while a command still runs, so its output is read to the end first.
        let said = String::from_utf8_lossy(&run.stdout_to_vec()?).into_owned();
        ensure!(run.exit_code()? == Some(0), "{script}: {said}");
        Ok(said)
    }

    fn signal(&self, signal: &str) -> anyhow::Result<()> {
        self.shell(&format!("kill -{signal} $(cat /tmp/kafka.pid)")).map(drop)
    }

    /// Runs one of Kafka's own tools, such as `AclCommand`, against this broker.
    pub fn run_tool(&self, tool: &str, arguments: &str) -> anyhow::Result<()> {
        self.run_tool_against(&format!("127.0.0.1:{}", self.port), tool, arguments).map(drop)
    }

    /// Runs such a tool against any brokers, and returns its output.
    pub fn run_tool_against(
        &self,
        bootstrap: &str,
        tool: &str,
        arguments: &str,
    ) -> anyhow::Result<String> {
        let java = "java -XX:TieredStopAtLevel=1 -cp '/opt/kafka/libs/*'";
        let class = if tool.contains('.') {
            tool.to_owned()
        } else {
            format!("org.apache.kafka.tools.{tool}")
        };
        self.shell(&format!("{java} {class} --bootstrap-server {bootstrap} {arguments}"))
    }

    /// The size of a partition's first segment.
    pub fn segment_bytes(&self, topic: &str, partition: u32) -> anyhow::Result<u64> {
        Ok(self
            .shell(&format!("busybox stat -c %s {}", first_segment(topic, partition)))?
            .trim()
            .parse()?)
    }

    /// Changes one byte of a partition's first segment, as a failing disk would.
    pub fn damage(&self, topic: &str, partition: u32, at: u64, byte: u8) -> anyhow::Result<()> {
        let file = first_segment(topic, partition);
        self.shell(&format!(
            "busybox printf '\\{byte:03o}' | busybox dd of={file} bs=1 seek={at} conv=notrunc"
        ))
        .map(drop)
    }

    /// Stops the broker with SIGSTOP, so that its connections stay open and silent. The container
    /// engine's own pause would need cgroups.
    pub fn freeze(&self) -> anyhow::Result<()> {
        self.signal("STOP")
    }

    pub fn thaw(&self) -> anyhow::Result<()> {
        self.signal("CONT")
    }

    /// Kills the broker with SIGKILL. The engine's SIGTERM goes to the shell, which ignores it.
    pub fn kill(&self) -> anyhow::Result<()> {
        Ok(self.container.stop_with_timeout(Some(0))?)
    }

    /// Starts the broker again on its old data, and does not wait until it is ready.
    pub fn revive(&self) -> anyhow::Result<()> {
        Ok(self.container.start()?)
    }

    fn log(&self) -> String {
        let both = [self.container.stdout_to_vec(), self.container.stderr_to_vec()];
        let log = both.map(Result::unwrap_or_default).concat();
        String::from_utf8_lossy(&log[log.len().saturating_sub(4000)..]).into_owned()
    }
}

impl Cluster {
    pub fn start(shape: Shape, extra: &Extra) -> anyhow::Result<Self> {
        let controllers = (0..shape.brokers).map(|_| free_port()).collect::<Result<Vec<_>, _>>()?;
        let nodes = (0..shape.brokers).map(|id| Node::start(shape, id, &controllers, extra));
        let nodes = nodes.collect::<Result<Vec<_>, _>>()?;
        let addresses: Vec<_> =
            nodes.iter().map(|node| format!("127.0.0.1:{}", node.port)).collect();
        let cluster = Self { nodes, bootstrap: addresses.join(",") };
        cluster
            .wait_for("its brokers", None, |metadata| metadata.brokers().len() == shape.brokers)?;
        Ok(cluster)
    }

    pub fn admin(&self) -> anyhow::Result<Admin> {
        Admin::new(&self.bootstrap, DEADLINE)
    }

    /// Waits until every running broker's metadata satisfies `is_so`, because each broker learns of
    /// a change in its own time.
    fn wait_for(
        &self,
        what: &str,
        topic: Option<&str>,
        is_so: impl Fn(&Metadata) -> bool,
    ) -> anyhow::Result<()> {
        let (deadline, mut running) = (Instant::now() + DEADLINE, 0);
        for node in &self.nodes {
            while node.container.is_running()? {
                // A new client knows only this broker.
                let admin =
                    Admin::new(&format!("127.0.0.1:{}", node.port), Duration::from_secs(1))?;
                if admin.metadata(topic).is_ok_and(|it| is_so(&it)) {
                    running += 1;
                    break;
                }
                ensure!(Instant::now() < deadline, "Kafka never showed {what}:\n{}", node.log());
                std::thread::sleep(Duration::from_millis(100));
            }
        }
        // With no topic to ask about, the question is whether they have all started.
        if running == 0 || topic.is_none() && running < self.nodes.len() {
            bail!("Kafka has exited:\n{}", self.nodes.iter().map(Node::log).collect::<String>());
        }
        Ok(())
    }

    /// Makes Kafka create its two internal topics now. On a busy machine that takes longer than the
    /// relay waits for one call.
    pub fn start_coordinators(&self) -> anyhow::Result<()> {
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", &self.bootstrap);
        let producer: BaseProducer = config.clone().set("transactional.id", "first").create()?;
        producer.init_transactions(DEADLINE)?;
        let consumer: BaseConsumer = config.set("group.id", "first").create()?;
        let mut any = TopicPartitionList::new();
        any.add_partition("__transaction_state", 0);
        let deadline = Instant::now() + DEADLINE;
        // A new coordinator at first answers that it is not the coordinator.
        while let Err(error) = consumer.committed_offsets(any.clone(), DEADLINE) {
            ensure!(Instant::now() < deadline, "Kafka never had a group coordinator: {error}");
            std::thread::sleep(Duration::from_millis(100));
        }
        Ok(())
    }

    /// Creates a topic with a replica of each partition on every broker. The brokers take turns as
    /// the first leaders.
    pub fn create_topic(
        &self,
        name: &str,
        partitions: usize,
        configs: Configs,
    ) -> anyhow::Result<()> {
        let ids = || (0..).take(self.nodes.len()).cycle();
        let replicas: Vec<Vec<i32>> = (0..partitions)
            .map(|partition| ids().skip(partition).take(self.nodes.len()).collect())
            .collect();
        self.place_topic(name, &replicas.iter().map(Vec::as_slice).collect::<Vec<_>>(), configs)
    }

    /// Creates a topic from a list of brokers for each partition, with the leader first.
    pub fn place_topic(
        &self,
        name: &str,
        replicas: &[&[i32]],
        configs: Configs,
    ) -> anyhow::Result<()> {
        let mut topic =
            NewTopic::new(name, replicas.len().try_into()?, TopicReplication::Variable(replicas));
        topic.config.extend(configs);
        self.admin()?.create_topic(&topic)?;
        self.wait_in_sync(name, replicas.first().map_or(0, |first| first.len())..)
    }

    pub fn wait_for_leaders(&self, topic: &str) -> anyhow::Result<()> {
        self.wait_in_sync(topic, ..)
    }

    pub fn wait_for_no_leader(&self, topic: &str, partition: i32) -> anyhow::Result<()> {
        self.wait_for(&format!("{topic} without a leader"), Some(topic), |metadata| {
            let mut partitions = metadata.topics().iter().flat_map(MetadataTopic::partitions);
            partitions.any(|it| it.id() == partition && it.leader() < 0)
        })
    }

    /// Waits until each of a topic's partitions has a leader, and this many replicas in sync.
    pub fn wait_in_sync(
        &self,
        topic: &str,
        replicas: impl RangeBounds<usize>,
    ) -> anyhow::Result<()> {
        self.wait_for(&format!("the replicas of {topic} in sync"), Some(topic), |metadata| {
            let partitions = metadata.topics().first().map_or(&[][..], |topic| topic.partitions());
            !partitions.is_empty()
                && partitions
                    .iter()
                    .all(|it| it.leader() >= 0 && replicas.contains(&it.isr().len()))
        })
    }

    pub fn leader(&self, topic: &str, partition: i32) -> anyhow::Result<&Node> {
        let metadata = self.admin()?.metadata(Some(topic))?;
        let mut partitions = metadata.topics().iter().flat_map(MetadataTopic::partitions);
        let leader =
            partitions.find(|it| it.id() == partition).context("no such partition")?.leader();
        self.nodes.get(usize::try_from(leader)?).context("the partition has no leader")
    }

    pub fn delete_topic(&self, name: &str) -> anyhow::Result<()> {
        self.admin()?.delete_topic(name)?;
        self.wait_until_applied()
    }

    /// Replaces all of a topic's own settings.
    pub fn configure_topic(&self, name: &str, configs: Configs) -> anyhow::Result<()> {
        let mut change = AlterConfig::new(ResourceSpecifier::Topic(name));
        change.entries.extend(configs.iter().copied());
        self.admin()?.configure(&change)?;
        self.wait_until_applied()
    }

    /// Waits until the brokers have applied every earlier change. A broker's metadata shows a
    /// change before the broker has applied it, but the broker applies it before showing the next.
    /// So this makes two more changes: the first may arrive together with the earlier ones, and the
    /// second cannot.
    pub fn wait_until_applied(&self) -> anyhow::Result<()> {
        let (admin, name) = (self.admin()?, format!("marker-{:x}", fastrand::u64(..)));
        let topic = NewTopic::new(&name, 1, TopicReplication::Fixed(1));
        admin.create_topic(&topic)?;
        self.wait_for_leaders(&name)?;
        admin.delete_topic(&name)?;
        self.wait_for(&format!("{name} deleted"), Some(&name), |metadata| {
            metadata.topics().iter().all(|topic| topic.partitions().is_empty())
        })
    }
}

fn first_segment(topic: &str, partition: u32) -> String {
    format!("/tmp/data/{topic}-{partition}/{:020}.log", 0)
}
