//! How a replica becomes a partition's writer, and finds the position to go on from.
//!
//! Fencing ends the last writer's transaction. Whatever Kafka said about that transaction, the new
//! owner reads its records back. It goes on behind them if all are committed, and before them if not.

use std::time::Duration;

use tokio::time::sleep;

use super::read_back::outcomes;
use super::replica::Replica;
use super::state_store::{ReadDepth, disagreement, lost, start_of};

use crate::core::transaction::{OutcomeCounts, Spans, record_count};
use crate::core::{Error, Event, Origin, Peer, Position, Result};
use crate::format::state_record::StateRecord;
use crate::pipeline::partition_discovery::PartitionDiscovery;
use crate::pipeline::stores::start_mark::judge_lost_position;
use crate::pipeline::with_deadline;
use crate::ports::{Adapters, Handover, ReadBackError, StartMark, StateTopic};

/// The owner of partition 0 stores the start. The others look for it this many times, and this far apart,
/// before they report the wait.
const START_POLLS: u32 = 50;
const START_POLL: Duration = Duration::from_millis(100);

impl<A: Adapters, T: StateTopic> Replica<'_, A, T> {
    pub(super) async fn take_over(
        &self,
        partition: u32,
        batch_bytes: usize,
    ) -> Result<(T::Producer, Position, Origin)> {
        let permit = self.takeovers.acquire().await;
        let producer = self.store.take(partition, batch_bytes).await?;
        let record = self.store.load(partition, ReadDepth::TrueEnd).await?;
        drop(permit);
        let (position, origin) = match record {
            Some(record) => (self.resolve(partition, &record).await?, Origin::StateTopic),
            None => self.first_position(partition, &producer).await?,
        };
        Ok((producer, position, origin))
    }

    /// The position to go on from: behind the last transaction if it reads back whole, and before it if not.
    async fn resolve(&self, partition: u32, record: &StateRecord) -> Result<Position> {
        let Some((newest, spans)) = &record.unproven else { return Ok(record.proven) };
        let Some(OutcomeCounts { committed, aborted, open }) =
            self.read_back(spans, Duration::ZERO).await?
        else {
            let trusted = self.store.last_record(partition, ReadDepth::TrueEnd).await?;
            return Ok(trusted.map_or(record.proven, |it| it.newest()));
        };
        if committed == record_count(spans) {
            return Ok(*newest);
        }
        // A transaction that was aborted whole, its position included, is what any crash leaves.
        if aborted < record_count(spans)
            || self.store.last_record(partition, ReadDepth::Visible).await?.as_ref() == Some(record)
        {
            self.health
                .emit(Event::Unproven { partition, offsets: record.proven.next..newest.next });
        }
        // Records that are still open are counted by the commit that takes them along.
        self.report_repeats(partition, record_count(spans).saturating_sub(aborted + open));
        Ok(record.proven)
    }

    pub(super) fn report_repeats(&self, partition: u32, records: u64) {
        if records > 0 {
            self.health.emit(Event::Repeated { partition, records });
        }
    }

    /// `None` if the login may not read the destination.
    pub(super) async fn read_back(
        &self,
        spans: &Spans,
        patience: Duration,
    ) -> Result<Option<OutcomeCounts>> {
        self.if_allowed(outcomes(self.store.topic, spans, patience).await)
    }

    pub(super) fn if_allowed<V: Default>(
        &self,
        read: Result<V, ReadBackError>,
    ) -> Result<Option<V>> {
        match read {
            Ok(found) => Ok(Some(found)),
            Err(ReadBackError::Gone) => Ok(Some(V::default())),
            Err(ReadBackError::Failed(error)) => {
                Err(error.context("cannot read a transaction back"))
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
    ) -> Result<(Position, Origin)> {
        let Self { adapters, store, context, .. } = self;
        let _turn = if partition > 0 { Some(self.start_watch.lock().await) } else { None };
        for _ in 0..START_POLLS {
            // The marks follow the start, so they are read before it.
            let had_started = self.has_started.get();
            let is_marked = adapters.start_mark().read().await.is_some()
                || with_deadline(Peer::Kafka, store.topic.is_marked()).await?;
            // Only a start that readers can see may have been used. Any other is simply stored anew.
            match store.start(ReadDepth::Visible).await? {
                Some(start) => {
                    let (files, _) = adapters.handover().peek().await?;
                    return match disagreement(&files, &start, |at| at == partition) {
                        None => Ok((start_of(&start, partition), Origin::StateTopic)),
                        Some(what) => Err(Error::halt(what).remedy("stop all replicas, and run `booblik-relay offsets set` with the files' positions")),
                    };
                }
                None if had_started => return Err(lost(store.topic.name())),
                None if is_marked => drop(judge_lost_position(context.settings)?),
                None if partition > 0 => sleep(START_POLL).await,
                None => {
                    let (mut start, origin) = adapters.handover().hand_over().await?;
                    if origin == Origin::FirstStart {
                        start = PartitionDiscovery::new(context, &adapters.booblik())
                            .first_positions()
                            .await;
                    }
                    store.commit_start(producer, &start).await?;
                    store
                        .start(ReadDepth::TrueEnd)
                        .await?
                        .ok_or_else(|| Error::retry("Kafka has aborted the start"))?;
                    return Ok((start_of(&start, partition), origin));
                }
            }
        }
        Err(Error::retry("waiting for the owner of partition 0 to store the start")
            .remedy("if it runs already, stop all replicas and run `booblik-relay offsets set`"))
    }
}
