//! How a replica becomes a partition's writer, and finds the position to go on from.
//!
//! Fencing ends the last writer's transaction. Whatever Kafka said about that transaction, the new
//! owner reads its records back. It goes on behind them if all are committed, and before them if not.

use std::time::Duration;

use tokio::time::sleep;

use super::ports::{DeadLetters, Dial, Disk, ReadBackError, StartMark, StateTopic, StoreError};
use super::read_back::fates;
use super::replica::Replica;
use super::shared::answer;
use super::start_mark::judge_lost_position;
use super::survey::Survey;
use super::topic_store::Reach;
use super::transaction::PACE;
use crate::decide::batch::Position;
use crate::decide::checkpoint::Positions;
use crate::decide::event::{Event, Origin, Part};
use crate::decide::progress::Progress;
use crate::decide::proof::{Fates, Spans};

/// How often to look for the start, which partition 0's owner stores, before that is a trouble.
const START_LOOKS: u32 = 50;

/// A partition that appears later is read whole: none of it was there at the start.
fn start_of(start: &Positions, partition: u32) -> Position {
    start.get(&partition).copied().unwrap_or(Position::bare(0))
}

/// What is wrong, if the files would have begun one of these partitions elsewhere.
pub(super) fn disagreement(
    files: &Positions,
    start: &Positions,
    is_meant: impl Fn(u32) -> bool,
) -> Option<String> {
    let (&partition, mine) =
        files.iter().find(|&(&at, it)| is_meant(at) && it.next != start_of(start, at).next)?;
    Some(format!(
        "STATE_DIR has partition {partition} at {}, but a replica without those files began it at {}",
        mine.next,
        start_of(start, partition).next
    ))
}

impl<D: Dial, T: StateTopic, F: Disk, L: DeadLetters, M: StartMark> Replica<'_, D, T, F, L, M> {
    pub(super) async fn take_over(
        &self,
        partition: u32,
        batch_bytes: usize,
    ) -> Result<(T::Producer, Position, Origin), StoreError> {
        let producer = self.store.take(partition, batch_bytes).await?;
        let (position, origin) = match self.store.load(partition, Reach::TrueEnd).await? {
            Some(progress) => (self.resolve(partition, &progress).await?, Origin::StateTopic),
            None => self.first_position(partition, &producer).await?,
        };
        Ok((producer, position, origin))
    }

    async fn resolve(&self, partition: u32, progress: &Progress) -> Result<Position, StoreError> {
        let Some((newest, spans)) = &progress.unproven else { return Ok(progress.proven) };
        let Some(Fates { committed, aborted, open }) =
            self.read_back(spans, Duration::ZERO).await?
        else {
            let trusted = self.store.progress(partition, Reach::TrueEnd).await?;
            return Ok(trusted.map_or(progress.proven, |it| it.newest()));
        };
        if committed == records(spans) {
            return Ok(*newest);
        }
        // A transaction that was aborted whole, its position included, is what any crash leaves.
        if aborted < records(spans)
            || self.store.progress(partition, Reach::Visible).await?.as_ref() == Some(progress)
        {
            self.shared
                .emit(Event::Unproven { partition, offsets: progress.proven.next..newest.next });
        }
        // Records that are still open are counted by the commit that takes them along.
        self.repeated(partition, records(spans).saturating_sub(aborted + open));
        Ok(progress.proven)
    }

    pub(super) fn repeated(&self, partition: u32, records: u64) {
        if records > 0 {
            self.shared.emit(Event::Repeated { partition, records });
        }
    }

    /// `None` if the login may not read the destination.
    pub(super) async fn read_back(
        &self,
        spans: &Spans,
        patience: Duration,
    ) -> Result<Option<Fates>, String> {
        self.if_allowed(fates(&self.ports.topic, spans, patience).await)
    }

    pub(super) fn if_allowed<V: Default>(
        &self,
        read: Result<V, ReadBackError>,
    ) -> Result<Option<V>, String> {
        match read {
            Ok(found) => Ok(Some(found)),
            Err(ReadBackError::Gone) => Ok(Some(V::default())),
            Err(ReadBackError::Failed(reason)) => {
                Err(format!("cannot read a transaction back: {reason}"))
            }
            Err(ReadBackError::Forbidden) => {
                self.set_reads_back(false);
                Ok(None)
            }
        }
    }

    /// For a partition that has no position of its own yet.
    async fn first_position(
        &self,
        partition: u32,
        producer: &T::Producer,
    ) -> Result<(Position, Origin), StoreError> {
        let Self { ports, store, shared, .. } = self;
        for _ in 0..START_LOOKS {
            // The marks follow the start, so they are read before it.
            let had_started = self.has_started.get();
            let is_marked = ports.mark.read().await.is_some()
                || answer(Part::Kafka, ports.topic.is_marked()).await?;
            // Only a start that readers can see may have been used. Any other is simply stored anew.
            match store.start(Reach::Visible).await? {
                Some(start) => {
                    let (files, _) = ports.files.peek().await?;
                    return match disagreement(&files, &start, |at| at == partition) {
                        None => Ok((start_of(&start, partition), Origin::StateTopic)),
                        Some(what) => Err(StoreError::Refused(format!(
                            "{what}; stop all replicas, and run `booblik-relay offsets set` with the files' positions"
                        ))),
                    };
                }
                None if had_started => return Err(store.gone()),
                None if is_marked => drop(judge_lost_position(shared.settings)?),
                None if partition > 0 => sleep(PACE).await,
                None => {
                    let (mut start, origin) = ports.files.hand_over().await?;
                    if origin == Origin::FirstStart {
                        start = Survey::new(shared, &ports.dial).first_positions().await;
                    }
                    store.commit_start(producer, &start).await?;
                    store
                        .start(Reach::TrueEnd)
                        .await?
                        .ok_or_else(|| "Kafka has aborted the start".to_owned())?;
                    return Ok((start_of(&start, partition), origin));
                }
            }
        }
        Err("waiting for the owner of partition 0 to store the start; if it runs already, stop all replicas and run `booblik-relay offsets set`".to_owned().into())
    }
}

pub(super) fn records(spans: &Spans) -> u64 {
    spans.values().fold(0, |sum, span| sum.saturating_add(span.records))
}
