//! A topic's offsets and a group's, asked for and stored with blocking calls.

use std::collections::BTreeMap;
use std::ops::Range;

use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer, ConsumerContext};
use rdkafka::error::KafkaResult;
use rdkafka::topic_partition_list::TopicPartitionListElem;
use rdkafka::{Offset, TopicPartitionList};

use super::DEADLINE;
use super::errors::if_utf8;
use crate::decide::audit::Logs;
use crate::decide::bookmark;
use crate::decide::checkpoint::Positions;
use crate::decide::codec::Bounds;
use crate::pipeline::ports::Standing;

pub(super) fn at(offset: u64) -> Offset {
    Offset::Offset(offset.cast_signed())
}

pub(super) fn list(
    topic: &str,
    offsets: impl IntoIterator<Item = (u32, Offset)>,
) -> KafkaResult<TopicPartitionList> {
    let mut list = TopicPartitionList::new();
    for (partition, offset) in offsets {
        list.add_partition(topic, partition.cast_signed()).set_offset(offset)?;
    }
    Ok(list)
}

fn number(entry: &TopicPartitionListElem) -> Option<u64> {
    u64::try_from(entry.offset().to_raw()?).ok()
}

/// It leaves out a partition that has no leader. rdkafka's `fetch_watermarks` is no substitute: when
/// one of its two requests fails, it can give the other's answer for both.
pub(super) fn logs(
    client: &BaseConsumer<impl ConsumerContext>,
    topic: &str,
    partitions: Range<u32>,
) -> KafkaResult<Logs> {
    let offsets = |which| -> KafkaResult<BTreeMap<_, _>> {
        let answer = client
            .offsets_for_times(list(topic, partitions.clone().map(|at| (at, which)))?, DEADLINE)?;
        let known = answer.elements().into_iter().filter(|it| it.error().is_ok());
        Ok(known.filter_map(|it| Some((it.partition().cast_unsigned(), number(&it)?))).collect())
    };
    let (starts, ends) = (offsets(Offset::Beginning)?, offsets(Offset::End)?);
    Ok(starts
        .into_iter()
        .filter_map(|(at, start)| Some((at, Bounds { start, end: *ends.get(&at)? })))
        .collect())
}

pub(super) fn standings(
    client: &BaseConsumer<impl ConsumerContext>,
    topic: &str,
    logs: &Logs,
    count: u32,
) -> KafkaResult<BTreeMap<u32, Standing>> {
    let committed = client
        .committed_offsets(list(topic, (0..count).map(|at| (at, Offset::Invalid)))?, DEADLINE)?;
    let standing = |it: &TopicPartitionListElem| {
        // An offset that could not be read must not pass for none.
        it.error()?;
        let position =
            |next| bookmark::position(next, if_utf8(|| it.metadata()).unwrap_or_default());
        let partition = it.partition().cast_unsigned();
        Ok((
            partition,
            Standing { log: logs.get(&partition).copied(), committed: number(it).map(position) },
        ))
    };
    committed.elements().iter().map(standing).collect()
}

pub(super) fn commit(
    client: &BaseConsumer<impl ConsumerContext>,
    topic: &str,
    positions: &Positions,
) -> KafkaResult<()> {
    let list = list(topic, positions.iter().map(|(&partition, it)| (partition, at(it.next))))?;
    for (mut entry, &position) in list.elements().into_iter().zip(positions.values()) {
        entry.set_metadata(bookmark::note(position));
    }
    client.commit(&list, CommitMode::Sync)
}
