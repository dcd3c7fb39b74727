//! A group's offsets and members, asked for and stored with blocking calls.

use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer, ConsumerContext};
use rdkafka::error::KafkaResult;
use rdkafka::groups::GroupInfo;
use rdkafka::{Offset, TopicPartitionList};

use super::DEADLINE;
use super::errors::if_utf8;
use crate::kafka::group::seat::Offsets;

/// So that a message stays a line.
const SHOWN_MEMBERS: usize = 3;

pub(super) fn committed(
    client: &BaseConsumer<impl ConsumerContext>,
    topic: &str,
    partitions: u32,
) -> KafkaResult<Offsets> {
    let mut list = TopicPartitionList::new();
    list.add_partition_range(topic, 0, partitions.cast_signed() - 1);
    let mut offsets = Offsets::new();
    for entry in client.committed_offsets(list, DEADLINE)?.elements() {
        // An offset that could not be read must not pass for none.
        entry.error()?;
        if let Offset::Offset(next @ 0..) = entry.offset() {
            let metadata = if_utf8(|| entry.metadata()).unwrap_or_default().to_owned();
            offsets.insert(entry.partition().cast_unsigned(), (next.cast_unsigned(), metadata));
        }
    }
    Ok(offsets)
}

pub(super) fn commit(
    client: &BaseConsumer<impl ConsumerContext>,
    topic: &str,
    offsets: &Offsets,
) -> KafkaResult<()> {
    let mut list = TopicPartitionList::new();
    for (partition, (next, metadata)) in offsets {
        let mut entry = list.add_partition(topic, partition.cast_signed());
        entry.set_offset(Offset::Offset(next.cast_signed()))?;
        entry.set_metadata(metadata);
    }
    client.commit(&list, CommitMode::Sync)
}

/// Who is in a group, in words: each member's client, its host and the first topic that it reads.
pub(super) fn members(client: &BaseConsumer<impl ConsumerContext>, group: &str) -> Option<String> {
    let list = client.fetch_group_list(Some(group), DEADLINE).ok()?;
    let describe = || {
        let members = list.groups().iter().flat_map(GroupInfo::members).take(SHOWN_MEMBERS);
        let each = members.map(|it| {
            // A subscription starts with its version and the number of its topics.
            let topic = it.metadata().and_then(|bytes| {
                let (length, rest) = bytes.get(6..)?.split_first_chunk()?;
                rest.get(..u16::from_be_bytes(*length).into())
            });
            let topic = String::from_utf8_lossy(topic.unwrap_or_default());
            format!(
                "{:?} on {}, which reads {topic:?}",
                it.client_id(),
                it.client_host().trim_start_matches('/')
            )
        });
        each.collect::<Vec<_>>().join(", and ")
    };
    if_utf8(describe).filter(|text| !text.is_empty())
}
