//! How many bytes may be on their way to Kafka, so that a slow or throttled one answers them soon.
//!
//! A Kafka quota lets about ten seconds' worth of data through at once, and then delays every request.
//! So the limit starts small, and grows by only a part of the bytes that are answered quickly. That
//! bounds the data in flight when the throttling begins. A late answer lowers the limit in proportion
//! to the delay.

use std::time::Duration;

const FLOOR_BYTES: usize = 4 << 10;
/// An answer is late if it takes this much longer than sending less would explain.
const LATE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug)]
pub struct SendLimit {
    bytes: usize,
    /// The latency that Kafka has however little is sent.
    base: Duration,
    /// The limit grows by one byte for this many that are answered in time.
    growth: usize,
}

impl SendLimit {
    /// The limit for at-least-once delivery. It grows slowly, because a shutdown waits for several
    /// requests, and Kafka delays each of them by the whole excess over the quota.
    pub const REQUESTS: Self = Self { bytes: FLOOR_BYTES, base: Duration::ZERO, growth: 20 };
    /// The limit for transactions. It may grow faster, because a transaction that a shutdown cuts short
    /// repeats nothing.
    pub const TRANSACTIONS: Self = Self { growth: 3, ..Self::REQUESTS };
    pub const NONE: Self = Self { bytes: usize::MAX, ..Self::REQUESTS };

    /// For one of several routes. Each learns its limit only from its own records, so with many of them it grows
    /// faster, up to the pace of transactions. Otherwise their backlogs would all pass in small requests.
    pub fn among(self, routes: u32) -> Self {
        let growth = (10 * self.growth / routes.max(1) as usize)
            .clamp(Self::TRANSACTIONS.growth, self.growth);
        Self { growth, ..self }
    }

    pub fn bytes(self) -> usize {
        self.bytes
    }

    /// Adapts the limit to the answer for `bytes`. `load` bytes were in flight once those were sent.
    /// Returns whether the answer was late.
    pub fn answered(&mut self, bytes: usize, load: usize, took: Duration) -> bool {
        if self.bytes == Self::NONE.bytes {
            return false;
        }
        let allowed = LATE + self.base * 3 / 2;
        let is_late = took > allowed;
        self.base = if self.bytes == FLOOR_BYTES { took } else { self.base.min(took) };
        if is_late {
            let share = load as u128 * allowed.as_micros() / took.as_micros();
            self.bytes = share.try_into().unwrap_or(usize::MAX).clamp(FLOOR_BYTES, self.bytes);
        } else if load >= self.bytes / 2 {
            self.bytes += bytes / self.growth;
        }
        is_late
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settled(took: impl Fn(usize) -> u64) -> usize {
        let mut limit = SendLimit::TRANSACTIONS;
        for _ in 0..100 {
            let bytes = limit.bytes().min(1 << 24);
            limit.answered(bytes, bytes, Duration::from_millis(took(bytes)));
        }
        limit.bytes()
    }

    #[test]
    fn it_follows_a_slow_rate_and_not_a_long_latency() {
        assert!((150_000..300_000).contains(&settled(|bytes| bytes as u64 / 200)));
        assert!(settled(|_| 1) > 1 << 24 && settled(|_| 3000) > 1 << 24);
    }

    #[test]
    fn a_late_answer_leaves_what_would_have_taken_a_second() {
        for (ms, is_late, bytes) in [(1000, false, 100_000), (4000, true, 10_000)] {
            let mut limit = SendLimit { bytes: 100_000, ..SendLimit::REQUESTS };
            assert_eq!(limit.answered(0, 40_000, Duration::from_millis(ms)), is_late);
            assert_eq!(limit.bytes(), bytes);
        }
    }
}
