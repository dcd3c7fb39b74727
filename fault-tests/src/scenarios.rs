//! Plays scenarios of `crash-test` inside a test, which can then look at what the program wrote.

use std::collections::BTreeMap;
use std::sync::Mutex;

use booblik_sim::checker::verdict::Outcome;
use booblik_sim::history::Fact;
use booblik_sim::real::crash_test::{Options, Played, Scenario, play};
use clap::{Args, Command, FromArgMatches};
use tokio_util::sync::CancellationToken;

use crate::{assert_says, producer};

pub struct Scenarios(pub BTreeMap<String, Played>);

impl Scenarios {
    /// Plays the scenarios whose names contain one of the words in `only`.
    pub fn play(flags: &str, command: &[&str], only: &[&str]) -> Self {
        let line = format!(
            "crash-test --outage 2 --patience 60 --env RELAY_PRODUCER={} {flags} --",
            producer()
        );
        let matches = Options::augment_args(Command::new("").args_override_self(true))
            .get_matches_from(line.split_whitespace().chain(command.iter().copied()));
        let options = Options::from_arg_matches(&matches).unwrap();
        let mut scenarios = Scenario::all(options.direction, options.rules.exactly_once);
        scenarios.retain(|it| only.iter().any(|word| it.name.contains(word)));
        assert!(only.iter().all(|word| scenarios.iter().any(|it| it.name.contains(word))));
        let (queue, done) = (Mutex::new(scenarios.iter()), Mutex::new(BTreeMap::new()));
        let work = || {
            while let Some(scenario) = { queue.lock().unwrap().next() } {
                let played = play(&options, scenario, &CancellationToken::new());
                done.lock().unwrap().insert(scenario.name.clone(), played);
            }
        };
        std::thread::scope(|scope| (0..3).for_each(|_| _ = scope.spawn(work)));
        Self(done.into_inner().unwrap())
    }

    /// Each scenario must have kept every guarantee.
    pub fn passed(self) -> Self {
        for (name, Played { verdicts, .. }) in &self.0 {
            let worst = verdicts.iter().map(|it| it.outcome).max();
            assert_eq!(worst, Some(Outcome::Kept), "{name}: {verdicts:#?}\n{}", self.log(name));
        }
        self
    }

    fn log(&self, scenario: &str) -> String {
        let facts = self.0[scenario].history.iter().map(|it| &it.fact);
        let lines =
            facts.filter_map(|it| if let Fact::Logged(line) = it { Some(&line[..]) } else { None });
        lines.collect::<Vec<_>>().join("\n")
    }

    #[track_caller]
    pub fn says(&self, scenario: &str, parts: &[&str]) {
        assert_says(&self.log(scenario), parts);
    }

    #[track_caller]
    pub fn repeats_nothing(&self, scenarios: &[&str]) {
        for &name in scenarios {
            assert_eq!(self.0[name].repeats, 0, "{name}");
        }
    }
}
