//! What the operator's policies do about a gap, a rewind and a bad record, in either direction.

use super::settings::{OnBadRecord, OnGap, OnRewind};
use super::shared::Shared;
use crate::decide::batch::{Fingerprint, Position};
use crate::decide::codec::Bounds;
use crate::decide::event::{Cause, Event, Halt, Loss, Rewind};
use crate::decide::letter::Letter;
use crate::decide::route::Direction;
use crate::decide::window::Chunk;

/// How many records in a row `skip` passes over for a flaw that a wrong setting can give them all,
/// while no record without that flaw is in sight.
const MAX_SKIPPED_IN_A_ROW: u64 = 1000;
/// The same before any record has arrived, if the waiting records can be seen to share the flaw.
const MAX_SKIPPED_AT_FIRST: u64 = 10;

/// For whoever reads the source. Each returns where to go on, or `None` if the partition has stopped.
impl Shared<'_> {
    /// Passes over offsets that have no record to read, if the policy allows it. Of a damaged log no
    /// copy can be kept, so `dead-letter` does not allow it.
    pub(super) async fn lose(&self, partition: u32, loss: Loss) -> Option<Position> {
        let may_pass = match loss.cause {
            Cause::Unreadable => self.settings.on_bad_record == OnBadRecord::Skip,
            cause => cause.is_gap() && self.settings.on_gap == OnGap::Skip,
        };
        if !may_pass {
            return self.stop_reading(partition, Halt::Loss(loss));
        }
        // booblik still shows something before the end of damage, which must not pass for a rewind.
        let is_shown =
            loss.cause == Cause::Unreadable && self.settings.direction == Direction::BooblikToKafka;
        let before = if is_shown { Fingerprint::Unknown } else { Fingerprint::Absent };
        let end = Position { next: loss.offsets.end, before };
        self.jump(partition, end, Some(Event::Skipped { partition, loss })).await
    }

    /// Passes over a bad record that cannot go into the window, if the policy allows it.
    pub(super) async fn reject(&self, letter: Letter) -> Option<Position> {
        let (partition, end) = (letter.partition, letter.batch.end());
        if self.settings.on_bad_record == OnBadRecord::Halt {
            return self.stop_reading(partition, Halt::Loss(letter.loss()));
        }
        self.pass(partition, end, letter.batch.bytes(), || self.account_for(letter)).await
    }

    /// The saver stores the letters that wait here before it saves a position.
    fn account_for(&self, letter: Letter) {
        if self.settings.on_bad_record == OnBadRecord::DeadLetter {
            self.letters.borrow_mut().push(letter);
        } else {
            self.emit(Event::Skipped { partition: letter.partition, loss: letter.loss() });
        }
    }

    /// Nothing shows where two logs part, so only the start is sure to lose nothing.
    pub(super) async fn rewind(
        &self,
        partition: u32,
        position: u64,
        log: Bounds,
    ) -> Option<Position> {
        let is_kafkas = self.settings.direction == Direction::KafkaToBooblik;
        let rewind = Rewind { position, log: log.start..log.end, is_kafkas };
        // A replay never goes forward: what retention took beyond the position is a gap.
        let start = Position::bare(log.start.min(position));
        match self.settings.on_rewind {
            OnRewind::Halt => self.stop_reading(partition, Halt::Rewind(rewind)),
            OnRewind::Replay => {
                self.jump(partition, start, Some(Event::Replaying { partition, rewind })).await
            }
        }
    }

    pub(super) async fn jump(
        &self,
        partition: u32,
        end: Position,
        reason: Option<Event>,
    ) -> Option<Position> {
        self.pass(partition, end, 0, || reason.into_iter().for_each(|it| self.emit(it))).await
    }

    async fn pass(
        &self,
        partition: u32,
        end: Position,
        bytes: usize,
        account: impl FnOnce(),
    ) -> Option<Position> {
        let hold = self.hold(bytes).await;
        if !self.window().is_open(partition) {
            return None;
        }
        account();
        self.change(|window| window.jump(partition, end, hold));
        Some(end)
    }

    /// Once the sender has halted the partition, what lies beyond that is not reported.
    fn stop_reading(&self, partition: u32, halt: Halt) -> Option<Position> {
        if self.window().is_open(partition) {
            self.halt(partition, halt);
        }
        None
    }
}

/// For the sender.
impl Shared<'_> {
    /// The parts of a chunk that may be sent. The others have met the bad-record policy.
    pub(super) fn screen(&self, chunk: Chunk) -> Vec<Chunk> {
        let mut good = Vec::new();
        for (run, flaw) in self.settings.content().screen(chunk) {
            match flaw {
                None => good.push(run),
                Some(cause) if self.refuse(&run, cause) => {}
                Some(_) => break,
            }
        }
        good
    }

    /// Returns whether the partition goes on past these bad records.
    pub(super) fn refuse(&self, records: &Chunk, cause: Cause) -> bool {
        let letter = Letter { partition: records.partition, batch: records.batch.clone(), cause };
        let halt = match self.settings.on_bad_record {
            OnBadRecord::Halt => Halt::Loss(letter.loss()),
            OnBadRecord::Skip if self.would_drain(records, cause) => {
                Halt::AllRefused(letter.loss())
            }
            OnBadRecord::Skip | OnBadRecord::DeadLetter => {
                self.account_for(letter);
                self.change(|window| window.skip(records));
                return true;
            }
        };
        if self.change(|window| window.halt(records)) {
            self.halt(records.partition, halt);
        }
        false
    }

    /// Whether these records look like the first of a whole topic that a wrong setting makes bad.
    /// If not, they count as skipped.
    fn would_drain(&self, records: &Chunk, cause: Cause) -> bool {
        if !cause.can_hit_all() {
            return false;
        }
        let (window, content) = (self.window(), self.settings.content());
        let mut waiting = 0;
        for (partition, batch) in window.unsettled() {
            for (_, record) in batch.records() {
                match content.shares_flaw(cause, record) {
                    Some(false) => return false,
                    Some(true) => waiting += u64::from(partition == records.partition),
                    None => break,
                }
            }
        }
        let is_unproven = waiting > 0 && !self.common.has_delivered.get();
        let most = if is_unproven { MAX_SKIPPED_AT_FIRST } else { MAX_SKIPPED_IN_A_ROW };
        let mut skipped = self.common.skipped_in_a_row.borrow_mut();
        let (skipped, end) = skipped.entry(records.partition).or_default();
        // A transaction that has failed meets the same records again.
        if records.batch.first() < *end {
            return false;
        }
        let would_drain = *skipped + waiting.max(records.batch.count()) > most;
        if !would_drain {
            (*skipped, *end) = (*skipped + records.batch.count(), records.batch.end().next);
        }
        would_drain
    }
}
