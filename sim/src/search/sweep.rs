//! Plays many plans on all cores, counts what fired, and keeps the first failure.

use std::collections::BTreeMap;
use std::fmt;
use std::num::NonZero;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, PoisonError};

use indicatif::ProgressBar;
use strum::VariantArray;

use crate::checker::{Violation, check};
use crate::history::{Entry, Fact, Fault};
use crate::plan::Plan;
use crate::plan::bug::Bug;
use crate::plan::crash_point::CrashPoint;
use crate::plan::generate::Generated;
use crate::world::play;

/// How often each fault and each crash point really fired.
#[derive(Debug, Default)]
pub struct Coverage {
    pub runs: u64,
    pub faults: BTreeMap<Fault, u64>,
    pub points: BTreeMap<CrashPoint, u64>,
}

impl Coverage {
    fn count(&mut self, history: &[Entry]) {
        self.runs += 1;
        for entry in history {
            match *entry.fact.untagged().0 {
                Fact::Fault(fault) => *self.faults.entry(fault).or_default() += 1,
                Fact::Crashed(Some(point)) => *self.points.entry(point).or_default() += 1,
                _ => {}
            }
        }
    }
}

impl fmt::Display for Coverage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Faults that fired:\n{}\nCrashes at each point:\n{}",
            table(&self.faults),
            table(&self.points)
        )
    }
}

/// Formats the counts three to a line, including the zeros.
fn table<K: VariantArray + Ord + fmt::Display>(counts: &BTreeMap<K, u64>) -> String {
    let cells: Vec<_> = K::VARIANTS
        .iter()
        .map(|key| format!("  {:>8} {:<22}", counts.get(key).unwrap_or(&0), key.to_string()))
        .collect();
    cells.chunks(3).map(|line| line.concat().trim_end().to_owned() + "\n").collect()
}

#[derive(Debug)]
pub struct Failure {
    pub number: u64,
    pub plan: Plan,
    pub violation: Violation,
}

#[derive(Debug, Default)]
pub struct Sweep {
    pub coverage: Coverage,
    pub failure: Option<Failure>,
}

/// Calls `work` with each number, on all cores, until a call returns false. Numbers are handed out
/// in order, so every number below the failing one is still worked on.
pub(crate) fn on_all_cores(numbers: Range<u64>, work: impl Fn(u64) -> bool + Sync) {
    let next = AtomicU64::new(numbers.start);
    let take = || {
        next.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |number| {
            (number < numbers.end).then(|| number + 1)
        })
        .ok()
    };
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().map_or(1, NonZero::get) {
            scope.spawn(|| {
                while take().is_some_and(&work) {}
                next.store(numbers.end, Ordering::Relaxed);
            });
        }
    });
}

/// Whether a violation is the one to look for. With a planted bug, only the guarantee that the bug
/// should break counts.
fn is_sought(bug: Option<Bug>, violation: &Violation) -> bool {
    bug.is_none_or(|bug| bug.describe().0 == violation.guarantee)
}

impl Sweep {
    /// Plays and judges one plan. Returns whether to go on.
    pub(crate) fn judge(sweep: &Mutex<Self>, number: u64, plan: Plan) -> bool {
        let history = play(&plan);
        let (bug, violations) = (plan.bug, check(&plan.setup, &history));
        let mut sweep = sweep.lock().unwrap_or_else(PoisonError::into_inner);
        sweep.coverage.count(&history);
        let Some(violation) =
            violations.into_iter().min_by_key(|violation| !is_sought(bug, violation))
        else {
            return true;
        };
        let rank = |failure: &Failure| (!is_sought(bug, &failure.violation), failure.number);
        let failure = Failure { number, plan, violation };
        let goes_on = rank(&failure).0;
        sweep.failure = sweep.failure.take().into_iter().chain([failure]).min_by_key(rank);
        goes_on
    }

    /// Plays the plan of each seed, and stops at the lowest seed that fails.
    pub fn until_failure(seeds: Range<u64>, bug: Option<Bug>, progress: &ProgressBar) -> Self {
        let sweep = Mutex::default();
        on_all_cores(seeds, |seed| {
            progress.inc(1);
            Self::judge(&sweep, seed, Generated::new(seed, bug).plan())
        });
        sweep.into_inner().unwrap_or_else(PoisonError::into_inner)
    }

    /// Finds the lowest seed that fails, and shrinks its plan.
    pub fn seeds(seeds: Range<u64>, bug: Option<Bug>, progress: &ProgressBar) -> Self {
        let mut sweep = Self::until_failure(seeds, bug, progress);
        if let Some(Failure { number, plan, violation }) = &mut sweep.failure {
            let guarantee = violation.guarantee;
            let same = |plan: &Plan| {
                check(&plan.setup, &play(plan))
                    .into_iter()
                    .find(|found| found.guarantee == guarantee)
            };
            progress.set_message(format!("shrinking seed {number}"));
            *plan = Generated::new(*number, bug).shrink(|plan| same(plan).is_some());
            *violation = same(plan).unwrap_or_else(|| violation.clone());
        }
        sweep
    }
}
