//! A group's offsets and members, asked for and stored with blocking calls.

use std::collections::BTreeMap;

use bytes::Buf;
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer, ConsumerContext};
use rdkafka::error::KafkaResult;
use rdkafka::groups::{GroupInfo, GroupMemberInfo};
use rdkafka::{Offset, TopicPartitionList};

use super::DEADLINE;
use super::errors::if_utf8;

/// Each partition's offset, and the metadata beside it.
pub(super) type Offsets = BTreeMap<u32, (u64, String)>;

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
            let topic = String::from_utf8_lossy(subscription(it).next().unwrap_or_default());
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

pub(super) fn has_subscriber(
    client: &BaseConsumer<impl ConsumerContext>,
    group: &str,
    topic: &str,
) -> bool {
    client.fetch_group_list(Some(group), DEADLINE).is_ok_and(|list| {
        let mut topics = list.groups().iter().flat_map(GroupInfo::members).flat_map(subscription);
        topics.any(|it| it == topic.as_bytes())
    })
}

/// The topics that a member subscribes to. Its metadata starts with a version and their number.
fn subscription(member: &GroupMemberInfo) -> impl Iterator<Item = &[u8]> {
    let mut rest = member.metadata().and_then(|bytes| bytes.get(2..)).unwrap_or_default();
    (0..rest.try_get_u32().unwrap_or(0)).map_while(move |_| {
        let length = rest.try_get_u16().ok()?;
        rest.split_off(..usize::from(length))
    })
}
