//! Answers the requests that change nothing.

use std::collections::BTreeSet;

use booblik_relay::core::transaction::Outcome;
use booblik_relay::ports::Isolation;
use kafka_protocol::ResponseError::{self, UnknownTopicOrPartition};
use kafka_protocol::messages::api_versions_response::{ApiVersion, FinalizedFeatureKey};
use kafka_protocol::messages::describe_configs_response::{
    DescribeConfigsResourceResult, DescribeConfigsResult,
};
use kafka_protocol::messages::fetch_request::FetchPartition;
use kafka_protocol::messages::fetch_response::{
    AbortedTransaction, FetchableTopicResponse, PartitionData,
};
use kafka_protocol::messages::list_offsets_response::{
    ListOffsetsPartitionResponse, ListOffsetsTopicResponse,
};
use kafka_protocol::messages::metadata_response::{
    MetadataResponseBroker, MetadataResponsePartition, MetadataResponseTopic,
};
use kafka_protocol::messages::{
    ApiKey, ApiVersionsResponse, BrokerId, DescribeConfigsRequest, DescribeConfigsResponse,
    FetchRequest, FetchResponse, FindCoordinatorRequest, FindCoordinatorResponse,
    ListOffsetsRequest, ListOffsetsResponse, MetadataRequest, MetadataResponse, TopicName,
};
use uuid::Uuid;

use super::cluster::{Call, Cluster, Event};
use super::log::{Log, Stored};

/// Each request that is served, with its oldest and its newest version. Like Kafka, this offers produce
/// versions that it no longer takes, because librdkafka would not compress otherwise.
pub(super) const SERVED: [(ApiKey, i16, i16); 18] = [
    (ApiKey::Produce, 0, 12),
    (ApiKey::Fetch, 4, 13),
    (ApiKey::ListOffsets, 1, 5),
    (ApiKey::Metadata, 1, 12),
    (ApiKey::FindCoordinator, 0, 3),
    (ApiKey::ApiVersions, 0, 4),
    (ApiKey::InitProducerId, 0, 4),
    (ApiKey::AddPartitionsToTxn, 0, 3),
    (ApiKey::EndTxn, 0, 5),
    (ApiKey::DescribeConfigs, 1, 2),
    (ApiKey::CreateTopics, 2, 4),
    (ApiKey::JoinGroup, 0, 5),
    (ApiKey::SyncGroup, 0, 3),
    (ApiKey::Heartbeat, 0, 3),
    (ApiKey::LeaveGroup, 0, 2),
    (ApiKey::DescribeGroups, 0, 4),
    (ApiKey::OffsetCommit, 2, 7),
    (ApiKey::OffsetFetch, 1, 7),
];
/// Kafka's `fetch.max.bytes`.
const MAX_FETCH_BYTES: i32 = 55 << 20;

fn node(broker: usize) -> BrokerId {
    BrokerId(broker.try_into().unwrap_or(-1))
}

fn isolation(level: i8) -> Isolation {
    if level == 0 { Isolation::ReadUncommitted } else { Isolation::ReadCommitted }
}

impl Cluster {
    pub(super) fn api_versions(&self) -> ApiVersionsResponse {
        let offer = |(key, oldest, newest)| {
            ApiVersion::default()
                .with_api_key(key as i16)
                .with_min_version(oldest)
                .with_max_version(newest)
        };
        let level = 1 + i16::from(self.has_transactions_v2);
        let feature = FinalizedFeatureKey::default().with_name("transaction.version".into());
        ApiVersionsResponse::default()
            .with_api_keys(SERVED.map(offer).into())
            .with_finalized_features_epoch(1)
            .with_finalized_features(vec![
                feature.with_min_version_level(level).with_max_version_level(level),
            ])
    }

    /// Kafka reserves the lowest ids.
    fn topic_id(&self, topic: usize) -> Uuid {
        Uuid::from_u64_pair(self.id ^ self.topics[topic].remakes, topic as u64 + 2)
    }

    /// It never creates a topic.
    pub(super) fn metadata(&self, request: MetadataRequest) -> MetadataResponse {
        let brokers = self.addresses.iter().enumerate().map(|(at, address)| {
            let broker = MetadataResponseBroker::default().with_node_id(node(at));
            broker.with_host(address.host.clone().into()).with_port(address.port.into())
        });
        let all: Vec<_> = (0..self.addresses.len()).map(node).collect();
        let describe = |name: TopicName| {
            let answer = MetadataResponseTopic::default().with_name(Some(name.clone()));
            let Some(topic) = self.topic(&name) else {
                return answer.with_error_code(UnknownTopicOrPartition.code());
            };
            let partitions = (0..).zip(&self.topics[topic].partitions).map(|(at, _): (u32, _)| {
                MetadataResponsePartition::default()
                    .with_partition_index(at.cast_signed())
                    .with_leader_id(node(self.leader((topic, at))))
                    .with_replica_nodes(all.clone())
                    .with_isr_nodes(all.clone())
            });
            answer.with_topic_id(self.topic_id(topic)).with_partitions(partitions.collect())
        };
        // A name that is asked for many times is answered once.
        let names: BTreeSet<_> = match request.topics {
            Some(topics) => topics.into_iter().filter_map(|it| it.name).collect(),
            None => self.topics.iter().map(|it| TopicName(it.name.clone().into())).collect(),
        };
        MetadataResponse::default()
            .with_cluster_id(Some("booblik-sim".into()))
            .with_controller_id(node(0))
            .with_brokers(brokers.filter(|_| !self.faults.lists_no_broker).collect())
            .with_topics(names.into_iter().map(describe).collect())
    }

    pub(super) fn find_coordinator(
        &self,
        request: &FindCoordinatorRequest,
    ) -> FindCoordinatorResponse {
        let broker = self.coordinator(&request.key);
        let address = &self.addresses[broker];
        FindCoordinatorResponse::default()
            .with_node_id(node(broker))
            .with_host(address.host.clone().into())
            .with_port(address.port.into())
    }

    pub(super) fn describe_configs(
        &self,
        request: DescribeConfigsRequest,
    ) -> DescribeConfigsResponse {
        let results = request.resources.into_iter().map(|resource| {
            let found = self.topic(&resource.resource_name).map(|topic| &self.topics[topic]);
            let settings = found.into_iter().flat_map(|topic| {
                [
                    (
                        "cleanup.policy",
                        if topic.is_compacted { "compact" } else { "delete" }.to_owned(),
                    ),
                    ("max.message.bytes", topic.max_message_bytes.to_string()),
                    ("message.timestamp.after.max.ms", topic.max_ahead_ms.to_string()),
                ]
            });
            let setting = |(name, value): (&'static str, String)| {
                DescribeConfigsResourceResult::default()
                    .with_name(name.into())
                    .with_value(Some(value.into()))
            };
            DescribeConfigsResult::default()
                .with_error_code(found.map_or(UnknownTopicOrPartition.code(), |_| 0))
                .with_resource_type(resource.resource_type)
                .with_resource_name(resource.resource_name)
                .with_configs(settings.map(setting).collect())
        });
        DescribeConfigsResponse::default().with_results(results.collect())
    }

    fn led_log(&self, call: &Call, name: &str, partition: i32) -> Result<&Log, ResponseError> {
        self.log(self.led(call, name, partition)?).ok_or(UnknownTopicOrPartition)
    }

    pub(super) fn list_offsets(
        &self,
        call: &Call,
        request: &ListOffsetsRequest,
    ) -> ListOffsetsResponse {
        let isolation = isolation(request.isolation_level);
        let find = |log: &Log, timestamp_ms| match timestamp_ms {
            -2 => log.start.cast_signed(),
            -1 => log.end(isolation).cast_signed(),
            _ => {
                let mut messages = log.read(log.start, isolation).iter().flat_map(Stored::messages);
                messages
                    .find(|it| it.timestamp_ms >= timestamp_ms)
                    .map_or(-1, |it| it.offset.cast_signed())
            }
        };
        let topics = request.topics.iter().map(|topic| {
            let partitions = topic.partitions.iter().map(|asked| {
                let answer = ListOffsetsPartitionResponse::default()
                    .with_partition_index(asked.partition_index);
                match self.led_log(call, &topic.name, asked.partition_index) {
                    Ok(log) => answer.with_offset(find(log, asked.timestamp)),
                    Err(error) => answer.with_error_code(error.code()),
                }
            });
            ListOffsetsTopicResponse::default()
                .with_name(topic.name.clone())
                .with_partitions(partitions.collect())
        });
        ListOffsetsResponse::default().with_topics(topics.collect())
    }

    /// It opens no fetch session, so every request names all its partitions.
    pub(super) fn fetch(&self, call: &Call, request: &FetchRequest) -> FetchResponse {
        let isolation = isolation(request.isolation_level);
        let (max_bytes, mut bytes) =
            (request.max_bytes.clamp(0, MAX_FETCH_BYTES).unsigned_abs() as usize, 0);
        let mut read = |name: &str, asked: &FetchPartition| {
            let place = self.led(call, name, asked.partition)?;
            let log = self.log(place).ok_or(UnknownTopicOrPartition)?;
            let end = log.end(Isolation::ReadUncommitted);
            let from =
                asked.fetch_offset.try_into().ok().filter(|from| (log.start..=end).contains(from));
            let from = from.ok_or(ResponseError::OffsetOutOfRange)?;
            let mut sent = from..from;
            let (mut records, mut aborted) = (Vec::new(), BTreeSet::new());
            for batch in log.read(from, isolation) {
                let size = batch.bytes.len();
                let fits =
                    records.len() + size <= asked.partition_max_bytes.try_into().unwrap_or(0);
                // The first batch of a reply is sent whatever its size.
                if bytes > 0 && !(fits && bytes + size <= max_bytes) {
                    break;
                }
                bytes += size;
                sent.end = batch.offsets.end;
                records.extend_from_slice(&batch.bytes);
                if batch.outcome == Some(Outcome::Abort)
                    && batch.began_at < batch.offsets.start + u64::from(batch.client.is_some())
                {
                    aborted.insert((batch.began_at.cast_signed(), batch.head.producer_id));
                }
            }
            (self.observer)(Event::Fetched(place, sent));
            let aborted = aborted.into_iter().map(|(first, id)| {
                AbortedTransaction::default().with_first_offset(first).with_producer_id(id.into())
            });
            Ok(PartitionData::default()
                .with_high_watermark(end.cast_signed())
                .with_last_stable_offset(log.end(Isolation::ReadCommitted).cast_signed())
                .with_log_start_offset(log.start.cast_signed())
                .with_aborted_transactions(
                    (isolation == Isolation::ReadCommitted).then(|| aborted.collect()),
                )
                .with_records(Some(records.into())))
        };
        let topics = request.topics.iter().map(|topic| {
            let refuse = |error: ResponseError| {
                PartitionData::default().with_error_code(error.code()).with_high_watermark(-1)
            };
            // From version 13 on, a fetch has a topic's id in place of its name.
            let by_id = (0..self.topics.len()).find(|&it| self.topic_id(it) == topic.topic_id);
            let name = if call.version < 13 {
                Ok(topic.topic.as_str())
            } else {
                by_id.map(|it| self.topics[it].name.as_str()).ok_or(ResponseError::UnknownTopicId)
            };
            let partitions = topic.partitions.iter().map(|asked| {
                name.and_then(|name| read(name, asked))
                    .unwrap_or_else(refuse)
                    .with_partition_index(asked.partition)
            });
            FetchableTopicResponse::default()
                .with_topic(topic.topic.clone())
                .with_topic_id(topic.topic_id)
                .with_partitions(partitions.collect())
        });
        FetchResponse::default().with_responses(topics.collect())
    }
}
