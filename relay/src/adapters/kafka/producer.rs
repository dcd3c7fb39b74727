//! Writes to Kafka through librdkafka.
//!
//! Only delivery reports count here. librdkafka's `flush` returns `Ok` after failed deliveries too,
//! so it is never called.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use rdkafka::config::ClientConfig;
use rdkafka::error::RDKafkaErrorCode;
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::metadata::{MetadataPartition, MetadataTopic};
use rdkafka::producer::{Producer as _, PurgeConfig};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::spawn_blocking;
use tokio::time::Instant;

use super::errors::cannot_start;
use super::queue::{Open, Outgoing, Queue};
use super::{Brokers, DEADLINE, KafkaOptions, refusals};
use crate::booblik::frames::MAX_RECORD_BYTES;
use crate::core::sticky_partitioner::StickyPartitioner;
use crate::core::{Batch, Cause, Error, Failure, Mode, Report, Result, Settings, Topics};
use crate::format::envelope::{Envelope, PROVENANCE};
use crate::pipeline::Content;
use crate::ports::{Producer, Sink};

const TICK: Duration = Duration::from_millis(100);
/// After this many ticks without a report, sending is paused but for a moment in every few ticks.
const QUIET_TICKS: u32 = 3;
const PAUSED_TICKS: u32 = 10;
/// More than a request needs beside its records, and a record beside its content and its headers' framing.
const REQUEST_OVERHEAD_BYTES: usize = 1024;
/// The most clients that may exist at once. An old one takes a while to close, on a thread of its own.
pub(super) const MAX_CLIENTS: usize = 3;

pub struct KafkaSink {
    options: KafkaOptions,
    settings: Settings,
    config: ClientConfig,
    slots: Arc<Semaphore>,
    pub(super) brokers: Rc<Brokers>,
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
            .set("enable.gapless.guarantee", (settings.mode != Mode::ExactlyOnce).to_string())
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
        if settings.envelope && !options.mirror && settings.mode != Mode::ExactlyOnce {
            // Keys spread one chunk over many partitions, so sending one record ahead cannot introduce
            // the producer to them all. With one request at a time, no retry is overtaken.
            config.set("max.in.flight", "1");
        }
        Self {
            brokers: Rc::new(Brokers::new(&options)),
            options,
            settings: settings.clone(),
            config,
            slots: Arc::new(Semaphore::new(MAX_CLIENTS)),
        }
    }

    pub fn config(&self, batch_bytes: usize) -> ClientConfig {
        let (mut config, client) = (self.config.clone(), &self.options.client);
        let room = client.max_request_bytes.map(|max_bytes| max_bytes - REQUEST_OVERHEAD_BYTES);
        let batch_bytes =
            [client.batch_bytes, room].into_iter().flatten().fold(batch_bytes, usize::min);
        client.apply(config.set("batch.size", batch_bytes.to_string()));
        config
    }

    pub(super) async fn start(
        &self,
        config: ClientConfig,
        slots: Arc<Semaphore>,
    ) -> Result<KafkaProducer> {
        let slot = slots.acquire_owned().await.map_err(Error::retry)?;
        let (options, Settings { topics, group, .. }) =
            (self.options.clone(), self.settings.clone());
        // If a broker refuses the relay, this request gives a clearer error than librdkafka's.
        self.brokers.find_topic(&topics.kafka_topic).await?.ok();
        let connect = move || {
            let queue = Queue::new(&config, &topics.kafka_topic).map_err(cannot_start)?;
            let is_transactional = config.get("transactional.id").is_some();
            let client =
                Arc::new(Client { queue, is_transactional, group, options, topics, _slot: slot });
            // A second answer comes from a broker that librdkafka will keep, and makes it ask for its
            // producer id at once. Otherwise the first record waits 500 ms for that.
            let (count, with_leader) = client.partitions().and_then(|_| client.partitions())?;
            let ((keeper, released), kept) = (mpsc::channel(), client.clone());
            thread::Builder::new()
                .spawn(move || kept.supervise(&released, count))
                .map_err(cannot_start)?;
            Ok::<_, Error>((client, count, with_leader, keeper))
        };
        let (client, mirrored, with_leader, keeper) =
            spawn_blocking(connect).await.map_err(Error::retry)??;
        Ok(KafkaProducer {
            client,
            brokers: self.brokers.clone(),
            content: Content::of(&self.settings),
            mirrored,
            with_leader: RefCell::new(with_leader),
            partitioner: RefCell::new(StickyPartitioner::new(fastrand::u64(..))),
            began: Instant::now(),
            _keeper: keeper,
        })
    }
}

impl Sink for KafkaSink {
    type Producer = KafkaProducer;

    async fn connect(&self, batch_bytes: usize) -> Result<KafkaProducer> {
        self.start(self.config(batch_bytes), self.slots.clone()).await
    }
}

pub(super) struct Client {
    pub(super) queue: Queue,
    is_transactional: bool,
    /// The route's group. The state topic has the same name.
    pub(super) group: String,
    options: KafkaOptions,
    topics: Topics,
    _slot: OwnedSemaphorePermit,
}

impl Client {
    /// Looks after the client until it is released. On a fatal error or a failed transaction librdkafka
    /// purges its queue once, but a batch that was in flight can be queued again after that, never to be
    /// sent or reported.
    ///
    /// librdkafka also spins a core while a partition has records queued behind a request that is not
    /// answered, unless the partition is paused. The short breaks in the pause are for its retries.
    fn supervise(&self, released: &mpsc::Receiver<()>, partitions: u32) {
        let (mut last, mut quiet_ticks) = (None, 0);
        while released.recv_timeout(TICK) == Err(mpsc::RecvTimeoutError::Timeout) {
            let is_doomed = self.is_transactional && self.queue.has_failed();
            if is_doomed || self.queue.producer().client().fatal_error().is_some() {
                self.queue.producer().purge(PurgeConfig::default().queue().non_blocking());
            }
            let (progress, was_paused) = (self.queue.progress(), quiet_ticks >= QUIET_TICKS);
            let is_quiet = progress.is_some() && progress == last;
            (last, quiet_ticks) = (progress, if is_quiet { quiet_ticks + 1 } else { 0 });
            let is_due = quiet_ticks % PAUSED_TICKS == QUIET_TICKS;
            if was_paused && (is_due || !is_quiet) {
                self.queue.set_paused(partitions, false);
            }
            if is_due {
                self.queue.set_paused(partitions, true);
            }
        }
        if self.is_transactional {
            // Aborting now spares readers the wait for the next owner, who would abort the transaction too.
            self.queue.producer().abort_transaction(DEADLINE).ok();
        }
    }

    /// A fatal error fails records without saying why, unless a refused batch was its cause.
    pub(super) fn add_fatal_cause(&self, report: &mut Report) {
        if let Some(failure) = report.values_mut().find(|failure| **failure == Failure::Abandoned)
            && let Some((code, _)) = self.queue.producer().client().fatal_error()
            && code != RDKafkaErrorCode::GaplessGuarantee
        {
            *failure = Failure::Refused(
                self.options.remedies.explain(code, &self.topics.kafka_topic).to_string(),
            );
        }
    }

    /// How many partitions librdkafka knows the topic to have, and those with a leader. It blocks.
    fn partitions(&self) -> Result<(u32, Vec<i32>)> {
        let name = &self.topics.kafka_topic;
        let metadata = self.queue.producer().client().fetch_metadata(Some(name), DEADLINE).map_err(|error| {
            Error::retry(format!("Kafka answers the relay, but not its producer, which is probably throttled ({error})")).remedy("check the quotas")
        })?;
        let found = metadata.topics().first();
        let code = found.and_then(MetadataTopic::error).map(RDKafkaErrorCode::from);
        let (None, Some(all @ [_, ..])) = (code, found.map(MetadataTopic::partitions)) else {
            let code = code.unwrap_or(RDKafkaErrorCode::UnknownTopicOrPartition);
            return Err(self.options.remedies.explain(code, name));
        };
        let with_leader = all.iter().filter(|it| it.leader() >= 0).map(MetadataPartition::id);
        Ok((u32::try_from(all.len()).map_err(Error::retry)?, with_leader.collect()))
    }
}

pub struct KafkaProducer {
    pub(super) client: Arc<Client>,
    brokers: Rc<Brokers>,
    content: Content,
    /// The topic's partition count when the producer was made. Mirroring by a later count would break
    /// the order of records.
    mirrored: u32,
    /// The partitions that had a leader at the latest check.
    with_leader: RefCell<Vec<i32>>,
    partitioner: RefCell<StickyPartitioner>,
    began: Instant,
    /// Closing a client blocks for 100 ms or more. So a thread keeps a reference to it until this
    /// is dropped, which is after `client` is, and the closing falls to that thread.
    _keeper: mpsc::Sender<()>,
}

impl KafkaProducer {
    fn destination(&self, partition: u32, batch: &Batch) -> i32 {
        let (partitions, now) = (self.with_leader.borrow(), self.began.elapsed());
        let pick = || self.partitioner.borrow_mut().pick(&partitions, batch.bytes(), now);
        // While no partition has a leader, one is as good as another.
        let picked = if self.client.options.mirror { None } else { pick() };
        picked.unwrap_or((partition % self.mirrored).cast_signed())
    }

    /// The first record that does not fit into a request by itself, under `max.request.size`.
    fn oversize(&self, batch: &Batch) -> Option<(usize, Failure)> {
        let Client { options, topics, .. } = &*self.client;
        let provenance =
            if options.provenance_headers { topics.booblik_topic.len() + 100 } else { 0 };
        let room =
            (options.client.max_request_bytes? - REQUEST_OVERHEAD_BYTES).saturating_sub(provenance);
        // An envelope's framing is no shorter than Kafka's.
        let (index, (_, record)) =
            batch.records().enumerate().find(|(_, (_, record))| record.len() > room)?;
        Some((index, Failure::Bad(Cause::OverRequestSize { bytes: record.len() })))
    }
}

impl Producer for KafkaProducer {
    fn send(&self, partition: u32, batch: Batch) -> impl Future<Output = Report> {
        let Client { queue, options, topics, .. } = &*self.client;
        let source = partition.to_string();
        let open: Open = &|offset, record| {
            // The sender lets through only what opens.
            let record = self.content.open(record).unwrap_or(Envelope::plain(record));
            let offset = options.provenance_headers.then(|| offset.to_string());
            let texts = offset.iter().flat_map(|offset| [&topics.booblik_topic, &source, offset]);
            let provenance = PROVENANCE.into_iter().zip(texts.map(|text| Some(text.as_bytes())));
            let insert = |all: Option<OwnedHeaders>, (key, value)| {
                Some(all.unwrap_or_default().insert(Header { key, value }))
            };
            let headers = record.headers.iter().copied().chain(provenance).fold(None, insert);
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
        let report = queue.send(
            self.destination(partition, &batch),
            &batch,
            (!is_plain).then_some(open),
            self.oversize(&batch),
        );
        let count = batch.count();
        async move {
            let abandoned = |_| (0..count).map(|index| (index, Failure::Abandoned)).collect();
            let mut report = report.await.unwrap_or_else(abandoned);
            if report.values().any(|failure| matches!(failure, Failure::Invalid { .. })) {
                let topic_config = self.brokers.topic_config(&topics.kafka_topic).await;
                refusals::explain(
                    &mut report,
                    &batch,
                    self.content,
                    topic_config,
                    &topics.kafka_topic,
                );
            }
            self.client.add_fatal_cause(&mut report);
            report
        }
    }

    async fn check(&self) -> Result<()> {
        self.brokers.find_topic(&self.client.topics.kafka_topic).await?.ok();
        let client = self.client.clone();
        let partitions = spawn_blocking(move || client.partitions()).await;
        self.with_leader.replace(partitions.map_err(Error::retry)??.1);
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
