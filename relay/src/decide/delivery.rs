//! What Kafka's delivery reports mean for the records they cover.
//!
//! A record is acknowledged only by its own good report with a real offset. It is bad only if Kafka
//! refused it for its size while it travelled alone. Everything else is the destination's problem,
//! and the record is sent again.

use std::collections::BTreeMap;

use super::window::Chunk;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Failure {
    #[error("the batch is larger than the Kafka topic's max.message.bytes")]
    TooLarge,
    #[error("Kafka's client reported a delivery without an offset, which does not prove one")]
    Unconfirmed,
    /// Given up because another record failed.
    #[error("Kafka's client gave up its queue")]
    Abandoned,
    #[error("{0}")]
    Refused(String),
}

/// The records of one batch that failed, by their place in it. The others were acknowledged.
pub type Report = BTreeMap<u64, Failure>;

/// Collects the delivery reports of one batch, one for each record, in any order.
#[derive(Debug)]
pub struct Tally {
    awaited: u64,
    report: Report,
}

impl Tally {
    pub fn new(records: u64) -> Self {
        Self { awaited: records, report: Report::new() }
    }

    /// Takes a record's Kafka offset or failure, and returns the report once it is complete.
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
    /// One record of this many bytes, which the topic does not take.
    Bad {
        bytes: usize,
    },
    Retry(Failure),
}

/// Divides a chunk into runs of one fate. `batch_bytes` is the producer's batch size: a record at
/// least that large had a batch to itself.
pub fn judge(chunk: Chunk, report: &Report, batch_bytes: usize) -> Vec<(Chunk, Fate)> {
    if report.is_empty() {
        return vec![(chunk, Fate::Acknowledged)];
    }
    let mut runs: Vec<(u64, Fate)> = Vec::new();
    for (index, (_, payload)) in (0..).zip(chunk.batch.records()) {
        let fate = match report.get(&index) {
            None => Fate::Acknowledged,
            Some(Failure::TooLarge) if payload.len() >= batch_bytes => {
                Fate::Bad { bytes: payload.len() }
            }
            Some(failure) => Fate::Retry(failure.clone()),
        };
        match runs.last_mut() {
            Some((count, last)) if *last == fate && !matches!(fate, Fate::Bad { .. }) => {
                *count += 1
            }
            _ => runs.push((1, fate)),
        }
    }
    let mut rest = Some(chunk);
    let cut = |(count, fate)| {
        let mut run = rest.take()?;
        rest = run.split_off(count);
        Some((run, fate))
    };
    runs.into_iter().map_while(cut).collect()
}

#[cfg(test)]
mod tests {
    use super::super::batch::tests::batch;
    use super::*;

    #[test]
    fn a_tally_waits_for_every_record_and_distrusts_a_negative_offset() {
        let mut tally = Tally::new(3);
        assert_eq!(tally.add(2, Ok(0)), None);
        assert_eq!(tally.add(0, Ok(-1001)), None);
        let report = Report::from([(0, Failure::Unconfirmed), (1, Failure::TooLarge)]);
        assert_eq!(tally.add(1, Err(Failure::TooLarge)), Some(report));
    }

    #[test]
    fn only_a_record_refused_alone_for_its_size_is_bad() {
        let payloads: [&[u8]; 7] = [b"a", b"b", b"ccc", b"dddd", b"eeee", b"ffff", b"g"];
        let chunk = Chunk { partition: 0, sequence: 100, batch: batch(10, &payloads) };
        let refused = Failure::Refused("no".into());
        let report =
            (2..=4).map(|index| (index, Failure::TooLarge)).chain([(5, refused.clone())]).collect();
        let runs: Vec<_> = judge(chunk, &report, 4)
            .into_iter()
            .map(|(run, fate)| (run.sequence, run.batch.first(), run.batch.count(), fate))
            .collect();
        let expected = [
            (100, 10, 2, Fate::Acknowledged),
            (102, 12, 1, Fate::Retry(Failure::TooLarge)),
            (103, 13, 1, Fate::Bad { bytes: 4 }),
            (104, 14, 1, Fate::Bad { bytes: 4 }),
            (105, 15, 1, Fate::Retry(refused)),
            (106, 16, 1, Fate::Acknowledged),
        ];
        assert_eq!(runs, expected);
    }
}
