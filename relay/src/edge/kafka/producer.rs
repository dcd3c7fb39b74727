//! Writes to Kafka through librdkafka.
//!
//! Only delivery reports count here. librdkafka's `flush` returns `Ok` after failed deliveries too,
//! so it is never called.

use std::cell::RefCell;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use rdkafka::config::ClientConfig;
use rdkafka::error::RDKafkaErrorCode;
use rdkafka::producer::{Producer as _, PurgeConfig};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::spawn_blocking;
use tokio::time::Instant;

use super::errors::explain;
use super::queue::{Open, Outgoing, Queue};
use super::{DEADLINE, KafkaOptions, Partitions, headers};
use crate::decide::batch::{Batch, MAX_RECORD_BYTES};
use crate::decide::content::Content;
use crate::decide::delivery::{Failure, Report};
use crate::decide::envelope::{Envelope, PROVENANCE};
use crate::decide::route::Route;
use crate::decide::spread::Spread;
use crate::pipeline::ports::{Producer, Sink};
use crate::pipeline::settings::Settings;

const FATAL_CHECK_INTERVAL: Duration = Duration::from_millis(100);
/// Closing a client takes a while on a thread of its own. This many may exist at once.
pub(super) const MAX_CLIENTS: usize = 3;

pub struct KafkaSink {
    options: KafkaOptions,
    route: Route,
    content: Content,
    config: ClientConfig,
    slots: Arc<Semaphore>,
}

impl KafkaSink {
    pub fn new(options: KafkaOptions, settings: &Settings) -> Self {
        // The window is the limit. The queue is larger, because it frees a record after its report.
        let queue_records = 2 * u64::from(settings.window_records);
        let queue_kib = 2 * (settings.window_bytes as usize + MAX_RECORD_BYTES) / 1024;
        let mut config = options.config();
        config
            .set("acks", "all")
            .set("enable.idempotence", "true")
            // Nothing queued behind a refused batch may land before it. In a transaction, nothing lands at all.
            .set("enable.gapless.guarantee", (!settings.exactly_once).to_string())
            // A timeout would leave a gap too, so an outage is ridden out.
            .set("message.timeout.ms", "0")
            // Room for booblik's largest record and its headers: only the topic calls a record too large.
            .set("message.max.bytes", (MAX_RECORD_BYTES + 4096).to_string())
            .set("queue.buffering.max.messages", queue_records.to_string())
            .set("queue.buffering.max.kbytes", queue_kib.to_string())
            // Long enough for the chunks that the sender hands over together to share a request.
            .set("linger.ms", "1")
            // A key goes where Java's producer would put it.
            .set("partitioner", "murmur2_random");
        if settings.envelope && !options.mirror && !settings.exactly_once {
            // Keys spread one chunk over many partitions, so sending one record ahead cannot introduce
            // the producer to them all. With one request at a time, no retry is overtaken.
            config.set("max.in.flight", "1");
        }
        Self {
            options,
            route: settings.route.clone(),
            content: settings.content(),
            config,
            slots: Arc::new(Semaphore::new(MAX_CLIENTS)),
        }
    }

    pub fn config(&self, batch_bytes: usize) -> ClientConfig {
        self.options
            .client
            .apply(self.config.clone().set("batch.size", batch_bytes.to_string()))
            .clone()
    }

    pub(super) async fn start(
        &self,
        config: ClientConfig,
        slots: Arc<Semaphore>,
    ) -> Result<KafkaProducer, String> {
        let slot = slots.acquire_owned().await.map_err(|error| error.to_string())?;
        let (options, route, content) = (self.options.clone(), self.route.clone(), self.content);
        let connect = move || {
            let queue = Queue::new(&config, &route.kafka_topic)
                .map_err(|error| format!("cannot start Kafka's client: {error}"))?;
            let is_transactional = config.get("transactional.id").is_some();
            let client = Arc::new(Client { queue, options, route, is_transactional, _slot: slot });
            // A second answer comes from a broker that librdkafka will keep, and makes it ask for its
            // producer id at once. Otherwise the first record waits 500 ms for that.
            let partitions = client.partitions().and_then(|_| client.partitions())?;
            let ((keeper, released), kept) = (mpsc::channel(), client.clone());
            thread::Builder::new()
                .spawn(move || kept.keep(&released))
                .map_err(|error| format!("cannot start a thread: {error}"))?;
            Ok(KafkaProducer {
                client,
                content,
                mirrored: partitions.count,
                led: RefCell::new(partitions.led),
                spread: RefCell::new(Spread::new(fastrand::u64(..))),
                began: Instant::now(),
                _keeper: keeper,
            })
        };
        spawn_blocking(connect).await.map_err(|error| error.to_string())?
    }
}

impl Sink for KafkaSink {
    type Producer = KafkaProducer;

    async fn connect(&self, batch_bytes: usize) -> Result<KafkaProducer, String> {
        self.start(self.config(batch_bytes), self.slots.clone()).await
    }
}

pub(super) struct Client {
    pub(super) queue: Queue,
    is_transactional: bool,
    options: KafkaOptions,
    route: Route,
    _slot: OwnedSemaphorePermit,
}

impl Client {
    /// Looks after the client until it is released. On a fatal error or a failed transaction librdkafka
    /// purges its queue once, but a batch that was in flight can be queued again after that, never to be
    /// sent or reported.
    fn keep(&self, released: &mpsc::Receiver<()>) {
        while released.recv_timeout(FATAL_CHECK_INTERVAL) == Err(mpsc::RecvTimeoutError::Timeout) {
            let is_doomed = self.is_transactional && self.queue.has_failed();
            if is_doomed || self.queue.producer().client().fatal_error().is_some() {
                self.queue.producer().purge(PurgeConfig::default().queue().non_blocking());
            }
        }
        if self.is_transactional {
            // It spares readers the wait for the next owner, who would abort it too.
            self.queue.producer().abort_transaction(DEADLINE).ok();
        }
    }

    /// A fatal error fails records without saying why, unless a refused batch was its cause.
    pub(super) fn add_fatal_cause(&self, report: &mut Report) {
        if let Some(failure) = report.values_mut().find(|failure| **failure == Failure::Abandoned)
            && let Some((code, _)) = self.queue.producer().client().fatal_error()
            && code != RDKafkaErrorCode::GaplessGuarantee
        {
            *failure = Failure::Refused(explain(code, &self.route.kafka_topic));
        }
    }

    fn partitions(&self) -> Result<Partitions, String> {
        self.options.partitions(self.queue.producer().client(), &self.route.kafka_topic)
    }
}

pub struct KafkaProducer {
    pub(super) client: Arc<Client>,
    content: Content,
    /// The topic's partition count when the producer was made. A later one would change the order.
    mirrored: u32,
    /// As of the latest check.
    led: RefCell<Vec<i32>>,
    spread: RefCell<Spread>,
    began: Instant,
    /// Closing a client blocks for 100 ms or more. So a thread keeps a reference to it until this
    /// is dropped, which is after `client` is, and the closing falls to that thread.
    _keeper: mpsc::Sender<()>,
}

impl KafkaProducer {
    fn destination(&self, partition: u32, batch: &Batch) -> i32 {
        let spread = || {
            self.spread.borrow_mut().pick(&self.led.borrow(), batch.bytes(), self.began.elapsed())
        };
        // While no partition has a leader, one is as good as another.
        let spread = if self.client.options.mirror { None } else { spread() };
        spread.unwrap_or((partition % self.mirrored).cast_signed())
    }
}

impl Producer for KafkaProducer {
    fn send(&self, partition: u32, batch: Batch) -> impl Future<Output = Report> {
        let Client { queue, options, route, .. } = &*self.client;
        let source = partition.to_string();
        let open: Open = &|offset, record| {
            // The sender lets through only what opens.
            let record = self.content.open(record).unwrap_or(Envelope::plain(record));
            let offset = options.provenance_headers.then(|| offset.to_string());
            let texts = offset.iter().flat_map(|offset| [&route.booblik_topic, &source, offset]);
            let provenance = PROVENANCE.into_iter().zip(texts.map(|text| Some(text.as_bytes())));
            let headers = headers::write(record.headers.iter().copied().chain(provenance));
            Outgoing {
                is_placed_by_key: record.key.is_some() && !options.mirror,
                key: record.key,
                value: record.value,
                // librdkafka takes zero for the present time.
                timestamp_ms: (self.content != Content::Values)
                    .then_some(record.timestamp_ms)
                    .map(|ms| if ms == 0 { 1 } else { ms }),
                headers,
            }
        };
        let is_plain = self.content == Content::Values && !options.provenance_headers;
        let report =
            queue.send(self.destination(partition, &batch), &batch, (!is_plain).then_some(open));
        let count = batch.count();
        async move {
            let abandoned = |_| (0..count).map(|index| (index, Failure::Abandoned)).collect();
            let mut report = report.await.unwrap_or_else(abandoned);
            self.client.add_fatal_cause(&mut report);
            report
        }
    }

    async fn check(&self) -> Result<(), String> {
        let client = self.client.clone();
        let partitions = spawn_blocking(move || client.partitions()).await;
        self.led.replace(partitions.map_err(|error| error.to_string())??.led);
        Ok(())
    }
}

impl Drop for KafkaProducer {
    fn drop(&mut self) {
        self.client
            .queue
            .producer()
            .purge(PurgeConfig::default().queue().inflight().non_blocking());
    }
}
