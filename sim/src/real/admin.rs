//! Makes and deletes topics, records and groups in a real Kafka. Each call blocks, up to a deadline.

use std::time::Duration;

use anyhow::{Result, anyhow};
use futures_executor::block_on;
use rdkafka::admin::{AdminClient, AdminOptions, AlterConfig, NewTopic};
use rdkafka::client::DefaultClientContext;
use rdkafka::metadata::Metadata;
use rdkafka::topic_partition_list::TopicPartitionListElem;
use rdkafka::{ClientConfig, Offset, TopicPartitionList};

pub struct Admin {
    client: AdminClient<DefaultClientContext>,
    deadline: Duration,
}

impl Admin {
    pub fn new(bootstrap: &str, deadline: Duration) -> Result<Self> {
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", bootstrap).set("allow.auto.create.topics", "false");
        Ok(Self { client: config.create()?, deadline })
    }

    fn options(&self) -> AdminOptions {
        let deadline = Some(self.deadline);
        AdminOptions::new().request_timeout(deadline).operation_timeout(deadline)
    }

    pub fn metadata(&self, topic: Option<&str>) -> Result<Metadata> {
        Ok(self.client.inner().fetch_metadata(topic, self.deadline)?)
    }

    pub fn create_topic(&self, topic: &NewTopic) -> Result<()> {
        done(block_on(self.client.create_topics([topic], &self.options()))?)
    }

    pub fn configure(&self, change: &AlterConfig) -> Result<()> {
        done(block_on(self.client.alter_configs([change], &self.options()))?)
    }

    pub fn delete_topic(&self, name: &str) -> Result<()> {
        done(block_on(self.client.delete_topics(&[name], &self.options()))?)
    }

    /// Deletes a consumer group, as its expiry would.
    pub fn delete_group(&self, name: &str) -> Result<()> {
        done(block_on(self.client.delete_groups(&[name], &self.options()))?)
    }

    /// Moves a partition's start to `before`, as retention does. -1 stands for the partition's end.
    pub fn delete_records(&self, topic: &str, partition: i32, before: i64) -> Result<()> {
        let mut starts = TopicPartitionList::new();
        starts.add_partition_offset(topic, partition, Offset::from_raw(before))?;
        let moved = block_on(self.client.delete_records(&starts, &self.options()))?;
        done(moved.elements().iter().map(TopicPartitionListElem::error).collect())
    }
}

fn done<T, E: std::fmt::Debug>(results: Vec<Result<T, E>>) -> Result<()> {
    results
        .into_iter()
        .try_for_each(|result| result.map(drop))
        .map_err(|error| anyhow!("Kafka refuses: {error:?}"))
}
