//! Models a reader of the Kafka topic. Like the real reader, it keeps to the topic id that it first
//! found, and goes on with the other partitions while one fails.

use std::collections::BTreeMap;

use booblik_relay::core::error::Error;
use booblik_relay::core::halt::{Cause, Loss};
use booblik_relay::kafka::batch_builder::BatchBuilder;
use booblik_relay::ports::{Polled, ReadError, Reader};

use super::group::{Coordinator, SimGroup};
use super::take_fault;
use crate::history::Fault;
use crate::plan::GroupFault;

/// What the reader last reported about a partition, so that it does not report the same again.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Reported {
    Nothing,
    End,
    Failure,
}

pub struct SimReader {
    group: SimGroup,
    /// Each partition's next offset, and what has been reported about it.
    from: BTreeMap<u32, (u64, Reported)>,
    with_headers: bool,
    topic_id: Option<u128>,
}

impl SimReader {
    pub(super) fn new(group: SimGroup, from: &BTreeMap<u32, u64>, with_headers: bool) -> Self {
        let from =
            from.iter().map(|(&partition, &next)| (partition, (next, Reported::Nothing))).collect();
        Self { group, from, with_headers, topic_id: None }
    }

    fn fetch(&mut self, it: &mut Coordinator) -> Option<Result<Polled, ReadError>> {
        if it.is_down() {
            return None;
        }
        if take_fault(&mut it.faults, |fault| *fault == GroupFault::FailedRead).is_some() {
            it.history.fired(Fault::FailedRead);
            return Some(Err(ReadError::Failed(Error::retry("not authorised"))));
        }
        let is_in_range = |(at, (next, _)): (&u32, &(u64, _))| {
            it.log(*at).is_none_or(|log| (log.start..=log.end).contains(next))
        };
        if *self.topic_id.get_or_insert(it.source.topic_id) != it.source.topic_id
            || !self.from.iter().all(is_in_range)
        {
            return Some(Err(ReadError::OutOfRange));
        }
        let (mut builder, mut polled) =
            (BatchBuilder::default(), Polled { topic_id: self.topic_id, ..Polled::default() });
        self.from.retain(|&partition, (next, reported)| {
            match it.log(partition) {
                None if std::mem::replace(reported, Reported::Failure) == Reported::Failure => {}
                None => polled.failures.push((partition, "it has no leader".to_owned())),
                Some(_) if it.source.logs[&partition].unreadable.contains(next) => {
                    polled.unreadable.push((
                        partition,
                        Loss { offsets: *next..*next + 1, cause: Cause::Unreadable },
                    ));
                    return false;
                }
                Some(log) if *next < log.end || *reported != Reported::End => {
                    it.source.fetch(partition, next, self.with_headers, &mut builder);
                    *reported = if *next == log.end { Reported::End } else { Reported::Nothing };
                    polled.ends.extend((*next == log.end).then_some((partition, log.end)));
                    // The fetch may have passed only offsets without a record, so the reader must
                    // be woken again.
                    it.has_changed |= *next < log.end;
                }
                Some(_) => {}
            }
            true
        });
        polled.batches = builder.batches();
        let Polled { batches, ends, failures, unreadable, .. } = &polled;
        (batches.len() + ends.len() + failures.len() + unreadable.len() > 0).then_some(Ok(polled))
    }
}

impl Reader for SimReader {
    async fn poll(&mut self) -> Result<Polled, ReadError> {
        let group = self.group.clone();
        group.travel().await;
        group.until(|it| self.fetch(it)).await
    }
}
