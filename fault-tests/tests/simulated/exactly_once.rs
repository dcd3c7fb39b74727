//! Replicas with their positions in Kafka. Every run here is also judged by the checker against all guarantees.

use std::collections::BTreeSet;
use std::num::NonZero;

use booblik_relay::core::error::RunError;
use booblik_sim::history::{Entry, Fact, Fault};
use booblik_sim::plan::crash_point::CrashPoint;
use booblik_sim::plan::{Action, Crash, KafkaFault, Mode, Setup, TransactionFault};

use crate::{append, landed, pick, place, play};

fn setup(partitions: u8, backlog: u8) -> Setup {
    Setup { partitions, backlog, exactly_once: true, mirror: true, ..Setup::default() }
}

/// Every offset up to `last`, which is the record that ends each run.
fn up_to(last: u64) -> Vec<u64> {
    (0..=last).collect()
}

fn has(history: &[Entry], fault: Fault) -> bool {
    place(history, &Fact::Fault(fault)).is_some()
}

fn aborted(history: &[Entry]) -> usize {
    pick(history, |fact| if let Fact::Aborted(it) = fact { Some(it.payloads.len()) } else { None })
        .iter()
        .sum()
}

/// Records for both partitions every 50 ms.
fn load(steps: usize) -> impl Iterator<Item = (u16, Action)> {
    (0..steps).flat_map(|_| [(50, append(0, 3)), (0, append(1, 3))])
}

#[test]
fn a_kill_at_any_point_of_a_transaction_repeats_nothing() {
    let mut aborts = 0;
    for (seed, at) in
        (0..).zip(CrashPoint::all(Mode::ExactlyOnce).into_iter().flat_map(|point| [point; 4]))
    {
        let crash =
            Crash { at: Some(at), skip: u16::try_from(seed % 4).unwrap(), ..Crash::default() };
        let history =
            play(seed, setup(1, 60), [(0, Action::Crash(vec![crash])), (500, Action::Wait)]);
        assert_eq!(landed(&history, 0), up_to(60), "{at}");
        aborts += aborted(&history);
    }
    assert!(aborts > 0);
}

#[test]
fn after_an_unknown_outcome_the_position_is_read_again() {
    use TransactionFault::{DelayedCommit, LostCommit, LostReply, SlowCommit, Timeout};
    for (fault, fired, aborts) in [
        (LostCommit, Fault::LostCommit, 10),
        (LostReply, Fault::LostCommitReply, 0),
        (Timeout, Fault::TransactionTimeout, 10),
        (DelayedCommit, Fault::DelayedCommit, 10),
        (SlowCommit { ms: 12_000 }, Fault::SlowCommit, 0),
        (SlowCommit { ms: 31_000 }, Fault::FencedProducer, 10),
    ] {
        let steps =
            [(1000, Action::Transaction(fault)), (0, append(0, 10)), (33_000, Action::Wait)];
        let history = play(1, setup(1, 5), steps);
        assert!(has(&history, fired), "{fault:?}");
        assert_eq!((landed(&history, 0), aborted(&history)), (up_to(15), aborts), "{fault:?}");
    }
}

#[test]
fn a_late_abort_does_not_reach_the_next_transaction() {
    for seed in 0..20 {
        let faults = [
            Action::Transaction(TransactionFault::DelayedAbort),
            Action::Kafka(KafkaFault::Unacknowledged),
        ];
        let history = play(
            seed,
            setup(2, 0),
            [(1000, Action::Wait)].into_iter().chain(faults.map(|it| (0, it))).chain(load(20)),
        );
        assert!(has(&history, Fault::DelayedAbort));
        assert_eq!([landed(&history, 0), landed(&history, 1)], [up_to(60), up_to(60)]);
    }
}

/// This is an exception to exactly-once delivery that the manual states.
#[test]
fn a_commit_that_the_client_repeats_can_repeat_records_and_loses_none() {
    let repeats = |seed| {
        let history = play(
            seed,
            setup(1, 100),
            [(300, Action::Transaction(TransactionFault::RepeatedCommit))],
        );
        let arrived = landed(&history, 0);
        assert_eq!(BTreeSet::from_iter(arrived.clone()), (0..=100).collect());
        assert!(arrived.len() == 101 || has(&history, Fault::TornTransaction));
        arrived.len() - 101
    };
    assert!((0..100).map(repeats).sum::<usize>() > 0);
}

#[test]
fn rescaling_aborts_nothing_and_spreads_the_partitions() {
    for seed in 0..20 {
        let scale = |relays| [(0, Action::Scale { relays })].into_iter().chain(load(12));
        let history = play(seed, setup(2, 0), [1, 2, 3, 1].into_iter().flat_map(scale));
        let writers = pick(&history, |fact| {
            if let Fact::StateStored { relay, .. } = fact { Some(*relay) } else { None }
        });
        assert!(BTreeSet::from_iter(writers).len() > 1);
        assert_eq!(
            (landed(&history, 0), landed(&history, 1), aborted(&history)),
            (up_to(144), up_to(144), 0)
        );
    }
}

#[test]
fn a_replica_that_wakes_is_fenced_wherever_it_was_paused() {
    let mut fenced = 0;
    for wait_ms in (0..600).step_by(10) {
        let pause =
            [(0, Action::Scale { relays: 2 }), (wait_ms, Action::Pause { relay: 0, ms: 1500 })];
        let history = play(wait_ms.into(), setup(2, 100), pause.into_iter().chain(load(50)));
        assert_eq!([landed(&history, 0), landed(&history, 1)], [up_to(250), up_to(250)]);
        fenced += usize::from(has(&history, Fault::FencedProducer));
    }
    assert!(fenced > 10);
}

#[test]
fn latest_is_stored_once_for_all_and_a_later_partition_is_read_whole() {
    for seed in 0..20 {
        let steps = [
            (0, Action::Scale { relays: 3 }),
            (1500, append(1, 2)),
            (0, Action::Kill { relay: 1, down_ms: 100 }),
            (0, Action::AddPartition { append: 4 }),
        ];
        let history = play(seed, Setup { start_latest: true, ..setup(3, 10) }, steps);
        assert_eq!(
            [0, 1, 3].map(|at| landed(&history, at)),
            [vec![10], vec![10, 11, 12], up_to(4)]
        );
    }
}

#[test]
fn each_refused_record_meets_its_policy_and_no_neighbour_repeats() {
    let large = || Action::Append { partition: 0, count: 2, bytes: 200 };
    let steps = || {
        [
            Action::SizeLimit { bytes: 100 },
            append(0, 5),
            large(),
            append(0, 5),
            large(),
            append(0, 1),
        ]
        .map(|it| (0, it))
    };
    for seed in 0..10 {
        let history = play(
            seed,
            Setup { skip_bad_records: true, dead_letters: true, ..setup(1, 0) },
            steps(),
        );
        assert_eq!(landed(&history, 0), [0, 1, 2, 3, 4, 7, 8, 9, 10, 11, 14, 15]);
        assert_eq!(landed(&play(seed, setup(1, 0), steps()), 0), up_to(4));
    }
}

#[test]
fn the_rate_limit_is_reached_by_one_partition_and_shared_by_several() {
    for (partitions, backlog) in [(1, 240), (3, 80)] {
        let setup = Setup {
            max_records_per_second: NonZero::new(80),
            window_records: 1000,
            window_bytes: 60_000,
            ..setup(partitions, backlog)
        };
        let sends =
            play(0, setup, []).into_iter().filter(|entry| matches!(entry.fact, Fact::Sent(_)));
        let at_ms: Vec<_> = sends.map(|entry| entry.at_ms).collect();
        assert!((2700..3400).contains(&(at_ms[at_ms.len() - 1] - at_ms[0])), "{at_ms:?}");
    }
}

#[test]
fn transactions_grow_only_while_they_are_quick() {
    let largest = |bytes_per_second| {
        let quota = Action::Quota { bytes_per_second: NonZero::new(bytes_per_second).unwrap() };
        let backlog = Action::Append { partition: 0, count: 250, bytes: 248 };
        let setup = Setup {
            window_records: 1000,
            window_bytes: 60_000,
            segment_bytes: 60_000,
            ..setup(1, 0)
        };
        let history = play(0, setup, [(0, quota), (0, backlog), (65_000, Action::Wait)]);
        let placed = pick(&history, |fact| {
            if let Fact::StateStored { positions, .. } = fact {
                Some(positions[&0].next)
            } else {
                None
            }
        });
        placed.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap()
    };
    assert!(2 * largest(60_000) > 3 * largest(1000), "{} {}", largest(60_000), largest(1000));
}

#[test]
fn a_stop_finishes_an_open_transaction_or_says_that_it_could_not() {
    for (ms, exit) in [(3000, Ok(())), (12_000, Err(RunError::Unfinished))] {
        let steps = [
            (1000, Action::Kafka(KafkaFault::SlowAck { ms })),
            (0, append(0, 5)),
            (300, Action::Stop { down_ms: 0 }),
            (9000, Action::Wait),
        ];
        let history = play(0, setup(1, 1), steps);
        assert_eq!(
            pick(&history, |fact| if let Fact::Exited(it) = fact { Some(it) } else { None })[0],
            &exit
        );
        assert_eq!((landed(&history, 0), aborted(&history) > 0), (up_to(6), exit.is_err()));
    }
}
