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
