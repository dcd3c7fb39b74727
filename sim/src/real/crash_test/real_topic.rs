//! A scenario's own topic in a real Kafka. The harness changes nothing else in that cluster.
//!
//! Each call blocks the scenario's thread, and with it the proxy. So the program sees each change as one step,
//! as it does on the simulated Kafka, and cannot have a deleted topic created by asking for it.

use std::cell::RefCell;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use booblik_relay::core::address::Address;

use rdkafka::ClientConfig;
use rdkafka::admin::{NewTopic, TopicReplication};
use rdkafka::metadata::MetadataBroker;
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};

use crate::real::admin::Admin;

const DEADLINE: Duration = Duration::from_secs(20);
/// Every scenario's largest record fits.
const MAX_RECORD_BYTES: &str = "16777216";

pub(super) struct RealTopic {
    /// The program's group has this name too.
    pub(super) name: String,
    /// Each broker's node id, and the address that it advertises.
    pub(super) brokers: Vec<(i32, Address)>,
    partitions: u32,
    bootstrap: String,
    admin: Admin,
    /// It is started anew for a topic that was made again, since it would remember the old one.
    producer: RefCell<Option<BaseProducer>>,
}

impl RealTopic {
    pub(super) fn new(bootstrap: &str, partitions: u32) -> Result<Self> {
        let (admin, name) =
            (Admin::new(bootstrap, DEADLINE)?, format!("crash-test-{:016x}", fastrand::u64(..)));
        let metadata = admin.metadata(Some(&name)).ok().with_context(|| {
            format!(
                "no Kafka answers at {bootstrap}; --kafka needs a listener without TLS or a login"
            )
        })?;
        let broker = |it: &MetadataBroker| {
            Ok((it.id(), Address { host: it.host().to_owned(), port: it.port().try_into()? }))
        };
        let brokers = metadata.brokers().iter().map(broker).collect::<Result<Vec<_>>>()?;
        ensure!(!brokers.is_empty(), "Kafka at {bootstrap} has no broker yet; try again later");
        let (bootstrap, producer) = (bootstrap.to_owned(), RefCell::default());
        let topic = Self { name, brokers, partitions, bootstrap, admin, producer };
        topic.create()?;
        Ok(topic)
    }

    fn create(&self) -> Result<()> {
        let topic =
            NewTopic::new(&self.name, self.partitions.cast_signed(), TopicReplication::Fixed(-1))
                .set("cleanup.policy", "delete")
                .set("max.message.bytes", MAX_RECORD_BYTES);
        self.admin.create_topic(&topic).with_context(|| {
            format!("cannot make a topic at {}; use a cluster that allows that, and whose advertised addresses answer", self.bootstrap)
        })?;
        let producer = ClientConfig::new()
            .set("bootstrap.servers", &self.bootstrap)
            .set("enable.idempotence", "true")
            .set("linger.ms", "1")
            .set("message.max.bytes", MAX_RECORD_BYTES)
            .set("message.timeout.ms", DEADLINE.as_millis().to_string())
            .create()?;
        self.producer.replace(Some(producer));
        Ok(())
    }

    /// Appends values under one key. The first must get the offset `first`.
    pub(super) fn append(
        &self,
        (partition, first): (u32, u64),
        key: &str,
        values: &[Option<Vec<u8>>],
    ) -> Result<()> {
        let producer = self.producer.borrow();
        let producer = producer.as_ref().context("the topic is gone")?;
        let at = partition.cast_signed();
        for value in values {
            let record = BaseRecord::to(&self.name).partition(at).key(key);
            producer
                .send(BaseRecord { payload: value.as_ref(), ..record })
                .map_err(|(error, _)| error)?;
        }
        // Each record has its report within the deadline. `flush` would take 100 ms at the least.
        while producer.in_flight_count() > 0 {
            producer.poll(Duration::from_millis(1));
        }
        let (_, end) = producer
            .client()
            .fetch_watermarks(&self.name, at, DEADLINE)
            .context("the real Kafka no longer answers")?;
        ensure!(
            end.cast_unsigned() == first + values.len() as u64,
            "the real Kafka has not stored exactly the harness's records in {}; use a healthy cluster",
            self.name
        );
        Ok(())
    }

    pub(super) fn expire(&self, partition: u32) -> Result<()> {
        self.admin.delete_records(&self.name, partition.cast_signed(), -1)
    }

    pub(super) fn remake(&self) -> Result<()> {
        self.producer.take();
        self.admin.delete_topic(&self.name)?;
        self.create()
    }
}

impl Drop for RealTopic {
    fn drop(&mut self) {
        // A group that still has a killed member cannot be deleted. Without offsets, it expires by itself.
        if self.producer.take().is_some() && self.admin.delete_topic(&self.name).is_ok() {
            self.admin.delete_group(&self.name).ok();
        }
    }
}
