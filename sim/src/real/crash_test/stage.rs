//! The two brokers of one scenario, each behind its link, and what the harness does to their logs.
//!
//! Both report into one channel, so the history has their facts in the true order.

use std::cell::{Cell, RefCell, RefMut};
use std::io;
use std::iter::repeat_with;
use std::rc::Rc;

use booblik_relay::adapters::kafka::now_ms;
use booblik_relay::core::address::Address;
use booblik_relay::core::transaction::Outcome;
use futures_util::FutureExt;
use futures_util::future::{select_all, try_join_all};
use kafka_protocol::messages::ApiKey;
use tokio::sync::mpsc::UnboundedSender;
use tokio::time::{Duration, sleep};

use super::link::{Link, Port};
use super::proxy::Proxy;
use super::real_topic::RealTopic;
use crate::brokers::booblik::{Broker, Log};
use crate::brokers::kafka::log::Stored;
use crate::brokers::kafka::{Cluster, Event, Kafka, Topic};
use crate::history::{Fact, Records};

pub(super) const PARTITIONS: u32 = 3;
pub(super) const BOOBLIK_TOPIC: &str = "booblik-records";
pub(super) const KAFKA_TOPIC: &str = "kafka-records";
/// No record in booblik can be larger.
pub(super) const SEGMENT_BYTES: usize = 4 << 20;
const KAFKA_BROKERS: usize = 2;
const BOOBLIK_PRODUCE: i16 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, strum::Display)]
#[strum(serialize_all = "kebab-case")]
pub enum Direction {
    BooblikToKafka,
    #[value(alias = "kafka_to_booblik")]
    KafkaToBooblik,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Side {
    Booblik,
    Kafka,
}

pub(super) struct Stage {
    pub(super) source: Side,
    pub(super) booblik: Broker,
    kafka: Kafka,
    /// With `--kafka`, this serves in place of the simulated Kafka.
    pub(super) proxy: Option<Proxy>,
    /// All that the simulated Kafka holds, in any topic and in open transactions too.
    pub(super) kafka_bytes: Rc<Cell<usize>>,
    links: [Link; 2],
    pub(super) booblik_port: Port,
    pub(super) kafka_ports: Vec<Port>,
    facts: UnboundedSender<Fact>,
    /// The offset of each source partition's next record.
    ends: RefCell<[u64; PARTITIONS as usize]>,
    rng: RefCell<fastrand::Rng>,
}

impl Stage {
    pub(super) async fn new(
        direction: Direction,
        real: Option<RealTopic>,
        seed: u64,
        facts: UnboundedSender<Fact>,
    ) -> io::Result<Self> {
        let source =
            if direction == Direction::BooblikToKafka { Side::Booblik } else { Side::Kafka };
        let booblik = Broker::new(SEGMENT_BYTES, None);
        booblik.set_partitions(BOOBLIK_TOPIC, PARTITIONS as usize);
        booblik.observe(facts.clone());
        let brokers = real.as_ref().map_or(KAFKA_BROKERS, |it| it.brokers.len());
        let kafka_ports = try_join_all(repeat_with(Port::bind).take(brokers)).await?;
        let address =
            |it: &Port| Address { host: it.address.ip().to_string(), port: it.address.port() };
        let topics = vec![Topic::new(KAFKA_TOPIC, PARTITIONS)];
        let mut cluster = Cluster::new(kafka_ports.iter().map(address).collect(), topics, seed);
        // A group's commit is all that a consumer writes.
        let kafka_write =
            if source == Side::Kafka { ApiKey::OffsetCommit } else { ApiKey::Produce };
        let kafka_bytes = Rc::new(Cell::new(0));
        let (sender, bytes) = (facts.clone(), kafka_bytes.clone());
        cluster.observer = Box::new(move |event| {
            if let Event::Written(_, batch) = event {
                bytes.update(|it| it + batch.bytes.len());
            }
            for fact in facts_of(event, source) {
                sender.send(fact).ok();
            }
        });
        cluster.tick(now_ms().cast_unsigned());
        Ok(Self {
            source,
            booblik,
            kafka: Kafka::new(cluster),
            proxy: real.map(|topic| Proxy::new(topic, &kafka_ports, facts.clone())),
            kafka_bytes,
            links: [BOOBLIK_PRODUCE, kafka_write as i16].map(Link::new),
            booblik_port: Port::bind().await?,
            kafka_ports,
            facts,
            ends: RefCell::default(),
            rng: fastrand::Rng::with_seed(seed).into(),
        })
    }

    /// Serves both brokers until accepting fails.
    pub(super) async fn serve(&self) -> io::Error {
        let clock = async {
            loop {
                self.cluster().tick(now_ms().cast_unsigned());
                sleep(Duration::from_millis(10)).await;
            }
        };
        let mut parts = vec![
            clock.boxed_local(),
            self.link(Side::Booblik).serve(&self.booblik_port).boxed_local(),
            self.booblik.serve(async || self.booblik_port.accept().await).boxed_local(),
        ];
        for (broker, port) in self.kafka_ports.iter().enumerate() {
            parts.push(self.link(Side::Kafka).serve(port).boxed_local());
            parts.push(match &self.proxy {
                Some(proxy) => proxy.serve(broker, port).boxed_local(),
                None => self.kafka.serve(broker, async || port.accept().await).boxed_local(),
            });
        }
        select_all(parts).await.0
    }

    pub(super) fn cluster(&self) -> RefMut<'_, Cluster> {
        self.kafka.0.borrow_mut()
    }

    pub(super) fn link(&self, side: Side) -> &Link {
        &self.links[side as usize]
    }

    pub(super) fn destination(&self) -> &Link {
        self.link(if self.source == Side::Booblik { Side::Kafka } else { Side::Booblik })
    }

    pub(super) fn report(&self, fact: Fact) {
        self.facts.send(fact).ok();
    }

    pub(super) fn end(&self, partition: u32) -> u64 {
        self.ends.borrow()[partition as usize]
    }

    /// A JSON record that is like no other, and that compresses badly. It has about `bytes` bytes.
    pub(super) fn payload(&self, partition: u32, offset: u64, bytes: usize) -> Vec<u8> {
        let (start, rng) = (
            format!(r#"{{"record":"p{partition}o{offset}","filler":"x"#),
            &mut self.rng.borrow_mut(),
        );
        let filler =
            repeat_with(|| rng.alphanumeric()).take(bytes.saturating_sub(start.len() + 2).max(12));
        (start + &filler.collect::<String>() + r#""}"#).into_bytes()
    }

    /// Appends small records to the source, as one segment of booblik or one batch of Kafka.
    pub(super) fn append(&self, partition: u32, count: u64) -> anyhow::Result<()> {
        let offsets = (self.end(partition)..).take(count.try_into()?);
        self.write(
            partition,
            offsets.map(|offset| Some(self.payload(partition, offset, 0))).collect(),
        )
    }

    /// Appends these values to the source. In Kafka, each partition's records have one key.
    pub(super) fn write(&self, partition: u32, values: Vec<Option<Vec<u8>>>) -> anyhow::Result<()> {
        let (first, payloads): (_, Vec<_>) =
            (self.end(partition), values.iter().cloned().map(Option::unwrap_or_default).collect());
        let key = format!("key{partition}");
        if self.source == Side::Booblik {
            self.booblik
                .with_log(BOOBLIK_TOPIC, partition, |log| (log.roll(), log.append(&payloads)));
        } else if let Some(proxy) = &self.proxy {
            proxy.topic.append((partition, first), &key, &values)?;
        } else {
            let values = values.into_iter().map(|it| it.map(Into::into));
            self.cluster().append((0, partition), &key, values)?;
        }
        self.ends.borrow_mut()[partition as usize] += payloads.len() as u64;
        self.report(Fact::Appended(Records { partition, first, payloads }));
        Ok(())
    }

    /// Has retention remove all that a source partition holds.
    pub(super) fn expire(&self, partition: u32) -> anyhow::Result<()> {
        if self.source == Side::Booblik {
            self.booblik.with_log(BOOBLIK_TOPIC, partition, |log| (log.roll(), log.retain(0)));
        } else if let Some(proxy) = &self.proxy {
            proxy.topic.expire(partition)?;
        } else {
            self.cluster().topics[0].partitions[partition as usize].start = self.end(partition);
        }
        self.report(Fact::Removed { partition, offsets: 0..self.end(partition) });
        Ok(())
    }

    /// Has booblik lose a partition's last records, so that it uses their offsets again.
    pub(super) fn lose_tail(&self, partition: u32, count: u64) {
        let end = self.end(partition).saturating_sub(count);
        self.booblik.with_log(BOOBLIK_TOPIC, partition, |log| log.lose_tail(end));
        self.note_rewind(partition, end);
    }

    /// Deletes Kafka's topic, and creates it again.
    pub(super) fn remake(&self) -> anyhow::Result<()> {
        match &self.proxy {
            Some(proxy) => proxy.topic.remake()?,
            None => self.cluster().remake(0),
        }
        (0..PARTITIONS).for_each(|partition| self.note_rewind(partition, 0));
        Ok(())
    }

    fn note_rewind(&self, partition: u32, end: u64) {
        self.ends.borrow_mut()[partition as usize] = end;
        self.report(Fact::Rewound { partition, end });
    }

    /// Has booblik lose all that it has not forced to disk.
    pub(super) fn cut_booblik_power(&self) {
        for partition in 0..PARTITIONS {
            let cut = |log: &mut Log| {
                let mut payloads: Vec<_> = log.payloads(0).map(Vec::from).collect();
                log.cut_power();
                payloads.drain(..log.payloads(0).count());
                self.report(Fact::TakenBack(Records { partition, first: log.end(), payloads }));
            };
            self.booblik.with_log(BOOBLIK_TOPIC, partition, cut);
        }
        self.link(Side::Booblik).close_connections();
    }
}

/// The records of a transaction count once it has committed. Topics that the program has made do not count.
fn facts_of(event: Event, source: Side) -> Vec<Fact> {
    let stored = |partition, batch: &Stored| {
        let payloads =
            batch.messages().into_iter().map(|it| it.value.unwrap_or_default()).collect();
        Fact::Stored(Records { partition, first: batch.offsets.start, payloads })
    };
    match (event, source) {
        (Event::Fault(fault), _) => vec![Fact::Fault(fault)],
        (Event::Written((0, at), batch), Side::Booblik) if !batch.head.is_transactional => {
            vec![stored(at, batch)]
        }
        (Event::Decided((0, at), batches, Outcome::Commit), Side::Booblik) => {
            batches.into_iter().map(|it| stored(at, it)).collect()
        }
        (Event::Fetched((0, partition), offsets), Side::Kafka) => {
            vec![Fact::Fetched { partition, offsets }]
        }
        (Event::Committed((0, at), next), Side::Kafka) => {
            vec![Fact::Committed {
                relay: None,
                offsets: [(at, next.max(0).cast_unsigned())].into(),
            }]
        }
        _ => Vec::new(),
    }
}
