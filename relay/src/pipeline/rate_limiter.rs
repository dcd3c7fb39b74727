//! The limit on a route's rate, which all its partitions share.

use std::cell::Cell;
use std::ops::Range;

use tokio::time::Instant;

use super::Content;
use crate::core::Batch;
use crate::core::rate::{BURST, Rate};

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
