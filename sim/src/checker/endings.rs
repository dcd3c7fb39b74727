//! Checks how each incarnation ends, and where the relay stands when the run ends. An exit needs a
//! cause, and each partition must finally have caught up or halted.

use booblik_relay::core::error::RunError;
use booblik_relay::core::position::Position;

use super::ledger::Record;
use super::{Checker, Incarnation, Judge};
use crate::plan::guarantee::Guarantee::{NoLoss, Progress};

/// A record of this age is below booblik's watermark, even if the watermark trails.
const PUBLISHED_MS: u64 = 300;

impl Checker {
    pub(super) fn on_incarnation_end(&mut self, is_drained: bool) {
        self.sent.windows += u64::from(self.incarnation.has_saved && !is_drained);
        self.incarnation.has_kafka_fault = false;
        if self.findings.is_overdue(self.incarnation.stopping_ms.take()) {
            self.broken(Progress, "the relay outlasted its shutdown deadline".to_owned());
        }
    }

    pub(super) fn on_exited(&mut self, result: &Result<(), RunError>) {
        let (is_stopping, until_caught_up) =
            (self.incarnation.stopping_ms.is_some(), self.setup.until_caught_up);
        let has_cause = match result {
            Ok(()) if until_caught_up => {
                let Incarnation { booted_ms, assignment, halts, .. } = &self.incarnation;
                let is_owed = |record: &Record| {
                    record.appended_ms + PUBLISHED_MS <= *booted_ms
                        && !record.is_destroyed
                        && assignment.as_ref().is_none_or(|it| it.contains(&record.partition))
                };
                halts.is_empty()
                    && self
                        .ledger
                        .records
                        .iter()
                        .all(|record| record.is_settled() || !is_owed(record))
            }
            Ok(()) => is_stopping,
            Err(RunError::Refused(_)) => self.is_damaged,
            Err(RunError::Halted) => until_caught_up && !self.incarnation.halts.is_empty(),
            Err(RunError::Interrupted) => until_caught_up && is_stopping,
            Err(RunError::Undrained(_) | RunError::Unfinished) => self
                .incarnation
                .stopping_ms
                .is_some_and(|since_ms| self.findings.stalls.excuse(since_ms)),
        };
        if !has_cause {
            let how =
                result.as_ref().map_or_else(RunError::to_string, |()| "with success".to_owned());
            self.broken(Progress, format!("the relay exited without cause: {how}"));
        }
        self.on_incarnation_end(!matches!(result, Err(RunError::Undrained(_))));
    }

    pub(super) fn on_ended(&mut self, unready: &[String]) {
        self.on_incarnation_end(true);
        for partition in self.ledger.partitions() {
            let stored = self
                .stored
                .as_ref()
                .and_then(|stored| stored.get(&partition))
                .copied()
                .unwrap_or(Position::bare(0));
            let halt = self.incarnation.halts.get(&partition).copied();
            // A halted position may belong to the log from before a rewind. It then says nothing
            // about the new records at reused offsets.
            let is_lost = |record: &&Record| {
                record.offset < stored.next && (halt.is_none() || !record.is_reuse)
            };
            let lost = self.ledger.missing(partition).find(is_lost);
            if let Some(record) = lost {
                self.broken(
                    NoLoss,
                    format!(
                        "{} never reached Kafka, and the checkpoint has passed it",
                        record.name()
                    ),
                );
            }
            if !halt.map_or(self.ledger.ends_at(partition, stored), |offset| offset == stored.next)
            {
                self.broken(
                    Progress,
                    format!(
                        "p{partition} has neither caught up nor halted, and stands at {}",
                        stored.next
                    ),
                );
            }
        }
        if let Some(reason) = unready.first() {
            self.broken(Progress, format!("the relay never became ready again: {reason}"));
        }
    }
}
