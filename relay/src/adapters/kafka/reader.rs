//! Reads a topic from given offsets.
//!
//! Each broker has at most one fetch on its way, and the next is sent only when the last reply is used
//! up. So a reader holds one compressed reply for each broker and one unpacked batch, however long it
//! is not polled. A partition that fails is tried again by itself, while the others flow.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::rc::Rc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use futures_util::stream::{FuturesUnordered, StreamExt};
use kafka_protocol::messages::fetch_response::PartitionData;
use rdkafka::error::RDKafkaErrorCode as Code;
use tokio::time::{Instant, sleep};

use super::ClientSettings;
use crate::core::address::Address;
use crate::core::transaction::Outcome;
use crate::core::{Cause, Loss, Result, is_other_topic};
use crate::format::commit_metadata;
use crate::format::envelope::Envelope;
use crate::kafka::batch_builder::BatchBuilder;
use crate::kafka::brokers::Brokers;
use crate::kafka::connection::WireError;
use crate::kafka::errors::code;
use crate::kafka::fetch::{self, Fetch, FetchOffset};
use crate::kafka::log_cursor::{LogCursor, Step};
use crate::kafka::record_batch::{Batches, Record};
use crate::kafka::topic::Topic;
use crate::ports::{Isolation, Polled, ReadError, Reader};

/// How often a damaged batch is read before the damage is blamed on the log.
const READ_ATTEMPTS: u32 = 3;
/// How many failures in a row are needed before they are reported. One or two are usual when a leader moves.
const QUIET_FAILURES: u32 = 8;
const RETRY_PAUSE: Duration = Duration::from_millis(250);
/// How long to read from a follower before asking its leader whether it is still in sync.
const LEASE: Duration = Duration::from_secs(30);
/// The most bytes to ask of all brokers together.
const REPLIES_BYTES: i32 = 32 << 20;

#[derive(Clone)]
pub(super) struct ReaderConfig {
    pub(super) brokers: Rc<Brokers>,
    pub(super) client: Rc<ClientSettings>,

    pub(super) topic: String,
    /// Whether headers are kept.
    pub(super) is_whole: bool,
    pub(super) isolation: Isolation,
    pub(super) poll_bytes: usize,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum State {
    Idle,
    Fetching,
    /// The partition is new or has failed, and waits for new metadata.
    #[default]
    AwaitingMetadata,
}

/// The reading of one partition.
#[derive(Default)]
struct Cursor {
    log: LogCursor,
    state: State,
    /// The replica that its leader has sent the reader to, and when.
    preferred_replica: Option<(Address, Instant)>,
    /// The end that was last reported.
    end: Option<u64>,
    has_answer: bool,
    /// The partition was in a fetch whose reply was too large. Fetching it alone shows whether it was
    /// the cause.
    is_suspect: bool,
    failures: u32,
    bad_reads: u32,
}

enum Answer {
    Topic(Result<Result<Topic, Code>>),
    Fetched(Address, Vec<u32>, Result<Vec<PartitionData>, WireError>),
}

pub struct KafkaReader {
    config: ReaderConfig,
    topic: Option<Rc<Topic>>,
    cursors: BTreeMap<u32, Cursor>,
    answers: FuturesUnordered<LocalBoxFuture<'static, Answer>>,
    busy: BTreeSet<Address>,
    is_refreshing: bool,
    /// What is left of the last reply: a partition, where its readable log ends, and its batches.
    fetched: VecDeque<(u32, u64, Batches)>,
    /// What the next poll returns, beside records.
    pending: Polled,
}

impl Reader for KafkaReader {
    async fn poll(&mut self) -> Result<Polled, ReadError> {
        loop {
            let mut builder = BatchBuilder::default();
            while builder.bytes() < self.config.poll_bytes && self.unpack_one(&mut builder) {}
            let Polled { ends, failures, unreadable, .. } = &self.pending;
            if builder.bytes() + ends.len() + failures.len() + unreadable.len() > 0 {
                let (topic_id, batches) =
                    (self.topic.as_ref().and_then(|it| it.id), builder.batches());
                return Ok(Polled { topic_id, batches, ..std::mem::take(&mut self.pending) });
            }
            self.ask();
            match self.answers.next().await {
                Some(Answer::Topic(found)) => self.take_topic(found)?,
                Some(Answer::Fetched(broker, asked, answer)) => {
                    self.take_reply(&broker, &asked, answer)?
                }
                None => std::future::pending().await,
            }
        }
    }
}

impl KafkaReader {
    pub(super) fn start(config: ReaderConfig, from: &BTreeMap<u32, u64>) -> Self {
        let cursor = |&offset| Cursor { log: LogCursor::new(offset), ..Cursor::default() };
        let mut this = Self {
            config,
            topic: None,
            cursors: from.iter().map(|(&partition, offset)| (partition, cursor(offset))).collect(),
            answers: FuturesUnordered::new(),
            busy: BTreeSet::new(),
            is_refreshing: false,
            fetched: VecDeque::new(),
            pending: Polled::default(),
        };
        this.refresh(Duration::ZERO);
        this
    }

    fn refresh(&mut self, pause: Duration) {
        if !std::mem::replace(&mut self.is_refreshing, true) {
            let (brokers, name) = (self.config.brokers.clone(), self.config.topic.clone());
            let ask = async move {
                sleep(pause).await;
                Answer::Topic(brokers.find_topic(&name).await)
            };
            self.answers.push(ask.boxed_local());
        }
    }

    fn take_topic(&mut self, found: Result<Result<Topic, Code>>) -> Result<(), ReadError> {
        self.is_refreshing = false;
        let ReaderConfig { brokers, topic, .. } = &self.config;
        match (found, &self.topic) {
            (Ok(Ok(new)), Some(old)) if is_other_topic(new.id, old.id) => {
                return Err(ReadError::OutOfRange);
            }
            (Ok(Ok(new)), _) => self.topic = Some(new.into()),
            (Ok(Err(code)), _) => return Err(brokers.remedies.explain(code, topic).into()),
            (Err(reason), None) => return Err(ReadError::Failed(reason)),
            (Err(_), Some(_)) => {}
        }
        for cursor in self.cursors.values_mut().filter(|it| it.state == State::AwaitingMetadata) {
            cursor.state = State::Idle;
        }
        Ok(())
    }

    fn fail(&mut self, partition: u32, reason: impl FnOnce() -> String) {
        let Some(cursor) = self.cursors.get_mut(&partition) else { return };
        // Its end is reported again, which shows that it has recovered.
        (cursor.state, cursor.preferred_replica, cursor.end, cursor.has_answer) =
            (State::AwaitingMetadata, None, None, false);
        cursor.failures += 1;
        if cursor.failures.is_multiple_of(QUIET_FAILURES) {
            self.pending.failures.push((partition, reason()));
        }
        self.refresh(RETRY_PAUSE);
    }

    /// Sends a fetch to each broker that has none, for its partitions that are not in one.
    fn ask(&mut self) {
        let Some(topic) = self.topic.clone() else { return };
        let mut by_broker = BTreeMap::<_, Vec<_>>::new();
        for (&partition, cursor) in self.cursors.iter_mut().filter(|it| it.1.state == State::Idle) {
            cursor.preferred_replica.take_if(|(_, since)| since.elapsed() >= LEASE);
            let broker =
                cursor.preferred_replica.as_ref().map(|it| &it.0).or(topic.leaders.get(&partition));
            let (offset, last_epoch) = cursor.log.wanted();
            let wanted = FetchOffset { partition, offset, last_epoch };
            by_broker.entry(broker.cloned()).or_default().push(wanted);
        }
        for FetchOffset { partition, .. } in by_broker.remove(&None).unwrap_or_default() {
            self.fail(partition, || "it has no leader; check Kafka's brokers".to_owned());
        }
        let ReaderConfig { brokers, isolation, .. } = &self.config;
        let client = &self.config.client;
        let per_broker = REPLIES_BYTES
            / i32::try_from(by_broker.len() + self.busy.len()).unwrap_or(i32::MAX).max(1);
        for (broker, mut wanted) in by_broker {
            let Some(broker) = broker.filter(|it| self.busy.insert(it.clone())) else { continue };
            // A broker fills its reply in the order of the request, and no partition may starve.
            fastrand::shuffle(&mut wanted);
            if let Some(&suspect) = wanted
                .iter()
                .find(|it| self.cursors.get(&it.partition).is_some_and(|it| it.is_suspect))
            {
                wanted = vec![suspect];
            }
            let asked: Vec<_> = wanted.iter().map(|it| it.partition).collect();
            let (mut may_wait, mut known_bytes) = (true, 0);
            for at in &asked {
                let Some(cursor) = self.cursors.get_mut(at) else { continue };
                cursor.state = State::Fetching;
                may_wait &= cursor.has_answer && !cursor.is_suspect;
                known_bytes = cursor.log.known_bytes.max(known_bytes);
            }
            let bytes = |bytes: i32| bytes.saturating_add(known_bytes.try_into().unwrap_or(0));
            let wait_ms = client.number("fetch.wait.max.ms", 500).clamp(10, 5000);
            let fetch = Fetch {
                wanted,
                isolation: *isolation,
                wait_ms: if may_wait { wait_ms } else { 0 },
                min_bytes: client.number("fetch.min.bytes", 1).max(1),
                max_bytes: bytes(client.number("fetch.max.bytes", per_broker.min(2 << 20)))
                    .min(client.number("receive.message.max.bytes", 100_000_000)),
                partition_bytes: bytes(client.number("max.partition.fetch.bytes", 1 << 20)),
                rack: client.value("client.rack").unwrap_or_default().to_owned(),
            };
            let (brokers, topic) = (brokers.clone(), topic.clone());
            let ask = async move {
                let answer = brokers.fetch(&broker, &topic, &fetch).await;
                Answer::Fetched(broker, asked, answer)
            };
            self.answers.push(ask.boxed_local());
        }
    }

    fn take_reply(
        &mut self,
        broker: &Address,
        asked: &[u32],
        answer: Result<Vec<PartitionData>, WireError>,
    ) -> Result<(), ReadError> {
        self.busy.remove(broker);
        let by_partition = |it: PartitionData| (it.partition_index.cast_unsigned(), it);
        let mut answer =
            answer.map(|all| all.into_iter().map(by_partition).collect::<BTreeMap<_, _>>());
        // A broker serves at least the first partition of a request that has anything.
        let mut is_first = true;
        for &partition in asked {
            let Some(cursor) = self.cursors.get_mut(&partition) else { continue };
            cursor.state = State::Idle;
            match &mut answer {
                // A throttled reply has no partitions.
                Ok(all) => {
                    let Some(data) = all.remove(&partition) else { continue };
                    is_first &= data.records.as_ref().is_none_or(bytes::Bytes::is_empty);
                    self.take_partition(partition, data, is_first)?;
                }
                Err(WireError::Oversized(_)) if asked.len() == 1 => {
                    let max_bytes = self.config.client.max_batch_bytes();
                    self.give_up(partition, None, Cause::BatchOverLimit { max_bytes });
                }
                Err(WireError::Oversized(_)) => cursor.is_suspect = true,
                Err(error) => self.fail(partition, || format!("its leader {broker} {error}")),
            }
        }
        Ok(())
    }

    /// `had_room` says that the reply has no records of this partition, nor of any before it.
    fn take_partition(
        &mut self,
        partition: u32,
        data: PartitionData,
        had_room: bool,
    ) -> Result<(), ReadError> {
        let ReaderConfig { brokers, topic, isolation, .. } = &self.config;
        let Some(cursor) = self.cursors.get_mut(&partition) else { return Ok(()) };
        let has_diverged = data.diverging_epoch.end_offset >= 0;
        match code(data.error_code) {
            // A follower may only be behind.
            _ if cursor.preferred_replica.is_some() && (data.error_code != 0 || has_diverged) => {
                self.fail(partition, || "its nearest replica is behind its leader".to_owned())
            }
            Code::NoError if has_diverged => return Err(ReadError::Diverged(partition)),
            Code::OffsetOutOfRange => return Err(ReadError::OutOfRange),
            Code::NoError if data.preferred_read_replica.0 >= 0 => {
                cursor.preferred_replica =
                    brokers.node(data.preferred_read_replica.0).zip(Some(Instant::now()))
            }
            Code::NoError => {
                let is_stable =
                    *isolation == Isolation::ReadCommitted && data.last_stable_offset >= 0;
                let end = if is_stable { data.last_stable_offset } else { data.high_watermark };
                let (end, (offset, _)) = (end.max(0).cast_unsigned(), cursor.log.wanted());
                if had_room && offset < end {
                    match cursor.log.passed_over() {
                        Some(Step::Damaged(end)) => self.count_bad_read(partition, end),
                        _ => self.fail(partition, || format!("its leader serves nothing at offset {offset}, although the log goes on to {end}; check that broker's log for damage")),
                    }
                    return Ok(());
                }
                (cursor.has_answer, cursor.is_suspect, cursor.failures) = (true, false, 0);
                self.fetched.push_back((partition, end, fetch::batches(data, offset, *isolation)));
            }
            code @ Code::TopicAuthorizationFailed => {
                return Err(brokers.remedies.explain(code, topic).into());
            }
            // The broker itself cannot make sense of its log there.
            Code::InvalidMessage => self.count_bad_read(partition, None),
            code => {
                let reason = brokers.remedies.explain(code, topic).to_string();
                self.fail(partition, || reason);
            }
        }
        Ok(())
    }

    /// Takes the next batch of the last reply. Returns false if there is none.
    fn unpack_one(&mut self, builder: &mut BatchBuilder) -> bool {
        let Some((partition, end, mut batches)) = self.fetched.pop_front() else { return false };
        let Some(cursor) = self.cursors.get_mut(&partition) else { return true };
        let (step, config) = (cursor.log.step(&mut batches), &self.config);
        let (began, next) = (cursor.log.next, &mut cursor.log.next);
        let batch = match step {
            Step::Batch(batch) => batch,
            Step::Damaged(end) => {
                self.count_bad_read(partition, end);
                return true;
            }
            Step::End => {
                if *next >= end && cursor.end.replace(*next) != Some(*next) {
                    self.pending.ends.push((partition, *next));
                }
                return true;
            }
        };
        let mut add = |record: Record| {
            if record.offset >= *next {
                *next = record.offset + 1;
                config.add(partition, &record, builder);
            }
        };
        let max_bytes = config.client.max_batch_bytes();
        let is_relayed = !batch.head.is_marker && batch.head.outcome != Some(Outcome::Abort);
        let read = if is_relayed { batch.records(max_bytes, &mut add) } else { Ok(()) };

        match read {
            Ok(()) => {
                cursor.log.pass(&batch);
                if cursor.log.next > began {
                    cursor.bad_reads = 0;
                }
                self.fetched.push_front((partition, end, batches));
            }
            // Its checksum is right, so reading it again would change nothing.
            Err(cause) => self.give_up(partition, Some(batch.head.offsets.end), cause),
        }
        true
    }

    fn count_bad_read(&mut self, partition: u32, end: Option<u64>) {
        let Some(cursor) = self.cursors.get_mut(&partition) else { return };
        cursor.bad_reads += 1;
        if cursor.bad_reads < READ_ATTEMPTS {
            self.fail(partition, || Cause::Unreadable.to_string());
        } else {
            self.give_up(partition, end, Cause::Unreadable);
        }
    }

    /// Without an `end`, only the next offset is known to be affected.
    fn give_up(&mut self, partition: u32, end: Option<u64>, cause: Cause) {
        if let Some(offset) = self.cursors.remove(&partition).map(|it| it.log.next) {
            let offsets = offset..end.unwrap_or(0).max(offset + 1);
            self.pending.unreadable.push((partition, Loss { offsets, cause }));
        }
    }
}

impl ReaderConfig {
    fn add(&self, partition: u32, record: &Record, builder: &mut BatchBuilder) {
        let Record { offset, timestamp_ms, key, value, .. } = *record;
        let bare = Envelope { timestamp_ms, key, headers: Vec::new(), value };
        let headers = record.headers.iter().filter(|_| self.is_whole);
        let headers =
            headers.map(|&(name, value)| Some((str::from_utf8(name).ok()?, value))).collect();
        let crc = commit_metadata::checksum(timestamp_ms, key, value);
        builder.push(partition, offset, crc, |out| match headers {
            Some(headers) => Envelope { headers, ..bare }.write(out),
            None => bare.write_incomplete(out),
        });
    }
}
