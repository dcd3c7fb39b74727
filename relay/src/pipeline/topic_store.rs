//! Keeps the positions in the state topic, whose format `docs/checkpoint.md` describes.
//!
//! - Partition n holds booblik's partition n's position, and only n's transactional id writes to it.
//! - Partition 0 also holds the start of every partition, as one record. So a first start or an
//!   import happens once and whole, however many replicas there are and wherever they die.
//! - A record is absent only if its whole log was read and nothing of that log has been deleted.

use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::time::{Instant, sleep};

use super::FIRST_BATCH_BYTES;
use super::ports::{Found, StateTopic, StoreError, Transactor};
use super::shared::{ANSWER_DEADLINE, answer};
use crate::decide::audit::Logs;
use crate::decide::batch::Position;
use crate::decide::checkpoint::{self, Positions};
use crate::decide::event::Part;
use crate::decide::route::Route;

pub const POSITION: &str = "position";
pub const START: &str = "start";

/// The last record is nearly always among this many offsets, and a log can have millions.
const TAIL: u64 = 64;
const PAUSE: Duration = Duration::from_millis(100);
const PEEKS_AT_ONCE: usize = 8;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    /// Past every transaction that is open now, as an owner must.
    TrueEnd,
    /// What a reader can see already.
    Visible,
}

/// How many the state topic needs for these of booblik.
pub fn partition_count(logs: &Logs) -> u32 {
    logs.keys().last().map_or(1, |last| last + 1)
}

pub struct TopicStore<'a, T> {
    pub topic: &'a T,
    pub route: &'a Route,
}

impl<T: StateTopic> TopicStore<'_, T> {
    /// Sees to it that the topic cannot expire, and has at least this many partitions.
    pub async fn prepare(&self, wanted: u32, may_create: bool) -> Result<(), StoreError> {
        let prepare = async {
            loop {
                match self.topic.partitions().await? {
                    Some(count) if count >= wanted => return Ok(()),
                    None if !may_create => return Err(self.gone()),
                    count => self.topic.extend(wanted, count.is_none()).await?,
                }
                sleep(PAUSE).await;
            }
        };
        answer(Part::Kafka, prepare).await
    }

    pub(super) fn gone(&self) -> StoreError {
        StoreError::Unavailable(format!(
            "the state topic {} has lost its positions; stop all replicas and run `booblik-relay offsets set`, since a restart would begin at RELAY_START",
            self.topic.name()
        ))
    }

    /// Becomes a partition's only writer. The first question spares a new owner from being fenced
    /// by an old one. The second stops an old one that was paused just after the first.
    pub(super) async fn take(
        &self,
        partition: u32,
        batch_bytes: usize,
    ) -> Result<T::Producer, String> {
        answer(Part::Kafka, self.topic.confirm(partition)).await?;
        let producer = answer(Part::Kafka, self.topic.fence(partition, batch_bytes)).await?;
        answer(Part::Kafka, self.topic.confirm(partition)).await.map(|()| producer)
    }

    /// Call it after [`take`](Self::take). A partition has none before its first owner's first commit.
    pub(super) async fn load(&self, partition: u32) -> Result<Option<Position>, StoreError> {
        self.position(partition, Reach::TrueEnd).await
    }

    pub(super) async fn start(&self) -> Result<Option<Positions>, StoreError> {
        self.find(0, START, Reach::TrueEnd).await
    }

    /// Writes the last record of the producer's transaction, and commits it.
    pub(super) async fn commit(
        &self,
        producer: &T::Producer,
        (partition, key): (u32, &str),
        positions: &Positions,
    ) -> Result<(), String> {
        let value = checkpoint::encode(self.route, positions);
        answer(Part::Kafka, producer.write(partition, key, &value)).await?;
        answer(Part::Kafka, producer.commit()).await
    }

    /// Reads all positions without owning any. There are none before the first start.
    pub async fn peek(&self, reach: Reach) -> Result<Option<Positions>, StoreError> {
        let Some(count) = self.topic.partitions().await? else { return Ok(None) };
        let read =
            async |at| Ok::<_, StoreError>(self.position(at, reach).await?.map(|it| (at, it)));
        let found: Vec<_> =
            stream::iter(0..count).map(read).buffered(PEEKS_AT_ONCE).try_collect().await?;
        let start = if found.contains(&None) { self.find(0, START, reach).await? } else { None };
        let positions: Positions =
            start.into_iter().flatten().chain(found.into_iter().flatten()).collect();
        Ok((!positions.is_empty()).then_some(positions))
    }

    /// For an operator, while no replica runs. It does not replace a start that can be read.
    pub async fn set_start(&self, start: &Positions) -> Result<(), StoreError> {
        let producer = self.take(0, FIRST_BATCH_BYTES).await?;
        match self.start().await {
            Ok(None) | Err(StoreError::Damaged(_)) => {
                self.publish(&producer, (0, START), start).await
            }
            found => found.map(drop),
        }
    }

    /// Likewise, one partition after another.
    pub async fn set(&self, positions: &Positions) -> Result<(), StoreError> {
        for (&partition, &position) in positions {
            let producer = self.take(partition, FIRST_BATCH_BYTES).await?;
            self.publish(&producer, (partition, POSITION), &[(partition, position)].into()).await?;
        }
        Ok(())
    }

    /// Commits, and waits until readers can see that. Until then an operator's abort would undo it.
    async fn publish(
        &self,
        producer: &T::Producer,
        (partition, key): (u32, &str),
        positions: &Positions,
    ) -> Result<(), StoreError> {
        self.commit(producer, (partition, key), positions).await?;
        self.find(partition, key, Reach::TrueEnd).await.map(drop)
    }

    async fn position(&self, partition: u32, reach: Reach) -> Result<Option<Position>, StoreError> {
        let own = |found: Positions| {
            let error = checkpoint::FormatError::Damaged("it is another partition's");
            found
                .get(&partition)
                .copied()
                .ok_or_else(|| self.unreadable(partition, POSITION, &error))
        };
        self.find(partition, POSITION, reach).await?.map(own).transpose()
    }

    /// The last committed record with a key, looked for in ever longer tails of the log.
    async fn find(
        &self,
        partition: u32,
        key: &str,
        reach: Reach,
    ) -> Result<Option<Positions>, StoreError> {
        let log = answer(Part::Kafka, self.topic.bounds(partition)).await?;
        let (mut from, mut tail) = (log.end, TAIL);
        while from > log.start {
            (from, tail) = (log.end.saturating_sub(tail).max(log.start), tail.saturating_mul(16));
            let deadline = Instant::now() + ANSWER_DEADLINE;
            let value = loop {
                let Found { value, reached } = self.topic.last(partition, key, from).await?;
                if reached >= log.end || reach == Reach::Visible {
                    break value;
                }
                if Instant::now() >= deadline {
                    return Err(self.hidden(partition, reached.max(from)));
                }
                sleep(PAUSE).await;
            };
            if let Some(value) = value {
                let decoded = checkpoint::decode(&value, self.route);
                return decoded.map(Some).map_err(|error| self.unreadable(partition, key, &error));
            }
        }
        if log.start > 0 {
            let error = checkpoint::FormatError::Damaged("retention has deleted it");
            return Err(self.unreadable(partition, key, &error));
        }
        Ok(None)
    }

    /// Kafka can fail to end a transaction that it has decided (KAFKA-20734), and then no fence does.
    /// Nothing here shows which way it was decided. A wrong commit would lose records, and a wrong
    /// abort repeats them, which is for an operator to accept.
    fn hidden(&self, partition: u32, offset: u64) -> StoreError {
        StoreError::Unavailable(format!(
            "an open transaction hides the end of the state topic; if that lasts for minutes Kafka has failed to end it, so run `kafka-transactions.sh --bootstrap-server ... abort --topic {} --partition {partition} --start-offset {offset}`, after which its records may repeat",
            self.topic.name()
        ))
    }

    fn unreadable(&self, partition: u32, key: &str, error: &checkpoint::FormatError) -> StoreError {
        let what =
            format!("the {key} in partition {partition} of the state topic {}", self.topic.name());
        StoreError::unreadable(&what, error, "stop all replicas and", "RELAY_STATE_TOPIC")
    }
}
