//! Which Kafka partition gets records that have no key and are not mirrored.
//!
//! The rule is that of Kafka's default partitioners: stay with one partition that has a leader, so
//! that small sends share a request, and then move on. It is applied to a whole chunk, because
//! librdkafka's own reads the clock and takes locks for every record.

use std::time::Duration;

const STAY: Duration = Duration::from_millis(10);
const STAY_BYTES: usize = 64 << 10;

#[derive(Debug)]
pub struct Spread {
    turn: usize,
    since: Duration,
    bytes: usize,
}

impl Spread {
    /// `turn` should be random, or short runs would all fill the same partition.
    pub fn new(turn: u16) -> Self {
        Self { turn: turn.into(), since: Duration::ZERO, bytes: 0 }
    }

    /// One of `partitions`, for a chunk of `bytes` that is sent at time `now`.
    pub fn pick(&mut self, partitions: &[i32], bytes: usize, now: Duration) -> Option<i32> {
        if self.bytes >= STAY_BYTES || now >= self.since + STAY {
            *self = Self { turn: self.turn.wrapping_add(1), since: now, bytes: 0 };
        }
        self.bytes += bytes;
        partitions.get(self.turn.checked_rem(partitions.len())?).copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_moves_on_after_ten_milliseconds_or_64_kib() {
        let mut spread = Spread::new(3);
        let sends =
            [(1, 0), (1, 9), (1, 10), (65_534, 11), (1, 19), (65_536, 19), (1, 19), (1, 28)];
        let picks =
            sends.map(|(bytes, ms)| spread.pick(&[0, 2, 5], bytes, Duration::from_millis(ms)));
        assert_eq!(picks, [0, 0, 2, 2, 2, 5, 0, 0].map(Some));
        assert_eq!(spread.pick(&[], 1, Duration::ZERO), None);
    }
}
