//! Keeps `--on-bad-record skip` from draining a topic, when a wrong setting makes every record bad.

use std::collections::BTreeMap;

use super::Content;
use crate::core::Cause;
use crate::core::window::{Chunk, Window};

/// How many records in a row may be skipped for a flaw that a wrong setting can give them all, while
/// no record without that flaw is in sight.
const MAX_IN_A_ROW: u64 = 1000;
/// The limit is this low while no record has arrived yet, if the waiting records can be seen to share the flaw.
const MAX_AT_FIRST: u64 = 10;

#[derive(Default)]
pub(crate) struct SkipGuard {
    /// How many records each partition has skipped since one arrived, and the offset after them.
    in_a_row: BTreeMap<u32, (u64, u64)>,
    has_delivered: bool,
}

impl SkipGuard {
    pub(crate) fn delivered(&mut self, partition: u32) {
        self.has_delivered = true;
        self.in_a_row.remove(&partition);
    }

    /// Whether these bad records may be skipped. If so, they are counted.
    pub(crate) fn allows<P>(
        &mut self,
        records: &Chunk,
        cause: Cause,
        window: &Window<P>,
        content: Content,
    ) -> bool {
        if !cause.can_hit_all() {
            return true;
        }
        let mut waiting = 0;
        for (partition, batch) in window.unsettled() {
            for (_, record) in batch.records() {
                match content.shares_flaw(cause, record) {
                    Some(false) => return true,
                    Some(true) => waiting += u64::from(partition == records.partition),
                    None => break,
                }
            }
        }
        let most = if waiting > 0 && !self.has_delivered { MAX_AT_FIRST } else { MAX_IN_A_ROW };
        let (skipped, end) = self.in_a_row.entry(records.partition).or_default();
        // After a transaction has failed, the next one meets the same records again.
        if records.batch.first() < *end {
            return true;
        }
        let is_allowed = *skipped + waiting.max(records.batch.count()) <= most;
        if is_allowed {
            (*skipped, *end) = (*skipped + records.batch.count(), records.batch.end().next);
        }
        is_allowed
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::Position;
    use crate::core::batch::tests::batch;
    use crate::core::rate::Rate;
    use std::ops::Range;

    const TOO_LARGE: Cause = Cause::TooLarge { bytes: 1 };

    /// Asks to skip `offsets`, while `waiting` records without a key are in the window.
    fn allows(guard: &mut SkipGuard, cause: Cause, offsets: Range<u64>, waiting: u64) -> bool {
        let records = |offsets: Range<u64>| {
            batch(offsets.start, &offsets.map(|_| &b"x"[..]).collect::<Vec<_>>())
        };
        let mut window = Window::new(100, Rate::default());
        window.open(0, Position::bare(offsets.start));
        window.push(0, records(offsets.start..offsets.start + waiting), ());
        let chunk = Chunk { partition: 0, sequence: 0, batch: records(offsets) };
        guard.allows(&chunk, cause, &window, Content::Values)
    }

    #[test]
    fn a_thousand_in_a_row_are_skipped_and_a_delivery_starts_the_count_again() {
        let guard = &mut SkipGuard::default();
        assert!(allows(guard, TOO_LARGE, 0..400, 1) && allows(guard, TOO_LARGE, 400..1000, 1));
        assert!(!allows(guard, TOO_LARGE, 1000..1001, 1));
        assert!(allows(guard, TOO_LARGE, 990..1000, 1), "these are counted already");
        guard.delivered(0);
        assert!(allows(guard, TOO_LARGE, 1002..1003, 1));
    }

    #[test]
    fn before_any_delivery_ten_waiting_records_may_share_the_flaw() {
        assert!(allows(&mut SkipGuard::default(), Cause::NoKey, 0..1, 10));
        let guard = &mut SkipGuard::default();
        assert!(!allows(guard, Cause::NoKey, 0..1, 11));
        guard.delivered(1);
        assert!(allows(guard, Cause::NoKey, 0..1, 11));
    }
}
