//! Rate limits, quotas and refused envelopes, towards Kafka in both modes.

use std::num::NonZero;

use booblik_sim::history::Fact;
use booblik_sim::plan::{Action, Setup, ToBooblik};

use crate::{append, landed, pick, play};

fn both_modes(setup: &Setup) -> [Setup; 2] {
    [false, true].map(|exactly_once| Setup { exactly_once, mirror: true, ..setup.clone() })
}

#[test]
fn a_limit_of_one_record_a_second_is_progress() {
    let slow = Setup { backlog: 200, max_records_per_second: NonZero::new(1), ..Setup::default() };
    for setup in both_modes(&slow) {
        assert_eq!(landed(&play(0, setup, []), 0).len(), 201);
    }
    play(0, Setup { to_booblik: Some(ToBooblik::default()), ..slow }, []);
}

#[test]
fn a_limit_in_bytes_is_reached_and_not_passed() {
    for setup in both_modes(&Setup {
        backlog: 200,
        max_bytes_per_second: NonZero::new(1200),
        ..Setup::default()
    }) {
        let history = play(0, setup, []);
        let sends =
            history.iter().filter(|it| matches!(&it.fact, Fact::Sent(it) if it.first < 200));
        let at_ms: Vec<_> = sends.map(|it| it.at_ms).collect();
        assert!((3600..4400).contains(&(at_ms[at_ms.len() - 1] - at_ms[0])), "{at_ms:?}");
    }
}

/// The window holds half a minute's worth.
#[test]
fn under_a_quota_a_stop_drains_in_time() {
    for setup in
        both_modes(&Setup { window_bytes: 60_000, window_records: 1000, ..Setup::default() })
    {
        let quota = Action::Quota { bytes_per_second: NonZero::new(2000).unwrap() };
        let backlog = Action::Append { partition: 0, count: 250, bytes: 240 };
        let history = play(
            0,
            setup,
            [(0, quota), (0, backlog), (9000, Action::Stop { down_ms: 0 }), (9000, Action::Wait)],
        );
        assert_eq!(
            pick(&history, |fact| if let Fact::Exited(it) = fact { Some(it) } else { None })[0],
            &Ok(())
        );
        assert_eq!(landed(&history, 0).len(), 251);
    }
}

#[test]
fn refused_envelopes_are_skipped_alone_among_good_ones_and_halt_when_there_are_no_others() {
    let refused = |count, plain| (0, Action::RefusedRecords { partition: 0, count, plain });
    for setup in both_modes(&Setup {
        envelopes: true,
        skip_bad_records: true,
        window_bytes: 60_000,
        ..Setup::default()
    }) {
        for plain in [false, true] {
            let mixed =
                [refused(20, plain), (0, append(0, 2)), refused(1, plain), (0, append(0, 1))];
            assert_eq!(
                landed(&play(0, Setup { segment_bytes: 4000, ..setup.clone() }, mixed), 0),
                [20, 21, 23, 24]
            );
            let history = play(0, setup.clone(), [refused(30, plain)]);
            assert!(
                pick(&history, |fact| matches!(fact, Fact::Skipped { .. }).then_some(())).len()
                    < 11
            );
            assert!(landed(&history, 0).is_empty());
        }
    }
}
