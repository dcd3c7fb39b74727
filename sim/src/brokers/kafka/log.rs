//! One partition: its batches, and what it remembers about each producer.
//!
//! A partition knows nothing of the coordinator. A producer's records stay open until that producer's
//! next marker arrives. They take that marker's outcome, even if it was meant for another transaction.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use booblik_relay::core::transaction::Outcome;
use booblik_relay::ports::Isolation;
use bytes::Bytes;
use kafka_protocol::ResponseError;
use kafka_protocol::protocol::StrBytes;

use super::batch::{self, Head};
use crate::history::message::Message;

/// How many of a producer's batches a partition recognises when they come again.
const REMEMBERED: usize = 5;

pub struct Stored {
    pub offsets: Range<u64>,
    pub head: Head,
    /// The id of the client that wrote it. A marker has none.
    pub client: Option<StrBytes>,
    /// The outcome that a reader sees. A transaction's records have none until their marker arrives.
    pub outcome: Option<Outcome>,
    pub bytes: Bytes,
    /// The offset at which its transaction begins in this partition.
    pub(super) began_at: u64,
    /// Its marker is on its way, or has arrived.
    is_decided: bool,
}

impl Stored {
    /// A marker has no messages.
    pub fn messages(&self) -> Vec<Message> {
        let place = |it: Message| Message { offset: self.offsets.start + it.offset, ..it };
        batch::parse(&self.bytes).into_iter().flat_map(|(_, all)| all).map(place).collect()
    }
}

#[derive(Default)]
struct Producer {
    epoch: i16,
    /// The places in the log of its latest batches with that epoch.
    recent: VecDeque<usize>,
    open_at: Option<u64>,
}

#[derive(Default)]
pub struct Log {
    /// Retention has removed the records before this offset.
    pub start: u64,
    pub(super) batches: Vec<Stored>,
    /// The place of the first batch that is still open.
    stable: usize,
    producers: BTreeMap<i64, Producer>,
}

impl Log {
    pub fn end(&self, isolation: Isolation) -> u64 {
        let open = self.oldest_open().filter(|_| isolation == Isolation::ReadCommitted);
        open.map_or(self.batches.last().map_or(0, |it| it.offsets.end), |it| it.offsets.start)
    }

    pub fn oldest_open(&self) -> Option<&Stored> {
        self.batches.get(self.stable)
    }

    /// The batches that a reader gets from an offset on.
    pub fn read(&self, from: u64, isolation: Isolation) -> &[Stored] {
        let count =
            if isolation == Isolation::ReadCommitted { self.stable } else { self.batches.len() };
        let visible = &self.batches[..count];
        &visible[visible.partition_point(|it| it.offsets.end <= from)..]
    }

    pub(super) fn knows(&self, producer_id: i64) -> bool {
        self.producers.contains_key(&producer_id)
    }

    /// Forgets each producer without an open transaction, as `producer.id.expiration.ms` makes Kafka do.
    pub(super) fn forget_producers(&mut self) {
        self.producers.retain(|_, producer| producer.open_at.is_some());
    }

    /// Checks a batch's epoch and sequence number. If it is a repeat, this returns the first copy's place.
    pub(super) fn check(&self, head: Head) -> Result<Option<usize>, ResponseError> {
        // Kafka takes any sequence number from a producer that it does not know.
        let Some(producer) = self.producers.get(&head.producer_id) else { return Ok(None) };
        if head.epoch < producer.epoch {
            return Err(ResponseError::InvalidProducerEpoch);
        }
        let recent = producer.recent.iter().map(|&at| (at, self.batches[at].head));
        let mut recent = recent.filter(|(_, it)| it.epoch == head.epoch);
        let last = recent.clone().next_back();
        let expected =
            last.map_or(0, |(_, it)| (i64::from(it.sequence) + i64::from(it.count)) % (1 << 31));
        match recent.find(|(_, it)| (it.sequence, it.count) == (head.sequence, head.count)) {
            Some((at, _)) => Ok(Some(at)),
            None if expected == i64::from(head.sequence) => Ok(None),
            None => Err(ResponseError::OutOfOrderSequenceNumber),
        }
    }

    /// Appends a batch, and returns its place.
    pub(super) fn append(
        &mut self,
        head: Head,
        mut bytes: Vec<u8>,
        client: Option<StrBytes>,
    ) -> usize {
        let (first, place) = (self.end(Isolation::ReadUncommitted), self.batches.len());
        bytes[..8].copy_from_slice(&first.to_be_bytes());
        let mut began_at = first;
        if head.producer_id >= 0 {
            let producer = self.producers.entry(head.producer_id).or_default();
            producer.epoch = producer.epoch.max(head.epoch);
            producer.recent.extend(client.is_some().then_some(place));
            producer.recent.drain(..producer.recent.len().saturating_sub(REMEMBERED));
            if head.is_transactional {
                began_at = *producer.open_at.get_or_insert(first);
            }
        }
        self.batches.push(Stored {
            offsets: first..first + u64::from(head.count.unsigned_abs()),
            head,
            client,
            outcome: (!head.is_transactional).then_some(Outcome::Commit),
            bytes: bytes.into(),
            began_at,
            is_decided: !head.is_transactional,
        });
        self.advance();
        place
    }

    /// The places of the batches that the producer's next marker will end. Each is returned only once.
    pub(super) fn decide(&mut self, producer_id: i64) -> Vec<usize> {
        let own = (self.stable..)
            .zip(&mut self.batches[self.stable..])
            .filter(|(_, it)| it.head.producer_id == producer_id && it.outcome.is_none());
        own.filter_map(|(at, it)| (!std::mem::replace(&mut it.is_decided, true)).then_some(at))
            .collect()
    }

    pub(super) fn mark(&mut self, producer_id: i64, epoch: i16, outcome: Outcome, now_ms: u64) {
        let (head, bytes) = batch::marker(producer_id, epoch, outcome, now_ms.cast_signed());
        self.append(head, bytes, None);
        for batch in
            self.batches[self.stable..].iter_mut().filter(|it| it.head.producer_id == producer_id)
        {
            batch.outcome.get_or_insert(outcome);
        }
        self.producers.entry(producer_id).or_default().open_at = None;
        self.advance();
    }

    fn advance(&mut self) {
        self.stable +=
            self.batches[self.stable..].iter().take_while(|it| it.outcome.is_some()).count();
    }
}
