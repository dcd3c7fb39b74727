//! From Kafka to booblik. Every run here is also judged by the checker against all guarantees.

use std::collections::BTreeSet;

use booblik_relay::core::event::Release;
use booblik_sim::history::{Entry, Fact, Fault};
use booblik_sim::plan::crash_point::CrashPoint;
use booblik_sim::plan::{Action, Crash, GroupFault, Quirk, Setup, ToBooblik};

use crate::{append, pick, place, play};

fn setup(partitions: u8, backlog: u8) -> Setup {
    Setup { partitions, backlog, to_booblik: Some(ToBooblik::default()), ..Setup::default() }
}

/// How many records booblik wrote, and how many different ones.
fn written(history: &[Entry]) -> (usize, usize) {
    let runs =
        pick(history, |fact| if let Fact::Stored(it) = fact { Some(&it.payloads) } else { None });
    let all: Vec<_> = runs.into_iter().flatten().collect();
    (all.len(), BTreeSet::from_iter(all).len())
}

/// Each offset that the group stored for partition 0.
fn commits(history: &[Entry]) -> Vec<u64> {
    pick(history, |fact| {
        if let Fact::Committed { offsets, .. } = fact { offsets.get(&0).copied() } else { None }
    })
}

#[test]
fn a_crash_between_the_acknowledgement_and_the_commit_repeats_what_was_not_committed() {
    for (seed, skip) in (0..40).zip((0..8).cycle()) {
        let crash = Crash { at: Some(CrashPoint::AfterFlush), skip, ..Crash::default() };
        let history = play(seed, setup(1, 40), [(0, Action::Crash(vec![crash]))]);
        let (first, second) = history
            .split_at(history.iter().rposition(|it| matches!(it.fact, Fact::Assigned(_))).unwrap());
        let resumed = usize::try_from(commits(second)[0]).unwrap();
        assert!(written(first).0 > resumed);
        assert_eq!((written(second).0, written(&history).1), (40 - resumed, 40));
    }
}

/// Three keyless records go to three partitions. The one before them leaves the turn at partition 1.
#[test]
fn when_the_middle_of_three_partitions_refuses_the_commit_stops_before_its_record() {
    let keyless =
        Setup { to_booblik: Some(ToBooblik { keys: 0, ..ToBooblik::default() }), ..setup(1, 0) };
    let steps = [
        (0, Action::Append { partition: 0, count: 1, bytes: 100 }),
        (1000, Action::Quirk { partition: 2, quirk: Quirk::Unavailable }),
        (0, Action::RefuseConnects { times: 3 }),
        (0, append(0, 3)),
    ];
    let history = play(0, keyless, steps);
    assert_eq!((commits(&history), written(&history)), (vec![0, 1, 2, 4], (4, 4)));
}

#[test]
fn a_refused_request_is_not_overtaken_and_repeats_nothing() {
    for (seed, keys) in (0..90).zip([1, 8, 200].into_iter().cycle()) {
        let to_booblik = Some(ToBooblik { keys, partitions: 1, ..ToBooblik::default() });
        let setup = Setup { to_booblik, window_bytes: 900, window_records: 200, ..setup(1, 200) };
        let refusal = Action::Quirk { partition: 0, quirk: Quirk::Unavailable };
        let history = play(seed, setup, [(400, refusal)]);
        assert!(place(&history, &Fact::Fault(Fault::PartitionUnavailable)).is_some());
        assert_eq!(written(&history), (200, 200));
    }
}

#[test]
fn rebalances_and_clean_stops_under_load_repeat_nothing() {
    for seed in 0..30 {
        let scale = |relays| (250, Action::Scale { relays });
        let steps = [scale(2), scale(3), (250, Action::Stop { down_ms: 100 }), scale(1)];
        let history = play(seed, setup(3, 150), steps);
        let busy = &history[..place(&history, &Fact::Released(Release::Drained)).unwrap()];
        assert!(written(busy).0 < 450);
        assert_eq!(written(&history), (450, 450));
    }
}

#[test]
fn a_relay_that_the_group_has_dropped_has_its_commits_refused() {
    let steps = [
        (0, Action::Scale { relays: 2 }),
        (400, Action::Expire { relay: 0, ms: 3000 }),
        (3000, Action::Wait),
    ];
    let history = play(0, setup(2, 200), steps);
    let (fenced, lost) = (Fact::Fault(Fault::FencedCommit), Fact::Released(Release::Lost));
    assert!(place(&history, &fenced).unwrap() < place(&history, &lost).unwrap());
    assert!((401..=416).contains(&written(&history).0));
}

/// booblik acknowledges after the drain has given up and the partitions have gone to another relay.
#[test]
fn a_late_acknowledgement_or_commit_moves_no_position() {
    let slow_commit = Action::Group(GroupFault::SlowCommit { ms: 12_000 });
    for (seed, delay) in
        (0..20).zip([Action::Delay { ms: 12_000 }, slow_commit].into_iter().cycle())
    {
        let steps = [(300, delay), (100, Action::Scale { relays: 3 }), (14_000, Action::Wait)];
        let history = play(seed, setup(3, 100), steps);
        let gave_up =
            |fact: &Fact| matches!(fact, Fact::Released(Release::Undrained(_))).then_some(());
        assert_eq!((pick(&history, gave_up).len(), written(&history).1), (1, 300));
    }
}

#[test]
fn a_power_cut_at_booblik_takes_back_only_what_it_had_not_acknowledged() {
    let cuts = (20..60)
        .map(|step| play(0, setup(1, 60), [(10 * step, Action::CutBooblikPower { down_ms: 0 })]));
    assert!(
        cuts.filter(|history| place(history, &Fact::Fault(Fault::BooblikPowerCut)).is_some())
            .count()
            > 5
    );
}

#[test]
fn a_long_outage_of_booblik_stops_the_reading_at_the_window() {
    let steps = [(0, Action::RestartBooblik { down_ms: 60_000 }), (60_000, Action::Wait)];
    let history = play(0, setup(3, 255), steps);
    let outage = &history[..history.iter().position(|entry| entry.at_ms >= 60_000).unwrap()];
    let read = pick(outage, |fact| {
        if let Fact::Fetched { offsets, .. } = fact {
            Some(offsets.end - offsets.start)
        } else {
            None
        }
    });
    assert!((1..4096 / 50).contains(&read.iter().sum::<u64>()));
    assert_eq!(written(&history), (765, 765));
}

#[test]
fn offsets_that_hold_no_record_are_committed_past_and_raise_no_alarm() {
    let unserved = || (200, Action::Unserved { partition: 0, count: 3 });
    let expiry = Action::Retention { partition: 0, append: 0, keep_bytes: 0 };
    let steps = [
        unserved(),
        (0, append(0, 2)),
        unserved(),
        (500, Action::Stop { down_ms: 100 }),
        (50, expiry),
    ];
    let history = play(0, setup(1, 0), steps);
    assert_eq!((commits(&history).pop(), written(&history)), (Some(8), (2, 2)));
    assert_eq!(pick(&history, |fact| matches!(fact, Fact::Halted { .. }).then_some(())), []);
}

#[test]
fn a_bad_record_halts_or_is_skipped_and_its_neighbours_are_written_once_at_most() {
    for seed in 0..20 {
        for (oversize, skips, envelope, expected) in [
            (true, false, false, 21),
            (true, true, false, 42),
            (false, false, false, 21),
            (false, true, false, 42),
            (false, false, true, 43),
        ] {
            let to_booblik = Some(ToBooblik { envelope, ..ToBooblik::default() });
            let setup = Setup { to_booblik, skip_bad_records: skips, ..setup(1, 20) };
            let steps = [
                (0, Action::BadRecord { partition: 0, oversize }),
                (0, append(0, 20)),
                (2000, Action::Stop { down_ms: 0 }),
            ];
            assert_eq!(written(&play(seed, setup, steps)), (expected, expected));
        }
    }
}
