//! Questions about a topic: its id and leaders, its offsets, and its settings.

use std::collections::BTreeMap;

use futures_util::future::join_all;
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::{
    DescribeConfigsRequest, ListOffsetsRequest, MetadataRequest, MetadataResponse, TopicName,
};
use rdkafka::error::RDKafkaErrorCode as Code;
use tokio::time::timeout;

use super::brokers::{Brokers, DEADLINE};
use super::errors::code;
use super::topic_config::TopicConfig;
use crate::core::address::Address;
use crate::core::{Bounds, Error, Logs, MAX_PARTITIONS, Result, TopicId};

use crate::ports::Isolation;

const EARLIEST: i64 = -2;
const LATEST: i64 = -1;
const TOPIC_RESOURCE: i8 = 2;

#[derive(Clone, Debug)]
pub(crate) struct Topic {
    pub(crate) name: String,
    pub(crate) id: TopicId,
    /// Never zero.
    pub(crate) partitions: u32,
    /// The leader of each partition that has one.
    pub(crate) leaders: BTreeMap<u32, Address>,
    /// The fewest replicas that any partition has.
    pub(crate) replicas: usize,
}

impl Topic {
    /// A copy that lists only one leader, so that a request covers only that partition.
    pub(crate) fn only(&self, partition: u32) -> Self {
        let leaders = self.leaders.get_key_value(&partition).map(|(&at, it)| (at, it.clone()));
        Self { name: self.name.clone(), leaders: leaders.into_iter().collect(), ..*self }
    }

    pub(super) fn wire_name(&self) -> TopicName {
        TopicName(self.name.clone().into())
    }
}

impl Brokers {
    pub(crate) async fn topic(&self, name: &str) -> Result<Topic> {
        self.find_topic(name).await?.map_err(|code| self.remedies.explain(code, name))
    }

    /// Describes a topic, and returns Kafka's error about the topic apart from other errors. It never
    /// creates the topic.
    pub(crate) async fn find_topic(&self, name: &str) -> Result<Result<Topic, Code>> {
        self.metadata(name, false).await
    }

    pub(super) async fn metadata(
        &self,
        name: &str,
        may_create: bool,
    ) -> Result<Result<Topic, Code>> {
        let wanted =
            MetadataRequestTopic::default().with_name(Some(TopicName(name.to_owned().into())));
        let request = MetadataRequest::default()
            .with_topics(Some(vec![wanted]))
            .with_allow_auto_topic_creation(may_create);
        let answer = self.describe(&request).await?;
        let topic = match answer.topics.first() {
            Some(topic) if topic.error_code != 0 => return Ok(Err(code(topic.error_code))),
            Some(topic) if !topic.partitions.is_empty() => topic,
            _ => return Ok(Err(Code::UnknownTopicOrPartition)),
        };
        let leaders = topic.partitions.iter().filter_map(|it| {
            Some((it.partition_index.try_into().ok()?, self.node(it.leader_id.0)?))
        });
        Ok(Ok(Topic {
            name: name.to_owned(),
            id: Some(topic.topic_id.as_u128()).filter(|&id| id != 0),
            partitions: topic.partitions.len().try_into().unwrap_or(u32::MAX),
            leaders: leaders.collect(),
            replicas: topic.partitions.iter().map(|it| it.replica_nodes.len()).min().unwrap_or(1),
        }))
    }

    /// The names of all topics that the login may see, except Kafka's own.
    pub(crate) async fn topic_names(&self) -> Result<Vec<String>> {
        let topics = self.describe(&MetadataRequest::default().with_topics(None)).await?.topics;
        Ok(topics
            .iter()
            .filter(|it| !it.is_internal)
            .filter_map(|it| Some(it.name.as_ref()?.to_string()))
            .collect())
    }

    /// How many partitions each of these topics has. One that Kafka does not describe is left out.
    pub(super) async fn partition_counts(
        &self,
        names: Vec<String>,
    ) -> Result<BTreeMap<String, u32>> {
        let wanted = names
            .into_iter()
            .map(|name| MetadataRequestTopic::default().with_name(Some(TopicName(name.into()))));
        let request = MetadataRequest::default()
            .with_topics(Some(wanted.collect()))
            .with_allow_auto_topic_creation(false);
        let topics =
            self.describe(&request).await?.topics.into_iter().filter(|it| it.error_code == 0);
        Ok(topics
            .filter_map(|it| Some((it.name?.to_string(), it.partitions.len().try_into().ok()?)))
            .collect())
    }

    async fn describe(&self, request: &MetadataRequest) -> Result<MetadataResponse> {
        let answer = self.ask_any(request).await?;
        // Under ZooKeeper a broker answers before it has heard from the controller, and knows no topic then.
        if answer.brokers.is_empty() {
            self.ask_another();
            return Err(Error::retry("a broker has not yet heard from its cluster")
                .remedy("if that lasts, see its log"));
        }
        let nodes = answer.brokers.iter().filter_map(|it| {
            Some((
                it.node_id.0,
                Address { host: it.host.to_string(), port: it.port.try_into().ok()? },
            ))
        });
        self.nodes.replace(nodes.collect());
        Ok(answer)
    }

    pub(crate) fn node(&self, id: i32) -> Option<Address> {
        self.nodes.borrow().get(&id).cloned()
    }

    /// Each partition's start and high watermark, so that an open transaction does not look like a
    /// rewind. It leaves out a partition whose leader does not answer.
    pub(crate) async fn logs(&self, topic: &Topic) -> Result<Logs> {
        if topic.partitions > MAX_PARTITIONS {
            let Topic { name, partitions, .. } = topic;
            let cause = format!("topic {name} has {partitions} partitions");
            return Err(
                Error::retry(cause).remedy(format!("the relay reads at most {MAX_PARTITIONS}"))
            );
        }
        let (starts, ends) = futures_util::future::join(
            self.offsets(topic, EARLIEST, Isolation::ReadUncommitted),
            self.ends(topic, Isolation::ReadUncommitted),
        )
        .await;
        // Retention can move a start past an end that was read before it.
        let bounds =
            |(at, start): (u32, u64)| Some((at, Bounds { start, end: start.max(*ends.get(&at)?) }));
        Ok(starts.into_iter().filter_map(bounds).collect())
    }

    /// Each partition's end. A new leader gives none until its high watermark has caught up with the old one's.
    pub(crate) async fn ends(&self, topic: &Topic, isolation: Isolation) -> BTreeMap<u32, u64> {
        self.offsets(topic, LATEST, isolation).await
    }

    async fn offsets(&self, topic: &Topic, which: i64, isolation: Isolation) -> BTreeMap<u32, u64> {
        let mut by_leader = BTreeMap::<_, Vec<_>>::new();
        for (&at, leader) in &topic.leaders {
            let partition = ListOffsetsPartition::default().with_partition_index(at.cast_signed());
            by_leader.entry(leader).or_default().push(partition.with_timestamp(which));
        }
        let ask = async |(leader, partitions)| {
            let wanted = ListOffsetsTopic::default()
                .with_name(topic.wire_name())
                .with_partitions(partitions);
            let request = ListOffsetsRequest::default()
                .with_replica_id((-1).into())
                .with_isolation_level((isolation == Isolation::ReadCommitted).into())
                .with_topics(vec![wanted]);
            timeout(DEADLINE, self.ask(leader, &request)).await.ok()?.ok()
        };
        let answers = join_all(by_leader.into_iter().map(ask)).await.into_iter().flatten();
        let partitions = answers.flat_map(|it| it.topics).flat_map(|it| it.partitions);
        partitions
            .filter(|it| it.error_code == 0)
            .filter_map(|it| {
                Some((it.partition_index.try_into().ok()?, it.offset.try_into().ok()?))
            })
            .collect()
    }

    pub(crate) async fn settings(
        &self,
        topic: &str,
    ) -> Result<Result<BTreeMap<String, String>, Code>> {
        let resource = DescribeConfigsResource::default()
            .with_resource_type(TOPIC_RESOURCE)
            .with_resource_name(topic.to_owned().into())
            .with_configuration_keys(None);
        let request = DescribeConfigsRequest::default().with_resources(vec![resource]);
        let result = self.ask_any(&request).await?.results.pop().unwrap_or_default();
        let settings = result
            .configs
            .iter()
            .filter_map(|it| Some((it.name.to_string(), it.value.as_ref()?.to_string())));
        Ok(if result.error_code == 0 {
            Ok(settings.collect())
        } else {
            Err(code(result.error_code))
        })
    }

    /// A topic's limits on records. None is known if Kafka does not say, as when the relay lacks the
    /// right to ask.
    pub async fn topic_config(&self, topic: &str) -> TopicConfig {
        TopicConfig::new(&self.settings(topic).await.ok().and_then(Result::ok).unwrap_or_default())
    }
}
