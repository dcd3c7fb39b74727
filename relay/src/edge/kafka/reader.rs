//! Reads committed records from given offsets, on a thread that waits while the pipeline does.

use std::collections::BTreeSet;
use std::thread;
use std::time::Duration;

use rdkafka::TopicPartitionList;
use rdkafka::config::ClientConfig;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode};
use rdkafka::message::{BorrowedMessage, Message};
use tokio::sync::mpsc;

use super::errors::{explain_error, is_about_a_connection};
use super::{ClientSettings, headers};
use crate::decide::bookmark;
use crate::decide::envelope::{Envelope, NO_TIMESTAMP};
use crate::decide::gather::Gather;
use crate::pipeline::ports::{Polled, ReadError, Reader};

/// How soon an idle thread notices that its reader is gone.
const POLL: Duration = Duration::from_millis(250);

type Polls = mpsc::Sender<Result<Polled, ReadError>>;

type Context = super::context::Context<()>;

impl ConsumerContext for Context {}

#[derive(Clone)]
pub(super) struct Reading {
    pub(super) config: ClientConfig,
    pub(super) client: ClientSettings,
    pub(super) topic: String,
    /// Whether headers are kept.
    pub(super) is_whole: bool,
    pub(super) isolation: &'static str,
    pub(super) poll_bytes: usize,
}

pub struct KafkaReader(mpsc::Receiver<Result<Polled, ReadError>>);

impl KafkaReader {
    pub(super) fn start(reading: Reading, from: KafkaResult<TopicPartitionList>) -> Self {
        let (polls, receiver) = mpsc::channel(1);
        let read = move || {
            let failed = |error| ReadError::Failed(explain_error(&error, &reading.topic));
            let client = from.and_then(|from| reading.connect(&from)).map_err(failed);
            let result = client.and_then(|client| {
                reading.run(&client, &polls).map_err(|error| match error.rdkafka_error_code() {
                    Some(RDKafkaErrorCode::AutoOffsetReset) => ReadError::OutOfRange,
                    _ => ReadError::Failed(format!(
                        "{} ({})",
                        explain_error(&error, &reading.topic),
                        client.context().last_error().unwrap_or_default().1
                    )),
                })
            });
            result.map_err(|error| polls.blocking_send(Err(error))).ok();
        };
        // Without a thread the channel closes, and the first poll says so.
        thread::Builder::new().spawn(read).ok();
        Self(receiver)
    }
}

impl Reader for KafkaReader {
    async fn poll(&mut self) -> Result<Polled, ReadError> {
        let gone = || Err(ReadError::Failed("cannot keep a thread for Kafka's client".to_owned()));
        self.0.recv().await.unwrap_or_else(gone)
    }
}

impl Reading {
    fn connect(&self, from: &TopicPartitionList) -> KafkaResult<BaseConsumer<Context>> {
        let mut config = self.config.clone();
        config
            .set("isolation.level", self.isolation)
            .set("auto.offset.reset", "error")
            .set("check.crcs", "true")
            .set("enable.partition.eof", "true")
            // It stops fetching once it holds this much, of which keys and headers
            // count only by their number, and looks again this often.
            .set("queued.max.messages.kbytes", "4096")
            .set("queued.min.messages", "4000")
            .set("fetch.queue.backoff.ms", "5")
            .set("fetch.max.bytes", (2 << 20).to_string());
        let client: BaseConsumer<Context> =
            self.client.apply(&mut config).create_with_context(Context::default())?;
        client.assign(from).map(|()| client)
    }

    fn run(&self, client: &BaseConsumer<Context>, polls: &Polls) -> KafkaResult<()> {
        while !polls.is_closed() {
            let (mut gather, mut ended) = (Gather::default(), BTreeSet::new());
            let result = self.gather(client, &mut gather, &mut ended);
            // After an error the client's position may lie beyond records that it has dropped.
            let ends = if result.is_ok() { ends(client, &ended)? } else { Vec::new() };
            if gather.bytes() > 0 || !ends.is_empty() {
                polls.blocking_send(Ok(Polled { batches: gather.batches(), ends })).ok();
            }
            result?;
        }
        Ok(())
    }

    /// Waits for one record, and takes those that are there already.
    fn gather(
        &self,
        client: &BaseConsumer<Context>,
        gather: &mut Gather,
        ended: &mut BTreeSet<i32>,
    ) -> KafkaResult<()> {
        let mut wait = POLL;
        while gather.bytes() < self.poll_bytes
            && let Some(polled) = client.poll(std::mem::take(&mut wait))
        {
            match polled {
                Ok(record) => {
                    ended.remove(&record.partition());
                    let (partition, offset) = (record.partition(), record.offset());
                    let timestamp_ms = record.timestamp().to_millis().unwrap_or(NO_TIMESTAMP);
                    let crc = bookmark::checksum(timestamp_ms, record.key(), record.payload());
                    gather.push(partition.cast_unsigned(), offset.cast_unsigned(), crc, |out| {
                        self.wrap(&record, timestamp_ms, out)
                    });
                }
                Err(KafkaError::PartitionEOF(partition)) => drop(ended.insert(partition)),
                Err(error) if is_about_a_connection(&error) => {}
                // librdkafka asks for a group's coordinator, which a reader has no use for.
                Err(KafkaError::MessageConsumption(RDKafkaErrorCode::GroupAuthorizationFailed)) => {
                }
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    fn wrap(&self, record: &BorrowedMessage<'_>, timestamp_ms: i64, out: &mut Vec<u8>) {
        let bare = Envelope {
            timestamp_ms,
            key: record.key(),
            headers: Vec::new(),
            value: record.payload(),
        };
        match self.is_whole.then(|| record.headers()).flatten().map(headers::read) {
            None => bare.write(out),
            Some(Some(headers)) => Envelope { headers, ..bare }.write(out),
            Some(None) => bare.write_incomplete(out),
        }
    }
}

/// The client's position is after the last record or transaction marker that was polled, if any was.
fn ends(client: &BaseConsumer<Context>, ended: &BTreeSet<i32>) -> KafkaResult<Vec<(u32, u64)>> {
    if ended.is_empty() {
        return Ok(Vec::new());
    }
    let positions = client.position()?;
    let positions = positions.elements();
    let ends = positions.iter().filter(|it| ended.contains(&it.partition())).map(|it| {
        (it.partition().cast_unsigned(), it.offset().to_raw().unwrap_or(0).max(0).cast_unsigned())
    });
    Ok(ends.collect())
}
