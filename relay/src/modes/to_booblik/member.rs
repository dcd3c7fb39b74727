//! What a member of the consumer group knows across rebalances, and how it starts on an assignment.

use std::collections::BTreeMap;

use tokio::time::sleep;

use super::group_offsets::{GroupOffsets, StartOffsets};
use super::kafka_fetcher::KafkaFetcher;
use crate::core::{
    Component, Event, Logs, Positions, Result, Start, TopicId, Warning, is_other_topic,
    offset_count,
};
use crate::pipeline::checkpointer::Checkpointer;
use crate::pipeline::partition_discovery::INTERVAL;
use crate::pipeline::stores::start_mark::{judge_lost_position, leave_mark};
use crate::pipeline::{Context, InFlight};
use crate::ports::{Group, StartMark};

pub(super) struct Member<'a, G> {
    pub(super) group: &'a G,
    /// Each partition's end when the relay started, under `--until-caught-up`.
    targets: Option<BTreeMap<u32, u64>>,
    starts: StartOffsets,
}

impl<'a, G: Group> Member<'a, G> {
    /// A relay that must not run is refused here, before it joins, so that it disturbs no other member.
    pub(super) async fn new(
        Context { settings, health, .. }: &Context<'_>,
        group: &'a G,
        mark: &impl StartMark,
    ) -> Result<Self> {
        // The mark is written after the first commit, so it is read before the offsets.
        let marked = mark.read().await;
        let topic = group.describe().await?;
        topic.check_route(settings)?;
        let is_replaced = marked.is_some_and(|id| is_other_topic(id, topic.topic_id));
        let is_latest = settings.start == Start::Latest && !topic.has_offsets() && marked.is_none();
        let needed = topic.partitions.keys().filter(|_| is_latest || settings.until_caught_up);
        let logs: Logs = needed.map(|&at| Ok((at, topic.log(at)?))).collect::<Result<_>>()?;
        let ends: BTreeMap<_, _> = logs.iter().map(|(&at, log)| (at, log.end)).collect();

        let mut starts = StartOffsets { topic_id: topic.topic_id, ..StartOffsets::default() };
        topic.other_broker(settings).into_iter().for_each(|warning| health.warn(warning));
        if is_latest {
            starts.latest.clone_from(&ends);
            let passed = offset_count(&logs);
            (passed > 0).then(|| health.warn(Warning::PassedOver(passed)));
        } else if is_replaced && !topic.has_offsets() {
            starts.deleted.extend(marked);
            health.warn(Warning::Replaced);
        } else if marked.is_some() && !topic.has_offsets() {
            health.warn(judge_lost_position(settings)?);
        }
        Ok(Self { group, targets: settings.until_caught_up.then_some(ends), starts })
    }

    /// Finds the positions of the assigned partitions, and commits them before anything is sent.
    pub(super) async fn start<'f>(
        &mut self,
        in_flight: &'f InFlight<'f>,
        partitions: &[u32],
        mark: &impl StartMark,
    ) -> Result<(KafkaFetcher<'f, G>, Checkpointer<'f, GroupOffsets<'f, G>>)>
    where
        'a: 'f,
    {
        let (group, Context { settings, health, .. }) = (self.group, in_flight.context);
        let assign =
            async || self.starts.assign(settings, group, &group.describe().await?, partitions);
        let offsets = health.retry_or_halt(Component::Checkpoint, assign).await?;
        let (topic_id, stale) = (offsets.stamp.topic_id, offsets.stale.keys().copied().collect());
        let mut checkpointer = Checkpointer::new(in_flight, offsets);
        let (wanted, origin) = checkpointer.load().await?;
        checkpointer.start(wanted.clone(), origin).await?;
        self.starts.latest.retain(|partition, _| !wanted.contains_key(partition));
        if !wanted.is_empty() {
            leave_mark(health, mark, topic_id).await;
        }
        let targets = self.targets.clone();
        Ok((
            KafkaFetcher { in_flight, health, group, topic_id, stale, wanted, targets },
            checkpointer,
        ))
    }
}

/// Keeps reporting the ends of the assigned partitions. It returns when their positions no longer belong
/// to the topic, and fails when another route turns out to own the group.
pub(super) async fn watch_topic(
    Context { settings, health, .. }: &Context<'_>,
    group: &impl Group,
    topic_id: TopicId,
    assigned: Positions,
) -> Result<()> {
    let mut has_warned = false;
    let mut has_changed = async || {
        let topic = group.describe().await?;
        topic.check_route(settings)?;
        if topic.has_forgotten(topic_id, &assigned) {
            return Ok(true);
        }
        if let Some(warning) = topic.other_broker(settings)
            && !std::mem::replace(&mut has_warned, true)
        {
            health.warn(warning);
        }
        for &partition in assigned.keys() {
            health.emit(Event::EndSeen { partition, end: topic.log(partition)?.end });
        }
        Ok(false)
    };
    while !health.retry_or_halt(Component::Kafka, &mut has_changed).await? {
        sleep(INTERVAL).await;
    }
    Ok(())
}
