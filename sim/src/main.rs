//! The `booblik-sim` command line. The doc comments below are its help text.

mod commands;

use std::ops::Range;
use std::path::PathBuf;
use std::process::ExitCode;

use booblik_sim::brokers::booblik::{Broker, DEFAULT_SEGMENT_BYTES};
use booblik_sim::plan::Plan;
use booblik_sim::plan::bug::Bug;
use booblik_sim::plan::generate::Generated;
use booblik_sim::real::demo;
use booblik_sim::real::victim::Victim;
use clap::builder::RangedU64ValueParser;
use clap::{Args, Parser};

/// Shows that booblik-relay loses nothing. Exits 1 when a guarantee is broken, and 2 on bad usage.
#[derive(Parser)]
#[command(name = "booblik-sim", version)]
enum Command {
    /// Kill the real relay between flush and checkpoint, restart it, and count what arrived
    Demo(Planted),
    /// Play the random plan of each seed, and shrink the first that fails
    Run {
        /// From A up to, and not including, B
        #[arg(long, value_name = "A..B", default_value = "0..1000", value_parser = seeds)]
        seeds: Range<u64>,
        #[command(flatten)]
        planted: Planted,
    },
    /// Crash small workloads at every crash point, and again at every crash point of each recovery
    Explore {
        /// Leave out the second crashes, which take minutes
        #[arg(long)]
        singles: bool,
        #[command(flatten)]
        planted: Planted,
    },
    /// Print the trace of one seed or saved plan
    Replay {
        /// A saved plan
        #[arg(value_name = "PLAN.json", required_unless_present = "seed", conflicts_with = "seed")]
        plan: Option<PathBuf>,
        /// The seed whose plan to play
        #[arg(long)]
        seed: Option<u64>,
        /// Also write a page with a timeline for each partition
        #[arg(long, value_name = "FILE")]
        html: Option<PathBuf>,
        #[command(flatten)]
        planted: Planted,
    },
    /// List the bugs that can be planted, and the guarantee that each breaks
    Bugs,
    /// Serve a booblik broker that keeps its records in memory
    Broker {
        /// The address to listen on; port 0 takes any free one
        #[arg(long, default_value = "127.0.0.1:9092")]
        listen: String,
        /// Topics and their partition counts, such as a:3,b:1
        #[arg(long, required = true, value_delimiter = ',', value_parser = commands::topic)]
        topics: Vec<(String, u16)>,
        /// The size of a segment, which no record can exceed
        #[arg(long, default_value_t = DEFAULT_SEGMENT_BYTES, value_parser = RangedU64ValueParser::<usize>::new().range(9..1 << 31))]
        segment_bytes: usize,
        /// Drop a partition's oldest segments while it is larger than this [default: keep all]
        #[arg(long)]
        retention_bytes: Option<usize>,
    },
    /// Serve a Kafka cluster that keeps its records in memory, for producers and for consumers without a group
    Kafka(commands::Kafka),
    /// The child process of the crash harness
    #[command(hide = true)]
    Victim(Victim),
}

#[derive(Args)]
struct Planted {
    /// Plant a bug in the relay; `bugs` lists them
    #[arg(long, value_name = "NAME", value_parser = bug)]
    bug: Option<Bug>,
}

fn bug(name: &str) -> Result<Bug, &'static str> {
    name.trim()
        .to_lowercase()
        .replace('_', "-")
        .parse()
        .map_err(|_| "`booblik-sim bugs` lists the names")
}

fn seeds(text: &str) -> Result<Range<u64>, &'static str> {
    let range = || {
        text.split_once("..")
            .and_then(|(from, to)| Some(from.trim().parse().ok()?..to.trim().parse().ok()?))
    };
    range()
        .filter(|range| !range.is_empty())
        .ok_or("write two whole numbers, the smaller first, such as 0..1000")
}

fn main() -> ExitCode {
    let holds = match Command::parse() {
        Command::Victim(victim) => return victim.main(),
        Command::Demo(planted) => demo::run(planted.bug, commands::print),
        Command::Run { seeds, planted } => commands::run(seeds, planted.bug),
        Command::Explore { singles, planted } => commands::explore(planted.bug, !singles),
        Command::Replay { plan, seed, html, planted } => match plan.map_or_else(
            || Ok(Generated::new(seed.unwrap_or(0), planted.bug).plan()),
            |path| Plan::read(&path),
        ) {
            Ok(plan) => {
                commands::replay(&Plan { bug: planted.bug.or(plan.bug), ..plan }, html.as_deref())
            }
            Err(error) => return failure(&error, 2),
        },
        Command::Kafka(kafka) => commands::kafka(&kafka),
        Command::Bugs => commands::bugs(),
        Command::Broker { listen, topics, segment_bytes, retention_bytes } => {
            commands::broker(Broker::new(segment_bytes, retention_bytes), &topics, &listen)
        }
    };
    holds.map_or_else(|error| failure(&error, 1), |holds| ExitCode::from(u8::from(!holds)))
}

fn failure(error: &anyhow::Error, status: u8) -> ExitCode {
    eprintln!("error: {}", format!("{error:#}").replace(char::is_control, " "));
    ExitCode::from(status)
}
