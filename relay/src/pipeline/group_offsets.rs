//! A consumer group's offsets as the relay's positions.
//!
//! Every commit is stamped with the id of the topic that was read, and with the booblik topic that got
//! the records. So an offset is never applied to a topic that was made again, however late its commit
//! arrives, and two routes cannot split one topic between them unnoticed.

use std::collections::{BTreeMap, BTreeSet};

use super::ports::{Description, Group, OffsetStore, StoreError};
use super::settings::Settings;
use crate::decide::batch::Position;
use crate::decide::bookmark::{Stamp, TopicId, is_other_topic};
use crate::decide::checkpoint::Positions;
use crate::decide::codec::Bounds;
use crate::decide::event::{Origin, Release};

pub(crate) fn leaderless(partition: u32) -> String {
    format!("partition {partition} has no leader; check Kafka's brokers")
}

impl Settings {
    pub fn stamp(&self, topic_id: TopicId) -> Stamp {
        let (booblik_topic, booblik_address) =
            (self.route.booblik_topic.clone(), self.booblik_address.clone());
        Stamp { topic_id, booblik_topic, booblik_address }
    }
}

impl Description {
    pub(super) fn log(&self, partition: u32) -> Result<Bounds, String> {
        self.partitions.get(&partition).and_then(|it| it.log).ok_or_else(|| leaderless(partition))
    }

    pub(super) fn has_offsets(&self) -> bool {
        self.partitions.values().any(|it| it.committed.is_some())
    }

    pub(super) fn stamps(&self) -> impl Iterator<Item = &Stamp> {
        self.partitions.values().filter_map(|it| it.stamp.as_ref())
    }

    /// The group belongs to the route that has stamped its lowest partition. Of two routes that start
    /// together, both thus agree on the one that must go.
    pub fn check_route(&self, settings: &Settings) -> Result<(), StoreError> {
        match self.stamps().next().filter(|it| it.booblik_topic != settings.route.booblik_topic) {
            None => Ok(()),
            Some(other) => Err(StoreError::Damaged(format!(
                "the consumer group {:?} already carries this topic to booblik's topic {:?}, and two routes in one group would each get only a part of it; give this relay its own KAFKA_GROUP. If the other route is gone for good, `booblik-relay offsets set` with every partition takes its group over",
                settings.keeper, other.booblik_topic
            ))),
        }
    }

    /// The offset of a partition, unless another route committed it: the records before that went elsewhere.
    pub fn position(&self, settings: &Settings, partition: u32) -> Option<Position> {
        let standing = self.partitions.get(&partition)?;
        let is_own =
            standing.stamp.iter().all(|it| it.booblik_topic == settings.route.booblik_topic);
        standing.committed.filter(|_| is_own)
    }

    /// The topic that a partition's offset belongs to, if that is another than this one.
    pub fn stale_topic(&self, partition: u32) -> TopicId {
        let stamp = self.partitions.get(&partition)?.stamp.as_ref()?;
        stamp.topic_id.filter(|_| is_other_topic(stamp.topic_id, self.topic_id))
    }

    /// Whether positions that were read from the topic `topic_id` have lost their meaning.
    pub(super) fn has_forgotten(&self, topic_id: TopicId, positions: &Positions) -> bool {
        is_other_topic(self.topic_id, topic_id)
            || positions
                .keys()
                .any(|at| self.partitions.get(at).is_none_or(|it| it.committed.is_none()))
    }
}

/// Where a member starts a partition that has no offset of this topic.
#[derive(Default)]
pub(super) struct Starts {
    /// The topic that the member saw last.
    pub(super) topic_id: TopicId,
    /// Topics of the same name that it has seen deleted.
    pub(super) deleted: BTreeSet<TopicId>,
    /// Where `RELAY_START=latest` puts a group that was new, until it has an offset of its own.
    /// Any other partition without an offset is read from its start, which cannot lose a record.
    pub(super) latest: BTreeMap<u32, u64>,
}

/// The offsets of one share.
pub(super) struct GroupOffsets<'a, G> {
    group: &'a G,
    pub(super) stamp: Stamp,
    pub(super) positions: Positions,
    /// Offsets of an unknown earlier topic, which await the rewind policy. To commit one again would
    /// stamp it as this topic's.
    pub(super) stale: Positions,
    origin: Origin,
    has_committed: bool,
}

impl Starts {
    pub(super) fn assign<'a, G>(
        &mut self,
        settings: &Settings,
        group: &'a G,
        found: &Description,
        share: &[u32],
    ) -> Result<GroupOffsets<'a, G>, StoreError> {
        found.check_route(settings)?;
        if is_other_topic(self.topic_id, found.topic_id) {
            self.deleted.insert(self.topic_id);
            self.latest.clear();
        }
        self.topic_id = found.topic_id;
        self.latest
            .retain(|at, _| found.partitions.get(at).is_some_and(|it| it.committed.is_none()));
        let (mut positions, mut stale) = (Positions::new(), Positions::new());
        for &at in share {
            let stale_topic = found.stale_topic(at);
            let known =
                found.position(settings, at).filter(|_| !self.deleted.contains(&stale_topic));
            stale
                .extend(known.filter(|it| stale_topic.is_some() && it.next > 0).map(|it| (at, it)));
            let position = match (known, self.latest.get(&at)) {
                (Some(position), _) => position,
                (None, Some(&end)) => Position::bare(end),
                // All of a topic that was made again is owed, so what retention took of it is a gap.
                (None, None) if !self.deleted.is_empty() => Position::bare(0),
                (None, None) => Position::bare(found.log(at)?.start),
            };
            positions.insert(at, position);
        }
        let origin = if found.has_offsets() { Origin::Group } else { Origin::FirstStart };
        let stamp = settings.stamp(found.topic_id);
        Ok(GroupOffsets { group, stamp, positions, stale, origin, has_committed: false })
    }
}

impl<G: Group> OffsetStore for GroupOffsets<'_, G> {
    async fn load(&mut self) -> Result<(Positions, Origin), StoreError> {
        Ok((self.positions.clone(), self.origin))
    }

    async fn save(&mut self, positions: &Positions) -> Result<(), StoreError> {
        // Without an id, only its vanished offsets show that a topic was made again, and a commit would hide that.
        if self.stamp.topic_id.is_none()
            && self.has_committed
            && self.group.describe().await?.has_forgotten(None, positions)
        {
            return Err(StoreError::Unavailable(Release::Forgotten.to_string()));
        }
        self.stale.retain(|at, stale| positions.get(at) == Some(stale));
        let mut positions = positions.clone();
        positions.retain(|at, _| !self.stale.contains_key(at));
        if !positions.is_empty() {
            self.group.commit(&positions, &self.stamp).await?;
        }
        self.has_committed = true;
        Ok(())
    }
}
