//! The production pipeline under the deterministic simulator.
#![allow(clippy::unwrap_used, clippy::panic)]

mod guarantees;
mod harness;
mod scenarios;
mod scripted;
mod to_booblik;

use booblik_sim::checker::check;
use booblik_sim::history::{Entry, Fact};
use booblik_sim::plan::{Action, Plan};
use booblik_sim::{timeline, world};

fn append(partition: u8, count: u8) -> Action {
    Action::Append { partition, count, bytes: 24 }
}

/// The history of a plan in which every guarantee must hold.
#[track_caller]
fn holds(plan: &Plan) -> Vec<Entry> {
    let history = world::play(plan);
    let violations = check(&plan.setup, &history);
    assert!(
        violations.is_empty(),
        "{}\n{}",
        timeline::trace(&history, &violations),
        plan.to_json()
    );
    history
}

/// The offsets of a partition as they were written to Kafka, repeats included.
fn landed(history: &[Entry], partition: u32) -> Vec<u64> {
    let offsets = |entry: &Entry| match &entry.fact {
        Fact::Landed(records) if records.partition == partition => records.offsets(),
        _ => 0..0,
    };
    history.iter().flat_map(offsets).collect()
}
