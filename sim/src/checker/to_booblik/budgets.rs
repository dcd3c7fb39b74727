//! What each fault may repeat: a window of the records that were about to be committed when it struck, once each.
//!
//! So a fault excuses no record that was committed before it, none that was read long after it, and
//! nothing with what another fault has left unused.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::{Checker, Place};

#[derive(Default)]
pub(super) struct Budget {
    /// A partition that is not named here had no offset yet.
    committed: BTreeMap<u32, u64>,
    /// How many records the fault may repeat.
    size: usize,
    used: BTreeSet<Place>,
}

impl Budget {
    /// For a topic that is made again while the fault lasts.
    pub(super) fn start_over(&mut self) {
        (self.committed, self.used) = Default::default();
    }
}

impl Checker {
    pub(super) fn allow_window(&mut self) {
        let committed = self.partitions.iter().filter_map(|(&at, it)| {
            Some((at, it.committed.filter(|_| it.beyond != it.committed)?))
        });
        let size = usize::from(self.setup.window_records);
        self.budgets.push(Budget { committed: committed.collect(), size, used: BTreeSet::new() });
    }

    pub(super) fn allow_everything(&mut self) {
        self.budgets.push(Budget { size: usize::MAX, ..Budget::default() });
    }

    /// Charges a repeat to the earliest of the first `known` budgets that covers it.
    pub(super) fn charge(&mut self, place @ (partition, offset): Place, known: usize) -> bool {
        let owed_in = |offsets: Range<u64>| {
            self.partitions[&partition]
                .records
                .range(offsets)
                .filter(|(_, it)| !it.is_excused)
                .count()
        };
        // A budget reaches two windows past the committed offset, because a commit that is on its
        // way frees one window, and a fault that lasts can catch the next.
        let covers = |it: &&mut Budget| {
            let from = it.committed.get(&partition).copied().unwrap_or(0);
            from <= offset
                && it.used.len() < it.size
                && !it.used.contains(&place)
                && owed_in(from..offset) < it.size.saturating_mul(2)
        };
        self.budgets[..known]
            .iter_mut()
            .find(covers)
            .is_some_and(|budget| budget.used.insert(place))
    }
}
