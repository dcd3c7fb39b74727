//! The `booblik-sim` command line. The doc comments below are its help text.

mod commands;

use std::ops::Range;
use std::path::PathBuf;
use std::process::ExitCode;

use booblik_sim::plan::Plan;
use booblik_sim::plan::bug::Bug;
use booblik_sim::plan::generate::Generated;
use booblik_sim::real::demo;
use booblik_sim::real::victim::Victim;

use clap::{Args, Parser};

use self::commands::crash_test::CrashTest;
use self::commands::{Reports, brokers, simulator};

/// Shows that a relay loses nothing. Exits 1 when a guarantee is broken, and 2 on bad usage.
#[derive(Parser)]
#[command(name = "booblik-sim", version)]
enum Command {
    /// Kill the real relay between flush and checkpoint, restart it, and count what arrived
    Demo(Planted),
    /// Kill, starve and confuse any relay between simulated brokers, and judge it from outside
    ///
    /// The program gets the variables of booblik's own relay, and a fresh `STATE_DIR`. Exits 0 if every guarantee is
    /// kept, 1 if one is broken, and 2 if the test could not be made.
    CrashTest(CrashTest),
    /// Play the random plan of each seed, and shrink the first that fails
    Run {
        /// From A up to, and not including, B
        #[arg(long, value_name = "A..B", default_value = "0..1000", value_parser = seeds)]
        seeds: Range<u64>,
        #[command(flatten)]
        reports: Reports,
        #[command(flatten)]
        planted: Planted,
    },
    /// Crash small workloads at every crash point, and again at every crash point of each recovery
    Explore {
        /// Leave out the second crashes, which take minutes
        #[arg(long)]
        singles: bool,
        #[command(flatten)]
        reports: Reports,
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
    Broker(brokers::Broker),
    /// Serve a Kafka cluster that keeps its records in memory
    Kafka(brokers::Kafka),
    /// The child process of the crash harness
    #[command(hide = true)]
    Victim(Victim),
}

#[derive(Args)]
struct Planted {
    /// Plant a bug in the relay; `bugs` lists them
    #[arg(long, value_name = "NAME", value_parser = commands::bug)]
    bug: Option<Bug>,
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
    let status = match Command::parse() {
        Command::Victim(victim) => return victim.main(),
        Command::Demo(planted) => {
            demo::run(planted.bug, commands::print).map(|holds| (!holds).into())
        }
        Command::CrashTest(test) => {
            return test.run().map_or_else(|error| failure(&error, 2), ExitCode::from);
        }
        Command::Run { seeds, reports, planted } => simulator::run(seeds, planted.bug, &reports),
        Command::Explore { singles, reports, planted } => {
            simulator::explore(planted.bug, !singles, &reports)
        }
        Command::Replay { plan, seed, html, planted } => match plan.map_or_else(
            || Ok(Generated::new(seed.unwrap_or(0), planted.bug).plan()),
            |path| Plan::read(&path),
        ) {
            Ok(plan) => {
                simulator::replay(&Plan { bug: planted.bug.or(plan.bug), ..plan }, html.as_deref())
            }
            Err(error) => return failure(&error, 2),
        },
        Command::Bugs => simulator::bugs(),
        Command::Broker(broker) => broker.serve(),
        Command::Kafka(kafka) => kafka.serve(),
    };
    status.map_or_else(|error| failure(&error, 1), ExitCode::from)
}

fn failure(error: &anyhow::Error, status: u8) -> ExitCode {
    eprintln!("error: {}", format!("{error:#}").replace(char::is_control, " "));
    ExitCode::from(status)
}
