//! Reads a whole Kafka topic with a consumer that has nothing to do with the relay.

use std::time::Duration;

use anyhow::{Context, ensure};
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::KafkaError;
use rdkafka::error::RDKafkaErrorCode::{AllBrokersDown, BrokerTransportFailure};
use rdkafka::message::Headers;
use rdkafka::{ClientConfig, Message as _, Offset, TopicPartitionList};
use tokio::time::Instant;

use crate::history::message::Message;

const DEADLINE: Duration = Duration::from_secs(20);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Arrival {
    pub partition: i32,
    /// The record's timestamp, which is normally when its producer was handed the record.
    pub sent_ms: u64,
    pub key: Option<Vec<u8>>,
    pub headers: Vec<(String, String)>,
    pub payload: Vec<u8>,
}

/// Reads every committed record of `topic`. A null value becomes an empty one, and header values
/// become text.
pub fn read_topic(bootstrap: &str, topic: &str) -> anyhow::Result<Vec<Arrival>> {
    let text = |(name, value): (_, Option<Vec<u8>>)| {
        (name, String::from_utf8_lossy(&value.unwrap_or_default()).into_owned())
    };
    let arrival = |message: Message| Arrival {
        partition: message.partition.cast_signed(),
        sent_ms: message.timestamp_ms.max(0).cast_unsigned(),
        key: message.key,
        headers: message.headers.into_iter().map(text).collect(),
        payload: message.value.unwrap_or_default(),
    };
    Ok(read_messages(bootstrap, topic)?.into_iter().map(arrival).collect())
}

/// Reads every committed record of `topic`, in order within each partition.
pub fn read_messages(bootstrap: &str, topic: &str) -> anyhow::Result<Vec<Message>> {
    read(bootstrap, topic, "read_committed")
}

/// How many records `topic` has, with those of aborted and open transactions.
pub fn count_written(bootstrap: &str, topic: &str) -> anyhow::Result<usize> {
    Ok(read(bootstrap, topic, "read_uncommitted")?.len())
}

fn read(bootstrap: &str, topic: &str, isolation: &str) -> anyhow::Result<Vec<Message>> {
    let consumer: BaseConsumer = ClientConfig::new()
        .set("bootstrap.servers", bootstrap)
        .set("group.id", "booblik-sim")
        .set("enable.auto.commit", "false")
        // Records that Kafka has dropped already must not look like a loss.
        .set("auto.offset.reset", "error")
        .set("enable.partition.eof", "true")
        .set("fetch.wait.max.ms", "10")
        .set("check.crcs", "true")
        .set("isolation.level", isolation)
        .create()?;
    let metadata = consumer.fetch_metadata(Some(topic), DEADLINE)?;
    let (mut assignment, mut unfinished) = (TopicPartitionList::new(), Vec::new());
    for partition in metadata.topics().first().context("Kafka has no such topic")?.partitions() {
        assignment.add_partition_offset(topic, partition.id(), Offset::Offset(0))?;
        unfinished.push(partition.id());
    }
    consumer.assign(&assignment)?;

    let mut arrivals = Vec::new();
    let mut last_reply = Instant::now();
    while !unfinished.is_empty() {
        ensure!(last_reply.elapsed() < DEADLINE, "Kafka sent nothing for 20 s");
        match consumer.poll(DEADLINE).context("Kafka sent nothing for 20 s")? {
            // Either a broker has died and the others may do without it, or the client is
            // reconnecting.
            Err(KafkaError::MessageConsumption(BrokerTransportFailure | AllBrokersDown)) => {
                continue;
            }
            Err(KafkaError::PartitionEOF(finished)) => {
                unfinished.retain(|&partition| partition != finished)
            }
            message => {
                let message = message?;
                let headers = message.headers().into_iter().flat_map(Headers::iter);
                arrivals.push(Message {
                    partition: message.partition().cast_unsigned(),
                    offset: message.offset().cast_unsigned(),
                    timestamp_ms: message.timestamp().to_millis().unwrap_or(-1),
                    key: message.key().map(<[u8]>::to_vec),
                    headers: headers
                        .map(|it| (it.key.to_owned(), it.value.map(<[u8]>::to_vec)))
                        .collect(),
                    value: message.payload().map(<[u8]>::to_vec),
                });
            }
        }
        last_reply = Instant::now();
    }
    Ok(arrivals)
}
