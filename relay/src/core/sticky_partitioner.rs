//! Which Kafka partition gets records that have no key and are not mirrored.
//!
//! The rule is that of Kafka's default partitioners: stay with one partition that has a leader, so
//! that small sends share a request, and then draw another. It is applied to a whole chunk, because
//! librdkafka's own reads the clock and takes locks for every record.

use std::time::Duration;

const STAY: Duration = Duration::from_millis(10);
const STAY_BYTES: usize = 64 << 10;

#[derive(Debug)]
pub struct StickyPartitioner {
    rng: fastrand::Rng,
    turn: usize,
    since: Duration,
    bytes: usize,
}

impl StickyPartitioner {
    pub fn new(seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        Self { turn: rng.u16(..).into(), rng, since: Duration::ZERO, bytes: 0 }
    }

    /// One of `partitions`, for a chunk of `bytes` that is sent at time `now`.
    pub fn pick(&mut self, partitions: &[i32], bytes: usize, now: Duration) -> Option<i32> {
        let count = Some(partitions.len()).filter(|&count| count > 0)?;
        if self.bytes >= STAY_BYTES || now >= self.since + STAY {
            // After a full request the partition must change, so that two requests travel at once.
            // After a small request any partition will do. Strict turns would send a periodic burst to
            // the same partitions every time.
            let least = usize::from(self.bytes >= STAY_BYTES && count > 1);
            self.turn = (self.turn + self.rng.usize(least..count)) % count;
            (self.since, self.bytes) = (now, 0);
        }
        self.bytes += bytes;
        Some(partitions[self.turn % count])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn picks<const N: usize>(seed: u64, sends: [(usize, u64); N]) -> [i32; N] {
        let mut partitioner = StickyPartitioner::new(seed);
        sends.map(|(bytes, ms)| {
            partitioner.pick(&[0, 2, 5], bytes, Duration::from_millis(ms)).unwrap()
        })
    }

    #[test]
    fn it_stays_for_ten_milliseconds_or_64_kib() {
        for seed in 0..20 {
            let to = picks(seed, [(1, 0), (65_534, 9), (1, 9), (1, 9), (1, 18)]);
            let moves: Vec<_> = to.windows(2).map(|pair| pair[0] != pair[1]).collect();
            assert_eq!(moves, [false, false, true, false], "{seed}");
        }
        assert!((0..20).map(|seed| picks(seed, [(1, 0), (1, 10)])).any(|[a, b]| a != b));
        assert_eq!(StickyPartitioner::new(0).pick(&[], 1, Duration::ZERO), None);
    }

    #[test]
    fn bursts_that_each_begin_with_one_record_fill_all_partitions_alike() {
        for partitions in [&[0][..], &[0, 1], &[0, 1, 2, 3]] {
            let (mut partitioner, mut bursts) =
                (StickyPartitioner::new(1), vec![0; partitions.len()]);
            for second in 0..400 {
                partitioner.pick(partitions, 1, Duration::from_secs(2 * second));
                let pick =
                    partitioner.pick(partitions, 1 << 20, Duration::from_secs(2 * second + 1));
                bursts[usize::try_from(pick.unwrap()).unwrap()] += 1;
            }
            assert!(bursts.iter().all(|&count| count > 300 / partitions.len()), "{bursts:?}");
        }
    }
}
