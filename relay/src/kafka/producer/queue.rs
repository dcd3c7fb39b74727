//! One Kafka partition's records, from their `send` until their acknowledgement.
//!
//! A partition writes a producer's batches only in the order of their sequence numbers, and it answers
//! a repeat of any of the last five with the first copy's offset. These rules build on that:
//!
//! - A record keeps its sequence number, and a batch that may be written keeps its bounds.
//! - Only the answer for the oldest batch decides anything. If that batch is not written, all batches
//!   are sent again, in order, once each has had its answer.
//! - A partition that does not know the producer takes any sequence number. So a batch travels alone,
//!   unless the partition has just acknowledged another.

use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use kafka_protocol::ResponseError;
use tokio::time::Instant;

use super::encoder::Part;
use crate::core::address::Address;

const MAX_IN_FLIGHT: usize = 5;
/// For how long an acknowledgement shows that the partition knows the producer. Kafka forgets one
/// after `producer.id.expiration.ms`, which is a day by default.
const TRUST: Duration = Duration::from_secs(5);
const FIRST_PAUSE: Duration = Duration::from_millis(4);
const MAX_PAUSE: Duration = Duration::from_secs(1);

/// What became of one attempt to write a batch.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Answer {
    Written {
        offset: u64,
        is_throttled: bool,
    },
    /// The broker reported success without an offset.
    Unconfirmed,
    /// No reply came, so the batch may be written or not.
    Lost,
    /// `culprits` are the records that the broker blames, by their place in the batch.
    Refused {
        error: ResponseError,
        reason: String,
        culprits: Vec<u64>,
    },
}

impl Answer {
    /// Kafka makes these checks before it writes. Many other errors can also come after the write.
    fn proves_unwritten(&self) -> bool {
        use ResponseError::{
            ConcurrentTransactions, InvalidRecord, InvalidTimestamp, MessageTooLarge,
            OutOfOrderSequenceNumber, RecordListTooLarge,
        };
        let Self::Refused { error, .. } = self else { return false };
        matches!(error, MessageTooLarge | RecordListTooLarge | InvalidRecord | InvalidTimestamp)
            || matches!(error, OutOfOrderSequenceNumber | ConcurrentTransactions)
    }
}

#[derive(Clone, Debug)]
pub struct RecordBatch {
    pub sequence: i32,
    pub parts: Rc<[Part]>,
    pub records: u64,
    /// At least the size of its encoded records.
    pub bytes: usize,
}

#[derive(Debug, PartialEq, Eq)]
enum Stage {
    Unsent,
    InFlight,
    Answered(Answer),
}

#[derive(Debug, Default)]
pub(super) struct Queue {
    /// Records that are in no batch yet.
    waiting: VecDeque<Part>,
    batches: VecDeque<(RecordBatch, Stage)>,
    next_sequence: i32,
    /// Where the batches in flight have gone.
    broker: Option<Address>,
    trusted_until: Option<Instant>,
    pub(super) not_before: Option<Instant>,
    /// The pause after the last setback, which is zero again after an acknowledgement.
    pause: Duration,
    /// How many of the oldest batches an earlier attempt may have written.
    pub(super) doubted: usize,
    /// Whether a batch that is not acknowledged got no answer, and so may still arrive.
    pub(super) has_strays: bool,
    /// Whether the partition is part of the open transaction.
    pub(super) is_in_transaction: bool,
}

impl Queue {
    /// Records that find the queue empty wait for others until `linger_until`. Without it, they end that wait.
    pub(super) fn push(&mut self, part: Part, linger_until: Option<Instant>) {
        if self.is_empty() || linger_until.is_none() && self.pause.is_zero() {
            self.not_before = linger_until;
        }
        self.waiting.push_back(part);
    }

    pub(super) fn is_empty(&self) -> bool {
        self.waiting.is_empty() && self.batches.is_empty()
    }

    pub(super) fn oldest(&self) -> Option<&RecordBatch> {
        self.batches.front().map(|(batch, _)| batch)
    }

    /// How many batches are sent and not yet acknowledged.
    pub(super) fn sent(&self) -> usize {
        self.batches.iter().take_while(|(_, stage)| *stage != Stage::Unsent).count()
    }

    /// The batch that may go to `leader` now. A new one has at most `max_bytes`, or else one record, and
    /// `encoded` says what a record of some size counts for.
    pub(super) fn next(
        &mut self,
        now: Instant,
        leader: &Address,
        max_bytes: usize,
        encoded: impl Fn(usize) -> usize,
    ) -> Option<&RecordBatch> {
        let sent = self.sent();
        let may_follow = sent < MAX_IN_FLIGHT
            && self.trusted_until > Some(now)
            && self.broker.as_ref() == Some(leader)
            && !self.batches.iter().any(|(_, stage)| matches!(stage, Stage::Answered(_)));
        if sent > 0 && !may_follow {
            return None;
        }
        if sent == self.batches.len() && !self.waiting.is_empty() {
            self.cut(max_bytes, encoded);
        }
        self.batches.get(sent).map(|(batch, _)| batch)
    }

    fn cut(&mut self, max_bytes: usize, encoded: impl Fn(usize) -> usize) {
        let (mut parts, mut records, mut bytes) = (Vec::new(), 0, 0);
        while let Some(mut part) = self.waiting.pop_front() {
            let mut count = 0;
            for size in part.chunk.batch.sizes().map(&encoded) {
                if bytes + size > max_bytes && records + count > 0 {
                    break;
                }
                (count, bytes) = (count + 1, bytes + size);
            }
            if count == 0 {
                self.waiting.push_front(part);
                break;
            }
            if let Some(chunk) = part.chunk.split_off(count) {
                self.waiting.push_front(Part { chunk, ..part });
            }
            records += count;
            parts.push(part);
        }
        let sequence = self.next_sequence;
        // Sequence numbers go on from the largest 32-bit integer to zero.
        self.next_sequence = sequence.wrapping_add(records.try_into().unwrap_or(0)) & i32::MAX;
        let batch = RecordBatch { sequence, parts: parts.into(), records, bytes };
        self.batches.push_back((batch, Stage::Unsent));
    }

    /// Notes that the batch from [`next`](Self::next) has gone to `leader`.
    pub(super) fn mark_sent(&mut self, leader: &Address) {
        let sent = self.sent();
        assert!(sent < MAX_IN_FLIGHT, "more batches are in flight than Kafka remembers");
        self.batches[sent].1 = Stage::InFlight;
        if self.broker.as_ref() != Some(leader) {
            self.broker = Some(leader.clone());
        }
    }

    pub(super) fn answer(&mut self, sequence: i32, answer: Answer) {
        let mut in_flight = self.batches.iter_mut().filter(|(_, stage)| *stage == Stage::InFlight);
        if let Some((_, stage)) = in_flight.find(|(batch, _)| batch.sequence == sequence) {
            *stage = Stage::Answered(answer);
        }
    }

    /// Removes the oldest batch if it is written, and returns it with its offset.
    pub(super) fn take_written(&mut self, now: Instant) -> Option<(RecordBatch, u64)> {
        let Stage::Answered(Answer::Written { offset, is_throttled }) = self.batches.front()?.1
        else {
            return None;
        };
        // Kafka delays each request of a throttled client, so one large batch is better than five small.
        self.trusted_until = (!is_throttled).then_some(now + TRUST);
        (self.pause, self.doubted) = (Duration::ZERO, self.doubted.saturating_sub(1));
        self.has_strays &= self.doubted > 0;
        self.batches.pop_front().map(|(batch, _)| (batch, offset))
    }

    /// Once no batch is in flight behind an oldest one that has failed, makes them all unsent, and
    /// returns the answer for the oldest.
    pub(super) fn take_setback(&mut self) -> Option<Answer> {
        if self.batches.iter().any(|(_, stage)| *stage == Stage::InFlight) {
            return None;
        }
        let mut oldest = None;
        for (count, (_, stage)) in (1..).zip(&mut self.batches) {
            if let Stage::Answered(answer) = std::mem::replace(stage, Stage::Unsent) {
                if !answer.proves_unwritten() {
                    self.doubted = self.doubted.max(count);
                }
                self.has_strays |= answer == Answer::Lost;
                self.trusted_until = None;
                oldest.get_or_insert(answer);
            }
        }
        oldest
    }

    /// Has the next batch travel alone.
    pub(super) fn distrust(&mut self) {
        self.trusted_until = None;
    }

    pub(super) fn back_off(&mut self, now: Instant) {
        self.pause = (self.pause * 2).clamp(FIRST_PAUSE, MAX_PAUSE);
        self.not_before = Some(now + self.pause);
    }

    /// Undoes the batches, so that smaller ones can be cut.
    pub(super) fn uncut(&mut self) {
        assert!(self.doubted == 0, "a batch that may be written is given other bounds");
        while let Some((batch, _)) = self.batches.pop_back() {
            self.next_sequence = batch.sequence;
            batch.parts.iter().rev().for_each(|part| self.waiting.push_front(part.clone()));
        }
    }

    /// Gives up every record, in order.
    pub(super) fn drain(&mut self) -> Vec<Part> {
        self.has_strays |= self.sent() > 0;
        let batched = self.batches.drain(..).flat_map(|(batch, _)| batch.parts.to_vec());
        batched.chain(self.waiting.drain(..)).collect()
    }

    /// Begins a new epoch, whose sequence numbers start at zero. Returns whether there is anything left
    /// to remember about the partition.
    pub(super) fn restart(&mut self, now: Instant) -> bool {
        self.next_sequence = 0;
        self.trusted_until > Some(now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::batch::tests::batch;
    use crate::core::window::Chunk;

    #[test]
    fn sequence_numbers_wrap_to_zero() {
        let mut queue = Queue { next_sequence: i32::MAX - 1, ..Queue::default() };
        let chunk = Chunk { partition: 0, sequence: 0, batch: batch(0, &[b"a", b"b", b"c", b"d"]) };
        queue.push(Part { ticket: 0, chunk, timestamp_ms: 0 }, None);
        queue.cut(3, |bytes| bytes);
        queue.cut(3, |bytes| bytes);
        assert!(queue.batches.iter().map(|(it, _)| it.sequence).eq([i32::MAX - 1, 1]));
    }
}
