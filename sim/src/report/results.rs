//! The results of `crash-test`, `run` and `explore`, in one shape. As JSON, that shape is a stable interface.

use serde::Serialize;

use crate::checker::verdict::{Outcome, Verdict};

/// A scenario of `crash-test`, the seeds of `run`, or a workload of `explore`.
#[derive(Debug, Serialize)]
pub struct Case {
    pub name: String,
    pub story: String,
    /// The worst outcome of any verdict.
    pub outcome: Outcome,
    pub seconds: f64,
    pub verdicts: Vec<Verdict>,
    /// How many records have arrived, and how many copies beyond the first. Only `crash-test` counts them.
    pub arrived: Option<u64>,
    pub repeats: Option<u64>,
    /// The command that repeats a failure.
    pub repeat: Option<String>,
}

impl Case {
    pub fn new(
        name: &str,
        story: &str,
        elapsed: std::time::Duration,
        verdicts: Vec<Verdict>,
    ) -> Self {
        Self {
            name: name.to_owned(),
            story: story.to_owned(),
            outcome: verdicts.iter().map(|it| it.outcome).max().unwrap_or(Outcome::NotRun),
            seconds: (elapsed.as_secs_f64() * 100.0).round() / 100.0,
            verdicts,
            arrived: None,
            repeats: None,
            repeat: None,
        }
    }

    pub fn broken(&self) -> impl Iterator<Item = &Verdict> {
        self.verdicts.iter().filter(|it| it.outcome == Outcome::Broken)
    }
}

#[derive(Debug, Serialize)]
pub struct Results {
    pub command: &'static str,
    pub outcome: Outcome,
    /// Why the test, or a part of it, could not be made.
    pub error: Option<String>,
    pub scenarios: Vec<Case>,
}

impl Results {
    /// A test that is incomplete, or in which nothing has run, has not passed.
    pub fn new(command: &'static str, scenarios: Vec<Case>, error: Option<String>) -> Self {
        let worst = scenarios.iter().map(|it| it.outcome).max().unwrap_or(Outcome::NotRun);
        let error =
            error.or((worst == Outcome::NotRun).then(|| "no scenario could be run".to_owned()));
        let outcome =
            if worst == Outcome::Kept && error.is_some() { Outcome::NotRun } else { worst };
        Self { command, outcome, error, scenarios }
    }

    pub fn exit_status(&self) -> u8 {
        match self.outcome {
            Outcome::Kept => 0,
            Outcome::Broken => 1,
            Outcome::NotRun => 2,
        }
    }
}
