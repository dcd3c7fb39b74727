//! Follows one partition of Kafka from reply to reply, and tells damage from compaction.
//!
//! A batch's offset and length are outside its checksum. A broker that meets a wrong one serves
//! nothing, or a later batch, and that looks like a hole that compaction has left. So each reply must
//! begin with the batch that the last one cut off, and a batch after a hole counts only once a second
//! batch or a second read confirms its offset.

use bytes::Buf;

use super::record_batch::{Batches, RecordBatch, claimed_offsets};

pub enum Step {
    /// Its records before [`LogCursor::next`] have been seen already.
    Batch(RecordBatch),
    /// The reply is used up.
    End,
    /// The offsets from [`LogCursor::next`] on cannot be read. They end here, if that is known.
    Damaged(Option<u64>),
}

#[derive(Default)]
pub struct LogCursor {
    /// The first offset that has not been seen.
    pub next: u64,
    /// The offset to fetch. It lies before `next` when the cursor wants to see the last good batch
    /// together with its successor, and beyond `next` when it wants a batch confirmed.
    asked: u64,
    /// The last batch that was passed: its leader's epoch and its size.
    last: Option<(i32, usize)>,
    /// How the next reply has to begin.
    expected: Vec<u8>,
    /// The size of the batch that is asked for again, if any. The next reply needs room beyond it.
    pub known_bytes: usize,
}

impl LogCursor {
    pub fn new(from: u64) -> Self {
        Self { next: from, asked: from, ..Self::default() }
    }

    /// The offset to fetch, and the epoch of the record before it or -1.
    pub fn wanted(&self) -> (u64, i32) {
        (self.asked, self.last.filter(|_| self.asked == self.next).map_or(-1, |it| it.0))
    }

    /// The broker has served nothing, although its log goes on. That means damage if an earlier reply
    /// has shown a part of the batch.
    pub fn passed_over(&mut self) -> Option<Step> {
        let end = claimed_offsets(&self.expected).map(|it| it.end);
        (!self.expected.is_empty()).then(|| self.damaged(end))
    }

    pub fn step(&mut self, reply: &mut Batches) -> Step {
        let upcoming = reply.upcoming().to_vec();
        if upcoming.is_empty() {
            return Step::End;
        }
        let expected = std::mem::take(&mut self.expected);
        if !upcoming.iter().zip(&expected).all(|(is, should)| is == should) {
            let served = claimed_offsets(&upcoming).filter(|_| self.asked == self.next);
            return self.damaged(served.map(|it| it.start));
        }
        let batch = match reply.next() {
            Some(Ok(batch)) => batch,
            Some(Err(loss)) => return self.damaged(Some(loss.offsets.end)),
            None => {
                self.expected = upcoming;
                return Step::End;
            }
        };
        let (offsets, following) = (&batch.head.offsets, reply.upcoming().try_get_u64().ok());
        if offsets.start > self.next.max(self.asked) && following.is_none() {
            (self.asked, self.expected, self.known_bytes) =
                (offsets.end - 1, upcoming, batch.size());
            return Step::End;
        }
        if offsets.start > self.next && following.is_some_and(|it| it < offsets.end) {
            return self.damaged(following);
        }
        if self.last.is_some() && offsets.start < self.next && self.next < offsets.end {
            return self.damaged(following);
        }
        Step::Batch(batch)
    }

    /// Moves past a batch whose records have been seen.
    pub fn pass(&mut self, batch: &RecordBatch) {
        self.next = self.next.max(batch.head.offsets.end);
        (self.asked, self.known_bytes) = (self.next, 0);
        self.last = Some((batch.leader_epoch, batch.size()));
    }

    fn damaged(&mut self, end: Option<u64>) -> Step {
        self.asked = self.next - u64::from(self.last.is_some());
        self.known_bytes = self.last.map_or(0, |it| it.1);
        self.expected.clear();
        Step::Damaged(end)
    }
}
