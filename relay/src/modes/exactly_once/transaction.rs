//! The records of one transaction: taken from a partition's window, sent, and all acknowledged.
//!
//! They are always the window's oldest unsettled records, and none is settled unless all are. So the
//! position behind them covers each record of the transaction, and no other.

use std::pin::pin;
use std::time::Duration;

use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep_until, timeout_at};

use crate::core::Component;
use crate::core::window::{Chunk, Window};
use crate::pipeline::sender::{BadRecord, SendError, Sender};
use crate::pipeline::{Context, InFlight, policy};
use crate::ports::Producer;

/// The longest that a partition waits for further records before it commits.
pub(super) const PACE: Duration = Duration::from_millis(100);
/// A new producer that has had nothing to send for this long counts as working.
const IDLE: Duration = Duration::from_secs(1);

/// The least time between a partition's transactions while the window has room. Each transaction costs
/// Kafka several writes, so a replica with more partitions commits less often in each.
pub(super) fn pace(partitions: usize) -> Duration {
    Duration::from_millis(partitions as u64 * 6).clamp(Duration::from_millis(15), PACE)
}

pub(super) struct Transaction<'a> {
    in_flight: &'a InFlight<'a>,
    chunks: Vec<Chunk>,
    pub(super) bytes: usize,
    /// A transaction ends with a bad record that its policy has passed. Otherwise the next bad record
    /// could fail the transaction, and undo that.
    ends_with_bad_record: bool,
    /// When its first record was sent.
    pub(super) sent_at: Instant,
    /// The time that Kafka has taken over it.
    pub(super) took: Duration,
}

impl<'a> Transaction<'a> {
    /// Waits for something to commit, and for its turn under the rate limit. From `empty_at` on the
    /// transaction may be empty, since the caller has something of its own to commit.
    ///
    /// The window never offers these records again, so it must be dropped if the transaction is.
    pub(super) async fn collect(
        in_flight: &'a InFlight<'a>,
        component: Component,
        bad_record: Option<BadRecord>,
        max_bytes: usize,
        empty_at: Option<Instant>,
    ) -> Self {
        let Context { health, rate, .. } = in_flight.context;
        let mut this = Self {
            in_flight,
            chunks: Vec::new(),
            bytes: 0,
            ends_with_bad_record: false,
            sent_at: Instant::now(),
            took: Duration::ZERO,
        };
        // Under a rate limit it waits once, before it opens, and takes no more than keeps up that rate.
        let (mut turn, mut rest, mut is_idle) = (None, Duration::ZERO, false);
        loop {
            while !this.ends_with_bad_record
                && this.bytes < max_bytes
                && rest < 2 * PACE
                && let Some(chunk) = in_flight.next_chunk(max_bytes - this.bytes)
            {
                let known = this.chunks.len();
                this.bytes += chunk.batch.bytes();
                this.add(chunk, bad_record);
                for chunk in &this.chunks[known..] {
                    let time = rate.charge(&chunk.batch);
                    turn.get_or_insert(time.start);
                    rest += time.end - time.start;
                }
            }
            if empty_at.is_some_and(|at| at <= Instant::now())
                || !this.chunks.is_empty()
                || this.ends_with_bad_record
                || in_flight.window().snapshot().is_some()
            {
                break;
            }
            let until = empty_at.unwrap_or(Instant::now() + IDLE);
            if is_idle {
                in_flight.wake_sender.notified().await;
            } else if timeout_at(until, in_flight.wake_sender.notified()).await.is_err() {
                health.working(component);
                is_idle = empty_at.is_none();
            }
        }

        if let Some(turn) = turn.filter(|&turn| turn > Instant::now()) {
            sleep_until(turn).await;
        }
        this
    }

    fn add(&mut self, chunk: Chunk, bad_record: Option<BadRecord>) {
        let split = |BadRecord { end, cause }| {
            let (mut head, count) = (chunk.clone(), end.next.checked_sub(chunk.batch.first())?);
            head.split_off(count);
            (head.batch.end() == end).then_some(())?;
            Some(match head.split_off(count - 1) {
                Some(refused) => (Some(head), refused, cause),
                None => (None, head, cause),
            })
        };
        let Some((before, refused, cause)) = bad_record.and_then(split) else {
            return self.chunks.extend(policy::screen(self.in_flight, chunk));
        };
        self.chunks
            .extend(before.into_iter().flat_map(|chunk| policy::screen(self.in_flight, chunk)));
        policy::refuse(self.in_flight, &refused, cause);
        self.ends_with_bad_record = true;
    }

    /// Sends each chunk as soon as the replica has permits for its records.
    pub(super) async fn send<'s>(
        &mut self,
        sender: &mut Sender<'s, impl Producer>,
        permits: &'s Semaphore,
    ) -> Result<(), SendError> {
        self.sent_at = Instant::now();
        for chunk in &self.chunks {
            // The permits come back with reports, so those are collected meanwhile.
            let mut acquire =
                pin!(permits.acquire_many(chunk.batch.count().try_into().unwrap_or(u32::MAX)));
            while !sender.has_failed() {
                tokio::select! {
                    biased;
                    permits = &mut acquire => if !sender.has_failed() {
                        sender.send(chunk.clone(), permits);
                        break;
                    },
                    answer = sender.flush_next() => drop(answer?),
                }
            }
        }
        Ok(())
    }

    /// Settles the records if Kafka acknowledges every one, and none of them otherwise.
    pub(super) async fn flush(
        &self,
        sender: &mut Sender<'_, impl Producer>,
    ) -> Result<(), SendError> {
        sender.flush_all().await?;
        self.in_flight.change(|window| self.chunks.iter().for_each(|chunk| window.settle(chunk)));
        Ok(())
    }

    /// Only now do its records count as relayed. Returns whether it has passed the bad record.
    pub(super) fn committed(self) -> bool {
        self.chunks.into_iter().for_each(|chunk| self.in_flight.delivered(chunk));
        if self.ends_with_bad_record {
            // What followed that record in its chunk was taken from the window, and not sent.
            self.in_flight.change(Window::resend);
        }
        self.ends_with_bad_record
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_pace_slows_with_the_partitions_up_to_a_tenth_of_a_second() {
        assert_eq!([1, 3, 10, 1000].map(|it| super::pace(it).as_millis()), [15, 18, 60, 100]);
    }
}
