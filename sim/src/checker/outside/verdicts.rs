//! Gives the verdict on each guarantee, once the harness has stopped waiting.

use std::collections::BTreeSet;

use super::{Breach, MAX_LANDINGS, Outside, excerpt};
use crate::checker::ledger::Record;
use crate::checker::verdict::{Offsets, Outcome, Verdict};
use crate::plan::guarantee::Guarantee::{self, NoLoss, NoSilentSkip, NoTruncatedReplay, Progress};

impl Outside {
    pub fn verdicts(mut self, guarantees: &[Guarantee]) -> Vec<Verdict> {
        let lost = self.find_lost();
        let stop = self.judge_progress(&lost);
        let verdict = |&guarantee: &Guarantee| {
            let (outcome, detail) = match guarantee {
                NoTruncatedReplay if !self.has_resumed => {
                    (Outcome::NotRun, "no start came after one that showed a saved position")
                }
                NoSilentSkip if self.obstacles.values().all(|it| it.guarantee != NoSilentSkip) => {
                    (Outcome::NotRun, "the source lost no record")
                }
                Progress => (Outcome::Kept, stop.as_str()),
                _ => (Outcome::Kept, ""),
            };
            self.breach(guarantee).unwrap_or(Verdict::new(guarantee, outcome, detail))
        };
        guarantees.iter().map(verdict).collect()
    }

    /// The verdicts of a scenario that was left unfinished, for this reason. What it has broken by then stays broken.
    pub fn verdicts_so_far(&self, guarantees: &[Guarantee], reason: &str) -> Vec<Verdict> {
        guarantees
            .iter()
            .map(|&it| self.breach(it).unwrap_or(Verdict::new(it, Outcome::NotRun, reason)))
            .collect()
    }

    fn breach(&self, guarantee: Guarantee) -> Option<Verdict> {
        let Breach { at_ms, detail, places } = self.breaches.get(&guarantee)?;
        Some(Verdict {
            offsets: Offsets::ranges(places),
            at_ms: *at_ms,
            ..Verdict::new(guarantee, Outcome::Broken, detail)
        })
    }

    /// Reports the missing records that the program has passed, and returns their places.
    fn find_lost(&mut self) -> BTreeSet<(u32, u64)> {
        let is_lost = |record: &&Record| {
            let (partition, is_beyond) = (record.partition, |lowest: &u64| record.offset < *lowest);
            let newest =
                self.ledger.newest.get(&partition).map(|&number| &self.ledger.records[number]);
            let has_resumed_beyond = self.fetched_from.get(&partition).is_some_and(is_beyond)
                && newest.is_some_and(|it| it.offset > record.offset && !it.is_destroyed);
            has_resumed_beyond
                || (self.has_gone_on(partition)
                    && self.lowest_fetch.get(&partition).is_none_or(is_beyond))
        };
        let missing = self.ledger.partitions().into_iter().flat_map(|at| self.ledger.missing(at));
        let lost: BTreeSet<_> =
            missing.filter(is_lost).map(|it| (it.partition, it.offset)).collect();
        for &(partition, offset) in &lost {
            let obstacle = self.obstacles.get(&partition).filter(|it| it.offsets.contains(&offset));
            let detail = match obstacle {
                Some(it) if it.is_named_whole => {
                    "the program named these offsets, and then skipped them. If that is your policy, add --may-skip"
                }
                Some(_) => "the program skipped these in silence, and went on behind them",
                None => {
                    "these never arrived, and the program went on behind them, also after a restart"
                }
            };
            self.broken(obstacle.map_or(NoLoss, |it| it.guarantee), detail, [(partition, offset)]);
        }
        lost
    }

    /// Reports a program that has stood still or gone in circles. If it has stopped with cause, this says how.
    fn judge_progress(&mut self, lost: &BTreeSet<(u32, u64)>) -> String {
        let endless = self.recent.iter().filter(|(_, count)| **count > MAX_LANDINGS);
        let endless = endless.map(|(&number, _)| &self.ledger.records[number]);
        let endless: Vec<_> = endless.map(|it| (it.partition, it.offset)).collect();
        let owed = &self.owed() - lost;
        let stall = self.stall.take().map(|it| Breach { places: &it.places - lost, ..it });
        if !endless.is_empty() {
            self.broken(
                Progress,
                &format!("these keep arriving, without any fault{}", self.last_words()),
                endless,
            );
        } else if let Some(stall) = stall.filter(|it| !it.places.is_empty()) {
            let earlier = self.breaches.remove(&Progress).filter(|it| it.at_ms < stall.at_ms);
            self.breaches.insert(Progress, earlier.unwrap_or(stall));
        } else if !owed.is_empty() {
            match self.stopped.take() {
                Some((how, true)) => return how,
                Some((how, false)) => self.broken(
                    Progress,
                    &format!("these still wait in the source, and {how}"),
                    owed,
                ),
                None => self.broken(
                    Progress,
                    &format!("these had not arrived when the test ended{}", self.last_words()),
                    owed,
                ),
            }
        }
        let stops = self.obstacles.iter().filter_map(|(&at, it)| {
            let is_skipped = self.rules.may_skip && it.is_named_whole && self.has_gone_on(at);
            let what = if is_skipped {
                "skipped records of"
            } else {
                self.ledger.missing(at).next().and(Some("halted"))?
            };
            Some(format!("the program {what} p{at}, and wrote: {}", excerpt(it.named_in.as_ref()?)))
        });
        stops.collect::<Vec<_>>().join("; ")
    }
}
