//! A limit on how fast records are sent.

use std::time::Duration;

use super::Batch;

/// A chunk holds at most what the rate allows in this time. After a pause, the sender catches up by no
/// more than that.
pub const BURST: Duration = Duration::from_millis(50);
const BURSTS_A_SECOND: u64 = 20;

/// The most records and bytes to send in a second. `None` means no limit.
#[derive(Clone, Copy, Debug, Default)]
pub struct Rate {
    pub records: Option<u64>,
    pub bytes: Option<u64>,
}

impl Rate {
    /// How many of a batch's records may go at once.
    pub fn burst(self, batch: &Batch) -> u64 {
        let by_records = self.records.map(|records| records / BURSTS_A_SECOND);
        let by_bytes = self.bytes.map(|bytes| batch.fitting(bytes / BURSTS_A_SECOND));
        by_records.into_iter().chain(by_bytes).min().unwrap_or(u64::MAX).max(1)
    }

    /// How long the sender has to wait after sending this many records and bytes.
    pub fn time(self, records: u64, bytes: u64) -> Duration {
        let time = |amount: u64, rate: Option<u64>| {
            amount.saturating_mul(1_000_000_000).checked_div(rate?)
        };
        Duration::from_nanos(time(records, self.records).max(time(bytes, self.bytes)).unwrap_or(0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::batch::tests::batch;

    #[test]
    fn the_stricter_limit_decides_and_one_record_always_goes() {
        let batch = batch(0, &[&[0; 10][..]; 100]);
        for (records, bytes, burst, ms) in [
            (None, None, u64::MAX, 0),
            (Some(200), None, 10, 500),
            (Some(200), Some(1000), 5, 1000),
            (Some(1), Some(1 << 30), 1, 100_000),
            (None, Some(5), 1, 200_000),
        ] {
            let rate = Rate { records, bytes };
            assert_eq!(
                (rate.burst(&batch), rate.time(100, 1000).as_millis()),
                (burst, ms),
                "{rate:?}"
            );
        }
    }
}
