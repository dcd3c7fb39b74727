//! Notices a transaction that stays open, in the destination or in the state topic.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

use crate::core::{Error, Result};
use crate::ports::OpenTransaction;

/// Longer than a transaction of the relay, and than the takeover from a replica that has died.
const HANGING: Duration = Duration::from_secs(30);

/// When each transaction that is open now was first seen.
#[derive(Default)]
pub(super) struct OpenSince(BTreeMap<OpenTransaction, Instant>);

impl OpenSince {
    /// Takes the transactions that are open now, and fails if any has been open for too long.
    pub(super) fn check(&mut self, open: Vec<OpenTransaction>, reads_back: bool) -> Result<()> {
        let since = |it| (self.0.get(&it).copied().unwrap_or_else(Instant::now), it);
        self.0 = open.into_iter().map(since).map(|(at, it)| (it, at)).collect();
        let mut hanging = self.0.iter().filter(|(_, since)| since.elapsed() >= HANGING);
        let Some((OpenTransaction { topic, partition, offset }, _)) = hanging.next() else {
            return Ok(());
        };
        let remedy = if reads_back {
            format!(
                "if `kafka-transactions.sh find-hanging` lists it and it is this relay's, run `kafka-transactions.sh --bootstrap-server ... abort --topic {topic} --partition {partition} --start-offset {offset}`; the relay sends again whatever it has not seen committed"
            )
        } else {
            "if it is this relay's, the next commit in that partition ends it; do not abort it, which could lose records, since the login lacks Read on KAFKA_TOPIC".to_owned()
        };
        let count = 1 + hanging.count();
        let cause = format!(
            "partition {partition} of {topic} has had a transaction open at offset {offset} for over 30 s, which holds up its consumers ({count} such partitions in all)"
        );
        Err(Error::retry(cause).remedy(remedy))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_transactions_that_have_stayed_open_for_30_seconds_are_reported_and_counted() {
        let open = |partition| OpenTransaction { topic: "t".into(), partition, offset: 7 };
        let long_ago = Instant::now() - HANGING;
        let mut since = OpenSince([1, 2, 3].map(|at| (open(at), long_ago)).into());
        let text = since.check([0, 1, 2].map(open).into(), true).unwrap_err().to_string();
        assert!(text.starts_with("partition 1 of t") && text.contains("(2 such"), "{text}");
        assert_eq!(since.check([0, 3].map(open).into(), true), Ok(()));
    }
}
