//! `booblik-sim` as a user runs it.
#![allow(clippy::unwrap_used, clippy::disallowed_types, clippy::disallowed_methods)]

mod brokers;
mod crash_test;
mod planted;
mod simulator;

use std::path::Path;
use std::process::Command;

use serde_json::Value;

const SIM: &str = env!("CARGO_BIN_EXE_booblik-sim");

/// The arguments are split as a shell would. No command may let the user's own setting reach a relay.
fn command(dir: &Path, arguments: &str) -> Command {
    let mut command = Command::new(SIM);
    command.args(shlex::split(arguments).unwrap()).current_dir(dir).env("RELAY_START", "latest");
    command
}

/// The exit status, and standard output followed by standard error.
fn sim_in(dir: &Path, arguments: &str) -> (i32, String) {
    let output = command(dir, arguments).output().unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
    )
}

fn sim(arguments: &str) -> (i32, String) {
    sim_in(Path::new("."), arguments)
}

/// The exit status, and the one JSON object that is all of standard output.
fn json_in(dir: &Path, arguments: &str) -> (i32, Value) {
    let output = command(dir, arguments).output().unwrap();
    (output.status.code().unwrap(), serde_json::from_slice(&output.stdout).unwrap())
}

/// The broken verdicts of all scenarios.
fn broken(results: &Value) -> Vec<&Value> {
    let verdicts = results["scenarios"]
        .as_array()
        .unwrap()
        .iter()
        .flat_map(|it| it["verdicts"].as_array().unwrap());
    verdicts.filter(|it| it["outcome"] == "broken").collect()
}

fn read(dir: &Path, name: &str) -> String {
    std::fs::read_to_string(dir.join(name)).unwrap()
}
