//! Writes to Kafka through librdkafka.
//!
//! Only delivery reports count here. librdkafka's `flush` returns `Ok` after failed deliveries too,
//! so it is never called.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::thread;
use std::time::Duration;

use rdkafka::ClientContext;
use rdkafka::config::{ClientConfig, RDKafkaLogLevel};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::message::{DeliveryResult, Header, Message, OwnedHeaders};
use rdkafka::metadata::MetadataTopic;
use rdkafka::producer::{
    BaseRecord, Producer as _, ProducerContext, PurgeConfig, ThreadedProducer,
};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};
use tokio::task::spawn_blocking;

use crate::decide::batch::{Batch, MAX_RECORD_BYTES};
use crate::decide::delivery::{Failure, Report, Tally};
use crate::decide::route::Route;
use crate::pipeline::ports::{Producer, Sink};
use crate::pipeline::settings::Settings;

const METADATA_DEADLINE: Duration = Duration::from_secs(4);
const FATAL_CHECK_INTERVAL: Duration = Duration::from_millis(100);
/// Closing a client takes a while on a thread of its own. This many may exist at once.
const MAX_CLIENTS: usize = 3;

#[derive(Clone, Debug)]
pub struct KafkaOptions {
    pub bootstrap: String,
    /// Partition n goes to n modulo the topic's count, instead of where Kafka's partitioner likes.
    pub mirror: bool,
    pub provenance_headers: bool,
}

pub struct KafkaSink {
    options: KafkaOptions,
    route: Route,
    config: ClientConfig,
    slots: Arc<Semaphore>,
}

impl KafkaSink {
    pub fn new(options: KafkaOptions, settings: &Settings) -> Self {
        // The window is the limit. The queue is larger, because it frees a record after its report.
        let queue_records = 2 * u64::from(settings.window_records);
        let queue_kib = 2 * (settings.window_bytes as usize + MAX_RECORD_BYTES) / 1024;
        let mut config = ClientConfig::new();
        config
            .set("bootstrap.servers", &options.bootstrap)
            .set("client.id", "booblik-relay")
            .set("acks", "all")
            .set("enable.idempotence", "true")
            // Nothing queued behind a refused batch may land before it.
            .set("enable.gapless.guarantee", "true")
            // A timeout would leave a gap too, so an outage is ridden out.
            .set("message.timeout.ms", "0")
            // Room for booblik's largest record and its headers: only the topic calls a record too large.
            .set("message.max.bytes", (MAX_RECORD_BYTES + 4096).to_string())
            .set("queue.buffering.max.messages", queue_records.to_string())
            .set("queue.buffering.max.kbytes", queue_kib.to_string())
            .set("socket.keepalive.enable", "true")
            .set("socket.nagle.disable", "true")
            .set_log_level(RDKafkaLogLevel::Warning);
        Self {
            options,
            route: settings.route.clone(),
            config,
            slots: Arc::new(Semaphore::new(MAX_CLIENTS)),
        }
    }

    pub fn config(&self, batch_bytes: usize) -> ClientConfig {
        self.config.clone().set("batch.size", batch_bytes.to_string()).clone()
    }
}

impl Sink for KafkaSink {
    type Producer = KafkaProducer;

    async fn connect(&self, batch_bytes: usize) -> Result<KafkaProducer, String> {
        let slot = self.slots.clone().acquire_owned().await.map_err(|error| error.to_string())?;
        let (config, options, route) =
            (self.config(batch_bytes), self.options.clone(), self.route.clone());
        let connect = move || {
            let producer = config
                .create_with_context(Reports::default())
                .map_err(|error| format!("cannot start Kafka's client: {error}"))?;
            let client = Arc::new(Client { producer, options, route, _slot: slot });
            let partitions = client.count_partitions()?;
            let ((keeper, released), kept) = (mpsc::channel(), client.clone());
            thread::Builder::new()
                .spawn(move || kept.keep(&released))
                .map_err(|error| format!("cannot start a thread: {error}"))?;
            Ok(KafkaProducer { client, partitions, _keeper: keeper })
        };
        spawn_blocking(connect).await.map_err(|error| error.to_string())?
    }
}

struct Client {
    producer: ThreadedProducer<Reports>,
    options: KafkaOptions,
    route: Route,
    _slot: OwnedSemaphorePermit,
}

impl Client {
    /// Looks after the client until it is released. On a fatal error librdkafka purges its queue once,
    /// but a batch that was in flight can be queued again after that, never to be sent or reported.
    fn keep(&self, released: &mpsc::Receiver<()>) {
        while released.recv_timeout(FATAL_CHECK_INTERVAL) == Err(mpsc::RecvTimeoutError::Timeout) {
            if self.producer.client().fatal_error().is_some() {
                self.producer.purge(PurgeConfig::default().queue().non_blocking());
            }
        }
    }

    /// A fatal error fails records without saying why, unless a refused batch was its cause.
    fn add_fatal_cause(&self, report: &mut Report) {
        if let Some(failure) = report.values_mut().find(|failure| **failure == Failure::Abandoned)
            && let Some((code, _)) = self.producer.client().fatal_error()
            && code != RDKafkaErrorCode::GaplessGuarantee
        {
            *failure = Failure::Refused(explain(code, &self.route.kafka_topic));
        }
    }

    /// Blocks until Kafka answers.
    fn count_partitions(&self) -> Result<u32, String> {
        let (bootstrap, topic) = (&self.options.bootstrap, &self.route.kafka_topic);
        let metadata = self.producer.client().fetch_metadata(Some(topic), METADATA_DEADLINE).map_err(|error| {
            format!("{bootstrap} does not answer ({error}); check that Kafka runs at KAFKA_BOOTSTRAP")
        })?;
        let found = metadata.topics().first();
        match (
            found.and_then(MetadataTopic::error).map(RDKafkaErrorCode::from),
            found.map(|topic| topic.partitions().len()),
        ) {
            (None, Some(count @ 1..)) => u32::try_from(count).map_err(|error| error.to_string()),
            (code, _) => {
                Err(explain(code.unwrap_or(RDKafkaErrorCode::UnknownTopicOrPartition), topic))
            }
        }
    }
}

pub struct KafkaProducer {
    client: Arc<Client>,
    partitions: u32,
    /// Closing a client blocks for 100 ms or more. So a thread keeps a reference to it until this
    /// is dropped, which is after `client` is, and the closing falls to that thread.
    _keeper: mpsc::Sender<()>,
}

impl KafkaProducer {
    fn enqueue(
        &self,
        partition: u32,
        offset: u64,
        payload: &[u8],
        ticket: usize,
    ) -> Result<(), Failure> {
        let Client { producer, options, route, .. } = &*self.client;
        let mut record =
            BaseRecord::<(), _, _>::with_opaque_to(&route.kafka_topic, ticket).payload(payload);
        if options.mirror {
            record = record.partition((partition % self.partitions).cast_signed());
        }
        if options.provenance_headers {
            let headers = OwnedHeaders::new_with_capacity(3)
                .insert(Header { key: "booblik.topic", value: Some(&route.booblik_topic) })
                .insert(Header { key: "booblik.partition", value: Some(&partition.to_string()) })
                .insert(Header { key: "booblik.offset", value: Some(&offset.to_string()) });
            record = record.headers(headers);
        }
        producer.send(record).map_err(|(error, _)| failure(&error, &route.kafka_topic))
    }
}

impl Producer for KafkaProducer {
    fn send(&self, partition: u32, batch: Batch) -> impl Future<Output = Report> {
        let reports = self.client.producer.context();
        let (first_ticket, report, mut has_failed) = reports.lock().expect_batch(batch.count());
        for (ticket, (offset, payload)) in (first_ticket..).zip(batch.records()) {
            // Gapless mode does not cover a record that never got into the queue, so nothing may follow one.
            let queued = if has_failed {
                Err(Failure::Abandoned)
            } else {
                self.enqueue(partition, offset, payload, ticket)
            };
            if let Err(failure) = queued {
                has_failed = true;
                reports.lock().add(ticket, Err(failure));
            }
        }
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
        spawn_blocking(move || client.count_partitions().map(drop))
            .await
            .map_err(|error| error.to_string())?
    }
}

impl Drop for KafkaProducer {
    fn drop(&mut self) {
        self.client.producer.purge(PurgeConfig::default().queue().inflight().non_blocking());
    }
}

/// Routes each record's delivery report to the tally of its batch. Every record has a ticket, and
/// those of a batch are consecutive.
#[derive(Default)]
struct Reports(Mutex<Awaited>);

#[derive(Default)]
struct Awaited {
    by_first_ticket: BTreeMap<usize, (Tally, oneshot::Sender<Report>)>,
    tickets: usize,
    has_failed: bool,
}

impl Reports {
    fn lock(&self) -> MutexGuard<'_, Awaited> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Awaited {
    /// Returns the batch's first ticket, its report, and whether an earlier record has failed.
    fn expect_batch(&mut self, records: u64) -> (usize, oneshot::Receiver<Report>, bool) {
        let (first, (sender, receiver)) = (self.tickets, oneshot::channel());
        self.tickets += usize::try_from(records).unwrap_or(usize::MAX);
        self.by_first_ticket.insert(first, (Tally::new(records), sender));
        (first, receiver, self.has_failed)
    }

    fn add(&mut self, ticket: usize, delivery: Result<i64, Failure>) {
        self.has_failed |= delivery.is_err();
        if let Some((&first, (tally, _))) = self.by_first_ticket.range_mut(..=ticket).next_back()
            && let Some(report) = tally.add((ticket - first) as u64, delivery)
            && let Some((_, sender)) = self.by_first_ticket.remove(&first)
        {
            // Nobody listens once the producer has been given up.
            sender.send(report).ok();
        }
    }
}

/// The pipeline reports what matters once. librdkafka's running commentary is for debugging.
impl ClientContext for Reports {
    fn log(&self, _: RDKafkaLogLevel, facility: &str, text: &str) {
        tracing::debug!(facility, text, "librdkafka");
    }

    fn error(&self, error: KafkaError, text: &str) {
        tracing::debug!(error = error.to_string(), text, "librdkafka");
    }
}

impl ProducerContext for Reports {
    type DeliveryOpaque = usize;

    fn delivery(&self, result: &DeliveryResult<'_>, ticket: usize) {
        let delivery = match result {
            Ok(message) => Ok(message.offset()),
            Err((error, message)) => Err(failure(error, message.topic())),
        };
        self.lock().add(ticket, delivery);
    }
}

fn failure(error: &KafkaError, topic: &str) -> Failure {
    use RDKafkaErrorCode::{
        Fatal, MessageBatchTooLarge, MessageSizeTooLarge, PurgeInflight, PurgeQueue,
    };
    match error.rdkafka_error_code() {
        Some(MessageSizeTooLarge | MessageBatchTooLarge) => Failure::TooLarge,
        Some(PurgeQueue | PurgeInflight | Fatal) => Failure::Abandoned,
        Some(code) => Failure::Refused(explain(code, topic)),
        None => Failure::Refused(error.to_string()),
    }
}

fn explain(code: RDKafkaErrorCode, topic: &str) -> String {
    use RDKafkaErrorCode as Code;
    let remedy = match code {
        Code::UnknownTopicOrPartition | Code::UnknownTopic | Code::UnknownPartition => {
            "create the topic, or correct KAFKA_TOPIC"
        }
        Code::InvalidRecord => {
            "a compacted topic refuses records without a key, and booblik's have none: set cleanup.policy=delete"
        }
        Code::TopicAuthorizationFailed | Code::ClusterAuthorizationFailed => {
            "allow the relay to describe the topic and write to it"
        }
        _ => "see the Kafka brokers' logs",
    };
    format!("topic {topic}: {code}; {remedy}")
}
