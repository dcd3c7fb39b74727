//! Runs the simulator's commands and prints their results. Each command returns whether every
//! guarantee held.

use std::io::{self, ErrorKind, Write};
use std::ops::Range;
use std::path::Path;

use anyhow::Context;
use booblik_sim::brokers::booblik::{Broker, Server, is_topic_name};
use booblik_sim::brokers::kafka;
use booblik_sim::checker::check;
use booblik_sim::plan::Plan;
use booblik_sim::plan::bug::Bug;
use booblik_sim::report::timeline;
use booblik_sim::search::explore::workloads;
use booblik_sim::search::sweep::{Failure, Sweep};
use booblik_sim::world;
use indicatif::{ProgressBar, ProgressStyle};
use strum::VariantArray;

/// Prints a line. A closed pipe is no error, because a reader such as `head` may have seen enough.
pub(crate) fn print(text: impl std::fmt::Display) -> io::Result<()> {
    writeln!(io::stdout(), "{text}")
        .or_else(|error| if error.kind() == ErrorKind::BrokenPipe { Ok(()) } else { Err(error) })
}

/// A progress bar, which is drawn only on a terminal.
fn progress(length: u64) -> anyhow::Result<ProgressBar> {
    Ok(ProgressBar::new(length)
        .with_style(ProgressStyle::with_template("{bar:30} {pos}/{len}, {eta} left {msg}")?))
}

pub(crate) fn topic(text: &str) -> Result<(String, u16), &'static str> {
    let (name, count) = text.split_once(':').unwrap_or((text, "1"));
    if !is_topic_name(name.trim()) {
        return Err("a topic's name is 1 to 249 letters, digits, '.', '_' or '-'");
    }
    let count = count.trim().parse().ok().filter(|count| (1..=4096).contains(count));
    Ok((name.trim().to_owned(), count.ok_or("write NAME:COUNT, with 1 to 4096 partitions")?))
}

#[derive(clap::Args)]
pub(crate) struct Kafka {
    /// The address of the first broker; port 0 takes any free one
    #[arg(long, default_value = "127.0.0.1:19092")]
    listen: String,
    /// Topics and their partition counts, such as a:3,b:1
    #[arg(long, required = true, value_delimiter = ',', value_parser = topic)]
    topics: Vec<(String, u16)>,
    /// How many brokers share the partitions; all but the first take any free port
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=16))]
    brokers: u8,
    /// The newest version of the transaction protocol that it offers
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u8).range(1..=2))]
    transaction_version: u8,
}

pub(crate) fn kafka(
    Kafka { listen, topics, brokers, transaction_version }: &Kafka,
) -> anyhow::Result<bool> {
    // As for `broker`, the last count of a topic that is named twice holds.
    let counts: std::collections::BTreeMap<_, _> = topics.iter().cloned().collect();
    let topics =
        counts.iter().map(|(name, &count)| kafka::Topic::new(name, count.into())).collect();
    let server = kafka::Server::start(topics, (*brokers).into(), listen)
        .with_context(|| format!("cannot listen on {listen:?}; give --listen a free HOST:PORT"))?;
    let has_v2 = *transaction_version == 2;
    server.change(move |cluster| cluster.has_transactions_v2 = has_v2);
    print(format!("listening on {}", server.bootstrap()))?;
    server.wait().context("cannot accept a connection")?;
    Ok(true)
}

pub(crate) fn broker(
    broker: Broker,
    topics: &[(String, u16)],
    address: &str,
) -> anyhow::Result<bool> {
    for (name, partitions) in topics {
        broker.set_partitions(name, (*partitions).into());
    }
    let server = Server::start(broker, address)
        .with_context(|| format!("cannot listen on {address:?}; give --listen a free HOST:PORT"))?;
    print(format!("listening on {}", server.address()))?;
    server.wait().context("cannot accept a connection")?;
    Ok(true)
}

pub(crate) fn run(seeds: Range<u64>, bug: Option<Bug>) -> anyhow::Result<bool> {
    let progress = progress(seeds.end - seeds.start)?;
    let Sweep { coverage, failure } = Sweep::seeds(seeds, bug, &progress);
    progress.finish_and_clear();
    let Some(failure) = failure else {
        let (runs, millis) = (coverage.runs, progress.elapsed().as_millis().max(1));
        print(format!(
            "Every guarantee held in {runs} seeds ({} a second).",
            u128::from(runs) * 1000 / millis
        ))?;
        uncaught(bug)?;
        print(format!("\n{coverage}"))?;
        return Ok(true);
    };
    let (seed, bug) = (failure.number, bug.map(|bug| format!(" --bug {bug}")).unwrap_or_default());
    print(format!("Seed {seed} fails. Its plan, shrunk:"))?;
    report(&failure, &format!("seed-{seed}.plan.json"))?;
    print(format!("Before shrinking: booblik-sim replay --seed {seed}{bug}\n\n{coverage}"))?;
    Ok(false)
}

pub(crate) fn explore(bug: Option<Bug>, with_pairs: bool) -> anyhow::Result<bool> {
    let (mut singles, mut pairs) = (0, 0);
    print(format!(
        "{:<38}{:>14}{:>16}{:>9}",
        "workload", "crash points", "single crashes", "pairs"
    ))?;
    let fits = |(_, plan): &(_, Plan)| bug.is_none_or(|bug| bug.mode() == plan.setup.mode());
    for (name, workload) in workloads().into_iter().filter(fits) {
        let progress = progress(0)?.with_message(name);
        let explored = booblik_sim::search::explore::explore(&workload, bug, with_pairs, &progress);
        progress.finish_and_clear();
        print(format!(
            "{name:<38}{:>14}{:>16}{:>9}",
            explored.points, explored.singles, explored.pairs
        ))?;
        if let Some(failure) = explored.sweep.failure {
            print("\nThis plan fails:")?;
            report(&failure, "explore.plan.json")?;
            return Ok(false);
        }
        (singles, pairs) = (singles + explored.singles, pairs + explored.pairs);
    }
    print(format!("\nEvery guarantee held in {singles} single crashes and {pairs} pairs."))?;
    uncaught(bug)?;
    Ok(true)
}

/// A run that passes with a bug planted has not shown that the bug is harmless.
fn uncaught(bug: Option<Bug>) -> io::Result<()> {
    let Some(bug) = bug else { return Ok(()) };
    print(format!("The planted bug {bug} was NOT caught: nothing that was played brings it out."))
}

/// Prints a failure, and saves its plan in the current directory. If a different plan already has
/// that name, this one gets a numbered name.
fn report(Failure { plan, violation, .. }: &Failure, name: &str) -> anyhow::Result<()> {
    let json = plan.to_json();
    print(format!("\n{json}\n{violation}\n"))?;
    let mut names = std::iter::once(name.to_owned())
        .chain((2..1000).map(|copy| name.replace(".plan", &format!("-{copy}.plan"))));
    let name = names.find(|name| {
        !Path::new(name).exists() || std::fs::read(name).is_ok_and(|saved| saved == json.as_bytes())
    });
    let name = name.context("cannot save the plan: remove some *.plan.json files")?;
    std::fs::write(&name, json)
        .with_context(|| format!("cannot save the plan as {name}; copy it from above"))?;
    Ok(print(format!("Replay it: booblik-sim replay {name} --html timeline.html"))?)
}

pub(crate) fn replay(plan: &Plan, html: Option<&Path>) -> anyhow::Result<bool> {
    if let Some(mismatch) = plan.bug.and_then(|bug| bug.mode_mismatch(plan.setup.mode())) {
        eprintln!("warning: {mismatch}");
    }
    let history = world::play(plan);
    let violations = check(&plan.setup, &history);
    print(timeline::trace(&history, &violations))?;
    violations.iter().try_for_each(print)?;
    if violations.is_empty() {
        print("Every guarantee holds.")?;
        uncaught(plan.bug)?;
    }
    if let Some(path) = html {
        std::fs::write(path, timeline::page(plan, &history, &violations))
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(violations.is_empty())
}

pub(crate) fn bugs() -> anyhow::Result<bool> {
    for bug in Bug::VARIANTS {
        let (guarantee, how) = bug.describe();
        print(format!("{:<32}{:<21}{how}", bug.to_string(), guarantee.to_string()))?;
    }
    Ok(true)
}
