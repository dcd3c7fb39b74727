//! The two limits that all of a route's partitions share: its memory and its rate.

use std::cell::Cell;
use std::ops::Range;
use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::Instant;

use super::Content;
use crate::core::Batch;
use crate::core::rate::{BURST, Rate};

/// Each entry of a window is charged this much beside its records, so that many tiny entries cannot
/// outgrow the budget.
const ENTRY_BYTES: usize = 512;

/// A part of the memory budget, which is given back when this is dropped.
pub(crate) type MemoryPermit = Option<OwnedSemaphorePermit>;

pub(crate) struct MemoryBudget {
    free: Arc<Semaphore>,
    total_bytes: u32,
}

impl MemoryBudget {
    pub(crate) fn new(total_bytes: u32) -> Self {
        Self { free: Arc::new(Semaphore::new(total_bytes as usize)), total_bytes }
    }

    /// Waits, first come first served, until there is room for `bytes` of records.
    pub(crate) async fn acquire(&self, bytes: usize) -> MemoryPermit {
        let bytes = u32::try_from(bytes + ENTRY_BYTES).unwrap_or(u32::MAX).min(self.total_bytes);
        // This fails only on a closed semaphore, and nothing closes it.
        self.free.clone().acquire_many_owned(bytes).await.ok()
    }

    pub(crate) fn is_over_half_used(&self) -> bool {
        self.free.available_permits() < self.total_bytes as usize / 2
    }
}

pub(crate) struct RateLimiter<'a> {
    rate: Rate,
    content: Content<'a>,
    /// When the limit allows the next batch.
    pub(crate) ready_at: Cell<Instant>,
}

impl<'a> RateLimiter<'a> {
    pub(crate) fn new(rate: Rate, content: Content<'a>) -> Self {
        Self { rate, content, ready_at: Cell::new(Instant::now()) }
    }

    /// Counts a batch against the limit, and returns the stretch of time that it uses up.
    pub(crate) fn charge(&self, batch: &Batch) -> Range<Instant> {
        let now = Instant::now();
        let bytes = self.rate.bytes.map_or(0, |_| self.content.booblik_bytes(batch));
        let start = self.ready_at.get().max(now.checked_sub(BURST).unwrap_or(now));
        self.ready_at.set(start + self.rate.time(batch.count(), bytes));
        start..self.ready_at.get()
    }
}
