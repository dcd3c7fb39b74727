//! The shipped binary between the simulated broker and a Kafka in another process, with either
//! producer, beside a bare loop and any other relay. `ci/bench` runs it, and `docs/performance.md` explains it.
#![allow(clippy::disallowed_types, clippy::disallowed_methods, clippy::cast_precision_loss)]

mod bare;
mod child;
mod kafka;
mod payload;
mod report;
mod runs;
mod subject;
mod to_booblik;
mod workload;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, ensure};
use booblik_sim::real::cluster::{Cluster, Extra, Shape};
use clap::{Args, Parser, Subcommand};
use rustix::process::{Signal, set_parent_process_death_signal};

use self::kafka::Kafka;
use self::report::{Report, Row};
use self::runs::Backlog;
use self::subject::Subject;
use self::workload::Workload;

/// Measures the relay end to end, and writes a table and a chart.
#[derive(Parser)]
#[command(name = "ci/bench", bin_name = "ci/bench", args_conflicts_with_subcommands = true)]
struct Cli {
    #[command(subcommand)]
    child: Option<Child>,
    #[command(flatten)]
    options: Options,
}

#[derive(Args)]
#[expect(clippy::struct_excessive_bools, reason = "they are the flags")]
struct Options {
    /// Also measure this relay: one shell command, which is given the relay's variables
    #[arg(long, value_name = "COMMAND")]
    peer: Vec<String>,
    /// Leave out real Kafka, which needs a container engine
    #[arg(long)]
    mock_only: bool,
    /// Only the workloads whose name has this text in it, or is all of it after a "="; it may be given several times
    #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
    only: Vec<String>,
    /// Leave out the mock cluster
    #[arg(long, conflicts_with = "mock_only")]
    real_only: bool,
    /// Each figure is the median of this many runs
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..100))]
    rounds: u8,
    /// One small run of everything, to show that it works; its figures mean nothing
    #[arg(long)]
    quick: bool,
    /// Where results.md and chart.svg go [default: target/tmp/bench]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Cargo passes this.
    #[arg(long, hide = true)]
    bench: bool,
}

/// The benchmark's other processes.
#[derive(Subcommand)]
enum Child {
    #[command(hide = true)]
    Mock { partitions: i32, round_trip_ms: u64 },
    #[command(hide = true)]
    Bare,
}

fn workloads(quick: bool) -> Vec<Workload> {
    let of = |name, records: u64, bytes| Workload {
        name,
        records: if quick { records.div_ceil(100) } else { records },
        bytes,
        partitions: 3,
        routes: 0,
        has_stalled_route: false,
        kind: workload::Kind::Drain,
        round_trip_ms: 0,
        variables: &[],
        is_compared: false,
        is_exactly_once: false,
        is_to_booblik: false,
    };
    let (small, large) = (|name| of(name, 10_000_000, 100), |name| of(name, 2_000_000, 1024));
    let stalled = |workload| Workload { kind: workload::Kind::Stalled, ..workload };
    let wide = |workload| Workload { partitions: 64, ..workload };
    let steady = |name| Workload { kind: workload::Kind::Steady, ..of(name, 50_000, 100) };
    let far = |workload| Workload { round_trip_ms: 10, ..workload };
    let traced = &[("RELAY_PARTITIONING", "mirror"), ("RELAY_PROVENANCE_HEADERS", "on")];
    let wrapped = |workload| Workload { variables: &[("RELAY_ENVELOPE", "on")], ..workload };
    // The mock cluster holds a backlog only if it is spread thin.
    let back = |workload| wide(Workload { is_to_booblik: true, ..workload });
    let many =
        |workload| Workload { routes: if quick { 4 } else { 200 }, partitions: 5, ..workload };
    vec![
        // This workload comes first, because the machine is busy for a while after a large backlog
        // is freed.
        Workload { is_compared: true, ..steady("100 B at 10,000/s") },
        Workload {
            routes: 1,
            has_stalled_route: true,
            ..steady("100 B at 10,000/s, beside a stalled route")
        },
        Workload { is_compared: true, ..far(steady("100 B at 10,000/s, Kafka 10 ms away")) },
        Workload { is_compared: true, ..small("100 B") },
        Workload { routes: 1, ..many(small("100 B, 1 route from a file")) },
        many(of("100 B, 200 routes from a file", if quick { 3_000_000 } else { 40_000_000 }, 100)),
        Workload { is_compared: true, ..large("1 KiB") },
        of("100 B, a tenth of the backlog", 1_000_000, 100),
        Workload {
            variables: traced,
            is_compared: true,
            ..of("100 B, mirrored, with headers", 6_000_000, 100)
        },
        Workload { is_compared: true, ..wide(small("100 B, 64 partitions")) },
        Workload { is_compared: true, ..far(large("1 KiB, Kafka 10 ms away")) },
        stalled(of("100 B, Kafka frozen", 2_000_000, 100)),
        stalled(of("1 KiB, Kafka frozen", 500_000, 1024)),
        wide(stalled(of("1 KiB, 64 partitions, Kafka frozen", 500_000, 1024))),
        Workload { kind: workload::Kind::Idle, ..of("idle", 3000, 100) },
        Workload {
            kind: workload::Kind::Idle,
            partitions: if quick { 10 } else { 1000 },
            is_exactly_once: true,
            ..of("idle, 1,000 partitions", 6000, 100)
        },
        many(Workload { kind: workload::Kind::Idle, ..of("idle, 200 routes", 6000, 100) }),
        wrapped(of("100 B, out of envelopes", 3_000_000, 100)),
        Workload { is_compared: true, ..back(of("to booblik, 100 B", 1_800_000, 100)) },
        Workload { is_compared: true, ..back(of("to booblik, 1 KiB", 220_000, 1024)) },
        wrapped(back(of("to booblik, 100 B, into envelopes", 1_800_000, 100))),
        stalled(back(of("to booblik, 100 B, booblik frozen", 1_800_000, 100))),
        stalled(back(of("to booblik, 1 KiB, booblik frozen", 220_000, 1024))),
    ]
}

/// Runs one workload for each subject in turn, so that all get the same share of a noisy machine.
fn compare(
    workload: &Workload,
    subjects: &[Subject],
    real: Option<&Cluster>,
    rounds: u8,
) -> Vec<Row> {
    let (backlog, kafka) = (Backlog::new(workload), Kafka::name(real));
    let run = |subject: &Subject| {
        eprintln!("{kafka}: {}: {}", workload.name, subject.name());
        let kafka = Kafka::new(real, workload)?;
        if workload.is_to_booblik {
            to_booblik::run(workload, subject, &kafka)
        } else {
            runs::run(workload, &backlog, subject, &kafka)
        }
    };
    let is_fit = |subject: &&Subject| match subject {
        _ if workload.has_routes() => matches!(subject, Subject::Relay(_)),
        Subject::ExactlyOnce(_) => !workload.is_to_booblik && real.is_some(),
        _ if workload.is_exactly_once => false,
        Subject::Bare => !workload.is_to_booblik && workload.kind == workload::Kind::Drain,
        Subject::Librdkafka(_) => !workload.is_to_booblik,
        Subject::Relay(_) | Subject::Peer(..) => true,
    };
    let subjects: Vec<_> = subjects.iter().filter(is_fit).collect();
    if real.is_some() && rounds > 1 {
        // Java compiles the broker's hot code during a first run, and transactions have code of their own.
        subjects.iter().take(2).for_each(|subject| drop(run(subject)));
    }
    let mut rows: Vec<_> = subjects.iter().map(|it| Row::new(kafka, workload, it)).collect();
    for _ in 0..rounds {
        for (subject, row) in subjects.iter().zip(&mut rows).filter(|(_, row)| !row.is_refused) {
            match run(subject) {
                Ok(figures) => row.runs.push(figures),
                Err(error) => {
                    eprintln!("{} gets no figures: {error:#}", subject.name());
                    (row.runs, row.is_refused) = (Vec::new(), true);
                }
            }
        }
    }
    rows
}

fn measure(options: &Options, report: &mut Report) -> anyhow::Result<()> {
    let relay =
        std::env::var_os("RELAY_BINARY").context("RELAY_BINARY is not set; run ci/bench")?;
    let peers = (1..).zip(&options.peer).map(|(number, line)| Subject::Peer(number, line.clone()));
    let subjects: Vec<_> = [Subject::Relay, Subject::ExactlyOnce, Subject::Librdkafka]
        .map(|subject| subject(relay.clone().into()))
        .into_iter()
        .chain([Subject::Bare])
        .chain(peers)
        .collect();
    let rounds = if options.quick { 1 } else { options.rounds };
    let mut workloads = workloads(options.quick);
    let only: Vec<_> = options.only.iter().map(|it| it.trim().to_lowercase()).collect();
    let names: Vec<_> = workloads.iter().map(|workload| workload.name).collect();
    let is_named = |name: String| {
        only.iter().any(|it| it.strip_prefix('=').map_or(name.contains(it), |it| name == it))
    };
    workloads.retain(|workload| is_named(workload.name.to_lowercase()));
    ensure!(!workloads.is_empty(), "no workload has {only:?} in its name; they are {names:?}");

    for workload in workloads.iter().filter(|_| !options.real_only) {
        let subjects = if workload.is_compared { &subjects[..] } else { &subjects[..1] };
        report.0.extend(compare(workload, subjects, None, rounds));
    }
    workloads.retain(|it| {
        (it.is_compared || it.is_exactly_once || it.has_routes())
            && it.round_trip_ms == 0
            && !options.mock_only
    });
    if !workloads.is_empty() {
        let cluster =
            Cluster::start(Shape { brokers: 1, is_short_lived: options.quick }, &Extra::default())?;
        cluster.start_coordinators()?;
        for workload in &workloads {
            report.0.extend(compare(workload, &subjects, Some(&cluster), rounds));
        }
    }
    Ok(())
}

/// Writes whatever was measured, even if the rest fails.
fn benchmark(options: &Options) -> anyhow::Result<()> {
    // Cargo starts a benchmark in its package's folder.
    std::env::var_os("CALLER_DIR").map_or(Ok(()), std::env::set_current_dir)?;
    let usual = Path::new(env!("CARGO_TARGET_TMPDIR")).join(if options.quick {
        "bench-quick"
    } else {
        "bench"
    });
    let out = options.out.as_ref().unwrap_or(&usual);
    fs::create_dir_all(out).with_context(|| format!("cannot make {}", out.display()))?;
    let mut report = Report::default();
    let measured = measure(options, &mut report);
    if !report.0.is_empty() {
        let text =
            format!("{}\n{}", report::heading(&options.peer, options.quick), report.tables());
        println!("\n{text}");
        fs::write(out.join("results.md"), text)?;
        fs::write(out.join("chart.svg"), report.chart())?;
        println!("Wrote results.md and chart.svg in {}", out.display());
    }
    measured?;
    ensure!(
        report.0.iter().all(|row| !row.is_refused),
        "some rows have no figures, for the reasons above"
    );
    Ok(())
}

fn main() -> ExitCode {
    set_parent_process_death_signal(Some(Signal::KILL)).ok();
    let result = match Cli::parse() {
        Cli { child: Some(Child::Mock { partitions, round_trip_ms }), .. } => {
            kafka::serve_mock(partitions, round_trip_ms)
        }
        Cli { child: Some(Child::Bare), .. } => bare::main(),
        Cli { child: None, options } => benchmark(&options),
    };
    result
        .inspect_err(|error| eprintln!("error: {error:#}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
