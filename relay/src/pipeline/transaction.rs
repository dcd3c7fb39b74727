//! The records of one transaction: taken from a partition's window, sent, and all acknowledged.
//!
//! They are always the oldest unsettled ones, and nothing is settled unless all are. So the position
//! that follows them covers each record of the transaction, and no other.

use std::cmp::Reverse;
use std::pin::pin;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep_until, timeout, timeout_at};

use super::ports::{Producer, StoreError};
use super::sender::{End, FIRST_PATIENCE, KAFKA_STALLED, SILENT};
use super::shared::{ANSWER_DEADLINE, Shared};
use crate::decide::batch::Position;
use crate::decide::delivery::{Failure, Fate, judge};
use crate::decide::event::{Cause, Event, Part};
use crate::decide::window::{Chunk, Window};

/// The least time between transactions while the window has room. Each costs Kafka several writes.
pub(super) const PACE: Duration = Duration::from_millis(100);
/// A new producer that has had nothing to send for this long counts as working.
const IDLE: Duration = Duration::from_secs(1);

/// A record that Kafka refuses. That fails its transaction, so its policy applies in a later one.
#[derive(Clone, Copy)]
pub(super) struct Refusal {
    /// With its fingerprint, since a rewound log may have another record there by then.
    after: Position,
    cause: Cause,
}

pub(super) enum Failed {
    Store(StoreError),
    Record(Refusal),
    BatchTooLarge,
}

impl<E: Into<StoreError>> From<E> for Failed {
    fn from(error: E) -> Self {
        Self::Store(error.into())
    }
}

pub(super) struct Transaction<'a> {
    shared: &'a Shared<'a>,
    part: Part,
    chunks: Vec<Chunk>,
    pub(super) bytes: usize,
    /// It ends with the refused record, so that the next such record cannot undo this one's passing.
    has_refusal: bool,
}

impl<'a> Transaction<'a> {
    /// Waits for something to commit, and for its turn under the rate limit. What it has taken is
    /// never offered again, so the window must be dropped if this is. From `empty_at` on it may be
    /// empty, since the caller has something of its own to commit.
    pub(super) async fn gather(
        shared: &'a Shared<'a>,
        part: Part,
        refusal: Option<Refusal>,
        max_bytes: usize,
        empty_at: Option<Instant>,
    ) -> Self {
        let mut this = Self { shared, part, chunks: Vec::new(), bytes: 0, has_refusal: false };
        // Under a rate limit it waits once, before it opens, and takes no more than keeps up that rate.
        let (mut turn, mut rest) = (None, Duration::ZERO);
        loop {
            while !this.has_refusal
                && this.bytes < max_bytes
                && rest < 2 * PACE
                && let Some(chunk) = shared.next_chunk(max_bytes - this.bytes)
            {
                let known = this.chunks.len();
                this.bytes += chunk.batch.bytes();
                this.add(chunk, refusal);
                for chunk in &this.chunks[known..] {
                    let time = shared.charge(chunk);
                    turn.get_or_insert(time.start);
                    rest += time.end - time.start;
                }
            }
            if empty_at.is_some_and(|at| at <= Instant::now())
                || !this.chunks.is_empty()
                || this.has_refusal
                || shared.window().snapshot().is_some()
            {
                break;
            }
            let until = empty_at.unwrap_or(Instant::now() + IDLE);
            if timeout_at(until, shared.wake_sender.notified()).await.is_err() {
                shared.working(part);
            }
        }

        if let Some(turn) = turn.filter(|&turn| turn > Instant::now()) {
            sleep_until(turn).await;
        }
        this
    }

    fn add(&mut self, chunk: Chunk, refusal: Option<Refusal>) {
        let split = |Refusal { after, cause }| {
            let (mut head, count) = (chunk.clone(), after.next.checked_sub(chunk.batch.first())?);
            head.split_off(count);
            (head.batch.end() == after).then_some(())?;
            Some(match head.split_off(count - 1) {
                Some(refused) => (Some(head), refused, cause),
                None => (None, head, cause),
            })
        };
        let Some((before, refused, cause)) = refusal.and_then(split) else {
            return self.chunks.extend(self.shared.screen(chunk));
        };
        self.chunks.extend(before.into_iter().flat_map(|chunk| self.shared.screen(chunk)));
        self.shared.refuse(&refused, cause);
        self.has_refusal = true;
    }

    /// Sends the records, and settles them if Kafka acknowledges every one.
    pub(super) async fn flush(
        &self,
        producer: &impl Producer,
        batch_bytes: usize,
        on_their_way: &Semaphore,
    ) -> Result<(), Failed> {
        let Self { shared, part, .. } = *self;
        #[expect(
            clippy::async_yields_async,
            reason = "sends take turns, and their flushes overlap"
        )]
        let send = async |chunk: &Chunk| {
            let count = u32::try_from(chunk.batch.count()).unwrap_or(u32::MAX);
            let permits = on_their_way.acquire_many(count).await;
            let (flush, chunk, began) = (
                producer.send(chunk.partition, chunk.batch.clone()),
                chunk.clone(),
                Instant::now(),
            );
            async move {
                let report = flush.await;
                drop(permits);
                shared.emit(Event::FlushTook(began.elapsed()));
                judge(chunk, &report, shared.settings.content(), batch_bytes)
            }
        };
        let mut reports = pin!(stream::iter(&self.chunks).then(send).buffer_unordered(usize::MAX));
        let mut failures = Vec::new();
        loop {
            // The first failure to be reported may be only an effect of another.
            let patience = if failures.is_empty() { FIRST_PATIENCE } else { ANSWER_DEADLINE };
            match timeout(patience, shared.unready_if_slow(part, KAFKA_STALLED, reports.next()))
                .await
            {
                Ok(Some(runs)) => failures
                    .extend(runs.into_iter().filter(|(_, fate)| *fate != Fate::Acknowledged)),
                Err(_) if failures.is_empty() => {
                    return Err(SILENT.to_owned().into());
                }
                _ => break,
            }
        }
        match failures.into_iter().max_by_key(|(run, fate)| (End::of(fate), Reverse(run.sequence)))
        {
            Some((mut run, Fate::Bad(cause))) => {
                run.split_off(1);
                Err(Failed::Record(Refusal { after: run.batch.end(), cause }))
            }
            Some((_, Fate::Retry(Failure::TooLarge))) => Err(Failed::BatchTooLarge),
            Some((_, Fate::Retry(failure))) => Err(failure.to_string().into()),
            None | Some((_, Fate::Acknowledged)) => {
                shared.change(|window| self.chunks.iter().for_each(|chunk| window.settle(chunk)));
                Ok(())
            }
        }
    }

    /// Only now do its records count as relayed. Returns whether it has dealt with the refusal.
    pub(super) fn committed(self) -> bool {
        self.chunks.into_iter().for_each(|chunk| self.shared.delivered(chunk));
        if self.has_refusal {
            // What followed that record in its chunk was taken from the window, and not sent.
            self.shared.change(Window::resend);
        }
        self.has_refusal
    }
}
