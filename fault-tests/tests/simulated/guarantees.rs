//! The guarantees. Every run here is also judged by the checker against all of them.

use std::collections::BTreeSet;

use booblik_sim::history::{Entry, Fact};
use booblik_sim::plan::crash_point::CrashPoint;
use booblik_sim::plan::{Action, Crash, Damage, Data, KafkaFault, Names, Plan, PowerCut, Setup};
use booblik_sim::search::explore::{explore, workloads};
use booblik_sim::search::sweep::Sweep;
use indicatif::ProgressBar;
use strum::VariantArray;

use crate::{append, holds, landed};

fn crash(at: CrashPoint, skip: u16, power_cut: Option<PowerCut>) -> Action {
    Action::Crash(vec![Crash { at: Some(at), skip, power_cut, down_ms: 0 }])
}

fn power_cuts() -> impl Iterator<Item = PowerCut> {
    Names::VARIANTS
        .iter()
        .flat_map(|&names| Data::VARIANTS.iter().map(move |&data| PowerCut { names, data }))
}

/// Partition 0's position at each start that found one.
fn resumes(history: &[Entry]) -> Vec<u64> {
    history
        .iter()
        .filter_map(|entry| {
            if let Fact::Loaded(positions) = &entry.fact {
                Some(positions.get(&0)?.next)
            } else {
                None
            }
        })
        .collect()
}

#[test]
fn a_crash_between_flush_and_checkpoint_delivers_at_least_once() {
    for (seed, power_cut) in (0..).zip(power_cuts().map(Some).chain([None])) {
        for flushes in 0..8 {
            let setup = Setup { backlog: 40, ..Setup::default() };
            let history = holds(&Plan {
                seed,
                ..Plan::new(setup, [(0, crash(CrashPoint::AfterFlush, flushes, power_cut))])
            });
            let died = history
                .iter()
                .position(|entry| entry.fact == Fact::Crashed(Some(CrashPoint::AfterFlush)))
                .unwrap();
            let (resumed, arrived) = (resumes(&history)[0], landed(&history, 0));
            let times = |offset| arrived.iter().filter(|&&other| other == offset).count();

            let unsaved: Vec<_> = landed(&history[..died], 0)
                .into_iter()
                .filter(|&offset| offset >= resumed)
                .collect();
            assert!(!unsaved.is_empty() && unsaved.iter().all(|&offset| times(offset) == 2));
            assert!(
                (0..resumed).all(|offset| times(offset) == 1)
                    && (resumed..=40).all(|offset| times(offset) >= 1)
            );
        }
    }
}

/// The position goes from 12 to 13. Either number would read as 1 if it were cut short.
#[test]
fn no_truncated_offset_is_replayed_whenever_the_power_fails_in_a_save() {
    let mut seen = BTreeSet::new();
    for &point in CrashPoint::VARIANTS.iter().filter(|&&point| point >= CrashPoint::BeforeCreate) {
        for power_cut in power_cuts() {
            let steps = [(1000, crash(point, 0, Some(power_cut))), (0, append(0, 1))];
            let resumed =
                resumes(&holds(&Plan::new(Setup { backlog: 12, ..Setup::default() }, steps)));
            let is_allowed =
                resumed == [13] || resumed == [12] && point != CrashPoint::AfterDirFsync;
            assert!(is_allowed, "{resumed:?} after {power_cut:?} at {point}");
            seen.extend(resumed);
        }
    }
    assert_eq!(seen, [12, 13].into());
}

#[test]
fn no_truncated_offset_is_replayed_from_a_checkpoint_damaged_at_rest() {
    for &how in Damage::VARIANTS {
        for at in (0..1000).step_by(37) {
            let history = holds(&Plan::new(
                Setup { backlog: 12, ..Setup::default() },
                [(1000, Action::DamageCheckpoint { how, at })],
            ));
            assert!(
                history.iter().any(|entry| matches!(entry.fact, Fact::Exited(Err(_)))),
                "{how:?} at {at} was not refused"
            );
            assert_eq!((resumes(&history), landed(&history, 0).len()), (vec![12], 13));
        }
    }
}

#[test]
fn clean_stops_and_faults_of_booblik_and_the_network_repeat_nothing() {
    let faults = [
        Action::Stop { down_ms: 0 },
        Action::RestartBooblik { down_ms: 50 },
        Action::Reset { after_bytes: 100 },
    ];
    for (seed, fault) in (0..60).zip(faults.iter().cycle()) {
        let steps = [(100, append(0, 100)), (5 * seed, fault.clone())];
        let plan = Plan {
            seed: seed.into(),
            ..Plan::new(Setup { mirror: true, window_bytes: 1500, ..Setup::default() }, steps)
        };
        assert_eq!(landed(&holds(&plan), 0), (0..=100).collect::<Vec<_>>());
    }
}

#[test]
fn mirrored_partitions_keep_their_order_through_every_kafka_fault() {
    let faults = [
        KafkaFault::Unacknowledged,
        KafkaFault::Partial { at: 2 },
        KafkaFault::FullQueue { at: 1 },
        KafkaFault::Fatal,
        KafkaFault::NoOffset,
        KafkaFault::Silent,
    ];
    for fault in faults {
        for wait_ms in (0..300).step_by(30) {
            let plan = Plan::new(
                Setup { mirror: true, backlog: 50, ..Setup::default() },
                [(wait_ms, Action::Kafka(fault))],
            );
            let (mut arrived, mut seen) = (landed(&holds(&plan), 0), BTreeSet::new());
            arrived.retain(|&offset| seen.insert(offset));
            assert_eq!(arrived, (0..=50).collect::<Vec<_>>(), "{fault:?} after {wait_ms} ms");
        }
    }
}

#[test]
fn a_rewind_is_noticed_on_reconnect_and_on_restart_however_the_log_refills() {
    for refill in [0, 2, 3, 4] {
        for while_down in [false, true] {
            let first = if while_down { Action::Stop { down_ms: 500 } } else { Action::Wait };
            let steps = [
                (500, first),
                (100, Action::LoseTail { partition: 0, count: 3, refill }),
                (2000, Action::Wait),
            ];
            let history = holds(&Plan::new(Setup { backlog: 10, ..Setup::default() }, steps));
            assert!(history.iter().any(|entry| matches!(entry.fact, Fact::Halted { .. })));
            assert_eq!(landed(&history, 0).len(), 10);
        }
    }
}

#[test]
fn every_guarantee_holds_after_every_single_crash() {
    let mut points = BTreeSet::new();
    for (name, workload) in workloads() {
        let Sweep { coverage, failure } =
            explore(&workload, None, false, &ProgressBar::hidden()).sweep;
        assert!(failure.is_none(), "{name}: {failure:#?}");
        assert_eq!(
            coverage.points.values().sum::<u64>(),
            coverage.runs,
            "{name}: each run crashes once"
        );
        points.extend(coverage.points.into_keys());
    }
    assert_eq!(Vec::from_iter(points), CrashPoint::VARIANTS);
}

/// The `harness` tests play more seeds. These few keep the loop of editing and testing short.
#[test]
fn every_guarantee_holds_in_the_first_random_plans() {
    let Sweep { failure, .. } = Sweep::seeds(0..500, None, &ProgressBar::hidden());
    assert!(failure.is_none(), "{failure:#?}");
}

#[test]
fn plans_that_once_failed_pass() {
    let plans =
        std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/plans")).unwrap();
    let histories: Vec<_> =
        plans.map(|entry| holds(&Plan::read(&entry.unwrap().path()).unwrap())).collect();
    assert!(histories.len() >= 2);
}
