//! One fetch from one broker.

use std::time::Duration;

use kafka_protocol::messages::FetchRequest;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::fetch_response::PartitionData;
use tokio::time::sleep;
use uuid::Uuid;

use super::brokers::Brokers;
use super::connection::WireError;
use super::record_batch::Batches;
use super::topic::Topic;
use crate::core::address::Address;
use crate::ports::Isolation;

/// From this version on a fetch can say what was read last, and from the next it names the topic by its id.
const WITH_EPOCH: i16 = 12;
const MAX_THROTTLE_MS: u64 = 30_000;

#[derive(Clone, Copy)]
pub(crate) struct FetchOffset {
    pub(crate) partition: u32,
    pub(crate) offset: u64,
    /// The leader epoch of the batch before that offset, or -1. The broker says if its log differs there.
    pub(crate) last_epoch: i32,
}

#[derive(Default)]
pub(crate) struct Fetch {
    pub(crate) wanted: Vec<FetchOffset>,
    pub(crate) isolation: Isolation,
    pub(crate) wait_ms: i32,
    pub(crate) min_bytes: i32,
    /// Kafka sends a first batch whole, even if it is larger than these.
    pub(crate) max_bytes: i32,
    pub(crate) partition_bytes: i32,
    /// If it is not empty, the broker may name a replica that is nearer.
    pub(crate) rack: String,
}

impl Brokers {
    pub(crate) async fn fetch(
        &self,
        broker: &Address,
        topic: &Topic,
        fetch: &Fetch,
    ) -> Result<Vec<PartitionData>, WireError> {
        let request = |version| {
            let partition = |it: &FetchOffset| {
                FetchPartition::default()
                    .with_partition(it.partition.cast_signed())
                    .with_fetch_offset(it.offset.cast_signed())
                    .with_last_fetched_epoch(if version >= WITH_EPOCH { it.last_epoch } else { -1 })
                    .with_partition_max_bytes(fetch.partition_bytes)
            };
            let wanted = FetchTopic::default()
                .with_topic(topic.wire_name())
                .with_topic_id(Uuid::from_u128(topic.id.unwrap_or(0)))
                .with_partitions(fetch.wanted.iter().map(partition).collect());
            FetchRequest::default()
                .with_isolation_level((fetch.isolation == Isolation::ReadCommitted).into())
                .with_max_wait_ms(fetch.wait_ms)
                .with_min_bytes(fetch.min_bytes)
                .with_max_bytes(fetch.max_bytes)
                .with_rack_id(fetch.rack.clone().into())
                .with_topics(vec![wanted])
        };
        self.on(broker, async |connection| {
            let version = connection.version::<FetchRequest>();
            let version = if topic.id.is_some() { version } else { version.min(WITH_EPOCH) };
            let answer = connection.call(&request(version), version).await?;
            if let Ok(ms @ 1..) = u64::try_from(answer.throttle_time_ms) {
                // The broker reads nothing from this connection meanwhile.
                sleep(Duration::from_millis(ms.min(MAX_THROTTLE_MS))).await;
            }
            if answer.error_code != 0 {
                let reason = format!("it refuses the fetch with error {}", answer.error_code);
                return Err(WireError::Silent(reason));
            }
            Ok(answer.responses.into_iter().flat_map(|it| it.partitions).collect())
        })
        .await
    }
}

/// The batches of a partition that was fetched from offset `from`.
pub(crate) fn batches(data: PartitionData, from: u64, isolation: Isolation) -> Batches {
    let aborted = data.aborted_transactions.into_iter().flatten();
    let aborted = aborted.map(|it| (it.producer_id.0, it.first_offset.max(0).cast_unsigned()));
    Batches::new(
        data.records.unwrap_or_default(),
        from,
        data.high_watermark.max(0).cast_unsigned(),
        (isolation == Isolation::ReadCommitted).then(|| aborted.collect()),
    )
}
