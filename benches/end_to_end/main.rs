//! The shipped binary between the simulated broker and a Kafka in another process, beside a bare
//! producer and any other relay. `ci/bench` runs it, and `docs/performance.md` explains it.
#![allow(clippy::disallowed_types, clippy::disallowed_methods, clippy::cast_precision_loss)]

mod bare;
mod kafka;
mod payload;
mod report;
mod runs;
mod subject;

use std::fs;
use std::path::PathBuf;

use anyhow::Context;
use booblik_sim::cluster::{Cluster, Shape};
use clap::{Args, Parser, Subcommand};

use self::kafka::Kafka;
use self::report::{Report, Row};
use self::runs::{Backlog, Workload};
use self::subject::Subject;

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
struct Options {
    /// Also measure this relay: one shell command, which is given the relay's variables
    #[arg(long, value_name = "COMMAND")]
    peer: Vec<String>,
    /// Leave out real Kafka, which needs a container engine
    #[arg(long)]
    mock_only: bool,
    /// Only the workloads whose name has this text in it
    #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
    only: String,
    /// Each figure is the median of this many runs
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..100))]
    rounds: u8,
    /// One small run of everything, to show that it works; its figures mean nothing
    #[arg(long)]
    quick: bool,
    /// Where results.md and chart.svg go
    #[arg(long, value_name = "DIR", default_value = concat!(env!("CARGO_TARGET_TMPDIR"), "/bench"))]
    out: PathBuf,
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
    Bare(bare::Bare),
}

fn workloads(quick: bool) -> Vec<Workload> {
    let of = |name, records: u64, bytes| Workload {
        name,
        records: if quick { records.div_ceil(100) } else { records },
        bytes,
        partitions: 3,
        kind: runs::Kind::Drain,
        round_trip_ms: 0,
        variables: &[],
        is_compared: false,
    };
    let (small, large) = (|name| of(name, 10_000_000, 100), |name| of(name, 2_000_000, 1024));
    let stalled = |workload| Workload { kind: runs::Kind::Stalled, ..workload };
    let wide = |workload| Workload { partitions: 64, ..workload };
    let steady = |name| Workload { kind: runs::Kind::Steady, ..of(name, 50_000, 100) };
    let far = |workload| Workload { round_trip_ms: 10, ..workload };
    let traced = &[("RELAY_PARTITIONING", "mirror"), ("RELAY_PROVENANCE_HEADERS", "on")];
    vec![
        Workload { is_compared: true, ..small("100 B") },
        Workload { is_compared: true, ..large("1 KiB") },
        Workload { is_compared: true, ..steady("100 B at 10,000/s") },
        far(steady("100 B at 10,000/s, Kafka 10 ms away")),
        of("100 B, a tenth of the backlog", 1_000_000, 100),
        Workload { variables: traced, ..of("100 B, mirrored, with headers", 3_000_000, 100) },
        wide(small("100 B, 64 partitions")),
        far(of("1 KiB, Kafka 10 ms away", 500_000, 1024)),
        stalled(small("100 B, Kafka stalled")),
        stalled(large("1 KiB, Kafka stalled")),
        wide(stalled(large("1 KiB, 64 partitions, Kafka stalled"))),
        Workload { kind: runs::Kind::Idle, ..of("idle", 3000, 100) },
    ]
}

fn measure(options: &Options) -> anyhow::Result<Report> {
    let relay =
        std::env::var_os("RELAY_BINARY").context("RELAY_BINARY is not set; run ci/bench")?;
    let peers = options
        .peer
        .iter()
        .cloned()
        .enumerate()
        .map(|(index, command)| Subject::Peer(index + 1, command));
    let subjects: Vec<_> =
        [Subject::Relay(relay.into()), Subject::Bare].into_iter().chain(peers).collect();
    let mut workloads = workloads(options.quick);
    workloads
        .retain(|workload| workload.name.to_lowercase().contains(&options.only.to_lowercase()));
    anyhow::ensure!(!workloads.is_empty(), "no workload has {:?} in its name", options.only);

    let mut report = Report::default();
    let mut run_all = |real: Option<&Cluster>| -> anyhow::Result<()> {
        for workload in workloads.iter().filter(|workload| workload.is_compared || real.is_none()) {
            let subjects = if workload.is_compared { &subjects[..] } else { &subjects[..1] };
            let (backlog, kafka) = (Backlog::new(workload), Kafka::name(real));
            let run = |subject: &Subject| {
                eprintln!("{kafka}: {}: {}", workload.name, subject.name());
                runs::run(workload, &backlog, subject, &Kafka::new(real, workload)?)
            };
            if real.is_some() && !options.quick {
                // Java compiles the broker's hot code during a first run.
                run(&Subject::Bare)?;
            }
            // Taking turns gives every subject the same share of a noisy machine.
            let mut rows: Vec<_> =
                subjects.iter().map(|it| Row::new(kafka, workload, it)).collect();
            for _ in 0..if options.quick { 1 } else { options.rounds } {
                for (subject, row) in subjects.iter().zip(&mut rows) {
                    row.runs.push(
                        run(subject)
                            .with_context(|| format!("{} gets no figures", subject.name()))?,
                    );
                }
            }
            report.0.extend(rows);
        }
        Ok(())
    };
    run_all(None)?;
    if !options.mock_only {
        run_all(Some(&Cluster::start(Shape { brokers: 1, is_short_lived: options.quick })?))?;
    }
    Ok(report)
}

fn main() -> anyhow::Result<()> {
    match Cli::parse() {
        Cli { child: Some(Child::Mock { partitions, round_trip_ms }), .. } => {
            kafka::serve_mock(partitions, round_trip_ms)
        }
        Cli { child: Some(Child::Bare(bare)), .. } => bare.main(),
        Cli { child: None, options } => {
            let out = &options.out;
            fs::create_dir_all(out).with_context(|| format!("cannot make {}", out.display()))?;
            let report = measure(&options)?;
            println!("\n{}", report.tables());
            fs::write(out.join("results.md"), report.tables())?;
            fs::write(out.join("chart.svg"), report.chart())?;
            println!("Wrote results.md and chart.svg in {}", out.display());
            Ok(())
        }
    }
}
