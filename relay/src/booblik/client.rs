//! One connection to booblik. Every wait on it has a deadline, and after any error it must be dropped.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::time::timeout;

use super::codec::{self, Ack, Fetch, FetchHead, Produce, ReplyError};
use super::frames::{self, HEADER_BYTES, Tail};
use crate::core::{Batch, Bounds, Error, Fingerprint};
use crate::ports::{Dial, Socket};

/// How long the broker may say nothing. It applies to each read and write, so a slow link still works.
const SILENCE: Duration = Duration::from_secs(10);
/// How much longer it may take to force records to its disk.
const FORCE: Duration = Duration::from_secs(20);
/// How many probes are sent together while searching a hole. They and their replies fit any socket buffer.
const PROBES_AT_ONCE: u64 = 128;

#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    #[error("cannot connect: {0}; check that booblik runs at BOOBLIK_HOST and BOOBLIK_PORT")]
    Connect(io::Error),
    #[error("the connection to booblik broke: {0}")]
    Broken(io::Error),
    #[error("booblik closed the connection")]
    Closed,
    #[error("booblik was silent for {} s", .0.as_secs())]
    Silent(Duration),
    #[error("the record at offset {0} fails its checksum; reading it again")]
    Checksum(u64),
    #[error(
        "the record at offset {0} has an impossible size, or booblik cannot find it; reading it again"
    )]
    Size(u64),
    #[error(transparent)]
    Reply(#[from] ReplyError),
}

impl From<ClientError> for Error {
    fn from(error: ClientError) -> Self {
        Self::retry(error)
    }
}

/// What booblik has at an offset.
pub enum Lookup {
    Batch(Batch),
    OutOfRange,
    /// No good record begins there.
    Damaged(Tail),
}

pub struct Client<S> {
    stream: BufReader<S>,
    topic: String,
    /// Correlation ids count requests and replies, which booblik keeps in order.
    requests: u32,
    replies: u32,
}

impl<S: Socket> Client<S> {
    pub async fn connect(dial: &impl Dial<Stream = S>, topic: &str) -> Result<Self, ClientError> {
        let dialled = timeout(SILENCE, dial.dial())
            .await
            .unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into()));
        let stream = BufReader::with_capacity(4096, dialled.map_err(ClientError::Connect)?);
        Ok(Self { stream, topic: topic.to_owned(), requests: 0, replies: 0 })
    }

    pub async fn describe(&mut self) -> Result<BTreeMap<u32, Bounds>, ClientError> {
        let request = codec::metadata_request(next_id(&mut self.requests), &self.topic);
        self.write(&request, Duration::ZERO).await?;
        let body_bytes = self.reply(codec::MAX_METADATA_BYTES, Duration::ZERO).await?;
        Ok(codec::metadata_body(&self.read(body_bytes).await?, &self.topic)?)
    }

    /// The names of all the broker's topics.
    pub async fn topic_names(&mut self) -> Result<Vec<String>, ClientError> {
        let request = codec::listing_request(next_id(&mut self.requests));
        self.write(&request, Duration::ZERO).await?;
        let body_bytes = self.reply(codec::MAX_LISTING_BYTES, Duration::ZERO).await?;
        Ok(codec::listing_body(&self.read(body_bytes).await?)?)
    }

    /// Returns `None` if the offset is out of range. The records stay in the socket, so that the
    /// caller can find room for them first; it must then [`read`](Self::read) them.
    pub async fn fetch(&mut self, fetch: Fetch) -> Result<Option<FetchHead>, ClientError> {
        let request = codec::fetch_request(next_id(&mut self.requests), &self.topic, fetch);
        self.write(&request, Duration::ZERO).await?;
        self.fetch_reply(fetch).await
    }

    /// Reads about `max_bytes` of records without waiting, or more if the first record is larger.
    pub async fn look_up(
        &mut self,
        partition: u32,
        offset: u64,
        max_bytes: usize,
    ) -> Result<Lookup, ClientError> {
        let mut fetch = Fetch { max_bytes, ..probe(partition, offset) };
        while let Some(head) = self.fetch(fetch).await? {
            match frames::parse(offset, &self.read(head.record_bytes).await?) {
                (Some(batch), _) => return Ok(Lookup::Batch(batch)),
                (None, Tail::Cut { needs_bytes }) if needs_bytes > fetch.max_bytes => {
                    fetch.max_bytes = needs_bytes
                }
                (None, tail) => return Ok(Lookup::Damaged(tail)),
            }
        }
        Ok(Lookup::OutOfRange)
    }

    /// The first of `offsets` that is not out of range. Holes can have readable records between
    /// them, so only asking for each offset is exact.
    pub async fn first_in_range(
        &mut self,
        partition: u32,
        offsets: Range<u64>,
    ) -> Result<Option<u64>, ClientError> {
        let mut from = offsets.start;
        while from < offsets.end {
            let round = from..offsets.end.min(from + PROBES_AT_ONCE);
            from = round.end;
            let request = |offset| {
                codec::fetch_request(
                    next_id(&mut self.requests),
                    &self.topic,
                    probe(partition, offset),
                )
            };
            let requests: Vec<u8> = round.clone().flat_map(request).collect();
            self.write(&requests, Duration::ZERO).await?;
            let mut found = None;
            for offset in round {
                if let Some(head) = self.fetch_reply(probe(partition, offset)).await? {
                    self.read(head.record_bytes).await?;
                    found = found.or(Some(offset));
                }
            }
            if found.is_some() {
                return Ok(found);
            }
        }
        Ok(None)
    }

    /// What lies before offset `next`. An out-of-range answer can be spurious, so it is asked twice.
    pub async fn fingerprint(
        &mut self,
        partition: u32,
        next: u64,
    ) -> Result<Fingerprint, ClientError> {
        let Some(offset) = next.checked_sub(1) else { return Ok(Fingerprint::Absent) };
        for _ in 0..2 {
            if let Some(head) = self.fetch(probe(partition, offset)).await? {
                let header = self.read(head.record_bytes).await?;
                return match frames::fingerprint(&header) {
                    None if !header.is_empty() => {
                        Err(ReplyError::Malformed("a record's header is cut short").into())
                    }
                    found => Ok(found.unwrap_or(Fingerprint::Absent)),
                };
            }
        }
        Ok(Fingerprint::Absent)
    }

    /// Sends a request, and leaves its answer to [`produced`](Self::produced).
    pub async fn produce(&mut self, produce: &Produce, ack: Ack) -> Result<(), ClientError> {
        let request =
            codec::produce_request(next_id(&mut self.requests), &self.topic, ack, produce);
        self.write(&request, FORCE).await
    }

    /// The answer to the oldest request, which had `count` records. A refusal leaves the connection good.
    pub async fn produced(&mut self, count: usize) -> Result<Result<(), ReplyError>, ClientError> {
        use ReplyError::{Refused, TooLarge, Unavailable, UnknownTopic};
        match self.reply(codec::PRODUCED_BYTES, FORCE).await {
            Ok(body_bytes) => Ok(Ok(codec::produced_body(&self.read(body_bytes).await?, count)?)),
            Err(ClientError::Reply(
                refusal @ (Refused(_) | TooLarge | Unavailable | UnknownTopic),
            )) => Ok(Err(refusal)),
            Err(error) => Err(error),
        }
    }

    pub async fn read(&mut self, bytes: usize) -> Result<Bytes, ClientError> {
        let mut buffer = Vec::with_capacity(bytes);
        while buffer.len() < bytes {
            let mut rest = (&mut self.stream).take((bytes - buffer.len()) as u64);
            if within(SILENCE, rest.read_buf(&mut buffer)).await? == 0 {
                return Err(ClientError::Closed);
            }
        }
        Ok(buffer.into())
    }

    async fn write(&mut self, mut request: &[u8], wait: Duration) -> Result<(), ClientError> {
        while !request.is_empty() {
            if within(wait + SILENCE, self.stream.write_buf(&mut request)).await? == 0 {
                return Err(ClientError::Closed);
            }
        }
        Ok(())
    }

    async fn fetch_reply(&mut self, fetch: Fetch) -> Result<Option<FetchHead>, ClientError> {
        let wait = Duration::from_millis(fetch.wait_millis.into());
        match self.reply(codec::FETCH_HEAD_BYTES + fetch.max_bytes, wait).await {
            Err(ClientError::Reply(ReplyError::OutOfRange)) => Ok(None),
            Err(error) => Err(error),
            Ok(body_bytes) => {
                let head = self.read(body_bytes.min(codec::FETCH_HEAD_BYTES)).await?;
                Ok(Some(codec::fetch_head(&head, body_bytes)?))
            }
        }
    }

    /// Reads a reply up to its body, and returns the body's size.
    async fn reply(&mut self, max_body_bytes: usize, wait: Duration) -> Result<usize, ClientError> {
        let body_bytes = codec::body_bytes(
            within(wait + SILENCE, self.stream.read_u32()).await?,
            max_body_bytes,
        )?;
        let head = self.read(codec::REPLY_HEAD_BYTES).await?;
        codec::reply_head(&head, next_id(&mut self.replies), body_bytes)?;
        Ok(body_bytes)
    }
}

/// A fetch of one record's header, answered at once.
fn probe(partition: u32, offset: u64) -> Fetch {
    Fetch { partition, offset, max_bytes: HEADER_BYTES, wait_millis: 0 }
}

fn next_id(counter: &mut u32) -> u32 {
    *counter = counter.wrapping_add(1);
    *counter
}

async fn within<T>(
    deadline: Duration,
    step: impl Future<Output = io::Result<T>>,
) -> Result<T, ClientError> {
    timeout(deadline, step).await.map_err(|_| ClientError::Silent(deadline))?.map_err(|error| {
        match error.kind() {
            io::ErrorKind::UnexpectedEof => ClientError::Closed,
            _ => ClientError::Broken(error),
        }
    })
}
