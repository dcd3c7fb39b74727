//! Crashes small workloads at every crash point that they pass, with every disk state that the
//! crash can leave.
//!
//! A crash changes nothing before it strikes, so a run without a crash lists the crash points to
//! try. A run with one crash then lists the crash points of its recovery, which gives the pairs.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, PoisonError};

use indicatif::ProgressBar;

use super::sweep::{Sweep, on_all_cores};
use crate::plan::bug::Bug;
use crate::plan::{
    Action, Crash, KafkaFault, Plan, Reload, Setup, Step, ToBooblik, TransactionFault,
};
use crate::world::passed_points;

pub fn workloads() -> Vec<(&'static str, Plan)> {
    let append = |partition, count| Action::Append { partition, count, bytes: 0 };
    let small = Setup { backlog: 3, window_records: 2, mirror: true, ..Setup::default() };
    let once = Setup { exactly_once: true, ..small.clone() };
    let back = Setup { to_booblik: Some(ToBooblik::default()), ..small.clone() };
    vec![
        ("a backlog, and five idle seconds", Plan::new(small.clone(), [(4600, Action::Wait)])),
        (
            "two partitions, imported",
            Plan::new(
                Setup {
                    partitions: 2,
                    backlog: 12,
                    imported: Some(11),
                    mirror: false,
                    ..small.clone()
                },
                [(300, append(1, 1))],
            ),
        ),
        ("from latest, with a failed delivery", {
            let steps = [(150, Action::Kafka(KafkaFault::Unacknowledged)), (0, append(0, 2))];
            Plan::new(Setup { start_latest: true, ..small.clone() }, steps)
        }),
        (
            "a stop under load",
            Plan::new(Setup { backlog: 5, ..small.clone() }, [(150, Action::Stop { down_ms: 0 })]),
        ),
        ("a lost tail, replayed", {
            let steps = [
                (200, Action::LoseTail { partition: 0, count: 1, refill: 1 }),
                (1700, Action::Wait),
            ];
            Plan::new(Setup { backlog: 2, replay_rewinds: true, ..small.clone() }, steps)
        }),
        ("a dead letter", {
            let setup =
                Setup { backlog: 0, skip_bad_records: true, dead_letters: true, ..back.clone() };
            Plan::new(
                setup,
                [(0, Action::BadRecord { partition: 0, oversize: false }), (300, Action::Wait)],
            )
        }),
        (
            "to booblik, with a power cut there",
            Plan::new(
                back.clone(),
                [(200, Action::CutBooblikPower { down_ms: 0 }), (600, Action::Wait)],
            ),
        ),
        (
            "to booblik, with a rebalance",
            Plan::new(
                Setup { partitions: 2, ..back },
                [(200, Action::Scale { relays: 2 }), (600, Action::Wait)],
            ),
        ),
        ("exactly once, with a lost reply", {
            let steps =
                [(300, Action::Transaction(TransactionFault::LostReply)), (400, Action::Wait)];
            Plan::new(Setup { imported: Some(1), ..once.clone() }, steps)
        }),
        ("exactly once, with a rebalance", {
            let steps =
                [(300, Action::Scale { relays: 2 }), (0, append(1, 2)), (300, Action::Wait)];
            Plan::new(Setup { partitions: 2, start_latest: true, ..once }, steps)
        }),
        (
            "three routes, and a reload under load",
            Plan::new(
                Setup { backlog: 5, routes: true, ..small },
                [(150, Action::Reload(Reload::Renamed))],
            ),
        ),
    ]
}

#[derive(Debug)]
pub struct Explored {
    pub points: usize,
    pub singles: u64,
    pub pairs: u64,
    pub sweep: Sweep,
}

pub fn with_crashes(workload: &Plan, chain: Vec<Crash>) -> Plan {
    let mut plan = workload.clone();
    plan.steps.insert(0, Step { wait_ms: 0, action: Action::Crash(chain) });
    plan
}

/// Lists the crashes to try at each crash point after the plan's last crash: a kill, and a power
/// cut for each disk state that a cut can leave.
fn crashes(plan: &Plan) -> Vec<Crash> {
    let at_point = |(skip, (_, cuts)): (u16, (_, Vec<_>))| {
        std::iter::once(None).chain(cuts.into_iter().map(Some)).map(move |power_cut| Crash {
            at: None,
            skip,
            power_cut,
            down_ms: 0,
        })
    };
    (0..).zip(passed_points(plan)).flat_map(at_point).collect()
}

pub fn explore(
    workload: &Plan,
    bug: Option<Bug>,
    with_pairs: bool,
    progress: &ProgressBar,
) -> Explored {
    let workload = &Plan { bug, ..workload.clone() };
    let (firsts, sweep, singles) = (crashes(workload), Mutex::default(), AtomicU64::new(0));
    progress.reset();
    progress.set_length(firsts.len() as u64);
    on_all_cores(0..firsts.len() as u64, |number| {
        let Some(first) = usize::try_from(number).ok().and_then(|index| firsts.get(index)) else {
            return false;
        };
        progress.inc(1);
        singles.fetch_add(1, Ordering::Relaxed);
        let single = with_crashes(workload, vec![first.clone()]);
        let seconds = if with_pairs { crashes(&single) } else { Vec::new() };
        let pairs =
            seconds.into_iter().map(|second| with_crashes(workload, vec![first.clone(), second]));
        std::iter::once(single).chain(pairs).all(|plan| Sweep::judge(&sweep, number, plan))
    });
    let (sweep, singles): (Sweep, _) =
        (sweep.into_inner().unwrap_or_else(PoisonError::into_inner), singles.into_inner());
    let points = firsts.iter().filter(|crash| crash.power_cut.is_none()).count();
    Explored { points, singles, pairs: sweep.coverage.runs - singles, sweep }
}
