//! Keeps the positions in the state topic, whose format `docs/checkpoint.md` describes.
//!
//! - Partition n holds booblik's partition n's position, and only n's transactional id writes to it.
//! - Partition 0 also holds the start of every partition, as one record. So a first start or an
//!   import happens once and whole, however many replicas there are and wherever they die.
//! - A position in format 2 is true whatever became of its transaction, so the last one written counts,
//!   and no transaction that Kafka fails to end can hide it. Any other record counts once it is committed.
//! - A record is absent only if its whole log was read and nothing of that log has been deleted.

use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::time::{Instant, sleep, timeout};

use super::FIRST_BATCH_BYTES;
use super::ports::{Found, Isolation, StateTopic, StoreError, Transactor};
use super::sender::{FIRST_PATIENCE, SILENT};
use super::shared::{ANSWER_DEADLINE, answer};
use crate::decide::audit::Logs;
use crate::decide::checkpoint::{self, FormatError, Positions};
use crate::decide::event::Part;
use crate::decide::progress::Progress;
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
    /// All that was written, whether it is committed, aborted or neither yet.
    Uncommitted,
}

/// How many the state topic needs for these of booblik.
pub fn partition_count(logs: &Logs) -> u32 {
    logs.keys().last().map_or(1, |last| last + 1)
}

/// What to say of a state topic that was deleted under running replicas.
pub fn lost(topic: &str) -> String {
    format!(
        "the state topic {topic} has lost its positions; stop all replicas and run `booblik-relay offsets set` with the last positions that the metrics or the logs show"
    )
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
        StoreError::Unavailable(lost(self.topic.name()))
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

    /// An owner calls it after [`take`](Self::take). A partition has none before its first owner's first commit.
    pub(super) async fn load(
        &self,
        partition: u32,
        reach: Reach,
    ) -> Result<Option<Progress>, StoreError> {
        match self.progress(partition, Reach::Uncommitted).await {
            Ok(Some(Progress { trusts_commit: true, .. }))
            | Err(StoreError::Damaged(_) | StoreError::Refused(_)) => {
                self.progress(partition, reach).await
            }
            found => found,
        }
    }

    pub(super) async fn progress(
        &self,
        partition: u32,
        reach: Reach,
    ) -> Result<Option<Progress>, StoreError> {
        self.find(partition, POSITION, reach, |value| {
            Progress::decode(value, self.route, partition)
        })
        .await
    }

    pub(super) async fn start(&self, reach: Reach) -> Result<Option<Positions>, StoreError> {
        self.find(0, START, reach, |value| checkpoint::decode(value, self.route)).await
    }

    /// Writes the last record of the producer's transaction, and commits it.
    pub(super) async fn commit(
        &self,
        producer: &T::Producer,
        partition: u32,
        progress: &Progress,
    ) -> Result<(), String> {
        Self::finish(producer, partition, POSITION, &progress.encode(self.route, partition)).await
    }

    pub(super) async fn commit_start(
        &self,
        producer: &T::Producer,
        start: &Positions,
    ) -> Result<(), String> {
        Self::finish(producer, 0, START, &checkpoint::encode(self.route, start)).await
    }

    async fn finish(
        producer: &T::Producer,
        partition: u32,
        key: &str,
        value: &str,
    ) -> Result<(), String> {
        patiently(producer.write(partition, key, value)).await?;
        patiently(producer.commit()).await
    }

    /// Reads all proven positions without owning any. There are none before the first start.
    pub async fn peek(&self, reach: Reach) -> Result<Option<Positions>, StoreError> {
        let Some(count) = self.topic.partitions().await? else { return Ok(None) };
        let read =
            async |at| Ok::<_, StoreError>(self.load(at, reach).await?.map(|it| (at, it.proven)));
        let found: Vec<_> =
            stream::iter(0..count).map(read).buffered(PEEKS_AT_ONCE).try_collect().await?;
        let start = if found.contains(&None) { self.start(reach).await? } else { None };
        let positions: Positions =
            start.into_iter().flatten().chain(found.into_iter().flatten()).collect();
        Ok((!positions.is_empty()).then_some(positions))
    }

    /// For an operator, while no replica runs. It does not replace a start that can be read.
    pub async fn set_start(&self, start: &Positions) -> Result<(), StoreError> {
        let producer = self.take(0, FIRST_BATCH_BYTES).await?;
        match self.start(Reach::TrueEnd).await {
            Ok(None) | Err(StoreError::Damaged(_)) => self.commit_start(&producer, start).await?,
            found => return found.map(drop),
        }
        // Until readers can see it, an operator's abort would undo it.
        self.start(Reach::TrueEnd).await.map(drop)
    }

    /// Likewise, one partition after another.
    pub async fn set(&self, positions: &Positions) -> Result<(), StoreError> {
        for (&partition, &position) in positions {
            let producer = self.take(partition, FIRST_BATCH_BYTES).await?;
            self.commit(&producer, partition, &Progress::at(position)).await?;
        }
        Ok(())
    }

    /// The last record with a key, looked for in ever longer tails of the log.
    async fn find<V>(
        &self,
        partition: u32,
        key: &str,
        reach: Reach,
        decode: impl Fn(&[u8]) -> Result<V, FormatError>,
    ) -> Result<Option<V>, StoreError> {
        let isolation = if reach == Reach::Uncommitted {
            Isolation::ReadUncommitted
        } else {
            Isolation::ReadCommitted
        };
        let log = answer(Part::Kafka, self.topic.bounds(partition)).await?;
        let (mut from, mut tail) = (log.end, TAIL);
        while from > log.start {
            (from, tail) = (log.end.saturating_sub(tail).max(log.start), tail.saturating_mul(16));
            let deadline = Instant::now() + ANSWER_DEADLINE;
            let value = loop {
                let Found { value, reached } =
                    self.topic.last(partition, key, from, isolation).await?;
                if reached >= log.end || reach == Reach::Visible {
                    break value;
                }
                if Instant::now() >= deadline {
                    return Err(self.hidden(partition, reached.max(from)));
                }
                sleep(PAUSE).await;
            };
            if let Some(value) = value {
                return decode(&value)
                    .map(Some)
                    .map_err(|error| self.unreadable(partition, key, &error));
            }
        }
        if log.start > 0 {
            let error = FormatError::Damaged("retention has deleted it");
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

    fn unreadable(&self, partition: u32, key: &str, error: &FormatError) -> StoreError {
        let what =
            format!("the {key} in partition {partition} of the state topic {}", self.topic.name());
        StoreError::unreadable(&what, error, "stop all replicas and", "RELAY_STATE_TOPIC")
    }
}

/// A throttled producer's last record waits behind the transaction's others, so it gets as long as they do.
async fn patiently(call: impl Future<Output = Result<(), String>>) -> Result<(), String> {
    timeout(FIRST_PATIENCE, call).await.unwrap_or_else(|_| Err(SILENT.to_owned()))
}
