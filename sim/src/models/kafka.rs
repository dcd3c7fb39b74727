//! Models Kafka and librdkafka together, as an idempotent producer sees them.
//!
//! A record "lands" when Kafka writes it. With mirrored partitions, each booblik partition has one
//! Kafka partition, so one producer's records land in order, and none lands after one that failed.
//! Otherwise records land in any order, and any of them can fail alone. The simulation's clock
//! drives the model, so records that were on their way land even after their sender has died.
//!
//! A transactional producer's records go to [`Transactions`], and land when their transaction
//! commits.
//!
//! The contract tests in `fault-tests/tests/real_kafka` compare this model with real Kafka.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::future::pending;
use std::num::NonZero;
use std::rc::Rc;
use std::time::Duration;

use booblik_relay::core::batch::Batch;
use booblik_relay::core::delivery::{Failure, Report, ReportCollector};
use booblik_relay::core::error::{Error, Result};
use booblik_relay::core::halt::Cause;
use booblik_relay::core::transaction;
use booblik_relay::core::transaction::Spans;
use booblik_relay::ports::{Producer, Sink};
use tokio::sync::oneshot;
use tokio::time::sleep;

use super::booblik::{MIN_ENVELOPE_BYTES, MIN_RECORD_BYTES};
use super::transactions::{Transactions, Writer};
use crate::history::message::{REFUSED_TIMESTAMP_MS, has_refused_timestamp};
use crate::history::{Fact, Fault, Recorder, Records};
use crate::plan::KafkaFault;

type Delivery = Result<i64, Failure>;
const DELIVERED: Delivery = Ok(0);
const NO_OFFSET: Delivery = Ok(-1001);
/// A partition forgets a producer that is idle for this long. Kafka's `producer.id.expiration.ms`
/// is a day by default.
const FORGETS_MS: u64 = 20_000;

/// How many partitions a transaction's records are spread over, unless they are mirrored.
const PARTITIONS: u32 = 3;

/// The size of a producer's batch, and whether it has an invalid record.
type ProducerBatch = Rc<Cell<(usize, bool)>>;

/// The records of one `send` on their way to Kafka, or their reports on the way back.
struct Flight {
    producer: usize,
    records: Records,
    /// For each record, the producer's batch that holds it.
    batches: Vec<ProducerBatch>,
    fault: Option<KafkaFault>,
    /// The partition does not know its producer, and so cannot tell if an earlier batch is missing.
    is_first: bool,
    due_ms: u64,
    /// Each record's report, once the records have reached Kafka.
    deliveries: Option<Vec<Delivery>>,
    reply: oneshot::Sender<Report>,
}

impl Flight {
    fn lane(&self) -> (usize, u32) {
        (self.producer, self.records.partition)
    }
}

#[derive(Default)]
struct Client {
    batch_bytes: usize,
    writer: Option<Writer>,
    /// When each partition was last sent to or reported on.
    used_ms: BTreeMap<u32, u64>,
    /// Each partition's last batch, while later records can still join it.
    open: BTreeMap<u32, ProducerBatch>,
    /// The partitions in which a record has failed, each with its first failure.
    broken: BTreeMap<u32, Failure>,
    spans: Spans,
    is_fatal: bool,
    is_silent: bool,
    is_gone: bool,
}

impl Client {
    /// Puts a record into a producer batch. Such a batch can span several sends, and librdkafka's
    /// timer can end it anywhere.
    fn batch(&mut self, partition: u32, payload: &[u8], rng: &mut fastrand::Rng) -> ProducerBatch {
        let open = self.open.entry(partition).or_default();
        if open.get().0 + payload.len() > self.batch_bytes || rng.u8(0..16) == 0 {
            *open = Rc::default();
        }
        open.update(|(total, is_invalid)| {
            (total + payload.len(), is_invalid || has_refused_timestamp(payload))
        });
        open.clone()
    }
}

pub struct Cluster {
    pub(super) history: Recorder,
    rng: fastrand::Rng,
    mirror: bool,
    clients: Vec<Client>,
    flights: Vec<Flight>,
    pub faults: VecDeque<KafkaFault>,
    down_until_ms: u64,
    /// The current outage has held up a request, and is therefore in the history.
    has_blocked: bool,
    pub size_limit: usize,
    /// Whether records are envelopes. The size limit is never below the smallest record, and an
    /// envelope makes that record larger.
    pub(crate) has_envelopes: bool,
    /// The quota in bytes a second, and the time at which Kafka will have taken all that was sent
    /// so far.
    pub quota: Option<(NonZero<u16>, u64)>,
    pub transactions: Transactions,
}

impl Cluster {
    pub fn is_idle(&self) -> bool {
        self.flights.is_empty() && self.transactions.is_idle()
    }

    pub(crate) fn heal(&mut self) {
        self.faults.clear();
        self.quota = None;
        self.transactions.heal();
        self.go_down(0);
    }

    pub fn go_down(&mut self, ms: u16) {
        (self.down_until_ms, self.has_blocked) = (self.history.now_ms() + u64::from(ms), false);
    }

    /// Whether an outage blocks a request now. The first blocked request records the fault.
    pub(super) fn blocks(&mut self) -> bool {
        let is_down = self.history.now_ms() < self.down_until_ms;
        if is_down && !std::mem::replace(&mut self.has_blocked, true) {
            self.history.fired(Fault::Outage);
        }
        is_down
    }

    pub fn tick(&mut self) {
        if self.is_idle() || self.blocks() {
            return;
        }
        self.transactions.tick();
        let (now_ms, mut waiting) = (self.history.now_ms(), Vec::<Flight>::new());
        for mut flight in std::mem::take(&mut self.flights) {
            let lane = flight.lane();
            let same_lane = |other: &&Flight| other.lane() == lane;
            let is_behind = self.mirror
                && waiting.iter().filter(same_lane).any(|earlier| earlier.deliveries.is_none());
            if flight.due_ms <= now_ms && flight.deliveries.is_none() && !is_behind {
                flight.deliveries = Some(self.land(&flight));
                flight.due_ms = now_ms + self.rng.u64(0..20);
                if let Some(KafkaFault::SlowAck { ms }) = flight.fault {
                    flight.due_ms += u64::from(ms);
                }
            }
            match flight.deliveries.take_if(|_| flight.due_ms <= now_ms) {
                Some(deliveries) => self.report(
                    flight,
                    deliveries,
                    waiting.iter().any(|earlier| same_lane(&earlier)),
                ),
                None => waiting.push(flight),
            }
        }
        self.flights = waiting;
    }

    /// Writes what can be written, and decides each record's report.
    fn land(&mut self, flight: &Flight) -> Vec<Delivery> {
        let (Flight { records, fault, .. }, count) = (flight, flight.records.payloads.len());
        let limit = self
            .size_limit
            .max(if self.has_envelopes { MIN_ENVELOPE_BYTES } else { MIN_RECORD_BYTES }.into());
        let client = &mut self.clients[flight.producer];
        client.open.remove(&records.partition);
        let mut fired = BTreeSet::new();
        if *fault == Some(KafkaFault::Fatal) && !std::mem::replace(&mut client.is_fatal, true) {
            fired.insert(Fault::FatalError);
        }
        if *fault == Some(KafkaFault::Silent) && !std::mem::replace(&mut client.is_silent, true) {
            fired.insert(Fault::SilentProducer);
        }
        let refused = |text: &str| Err(Failure::Refused(text.to_owned()));
        if let Some(Err(error)) = client.writer.map(|writer| self.transactions.admit(writer)) {
            let reason = error.to_string();
            client.broken.entry(records.partition).or_insert(Failure::Refused(reason.clone()));
            return vec![refused(&reason); count];
        }
        let (mut deliveries, mut written, mut oversize) = (Vec::new(), Vec::new(), Vec::new());
        for index in 0..count {
            let (bytes, is_invalid) = flight.batches[index].get();
            let is_too_large = bytes > limit;
            let ahead =
                client.broken.get(&records.partition).filter(|_| self.mirror || self.rng.bool());
            let is_at = |at: u8| index.cmp(&(usize::from(at) % count));
            let (is_written, delivery, cause) = match *fault {
                // A record behind a failed one is abandoned, unless it had already left and is
                // refused too.
                _ if ahead.is_some() && self.rng.bool() => (false, Err(Failure::Abandoned), None),
                _ if records.payloads[index].len() > limit && is_too_large => {
                    (false, Err(Failure::TooLarge), Some(Fault::OversizeRecord))
                }
                _ if is_too_large => (false, Err(Failure::TooLarge), Some(Fault::OversizeBatch)),
                _ if has_refused_timestamp(&records.payloads[index]) => {
                    let cause = Cause::Timestamp {
                        ms: REFUSED_TIMESTAMP_MS,
                        now_ms: 0,
                        max_ms: Some(1000),
                    };
                    (false, Err(Failure::Bad(cause)), Some(Fault::InvalidRecord))
                }
                _ if is_invalid => (false, Err(Failure::Bystander), None),
                _ if ahead.is_some() => {
                    let refusal = ahead.filter(|failure| matches!(failure, Failure::Refused(_)));
                    (false, Err(refusal.cloned().unwrap_or(Failure::Abandoned)), None)
                }
                _ if client.is_fatal && self.rng.u8(0..4) > 0 => {
                    (self.rng.u8(0..4) > 0, Err(Failure::Abandoned), None)
                }
                Some(KafkaFault::Unacknowledged) => {
                    (true, refused("the request timed out"), Some(Fault::UnacknowledgedWrite))
                }
                Some(KafkaFault::Partial { at }) if is_at(at).is_eq() => {
                    (false, refused("not authorised"), Some(Fault::PartialFailure))
                }
                Some(KafkaFault::FullQueue { at }) if is_at(at).is_ge() => {
                    (false, refused("the queue is full"), Some(Fault::FullQueue))
                }
                // The producer does not know of this loss, so later records are still written.
                Some(KafkaFault::NoOffset) => {
                    (!flight.is_first, NO_OFFSET, Some(Fault::ReportWithoutOffset))
                }
                Some(KafkaFault::SlowAck { ms: 1.. }) => (true, DELIVERED, Some(Fault::SlowAck)),
                _ => (true, DELIVERED, None),
            };
            if let (false, Err(failure)) = (is_written, &delivery) {
                client.broken.entry(records.partition).or_insert(failure.clone());
            }
            fired.extend(
                cause
                    .into_iter()
                    .chain((is_written && client.is_gone).then_some(Fault::LandedAfterDeath)),
            );
            deliveries.push(delivery);
            written.push(is_written);
            oversize.push(cause == Some(Fault::OversizeRecord));
        }
        let facts =
            fired.into_iter().map(Fact::Fault).chain(records.runs(oversize).map(Fact::Oversize));
        facts.for_each(|fact| self.history.record(fact));
        for run in records.runs(written) {
            match client.writer {
                Some(writer) => {
                    let partition =
                        if self.mirror { run.partition } else { self.rng.u32(..PARTITIONS) };
                    let (count, first) =
                        (run.payloads.len() as u64, self.transactions.add(writer, partition, run));
                    (first..first + count)
                        .for_each(|at| transaction::extend(&mut client.spans, partition, at));
                }
                None => self.history.record(Fact::Landed(run)),
            }
        }
        deliveries
    }

    fn report(&mut self, flight: Flight, deliveries: Vec<Delivery>, overtakes: bool) {
        let client = &mut self.clients[flight.producer];
        client.used_ms.insert(flight.records.partition, self.history.now_ms());
        if client.is_gone {
            return;
        }
        if client.is_silent {
            return self.history.record(Fact::Doubted(flight.records));
        }
        if overtakes {
            self.history.fired(Fault::ReorderedAck);
        }
        let acknowledged = deliveries.iter().map(|delivery| *delivery == DELIVERED);
        flight
            .records
            .runs(acknowledged)
            .for_each(|run| self.history.record(Fact::Acknowledged(run)));
        let failed = deliveries.iter().map(|delivery| *delivery != DELIVERED);
        flight.records.runs(failed).for_each(|run| self.history.record(Fact::Doubted(run)));
        let (mut collector, mut reports) = (
            ReportCollector::new(deliveries.len() as u64),
            (0..).zip(deliveries).collect::<Vec<_>>(),
        );
        self.rng.shuffle(&mut reports);
        if let Some(report) =
            reports.into_iter().find_map(|(index, delivery)| collector.add(index, delivery))
        {
            flight.reply.send(report).ok();
        }
    }

    /// Handles a dropped producer. The first part of each partition's queue was already on the
    /// wire, and lands up to a second later. The rest is discarded.
    fn lose_client(&mut self, producer: usize) {
        self.clients[producer].is_gone = true;
        let mut discarding = BTreeSet::new();
        self.flights.retain_mut(|flight| {
            if flight.producer != producer {
                return true;
            }
            self.history.record(Fact::Doubted(flight.records.clone()));
            if flight.deliveries.is_some() {
                return false;
            }
            let Records { partition, payloads, .. } = &mut flight.records;
            if discarding.contains(partition) {
                return false;
            }
            if self.rng.u8(0..3) == 0 {
                discarding.insert(*partition);
                payloads.truncate(self.rng.usize(..payloads.len()));
            }
            flight.due_ms += self.rng.u64(0..1000) * self.rng.u64(0..2);
            !payloads.is_empty()
        });
    }
}

#[derive(Clone)]
pub struct SimKafka(pub Rc<RefCell<Cluster>>);

impl SimKafka {
    pub fn new(history: Recorder, seed: u64, mirror: bool) -> Self {
        Self(Rc::new(RefCell::new(Cluster {
            transactions: Transactions::new(history.clone(), !seed),
            history,
            rng: fastrand::Rng::with_seed(seed),
            mirror,
            clients: Vec::new(),
            flights: Vec::new(),
            faults: VecDeque::new(),
            down_until_ms: 0,
            has_blocked: false,
            size_limit: usize::MAX,
            has_envelopes: false,
            quota: None,
        })))
    }

    /// Makes a request that carries no records. During an outage, the request fails or is never
    /// answered.
    pub(super) async fn ask(&self) -> Result<()> {
        sleep(Duration::from_millis(5)).await;
        if !self.0.borrow_mut().blocks() {
            return Ok(());
        }
        let hangs = self.0.borrow_mut().rng.u8(0..8) == 0;
        if hangs { pending().await } else { Err(Error::retry("Kafka does not answer")) }
    }

    pub(super) fn producer(&self, batch_bytes: usize, writer: Option<Writer>) -> SimProducer {
        let clients = &mut self.0.borrow_mut().clients;
        clients.push(Client { batch_bytes, writer, ..Client::default() });
        SimProducer { kafka: self.clone(), number: clients.len() - 1 }
    }
}

impl Sink for SimKafka {
    type Producer = SimProducer;

    async fn connect(&self, batch_bytes: usize) -> Result<SimProducer> {
        self.ask().await.map(|()| self.producer(batch_bytes, None))
    }
}

pub struct SimProducer {
    pub(super) kafka: SimKafka,
    number: usize,
}

impl SimProducer {
    pub(super) fn take_spans(&self) -> Spans {
        std::mem::take(&mut self.kafka.0.borrow_mut().clients[self.number].spans)
    }

    /// Whether a record has failed. librdkafka then refuses to commit the transaction.
    pub(super) fn has_failed(&self) -> bool {
        !self.kafka.0.borrow().clients[self.number].broken.is_empty()
    }
}

impl Producer for SimProducer {
    fn send(&self, partition: u32, batch: Batch) -> impl Future<Output = Report> {
        let (cluster, (reply, report)) = (&mut *self.kafka.0.borrow_mut(), oneshot::channel());
        let records = Records::of(partition, &batch);
        cluster.history.record(Fact::Sent(records.clone()));
        let now_ms = cluster.history.now_ms();
        let is_idle =
            cluster.flights.iter().all(|flight| flight.lane() != (self.number, partition));
        let mut due_ms = now_ms + cluster.rng.u64(0..20);
        if let Some((rate, free_ms)) = &mut cluster.quota {
            *free_ms = now_ms.max(*free_ms) + batch.payload_bytes() * 1000 / u64::from(rate.get());
            due_ms = due_ms.max(*free_ms);
            cluster.history.fired(Fault::Throttled);
        }
        let client = &mut cluster.clients[self.number];
        let batches = records
            .payloads
            .iter()
            .map(|payload| client.batch(partition, payload, &mut cluster.rng))
            .collect();
        cluster.flights.push(Flight {
            producer: self.number,
            records,
            batches,
            fault: cluster.faults.pop_front(),
            is_first: client
                .used_ms
                .insert(partition, now_ms)
                .is_none_or(|used_ms| is_idle && used_ms + FORGETS_MS <= now_ms),
            due_ms,
            deliveries: None,
            reply,
        });
        async move {
            match report.await {
                Ok(report) => report,
                Err(_) => pending().await,
            }
        }
    }

    async fn check(&self) -> Result<()> {
        self.kafka.ask().await
    }
}

impl Drop for SimProducer {
    fn drop(&mut self) {
        // While a panic unwinds, the cluster may be borrowed, and the run is over anyway.
        if let Ok(mut cluster) = self.kafka.0.try_borrow_mut() {
            cluster.lose_client(self.number);
        }
    }
}
