//! The send and flush steps on one producer, for every mode.
//!
//! A producer is used only until its first failure. The sender then waits a while for the reports that
//! are still out, and names the failure that caused the others. The caller drops both. Reports die with
//! their producer, so a late one can never settle a record.
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use futures_util::future::{Fuse, LocalBoxFuture};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::time::{Instant, sleep, sleep_until};

use super::{ANSWER_DEADLINE, Context, Health, InFlight, STALL, with_deadline};
use crate::core::send_limit::SendLimit;
use crate::core::window::{Chunk, Window};
use crate::core::{Cause, Component, Error, Event, Failure, Fate, Position, Report, judge};
use crate::ports::Producer;

/// A producer that reports nothing for this long is given up.
pub(crate) const FIRST_PATIENCE: Duration = Duration::from_secs(60);
pub(crate) const SILENT: &str = "nothing is acknowledged; starting a new producer";
pub(crate) const KAFKA_STALLED: &str = "records have waited over 5 s for Kafka's acknowledgement, so it is slow or the relay is throttled; check the topic's leaders and in-sync replicas, and the quotas";
const BOOBLIK_STALLED: &str =
    "records have waited over 5 s for booblik's acknowledgement; check the broker and its disk";
const CHECK_INTERVAL: Duration = Duration::from_secs(5);

/// Why a producer is given up.
#[derive(Debug, thiserror::Error)]
pub(crate) enum SendError {
    #[error(transparent)]
    Failed(#[from] Error),
    /// The oldest records have waited this long for their report.
    #[error("{SILENT}")]
    Silent(Duration),
    /// The reason has been reported already.
    #[error("the producer has lost its connection")]
    Disconnected,
    #[error("{}", .0.cause)]
    BadRecord(BadRecord),
    /// The next producer gets smaller batches.
    #[error("{}", Failure::TooLarge)]
    BatchTooLarge,
}

/// The first record that the destination has refused for what it is.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BadRecord {
    /// The position after it. The fingerprint matters, since a rewound log can reuse the offset.
    pub(crate) end: Position,
    pub(crate) cause: Cause,
}

/// What the destination said about one chunk.
pub(crate) struct ChunkReport {
    pub(crate) runs: Vec<(Chunk, Fate)>,
    /// Counts the chunks of one sender, from 1.
    pub(crate) ticket: u64,
    pub(crate) bytes: usize,
    /// The bytes that were on their way once this chunk was sent.
    pub(crate) load: usize,
    pub(crate) took: Duration,
}

pub(crate) struct Sender<'a, P> {
    context: &'a Context<'a>,
    producer: &'a P,
    /// The component that is degraded while reports are late.
    component: Component,
    batch_bytes: usize,
    pub(crate) patience: Duration,
    work: Fuse<LocalBoxFuture<'a, Error>>,
    flushes: FuturesUnordered<LocalBoxFuture<'a, (u64, usize, Chunk, Report)>>,
    /// When each chunk without a report was sent, by its ticket.
    sent_at: BTreeMap<u64, Instant>,
    tickets: u64,
    /// The bytes that are sent and not yet reported on.
    pub(crate) load: usize,
    heard_at: Instant,
    pub(crate) is_stalled: bool,
    failed_at: Option<Instant>,
    /// The failed records that are most likely to be the cause of the others.
    worst: Option<(Chunk, Fate)>,
}

impl<'a, P: Producer> Sender<'a, P> {
    /// `batch_bytes` is the batch size that the producer was made with.
    pub(crate) fn new(
        context: &'a Context<'a>,
        producer: &'a P,
        component: Component,
        batch_bytes: usize,
    ) -> Self {
        Self {
            context,
            producer,
            component,
            batch_bytes,
            patience: FIRST_PATIENCE,
            work: producer.work().boxed_local().fuse(),
            flushes: FuturesUnordered::new(),
            sent_at: BTreeMap::new(),
            tickets: 0,
            load: 0,
            heard_at: Instant::now(),
            is_stalled: false,
            failed_at: None,
            worst: None,
        }
    }

    pub(crate) fn has_failed(&self) -> bool {
        self.failed_at.is_some()
    }

    /// Queues a chunk in the producer. `guard` is dropped when the chunk's report comes.
    pub(crate) fn send(&mut self, chunk: Chunk, guard: impl Sized + 'a) {
        assert!(!self.has_failed(), "records are sent behind one that has failed");
        (self.tickets, self.load) = (self.tickets + 1, self.load + chunk.batch.bytes());
        let Self { tickets: ticket, load, .. } = *self;
        self.sent_at.insert(ticket, Instant::now());
        let report = self.producer.send(chunk.partition, chunk.batch.clone());
        self.flushes.push(Box::pin(async move {
            let _guard = guard;
            (ticket, load, chunk, report.await)
        }));
    }

    /// Succeeds only if the destination acknowledges every record that was sent.
    pub(crate) async fn flush_all(&mut self) -> Result<(), SendError> {
        while self.load > 0 || self.has_failed() {
            self.flush_next().await?;
        }
        Ok(())
    }

    /// Waits for the next report. After a failure it still returns the reports that come in time, since
    /// each can spare a repeat, and then the error. Cancelling it loses no report.
    pub(crate) async fn flush_next(&mut self) -> Result<ChunkReport, SendError> {
        let Context { health, settings, .. } = self.context;
        loop {
            let oldest = self.sent_at.values().next().copied().unwrap_or_else(Instant::now);
            let alarm = match self.failed_at {
                Some(_) if self.load == 0 => return Err(self.give_up()),
                Some(failed_at) => failed_at + ANSWER_DEADLINE,
                None if self.is_stalled => self.heard_at.max(oldest) + self.patience,
                None => oldest + STALL,
            };
            tokio::select! {
                biased;
                Some((ticket, load, chunk, report)) = self.flushes.next() => {
                    return Ok(self.take_report(ticket, load, chunk, &report));
                }
                error = &mut self.work => if !self.has_failed() {
                    health.degraded(settings.mode.destination().into(), error);
                    self.failed_at = Some(Instant::now());
                },
                () = sleep_until(alarm), if self.load > 0 => {
                    if self.has_failed() {
                        return Err(self.give_up());
                    } else if std::mem::replace(&mut self.is_stalled, true) {
                        return Err(SendError::Silent(oldest.elapsed()));
                    }
                    health.degraded(self.component, settings.mode.order(BOOBLIK_STALLED, KAFKA_STALLED).1);
                }
            }
        }
    }

    fn take_report(
        &mut self,
        ticket: u64,
        load: usize,
        chunk: Chunk,
        report: &Report,
    ) -> ChunkReport {
        let took = self.sent_at.remove(&ticket).map_or(Duration::ZERO, |at| at.elapsed());
        self.context.health.emit(Event::FlushTook(took));
        let bytes = chunk.batch.bytes();
        (self.heard_at, self.load) = (Instant::now(), self.load - bytes);
        self.is_stalled &= self.sent_at.values().next().is_some_and(|at| at.elapsed() >= STALL);

        let size_of =
            |record: &[u8]| self.context.content.open(record).map_or(0, |it| it.content_bytes());
        let runs = judge(chunk, report, size_of, self.batch_bytes);
        let failed = runs.iter().filter(|(_, fate)| *fate != Fate::Acknowledged).cloned();
        self.worst = failed
            .chain(self.worst.take())
            .max_by_key(|(run, fate)| (fate.rank(), Reverse(run.sequence)));
        self.failed_at = self.failed_at.or(self.worst.as_ref().map(|_| Instant::now()));
        ChunkReport { runs, ticket, bytes, load, took }
    }

    fn give_up(&mut self) -> SendError {
        match self.worst.take() {
            Some((mut run, Fate::Bad(cause))) => {
                run.split_off(1);
                SendError::BadRecord(BadRecord { end: run.batch.end(), cause })
            }
            Some((_, Fate::Retry(Failure::TooLarge))) => {
                // The halving ends: at one byte, every record is alone in its batch.
                let bytes = self.batch_bytes.div_ceil(2);
                if bytes < self.context.batch_bytes.get() {
                    self.context.batch_bytes.set(bytes);
                    self.context.health.emit(Event::SmallerBatches { bytes });
                }
                SendError::BatchTooLarge
            }
            Some((_, Fate::Retry(failure))) => Error::retry(failure).into(),
            Some((_, Fate::Acknowledged)) | None => SendError::Disconnected,
        }
    }
}

/// Adapts a send limit to an answer, and reports a late one. See [`SendLimit::answered`].
pub(crate) fn adapt(
    health: &Health<'_>,
    limit: &mut SendLimit,
    bytes: usize,
    load: usize,
    took: Duration,
) -> bool {
    let is_late = limit.answered(bytes, load, took);
    if is_late {
        health.emit(Event::Throttled { bytes: limit.bytes() });
    }
    is_late
}

/// Checks a producer regularly, so that an idle route's readiness stays true. Kafka can also forget an
/// idle producer, so each idle partition starts with a single record again.
pub(crate) async fn watch_producer(
    in_flight: &InFlight<'_>,
    producer: &impl Producer,
) -> Infallible {
    let Context { health, settings, .. } = in_flight.context;
    let peer = settings.mode.destination();
    loop {
        sleep(CHECK_INTERVAL).await;
        in_flight.change(Window::distrust_idle);
        health.report(peer.into(), with_deadline(peer, producer.check()).await);
    }
}
