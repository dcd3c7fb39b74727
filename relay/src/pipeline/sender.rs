//! Hands the window's records to the destination, and settles each one by its delivery report.
//!
//! A producer is used until its first failure. Then its outstanding reports are collected, it is
//! dropped, and a new one is given whatever is still unsettled. A dropped producer's reports die
//! with it, so a late one can never settle anything.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::pin::pin;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::stream::{FuturesUnordered, StreamExt};
use tokio::time::{Instant, sleep, sleep_until};

use super::ports::{Producer, Sink};
use super::shared::{ANSWER_DEADLINE, STALL, Shared};
use crate::decide::delivery::{Failure, Fate, Report, judge};
use crate::decide::event::{Event, Part};
use crate::decide::send_limit::SendLimit;
use crate::decide::window::{Chunk, Window};

/// Just under what a Kafka topic takes by default.
pub const FIRST_BATCH_BYTES: usize = 1_000_000;
const CHECK_INTERVAL: Duration = Duration::from_secs(5);
/// How long new records wait for those on their way, unless the window is filling. librdkafka sends
/// a partition's next request only after the last is answered, and spins a core while it has one to send.
const HOLD_BACK: Duration = Duration::from_millis(100);
/// After a late answer, chunks travel one at a time for this long, which outlasts a quota's window.
/// Kafka delays every request of a throttled client, however small, and a stop has to wait for them all.
const SINGLE_FILE: Duration = Duration::from_secs(15);
/// A producer that reports nothing for this long is replaced. The time doubles with each such
/// producer, so that a link which is merely slow gets long enough in the end.
pub(super) const FIRST_PATIENCE: Duration = Duration::from_secs(60);
const MAX_PATIENCE: Duration = Duration::from_secs(16 * 60);

/// Why a producer was given up. Of several reasons, the greatest is the cause of the others.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum End {
    Broken,
    Abandoned,
    Silent,
    Failed(String),
    BadRecord,
    BatchTooLarge,
}

impl End {
    /// A record's fate, if that ends its producer.
    pub(super) fn of(fate: &Fate) -> Option<Self> {
        match fate {
            Fate::Acknowledged => None,
            Fate::Bad(_) => Some(Self::BadRecord),
            Fate::Retry(Failure::TooLarge) => Some(Self::BatchTooLarge),
            Fate::Retry(Failure::Abandoned | Failure::Bystander) => Some(Self::Abandoned),
            Fate::Retry(failure) => Some(Self::Failed(failure.to_string())),
        }
    }
}

pub(super) const SILENT: &str = "nothing is acknowledged; starting a new producer";
const BOOBLIK_STALLED: &str =
    "records have waited over 5 s for booblik's acknowledgement; check the broker and its disk";
pub(super) const KAFKA_STALLED: &str = "records have waited over 5 s for Kafka's acknowledgement, so it is slow or the relay is throttled; check the topic's leaders and in-sync replicas, and the quotas";

pub(super) async fn run(shared: &Shared<'_>, sink: &impl Sink) -> Infallible {
    let (_, (part, stalled, limit)) = shared.settings.direction.order(
        (Part::Booblik, BOOBLIK_STALLED, SendLimit::NONE),
        (Part::Kafka, KAFKA_STALLED, SendLimit::REQUESTS),
    );
    let mut sender = Sender {
        shared,
        part,
        stalled,
        batch_bytes: FIRST_BATCH_BYTES,
        patience: Cell::new(FIRST_PATIENCE),
        limit: Cell::new(limit),
    };
    let mut backoff = shared.backoff();
    loop {
        if let Some(producer) = shared.ask(part, sink.connect(sender.batch_bytes)).await {
            shared.change(Window::resend);
            let began = Instant::now();
            let end = tokio::select! {
                biased;
                end = sender.pump(&producer) => end,
                never = watch(shared, part, &producer) => match never {},
            };
            if !sender.learn(end) || began.elapsed() >= STALL {
                backoff.reset();
                continue;
            }
        }
        sleep(backoff.delay()).await;
    }
}

struct Sender<'a> {
    shared: &'a Shared<'a>,
    /// The destination, and what to say when it is late.
    part: Part,
    stalled: &'static str,
    batch_bytes: usize,
    patience: Cell<Duration>,
    limit: Cell<SendLimit>,
}

impl Sender<'_> {
    /// Sends until something fails.
    async fn pump(&self, producer: &impl Producer) -> End {
        let (mut flushes, mut work) = (FuturesUnordered::new(), pin!(producer.work().fuse()));
        // When each outstanding chunk was sent, oldest first.
        let (mut sent_at, mut tickets, mut load) = (BTreeMap::new(), 0_u64, 0);
        let (mut heard_at, mut is_stalled) = (Instant::now(), false);
        let (mut held_until, rested_at) = (Instant::now(), &self.shared.common.rested_at);
        let mut single_until = Instant::now();
        let mut end = loop {
            let is_held =
                !sent_at.is_empty() && Instant::now() < held_until && !self.shared.is_pressed();
            let (mut is_resting, limit) =
                (rested_at.get() > Instant::now(), self.limit.get().bytes());
            while !is_held
                && !is_resting
                && load < limit
                && (load == 0 || Instant::now() >= single_until)
                && let Some(chunk) = self.shared.next_chunk((limit - load).max(limit / 4))
            {
                held_until = Instant::now() + HOLD_BACK;
                for chunk in self.shared.screen(chunk) {
                    is_resting = self.shared.charge(&chunk).end > Instant::now();
                    (tickets, load) = (tickets + 1, load + chunk.batch.bytes());
                    sent_at.insert(tickets, Instant::now());
                    let flush = producer.send(chunk.partition, chunk.batch.clone());
                    flushes.push(async move { (tickets, load, chunk, flush.await) });
                }
            }
            let oldest = sent_at.values().next().copied().unwrap_or_else(Instant::now);
            let alarm = if is_stalled {
                heard_at.max(oldest) + self.patience.get()
            } else {
                oldest + STALL
            };
            tokio::select! {
                           biased;
                           Some((ticket, its_load, chunk, report)) = flushes.next() => {
                               // Each partition's first record travels alone, and says nothing about the link.
                               let is_later = ticket > self.shared.window().partitions().len() as u64;
                               let took = sent_at.remove(&ticket).map_or(Duration::ZERO, |at| at.elapsed());
                               self.shared.emit(Event::FlushTook(took));
                               if took < STALL && is_later {
                                   self.patience.set(FIRST_PATIENCE);
                               }
                               (heard_at, load) = (Instant::now(), load - chunk.batch.bytes());
                               if self.shared.answered(&self.limit, chunk.batch.bytes(), its_load, took) {
            single_until = Instant::now() + SINGLE_FILE;
            }
                               if let Some(end) = self.settle(chunk, &report) {
                                   break end;
                               }
                               if sent_at.values().next().is_none_or(|oldest| oldest.elapsed() < STALL) {
                                   is_stalled = false;
                                   self.shared.working(Part::Delivery);
                               }
                           }
                           reason = &mut work => {
                               self.shared.trouble(self.part, reason);
                               break End::Broken;
                           }
                           () = sleep_until(alarm), if !sent_at.is_empty() => {
                               if is_stalled {
                                   self.shared.answered(&self.limit, 0, 0, oldest.elapsed());
                                   return End::Silent;
                               }
                               is_stalled = true;
                               self.shared.trouble(Part::Delivery, self.stalled);
                           }
                           () = sleep_until(held_until), if is_held => {}
                           () = sleep_until(rested_at.get()), if is_resting => {}
                           () = self.shared.wake_sender.notified() => {}
                       }
        };
        // Each report that still comes spares a repeat.
        let mut deadline = pin!(sleep(ANSWER_DEADLINE));
        loop {
            tokio::select! {
                biased;
                next = flushes.next() => match next {
                    Some((_, _, chunk, report)) => end = self.settle(chunk, &report).into_iter().fold(end, End::max),
                    None => return end,
                },
                _ = &mut work => {}
                () = &mut deadline => return end,
            }
        }
    }

    /// Settles what the report allows, and says why the producer must go if any record failed.
    fn settle(&self, chunk: Chunk, report: &Report) -> Option<End> {
        let settle_run = |(run, fate): (Chunk, Fate)| {
            match fate {
                Fate::Acknowledged => {
                    self.shared.change(|window| window.settle(&run));
                    self.shared.delivered(run);
                }
                Fate::Bad(cause) => drop(self.shared.refuse(&run, cause)),
                Fate::Retry(_) => {}
            }
            End::of(&fate)
        };
        let runs = judge(chunk, report, self.shared.settings.content(), self.batch_bytes);
        runs.into_iter().filter_map(settle_run).max()
    }

    /// Adapts to how a producer ended, and returns whether that was a fault of the destination.
    fn learn(&mut self, end: End) -> bool {
        let reason = match end {
            End::BadRecord | End::BatchTooLarge => {
                if end == End::BatchTooLarge {
                    // This ends: at one byte, every record is alone in its batch.
                    self.batch_bytes = self.batch_bytes.div_ceil(2);
                    self.shared.emit(Event::SmallerBatches { bytes: self.batch_bytes });
                }
                self.shared.working(Part::Delivery);
                return false;
            }
            End::Silent => {
                self.patience.update(|patience| (patience * 2).min(MAX_PATIENCE));
                SILENT.to_owned()
            }
            End::Broken => return true,
            End::Abandoned => Failure::Abandoned.to_string(),
            End::Failed(reason) => reason,
        };
        self.shared.trouble(Part::Delivery, reason);
        true
    }
}

impl Shared<'_> {
    /// Adapts a send limit to an answer, and reports a late one. See [`SendLimit::answered`].
    pub(super) fn answered(
        &self,
        limit: &Cell<SendLimit>,
        bytes: usize,
        load: usize,
        took: Duration,
    ) -> bool {
        let mut new = limit.get();
        let is_late = new.answered(bytes, load, took);
        if is_late {
            self.emit(Event::Throttled { bytes: new.bytes() });
        }
        limit.set(new);
        is_late
    }
}

/// Looks after an idle producer too: its readiness stays true, and Kafka may have forgotten it.
pub(super) async fn watch(shared: &Shared<'_>, part: Part, producer: &impl Producer) -> Infallible {
    loop {
        sleep(CHECK_INTERVAL).await;
        shared.change(Window::distrust_idle);
        shared.ask(part, producer.check()).await;
    }
}
