//! How long to wait before trying again: doubling, capped and jittered, without a last attempt.

use std::time::Duration;

const FIRST_MILLIS: u64 = 100;
const CAP_MILLIS: u64 = 5_000;

#[derive(Debug)]
pub struct Backoff {
    ceiling_millis: u64,
    rng: fastrand::Rng,
}

impl Backoff {
    pub fn new(seed: u64) -> Self {
        Self { ceiling_millis: FIRST_MILLIS, rng: fastrand::Rng::with_seed(seed) }
    }

    /// The next wait. Jitter keeps the partitions of one relay from reconnecting in step.
    pub fn delay(&mut self) -> Duration {
        let ceiling = self.ceiling_millis;
        self.ceiling_millis = (ceiling * 2).min(CAP_MILLIS);
        Duration::from_millis(self.rng.u64(ceiling / 2..=ceiling))
    }

    pub fn reset(&mut self) {
        self.ceiling_millis = FIRST_MILLIS;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_double_up_to_the_cap_and_start_over_after_a_reset() {
        for seed in 0..50 {
            let mut backoff = Backoff::new(seed);
            for ceiling in [100, 200, 400, 800, 1600, 3200, 5000, 5000] {
                assert!((ceiling / 2..=ceiling).contains(&backoff.delay().as_millis()));
            }
            backoff.reset();
            assert!(backoff.delay().as_millis() <= 100);
        }
    }

    #[test]
    fn seeds_spread_the_delays() {
        let delays: std::collections::BTreeSet<_> =
            (0..50).map(|seed| Backoff::new(seed).delay()).collect();
        assert!(delays.len() > 10);
    }
}
