//! Markers that Kafka drops or delivers late. Every run here is also judged by the checker against all guarantees.

use std::collections::BTreeSet;

use booblik_sim::checker::check;
use booblik_sim::history::{Entry, Fact, Fault};
use booblik_sim::plan::bug::Bug;
use booblik_sim::plan::guarantee::Guarantee;
use booblik_sim::plan::{Action, MarkerFault, Plan, Setup};
use booblik_sim::world;

use crate::{append, holds, landed, pick, place};

/// The fault strikes a transaction under load, and the replica is killed `kill_ms` later, if at all.
fn plan(seed: u64, fault: MarkerFault, kill_ms: Option<u16>) -> Plan {
    let setup = Setup {
        exactly_once: true,
        mirror: seed.is_multiple_of(2),
        backlog: 5,
        ..Setup::default()
    };
    let kill = kill_ms.map(|ms| (ms, Action::Kill { relay: 0, down_ms: 0 }));
    let steps = [(1000, Action::Marker(fault)), (0, append(0, 40))].into_iter().chain(kill);
    Plan { seed, ..Plan::new(setup, steps.chain([(1000, Action::Wait)])) }
}

fn plans(fault: MarkerFault) -> impl Iterator<Item = Plan> {
    (0..40_u16).map(move |number| plan(number.into(), fault, (number * 10).checked_sub(100)))
}

/// How many records arrived again, and how many the relay said might.
fn repeats(history: &[Entry]) -> (u64, u64) {
    let arrived = landed(history, 0);
    assert_eq!(BTreeSet::from_iter(arrived.clone()), (0..=45).collect());
    let counted =
        pick(history, |fact| if let Fact::Repeated(count) = fact { Some(*count) } else { None });
    (arrived.len() as u64 - 46, counted.into_iter().sum())
}

#[test]
fn a_dropped_marker_or_a_late_abort_loses_nothing_and_each_repeat_is_counted() {
    let mut total = 0;
    for plan in plans(MarkerFault::Dropped).chain(plans(MarkerFault::DelayedAbort)) {
        let (repeated, counted) = repeats(&holds(&plan));
        assert!(repeated <= counted, "{repeated} and {counted}: {}", plan.to_json());
        total += repeated;
    }
    assert!(total > 0);
}

/// While booblik is away, no later commit ends the transaction.
#[test]
fn a_hanging_transaction_is_reported_and_aborting_it_loses_nothing() {
    let mut plan = plan(2, MarkerFault::Dropped, Some(300));
    plan.steps[1].action = append(0, 1);
    plan.steps[2].action = Action::RestartBooblik { down_ms: 60_000 };
    plan.steps[3].wait_ms = 50_000;
    let history = holds(&plan);
    assert!(place(&history, &Fact::Fault(Fault::HangingTransaction)).is_some());
    assert_eq!(landed(&history, 0), [0, 1, 2, 3, 4, 5, 6]);
}

#[test]
fn a_relay_that_trusts_the_commit_loses_records_to_either() {
    for fault in [MarkerFault::Dropped, MarkerFault::DelayedAbort] {
        let loses = |plan: Plan| {
            let history = world::play(&Plan { bug: Some(Bug::TrustsTheCommit), ..plan.clone() });
            check(&plan.setup, &history).iter().any(|it| it.guarantee == Guarantee::NoLoss)
        };
        assert!(plans(fault).any(loses), "{fault:?}");
    }
}

#[test]
fn a_marker_that_is_dropped_in_the_state_topic_repeats_nothing_and_needs_no_operator() {
    for plan in plans(MarkerFault::DroppedInState) {
        let history = holds(&plan);
        assert!(place(&history, &Fact::Fault(Fault::DroppedMarker)).is_some());
        assert_eq!(
            (repeats(&history), place(&history, &Fact::Fault(Fault::HangingTransaction))),
            ((0, 0), None)
        );
    }
}

#[test]
fn a_late_commit_repeats_nothing_unless_the_replica_dies_in_that_transaction() {
    for seed in 0..10 {
        assert_eq!(repeats(&holds(&plan(seed, MarkerFault::DelayedCommit, None))), (0, 0));
    }
}
