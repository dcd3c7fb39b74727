//! Writes to Kafka through librdkafka.
//!
//! Only delivery reports count here. librdkafka's `flush` returns `Ok` after failed deliveries too,
//! so it is never called.

mod errors;
mod queue;

use std::cell::RefCell;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use rdkafka::config::{ClientConfig, RDKafkaLogLevel};
use rdkafka::error::RDKafkaErrorCode;
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::metadata::{MetadataPartition, MetadataTopic};
use rdkafka::producer::{Producer as _, PurgeConfig};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::spawn_blocking;
use tokio::time::Instant;

use self::errors::explain;
use self::queue::Queue;
use crate::decide::batch::{Batch, MAX_RECORD_BYTES};
use crate::decide::delivery::{Failure, Report};
use crate::decide::route::Route;
use crate::decide::spread::Spread;
use crate::pipeline::ports::{Producer, Sink};
use crate::pipeline::settings::Settings;

const METADATA_DEADLINE: Duration = Duration::from_secs(4);
const FATAL_CHECK_INTERVAL: Duration = Duration::from_millis(100);
/// Closing a client takes a while on a thread of its own. This many may exist at once.
const MAX_CLIENTS: usize = 3;

#[derive(Clone, Debug)]
pub struct KafkaOptions {
    pub bootstrap: String,
    /// Partition n goes to n modulo the topic's count, instead of being spread over all.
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
            // Long enough for the chunks that the sender hands over together to share a request.
            .set("linger.ms", "1")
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
            let queue = Queue::new(&config, &route.kafka_topic)
                .map_err(|error| format!("cannot start Kafka's client: {error}"))?;
            let client = Arc::new(Client { queue, options, route, _slot: slot });
            // A second answer comes from a broker that librdkafka will keep, and makes it ask for its
            // producer id at once. Otherwise the first record waits 500 ms for that.
            let partitions = client.partitions().and_then(|_| client.partitions())?;
            let ((keeper, released), kept) = (mpsc::channel(), client.clone());
            thread::Builder::new()
                .spawn(move || kept.keep(&released))
                .map_err(|error| format!("cannot start a thread: {error}"))?;
            Ok(KafkaProducer {
                client,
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

struct Partitions {
    /// Never zero.
    count: u32,
    /// Those that have a leader.
    led: Vec<i32>,
}

struct Client {
    queue: Queue,
    options: KafkaOptions,
    route: Route,
    _slot: OwnedSemaphorePermit,
}

impl Client {
    /// Looks after the client until it is released. On a fatal error librdkafka purges its queue once,
    /// but a batch that was in flight can be queued again after that, never to be sent or reported.
    fn keep(&self, released: &mpsc::Receiver<()>) {
        while released.recv_timeout(FATAL_CHECK_INTERVAL) == Err(mpsc::RecvTimeoutError::Timeout) {
            if self.queue.producer().client().fatal_error().is_some() {
                self.queue.producer().purge(PurgeConfig::default().queue().non_blocking());
            }
        }
    }

    /// A fatal error fails records without saying why, unless a refused batch was its cause.
    fn add_fatal_cause(&self, report: &mut Report) {
        if let Some(failure) = report.values_mut().find(|failure| **failure == Failure::Abandoned)
            && let Some((code, _)) = self.queue.producer().client().fatal_error()
            && code != RDKafkaErrorCode::GaplessGuarantee
        {
            *failure = Failure::Refused(explain(code, &self.route.kafka_topic));
        }
    }

    /// Blocks until Kafka answers.
    fn partitions(&self) -> Result<Partitions, String> {
        let (bootstrap, topic) = (&self.options.bootstrap, &self.route.kafka_topic);
        let metadata = self.queue.producer().client().fetch_metadata(Some(topic), METADATA_DEADLINE).map_err(|error| {
            format!("{bootstrap} does not answer ({error}); check that Kafka runs at KAFKA_BOOTSTRAP")
        })?;
        let found = metadata.topics().first();
        match (
            found.and_then(MetadataTopic::error).map(RDKafkaErrorCode::from),
            found.map(MetadataTopic::partitions),
        ) {
            (None, Some(all @ [_, ..])) => Ok(Partitions {
                count: u32::try_from(all.len()).map_err(|error| error.to_string())?,
                led: all.iter().filter(|it| it.leader() >= 0).map(MetadataPartition::id).collect(),
            }),
            (code, _) => {
                Err(explain(code.unwrap_or(RDKafkaErrorCode::UnknownTopicOrPartition), topic))
            }
        }
    }
}

pub struct KafkaProducer {
    client: Arc<Client>,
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
        let headers = |offset: u64| {
            OwnedHeaders::new_with_capacity(3)
                .insert(Header { key: "booblik.topic", value: Some(&route.booblik_topic) })
                .insert(Header { key: "booblik.partition", value: Some(&source) })
                .insert(Header { key: "booblik.offset", value: Some(&offset.to_string()) })
        };
        let headers = options.provenance_headers.then_some(&headers as _);
        let report = queue.send(self.destination(partition, &batch), &batch, headers);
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
