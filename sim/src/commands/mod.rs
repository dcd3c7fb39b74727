//! Runs the commands and prints their results. Each command returns its exit status.

pub(crate) mod brokers;
pub(crate) mod crash_test;
pub(crate) mod simulator;

use std::fmt::Display;
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::Context;
use booblik_sim::plan::bug::Bug;
use booblik_sim::report::results::Results;
use indicatif::{ProgressBar, ProgressStyle};

/// Prints a line. A closed pipe is no error, because a reader such as `head` may have seen enough.
pub(crate) fn print(text: impl Display) -> io::Result<()> {
    writeln!(io::stdout(), "{text}")
        .or_else(|error| if error.kind() == ErrorKind::BrokenPipe { Ok(()) } else { Err(error) })
}

/// A progress bar, which is drawn only on a terminal.
fn progress(length: u64) -> anyhow::Result<ProgressBar> {
    Ok(ProgressBar::new(length)
        .with_style(ProgressStyle::with_template("{bar:30} {pos}/{len}, {eta} left {msg}")?))
}

/// A name as the commands spell it.
fn spelling(name: &str) -> String {
    name.trim().to_lowercase().replace('_', "-")
}

pub(crate) fn bug(name: &str) -> Result<Bug, &'static str> {
    spelling(name).parse().map_err(|_| "`booblik-sim bugs` lists the names")
}

fn write(path: &Path, text: &str) -> anyhow::Result<()> {
    std::fs::write(path, text).with_context(|| format!("cannot write {}", path.display()))
}

#[derive(Default, clap::Args)]
pub(crate) struct Reports {
    /// Print one JSON object in place of the text
    #[arg(long)]
    json: bool,
    /// Also write the verdicts as JUnit XML
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
}

impl Reports {
    /// Prints a line for people.
    fn say(&self, text: impl Display) -> io::Result<()> {
        if self.json { Ok(()) } else { print(text) }
    }

    /// Writes the results for programs, and returns the exit status.
    fn write(&self, results: &Results) -> anyhow::Result<u8> {
        if self.json {
            print(serde_json::to_string(results)?)?;
        }
        self.junit.iter().try_for_each(|path| write(path, &results.junit()))?;
        Ok(results.exit_status())
    }
}
