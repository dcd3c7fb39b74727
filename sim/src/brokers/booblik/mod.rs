//! A booblik broker in memory, which serves any byte stream: real TCP or the simulator's.
//!
//! The broker shares no logic with the relay's client, so that one mistake cannot hide in both.

mod log;
mod server;
mod wire;

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures_util::stream::{FuturesUnordered, StreamExt};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::sync::{Notify, mpsc};
use tokio::time::{Instant, sleep, timeout_at};

pub use self::log::{Log, stored_record};
pub use self::server::Server;
pub use self::wire::is_topic_name;
use self::wire::{Body, Code, Fetch, Request};
use super::recurring::Recurring;
use crate::history::{Fact, Fault, Records};
use crate::plan::Quirk;

pub const DEFAULT_SEGMENT_BYTES: usize = 512 << 20;

/// What `booblik-sim broker --faults` can do to a fetch or a write.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum RequestFault {
    /// Answer with error 2, although the offset is in range (fetches only)
    OutOfRange,
    /// Answer with error 6, partition unavailable
    Unavailable,
    /// Change a byte of the first record, so that its checksum fails (fetches only)
    Garbled,
    /// Answer a second late
    Slow,
    /// Close the connection without acting on the request
    LostRequest,
    /// Act on the request, and close the connection in the middle of the reply
    CutReply,
    /// Act on the request, and never answer on that connection again
    Silent,
}

struct Partition {
    log: Log,
    quirk: Option<Quirk>,
    /// The offsets at which a quirk has struck. Each offset gets only one, because a quirk that
    /// lasted would be a different kind of fault.
    quirked: Vec<u64>,
}

#[derive(Default)]
struct State {
    topics: BTreeMap<String, Vec<Partition>>,
    segment_bytes: usize,
    retention_bytes: Option<usize>,
    /// How long an fsync takes.
    force_time: Duration,
    /// The faults that clients have met. The broker collects them only after the first
    /// `take_faults`.
    faults: Option<Vec<Fault>>,
    recurring: Option<Recurring<RequestFault>>,
    /// It is told what clients fetch and write in any topic, and which recurring faults strike.
    observer: Option<mpsc::UnboundedSender<Fact>>,
}

#[derive(Clone)]
pub struct Broker {
    state: Arc<Mutex<State>>,
    changed: Arc<Notify>,
}

impl Broker {
    pub fn new(segment_bytes: usize, retention_bytes: Option<usize>) -> Self {
        let state = State { segment_bytes, retention_bytes, ..State::default() };
        Self { state: Arc::new(Mutex::new(state)), changed: Arc::default() }
    }

    /// Gives a topic `count` partitions, and creates the topic if it is new.
    pub fn set_partitions(&self, topic: &str, count: usize) {
        let mut state = self.lock();
        let segment_bytes = state.segment_bytes;
        let new = || Partition { log: Log::new(segment_bytes), quirk: None, quirked: Vec::new() };
        state.topics.entry(topic.to_owned()).or_default().resize_with(count, new);
    }

    /// Reads or changes a partition's log, if there is such a partition.
    pub fn with_log<T>(
        &self,
        topic: &str,
        partition: u32,
        change: impl FnOnce(&mut Log) -> T,
    ) -> Option<T> {
        let result = change(&mut self.lock().partition(topic, partition as usize).ok()?.log);
        self.changed.notify_waiters();
        Some(result)
    }

    /// Arms a quirk for the partition's next request that the quirk can spoil. `None` disarms it.
    pub fn set_quirk(&self, topic: &str, partition: u32, quirk: Option<Quirk>) {
        if let Ok(partition) = self.lock().partition(topic, partition as usize) {
            partition.quirk = quirk;
        }
    }

    pub fn set_force_time(&self, time: Duration) {
        self.lock().force_time = time;
    }

    pub fn set_recurring(&self, faults: Option<Recurring<RequestFault>>) {
        self.lock().recurring = faults;
    }

    /// Sends `observer` what clients fetch and write. An offset that is out of range is then refused at once,
    /// so that nobody has to sit out the fetch's wait.
    pub fn observe(&self, observer: mpsc::UnboundedSender<Fact>) {
        self.lock().observer = Some(observer);
    }

    pub fn take_faults(&self) -> Vec<Fault> {
        self.lock().faults.replace(Vec::new()).unwrap_or_default()
    }

    /// Serves every connection that `accept` returns, in the caller's task, until `accept` fails.
    pub async fn serve<S: AsyncRead + AsyncWrite + Unpin>(
        &self,
        accept: impl AsyncFn() -> io::Result<S>,
    ) -> io::Error {
        let mut connections = FuturesUnordered::new();
        loop {
            tokio::select! {
                biased;
                // However a connection ends, the others go on.
                Some(_) = connections.next() => {}
                accepted = accept() => match accepted {
                    Ok(stream) => connections.push(self.serve_client(stream)),
                    Err(error) => return error,
                },
            }
        }
    }

    async fn serve_client(&self, stream: impl AsyncRead + AsyncWrite + Unpin) -> io::Result<()> {
        let mut stream = BufReader::with_capacity(4096, stream);
        while let length @ 1..=wire::MAX_FRAME_BYTES = stream.read_u32().await? as usize {
            let mut frame = vec![0; length];
            stream.read_exact(&mut frame).await?;
            let (id, request) = wire::decode(&frame);
            let fault = request.as_ref().ok().and_then(|request| self.strike(request));
            match fault {
                Some(RequestFault::LostRequest) => break,
                Some(RequestFault::Slow) => sleep(Duration::from_secs(1)).await,
                _ => {}
            }
            let answer = match request {
                Err(code) => Err(code),
                Ok(Request::Metadata { topics }) => {
                    self.lock().describe(topics.into_iter().collect())
                }
                Ok(Request::Fetch(fetch)) => self.fetch_when_ready(&fetch).await,
                Ok(Request::Produce { topic, partition, ack, records }) => {
                    let stored = self.lock().produce(topic, partition, &records);
                    self.changed.notify_waiters();
                    match (&stored, ack) {
                        (Ok(_), 0) => continue,
                        (Ok(offsets), 2) => self.force(topic, partition, offsets.end).await,
                        _ => {}
                    }
                    stored.map(|offsets| Body::default().offset(offsets.start).offset(offsets.end))
                }
            };
            let reply = wire::encode(id, answer);
            match fault {
                Some(RequestFault::CutReply) => {
                    return stream.write_all(&reply[..reply.len() / 2]).await;
                }
                Some(RequestFault::Silent) => {
                    return tokio::io::copy(&mut stream, &mut tokio::io::sink()).await.map(drop);
                }
                _ => stream.write_all(&reply).await?,
            }
        }
        Ok(())
    }

    /// Returns the recurring fault that strikes a request. If that is a wrong answer, it also arms the quirk.
    fn strike(&self, request: &Request<'_>) -> Option<RequestFault> {
        let (&Request::Fetch(Fetch { topic, partition, .. })
        | &Request::Produce { topic, partition, .. }) = request
        else {
            return None;
        };
        let mut state = self.lock();
        let fault = state.recurring.as_mut()?.strike()?;
        let (quirk, fired) = match fault {
            RequestFault::OutOfRange => (Some(Quirk::OutOfRange), Fault::SpuriousOutOfRange),
            RequestFault::Unavailable => (Some(Quirk::Unavailable), Fault::PartitionUnavailable),
            RequestFault::Garbled => (Some(Quirk::Garbled), Fault::GarbledReply),
            RequestFault::Slow => (None, Fault::SlowAck),
            RequestFault::LostRequest => (None, Fault::LostRequest),
            RequestFault::CutReply => (None, Fault::CutReply),
            RequestFault::Silent => (None, Fault::Silence),
        };
        // The user has chosen how often faults come, so they may strike one offset again and again.
        let partition = state.partition(topic, partition).ok()?;
        (partition.quirk, partition.quirked) = (quirk, Vec::new());
        state.observer.iter().for_each(|it| _ = it.send(Fact::Fault(fired)));
        Some(fault)
    }

    async fn force(&self, topic: &str, partition: usize, end: u64) {
        let time = self.lock().force_time;
        if !time.is_zero() {
            sleep(time).await;
        }
        if let Ok(partition) = self.lock().partition(topic, partition) {
            partition.log.force(end);
        }
    }

    /// Answers a fetch once enough bytes are there or its wait is over. An offset that is out of
    /// range has no bytes, so its error also comes only after the whole wait.
    async fn fetch_when_ready(&self, fetch: &Fetch<'_>) -> Result<Body, Code> {
        let deadline = Instant::now() + fetch.wait;
        let is_observed = self.lock().observer.is_some();
        while Instant::now() < deadline {
            let changed = self.changed.notified();
            let available = self
                .lock()
                .partition(fetch.topic, fetch.partition)?
                .log
                .read(fetch.offset, fetch.max_bytes)
                .map_or(if is_observed { usize::MAX } else { 0 }, <[u8]>::len);
            if available >= fetch.min_bytes.max(1) || timeout_at(deadline, changed).await.is_err() {
                break;
            }
        }
        self.lock().fetch(fetch)
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn partition(&mut self, topic: &str, partition: usize) -> Result<&mut Partition, Code> {
        self.topics
            .get_mut(topic)
            .and_then(|partitions| partitions.get_mut(partition))
            .ok_or(Code::UnknownTopic)
    }

    fn produce(
        &mut self,
        topic: &str,
        partition: usize,
        records: &[&[u8]],
    ) -> Result<Range<u64>, Code> {
        let retention_bytes = self.retention_bytes;
        let Partition { log, quirk, .. } = self.partition(topic, partition)?;
        if quirk.take_if(|quirk| *quirk == Quirk::Unavailable).is_some() {
            self.faults.iter_mut().for_each(|all| all.push(Fault::PartitionUnavailable));
            return Err(Code::Unavailable);
        }
        let offsets = log.append(records).ok_or(Code::TooLarge)?;
        if let Some(bytes) = retention_bytes {
            log.retain(bytes);
        }
        if let Some((observer, partition)) = self.observer.as_ref().zip(partition.try_into().ok()) {
            let payloads = records.iter().map(|it| it.to_vec()).collect();
            observer.send(Fact::Stored(Records { partition, first: offsets.start, payloads })).ok();
        }
        Ok(offsets)
    }

    fn describe<'a>(&'a self, mut names: Vec<&'a str>) -> Result<Body, Code> {
        if names.is_empty() {
            names.extend(self.topics.keys().map(String::as_str));
        }
        let mut body = Body::default().count(names.len());
        for name in names {
            let partitions = self.topics.get(name).ok_or(Code::UnknownTopic)?;
            body = body.name(name).count(partitions.len());
            for (id, Partition { log, .. }) in partitions.iter().enumerate() {
                body = body.count(id).offset(log.start()).offset(log.watermark());
            }
        }
        Ok(body)
    }

    fn fetch(&mut self, fetch: &Fetch<'_>) -> Result<Body, Code> {
        let found =
            self.topics.get_mut(fetch.topic).and_then(|topic| topic.get_mut(fetch.partition));
        let Partition { log, quirk, quirked } = found.ok_or(Code::UnknownTopic)?;
        let watermark = log.watermark();
        let records = log.read(fetch.offset, fetch.max_bytes);
        if let Some((observer, partition)) =
            self.observer.as_ref().zip(fetch.partition.try_into().ok())
        {
            let offsets = fetch.offset..Log::end_of(fetch.offset, records.unwrap_or_default());
            observer.send(Fact::Fetched { partition, offsets }).ok();
        }
        let records = records.ok_or(Code::OutOfRange)?;
        let can_spoil = |quirk: &mut Quirk| *quirk != Quirk::Garbled || records.len() > 8;
        let quirk = quirk.take_if(|quirk| can_spoil(quirk) && !quirked.contains(&fetch.offset));
        quirked.extend(quirk.map(|_| fetch.offset));
        if let Some(faults) = &mut self.faults {
            faults.extend(match quirk {
                Some(Quirk::OutOfRange) => Some(Fault::SpuriousOutOfRange),
                Some(Quirk::Unavailable) => Some(Fault::PartitionUnavailable),
                Some(Quirk::Garbled) => Some(Fault::GarbledReply),
                None => find_fault(records, watermark - fetch.offset),
            });
        }

        let body = Body::default().offset(watermark).count(records.len());
        match quirk {
            Some(Quirk::OutOfRange) => Err(Code::OutOfRange),
            Some(Quirk::Unavailable) => Err(Code::Unavailable),
            Some(Quirk::Garbled) => {
                Ok(body.bytes(&records[..8]).bytes(&[records[8] ^ 0x80]).bytes(&records[9..]))
            }
            None => Ok(body.bytes(records)),
        }
    }
}

/// Finds the first fault among a reply's whole records: a bad checksum, or a record beyond the
/// watermark. `published` records are below the watermark.
fn find_fault(mut records: &[u8], published: u64) -> Option<Fault> {
    for _ in 0..=published {
        let ([size @ .., a, b, c, d], rest) = records.split_first_chunk::<8>()?;
        let (payload, rest) = rest.split_at_checked(u32::from_be_bytes(*size) as usize)?;
        if crc32c::crc32c(payload).to_be_bytes() != [*a, *b, *c, *d] {
            return Some(Fault::BadChecksum);
        }
        records = rest;
    }
    Some(Fault::BeyondWatermark)
}
