//! Models the Kafka topic that the relay reads: its committed records, and the offsets between them
//! that hold no record. Every change to the records is recorded in the history.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use booblik_relay::format::commit_metadata;
use booblik_relay::format::envelope::Envelope;
use booblik_relay::kafka::batch_builder::BatchBuilder;

use super::booblik::MIN_RECORD_BYTES;
use crate::history::message::Message;
use crate::history::{Fact, Fault, Recorder};

#[derive(Default)]
pub(crate) struct Log {
    pub(crate) offsets: Range<u64>,
    /// The records by offset, including those that have expired.
    pub(crate) messages: BTreeMap<u64, Message>,
    pub(crate) unreadable: BTreeSet<u64>,
    pub(crate) leaderless_until_ms: u64,
}

pub(crate) struct Source {
    history: Recorder,
    rng: fastrand::Rng,
    keys: u8,
    pub(crate) logs: BTreeMap<u32, Log>,
    pub(crate) records: u32,
    pub(crate) topic_id: u128,
}

impl Source {
    pub(crate) fn new(history: Recorder, seed: u64, keys: u8) -> Self {
        Self {
            history,
            rng: fastrand::Rng::with_seed(seed),
            keys,
            logs: BTreeMap::new(),
            records: 0,
            topic_id: 1,
        }
    }

    /// The partition that a plan's number stands for.
    pub(crate) fn pick(&self, partition: u8) -> u32 {
        self.logs.keys().copied().cycle().nth(partition.into()).unwrap_or(0)
    }

    /// Appends values of about `bytes` bytes. Each value starts with its own number, which makes it
    /// unique.
    pub(crate) fn append(&mut self, partition: u32, count: u8, bytes: usize) {
        let value = |source: &mut Self| {
            let bytes = bytes.max(MIN_RECORD_BYTES.into()) + source.rng.usize(..3);
            Some(format!("{:.<bytes$}", source.records).into_bytes())
        };
        self.produce(partition, count, value, 0);
    }

    pub(crate) fn append_valueless(&mut self, partition: u32) {
        self.produce(partition, 1, |source| source.rng.bool().then(Vec::new), 0);
    }

    pub(crate) fn append_unreadable(&mut self, partition: u32) {
        self.append(partition, 1, 0);
        let log = self.logs.entry(partition).or_default();
        log.unreadable.insert(log.offsets.end - 1);
        self.history.fired(Fault::DamagedBatch);
        self.history.record(Fact::Unreadable { partition, offset: log.offsets.end - 1 });
    }

    pub(crate) fn remake(&mut self, count: u8, bytes: usize) {
        self.history.fired(Fault::RemadeTopic);
        self.history.record(Fact::Remade);
        self.topic_id += 1;
        for at in std::mem::take(&mut self.logs).into_keys() {
            self.append(at, count, bytes);
        }
    }

    pub(crate) fn skip_offsets(&mut self, partition: u32, count: u8) {
        if count > 0 {
            self.history.fired(Fault::UnservedOffsets);
            self.produce(partition, 0, |_| None, count.into());
        }
    }

    fn produce(
        &mut self,
        partition: u32,
        count: u8,
        value: impl Fn(&mut Self) -> Option<Vec<u8>>,
        unserved: u64,
    ) {
        let first = self.logs.entry(partition).or_default().offsets.end;
        let message = |offset| {
            self.records += 1;
            // Bytes above 127 tell the signed hash from the unsigned one.
            let key = self.rng.u8(..=self.keys).checked_sub(1);
            let key = key.map(|key| format!("é{partition}-{key}").into_bytes());
            let headers = [("a".to_owned(), None), ("a".to_owned(), Some(vec![0]))];
            let headers = headers[..self.rng.usize(..=2)].to_vec();
            Message {
                partition,
                offset,
                timestamp_ms: self.records.into(),
                key,
                headers,
                value: value(self),
            }
        };
        let messages: Vec<_> = (first..).take(count.into()).map(message).collect();
        let (log, end) =
            (self.logs.entry(partition).or_default(), first + u64::from(count) + unserved);
        log.offsets.end = end;
        log.messages.extend(messages.iter().map(|message| (message.offset, message.clone())));
        self.history.record(Fact::Produced { partition, messages, end });
    }

    pub(crate) fn retain(&mut self, partition: u32, offsets: u64) {
        let log = &mut self.logs.entry(partition).or_default().offsets;
        if log.end - log.start > offsets {
            log.start = log.end - offsets;
            self.history.fired(Fault::KafkaRetention);
            self.history.record(Fact::Expired { partition, start: log.start });
        }
    }

    /// Adds some records from `next` on to `builder`, as the relay's reader does, and moves `next`
    /// past them. The fetch stops before a record that is unreadable.
    pub(crate) fn fetch(
        &mut self,
        partition: u32,
        next: &mut u64,
        with_headers: bool,
        builder: &mut BatchBuilder,
    ) {
        let log = self.logs.entry(partition).or_default();
        let end = log.unreadable.range(*next..).next().copied().unwrap_or(log.offsets.end);
        let mut unread = log.messages.range(*next..end).map(|(_, message)| message);
        for Message { offset, timestamp_ms, key, headers, value, .. } in
            unread.by_ref().take(self.rng.usize(1..30))
        {
            let mut record = Envelope {
                timestamp_ms: *timestamp_ms,
                key: key.as_deref(),
                value: value.as_deref(),
                ..Envelope::plain(&[])
            };
            if with_headers {
                record.headers =
                    headers.iter().map(|(name, value)| (&**name, value.as_deref())).collect();
            }
            let crc = commit_metadata::checksum(*timestamp_ms, record.key, record.value);
            builder.push(partition, *offset, crc, |out| record.write(out));
        }
        *next = unread.next().map_or(end, |message| message.offset);
    }
}
