//! What an administrator, or another producer, does to the cluster's topics.

use bytes::Bytes;
use kafka_protocol::ResponseError::{InvalidPartitions, TopicAlreadyExists};
use kafka_protocol::messages::create_topics_response::CreatableTopicResult;
use kafka_protocol::messages::{CreateTopicsRequest, CreateTopicsResponse};
use kafka_protocol::records::{
    Compression, Record, RecordBatchEncoder, RecordEncodeOptions, TimestampType,
};

use super::batch;
use super::cluster::{Cluster, Place, Topic};
use super::log::Log;

/// The most partitions that a client may ask for in one topic.
const MAX_PARTITIONS: i32 = 4096;

impl Cluster {
    /// Of a topic's settings, only `cleanup.policy` has an effect.
    pub(super) fn create_topics(&mut self, request: CreateTopicsRequest) -> CreateTopicsResponse {
        let results = request.topics.into_iter().map(|asked| {
            let error = match asked.num_partitions {
                _ if self.topic(&asked.name).is_some() => TopicAlreadyExists.code(),
                count @ (-1 | 1..=MAX_PARTITIONS) => {
                    let is_compacted = asked.configs.iter().any(|it| {
                        &*it.name == "cleanup.policy"
                            && it.value.iter().any(|it| it.contains("compact"))
                    });
                    let topic =
                        Topic { is_compacted, ..Topic::new(&asked.name, count.unsigned_abs()) };
                    self.topics.extend((!request.validate_only).then_some(topic));
                    0
                }
                _ => InvalidPartitions.code(),
            };
            CreatableTopicResult::default().with_name(asked.name).with_error_code(error)
        });
        CreateTopicsResponse::default().with_topics(results.collect())
    }

    /// Deletes a topic and creates it again. Kafka deletes the groups' offsets along with their topic.
    pub fn remake(&mut self, topic: usize) {
        self.topics[topic].partitions.fill_with(Log::default);
        self.topics[topic].remakes += 1;
        self.offsets.retain(|(_, place), _| place.0 != topic);
    }

    /// Appends one batch to a partition that exists. All its records get the same key.
    pub fn append(
        &mut self,
        place: Place,
        key: &str,
        values: impl Iterator<Item = Option<Bytes>>,
    ) -> anyhow::Result<()> {
        let record = |(index, value): (i32, _)| Record {
            transactional: false,
            control: false,
            delete_horizon: false,
            partition_leader_epoch: -1,
            producer_id: -1,
            producer_epoch: -1,
            timestamp_type: TimestampType::Creation,
            offset: index.into(),
            // The encoder starts a new batch unless this rises with the offset.
            sequence: index - 1,
            timestamp: self.now_ms.cast_signed(),
            key: Some(key.to_owned().into()),
            value,
            headers: [].into(),
        };
        let (records, mut bytes): (Vec<_>, _) =
            ((0..).zip(values).map(record).collect(), Vec::new());
        let options = RecordEncodeOptions { version: 2, compression: Compression::None };
        RecordBatchEncoder::encode(&mut bytes, &records, &options)?;
        let (head, _) = batch::parse(&bytes)?;
        self.log_mut(place).append(head, bytes, Some("booblik-sim".into()));
        Ok(())
    }
}
