//! What the destination's delivery reports mean for the records that they cover.
//!
//! A record is acknowledged only by its own good report with a real offset. It is bad only if the
//! destination blamed that very record, or refused it for its size while it was alone in its batch.
//! Any other failure is the destination's problem, and the record is sent again.

use std::collections::BTreeMap;

use super::Cause;
use super::window::Chunk;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Failure {
    #[error("the batch is larger than the Kafka topic's max.message.bytes")]
    TooLarge,
    #[error("a delivery was reported without an offset, which does not prove one")]
    Unconfirmed,
    /// The producer gave the record up because another record failed.
    #[error("the producer gave up its queue")]
    Abandoned,
    /// Kafka's validation has refused the record. The producer replaces this with what it learns of the cause.
    #[error("Kafka refuses the record as invalid")]
    Invalid { is_timestamp: bool },
    /// The record is good, but was in one batch with an invalid one.
    #[error("Kafka refuses another record of its batch")]
    Bystander,
    /// The producer knows that this one record is at fault.
    #[error(transparent)]
    Bad(Cause),
    #[error("{0}")]
    Refused(String),
}

/// The records of one batch that failed, by their place in it. The others were acknowledged.
pub type Report = BTreeMap<u64, Failure>;

/// Collects the delivery reports of one batch, one for each record, in any order.
#[derive(Debug)]
pub struct ReportCollector {
    awaited: u64,
    report: Report,
}

impl ReportCollector {
    pub fn new(records: u64) -> Self {
        Self { awaited: records, report: Report::new() }
    }

    /// Takes a record's new offset or its failure, and returns the report once it is complete.
    pub fn add(&mut self, index: u64, delivery: Result<i64, Failure>) -> Option<Report> {
        match delivery {
            Ok(0..) => {}
            // librdkafka can report success, with offset -1001, for a record that was never written.
            Ok(_) => drop(self.report.insert(index, Failure::Unconfirmed)),
            Err(failure) => drop(self.report.insert(index, failure)),
        }
        self.awaited = self.awaited.checked_sub(1)?;
        (self.awaited == 0).then(|| std::mem::take(&mut self.report))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Fate {
    Acknowledged,
    Bad(Cause),
    Retry(Failure),
}

impl Fate {
    /// When one record fails, a producer fails its neighbours too. Of all the failures of one producer,
    /// the one with the highest rank is taken for the cause.
    pub fn rank(&self) -> u8 {
        match self {
            Self::Acknowledged => 0,
            Self::Retry(Failure::Abandoned | Failure::Bystander) => 1,
            Self::Retry(Failure::Unconfirmed) => 2,
            Self::Retry(Failure::TooLarge) => 5,
            Self::Retry(_) => 3,
            Self::Bad(_) => 4,
        }
    }
}

/// Divides a chunk into runs of one fate. `batch_bytes` is the producer's batch size: a record at
/// least that large had a batch to itself.
pub fn judge(
    chunk: Chunk,
    report: &Report,
    size_of: impl Fn(&[u8]) -> usize,
    batch_bytes: usize,
) -> Vec<(Chunk, Fate)> {
    if report.is_empty() {
        return vec![(chunk, Fate::Acknowledged)];
    }
    chunk.runs(|index, record| match report.get(&index) {
        None => Fate::Acknowledged,
        Some(Failure::Bad(cause)) => Fate::Bad(*cause),
        Some(Failure::TooLarge) => match size_of(record) {
            bytes if bytes.max(1) >= batch_bytes => Fate::Bad(Cause::TooLarge { bytes }),
            _ => Fate::Retry(Failure::TooLarge),
        },
        Some(failure) => Fate::Retry(failure.clone()),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::batch::tests::batch;

    #[test]
    fn a_collector_waits_for_every_record_and_distrusts_a_negative_offset() {
        let mut collector = ReportCollector::new(3);
        assert_eq!(collector.add(2, Ok(0)), None);
        assert_eq!(collector.add(0, Ok(-1001)), None);
        let report = Report::from([(0, Failure::Unconfirmed), (1, Failure::TooLarge)]);
        assert_eq!(collector.add(1, Err(Failure::TooLarge)), Some(report));
    }

    #[test]
    fn a_refusal_with_a_reason_is_named_before_the_failures_that_it_can_cause() {
        let failures = [Failure::Abandoned, Failure::Unconfirmed, Failure::Refused("no".into())];
        assert!(failures.map(|failure| Fate::Retry(failure).rank()).is_sorted_by(|a, b| a < b));
    }

    #[test]
    fn only_a_record_refused_alone_for_its_size_is_bad() {
        let payloads: [&[u8]; 7] = [b"a", b"b", b"ccc", b"dddd", b"eeeee", b"ffff", b"g"];
        let chunk = Chunk { partition: 0, sequence: 100, batch: batch(10, &payloads) };
        let refused = Failure::Refused("no".into());
        let report =
            (2..=4).map(|index| (index, Failure::TooLarge)).chain([(5, refused.clone())]).collect();
        let runs: Vec<_> = judge(chunk, &report, <[u8]>::len, 4)
            .into_iter()
            .map(|(run, fate)| (run.sequence, run.batch.first(), run.batch.count(), fate))
            .collect();
        let expected = [
            (100, 10, 2, Fate::Acknowledged),
            (102, 12, 1, Fate::Retry(Failure::TooLarge)),
            (103, 13, 1, Fate::Bad(Cause::TooLarge { bytes: 4 })),
            (104, 14, 1, Fate::Bad(Cause::TooLarge { bytes: 5 })),
            (105, 15, 1, Fate::Retry(refused)),
            (106, 16, 1, Fate::Acknowledged),
        ];
        assert_eq!(runs, expected);
    }
}
