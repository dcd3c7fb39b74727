//! The simulator's commands: `run`, `explore`, `replay` and `bugs`.

use std::io;
use std::ops::Range;
use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use booblik_sim::checker::check;
use booblik_sim::checker::verdict::{Outcome, Verdict};
use booblik_sim::plan::Plan;
use booblik_sim::plan::bug::Bug;
use booblik_sim::plan::guarantee::Guarantee;
use booblik_sim::report::results::{Case, Results};
use booblik_sim::report::timeline;
use booblik_sim::search::explore::workloads;
use booblik_sim::search::sweep::{Failure, Sweep};
use booblik_sim::world;
use strum::VariantArray;

use super::{Reports, print, progress, write};

pub(crate) fn run(seeds: Range<u64>, bug: Option<Bug>, reports: &Reports) -> anyhow::Result<u8> {
    let (name, progress) = (format!("seeds {seeds:?}"), progress(seeds.end - seeds.start)?);
    let Sweep { coverage, failure } = Sweep::seeds(seeds, bug, &progress);
    progress.finish_and_clear();
    let runs = coverage.runs;
    let mut case = case(
        &name,
        &format!("{runs} random plans were played."),
        progress.elapsed(),
        failure.as_ref(),
    );
    if let Some(failure) = failure {
        let (seed, bug) =
            (failure.number, bug.map(|bug| format!(" --bug {bug}")).unwrap_or_default());
        reports.say(format!("Seed {seed} fails. Its plan, shrunk:"))?;
        case.repeat = Some(save(&failure, &format!("seed-{seed}.plan.json"), reports)?);
        reports.say(format!("Before shrinking: booblik-sim replay --seed {seed}{bug}"))?;
    } else {
        let rate = u128::from(runs) * 1000 / progress.elapsed().as_millis().max(1);
        reports.say(format!("Every guarantee held in {runs} seeds ({rate} a second)."))?;
        uncaught(bug, reports)?;
    }
    reports.say(format!("\n{coverage}"))?;
    reports.write(&Results::new("run", vec![case], None))
}

pub(crate) fn explore(bug: Option<Bug>, with_pairs: bool, reports: &Reports) -> anyhow::Result<u8> {
    let (mut singles, mut pairs, mut cases) = (0, 0, Vec::new());
    reports.say(format!(
        "{:<38}{:>14}{:>16}{:>9}",
        "workload", "crash points", "single crashes", "pairs"
    ))?;
    let fits = |(_, plan): &(_, Plan)| bug.is_none_or(|bug| bug.mode() == plan.setup.mode());
    for (name, workload) in workloads().into_iter().filter(fits) {
        let progress = progress(0)?.with_message(name);
        let explored = booblik_sim::search::explore::explore(&workload, bug, with_pairs, &progress);
        progress.finish_and_clear();
        reports.say(format!(
            "{name:<38}{:>14}{:>16}{:>9}",
            explored.points, explored.singles, explored.pairs
        ))?;
        let story = format!(
            "{} single crashes and {} pairs were played.",
            explored.singles, explored.pairs
        );
        let case = case(name, &story, progress.elapsed(), explored.sweep.failure.as_ref());
        if let Some(failure) = explored.sweep.failure {
            reports.say("\nThis plan fails:")?;
            cases
                .push(Case { repeat: Some(save(&failure, "explore.plan.json", reports)?), ..case });
            return reports.write(&Results::new("explore", cases, None));
        }
        cases.push(case);
        (singles, pairs) = (singles + explored.singles, pairs + explored.pairs);
    }
    reports
        .say(format!("\nEvery guarantee held in {singles} single crashes and {pairs} pairs."))?;
    uncaught(bug, reports)?;
    reports.write(&Results::new("explore", cases, None))
}

/// A search ends at its first failure, which leaves the other guarantees open.
fn case(name: &str, story: &str, elapsed: Duration, failure: Option<&Failure>) -> Case {
    let verdict = |&guarantee: &Guarantee| match failure.map(|it| &it.violation) {
        None => Verdict::new(guarantee, Outcome::Kept, ""),
        Some(it) if it.guarantee == guarantee => {
            Verdict::new(guarantee, Outcome::Broken, &it.detail)
        }
        Some(_) => {
            Verdict::new(guarantee, Outcome::NotRun, "the search ended at its first failure")
        }
    };
    Case::new(name, story, elapsed, Guarantee::VARIANTS.iter().map(verdict).collect())
}

/// A run that passes with a bug planted has not shown that the bug is harmless.
fn uncaught(bug: Option<Bug>, reports: &Reports) -> io::Result<()> {
    let Some(bug) = bug else { return Ok(()) };
    reports.say(format!(
        "The planted bug {bug} was NOT caught: nothing that was played brings it out."
    ))
}

/// Prints a failure, and saves its plan in the current directory. If a different plan already has
/// that name, this one gets a numbered name. Returns the command that replays it.
fn save(
    Failure { plan, violation, .. }: &Failure,
    name: &str,
    reports: &Reports,
) -> anyhow::Result<String> {
    let json = plan.to_json();
    reports.say(format!("\n{json}\n{violation}\n"))?;
    let mut names = std::iter::once(name.to_owned())
        .chain((2..1000).map(|copy| name.replace(".plan", &format!("-{copy}.plan"))));
    let name = names.find(|name| {
        !Path::new(name).exists() || std::fs::read(name).is_ok_and(|saved| saved == json.as_bytes())
    });
    let name = name.context("cannot save the plan: remove some *.plan.json files")?;
    std::fs::write(&name, json)
        .with_context(|| format!("cannot save the plan as {name}; copy it from above"))?;
    let command = format!("booblik-sim replay {name} --html timeline.html");
    reports.say(format!("Replay it: {command}"))?;
    Ok(command)
}

pub(crate) fn replay(plan: &Plan, html: Option<&Path>) -> anyhow::Result<u8> {
    if let Some(mismatch) = plan.bug.and_then(|bug| bug.mode_mismatch(plan.setup.mode())) {
        eprintln!("warning: {mismatch}");
    }
    let history = world::play(plan);
    let violations = check(&plan.setup, &history);
    print(timeline::trace(&history, &violations))?;
    violations.iter().try_for_each(print)?;
    if violations.is_empty() {
        print("Every guarantee holds.")?;
        uncaught(plan.bug, &Reports::default())?;
    }
    if let Some(path) = html {
        write(path, &timeline::page(plan, &history, &violations))?;
    }
    Ok((!violations.is_empty()).into())
}

pub(crate) fn bugs() -> anyhow::Result<u8> {
    for bug in Bug::VARIANTS {
        let (guarantee, how) = bug.describe();
        print(format!("{:<32}{:<21}{how}", bug.to_string(), guarantee.to_string()))?;
    }
    Ok(0)
}
