//! What the guarantees leave open: deadlines, pacing and what the relay says. All time is simulated.

use booblik_sim::history::{Entry, Fact, Fault};
use booblik_sim::plan::{Action, DiskCall, KafkaFault, Plan, Quirk, Setup, ToBooblik};

use crate::{append, holds, landed};

fn play(setup: Setup, steps: impl IntoIterator<Item = (u16, Action)>) -> Vec<Entry> {
    holds(&Plan::new(setup, steps))
}

/// When each line of the trace that contains `text` happened.
fn times(history: &[Entry], text: &str) -> Vec<u64> {
    history
        .iter()
        .filter(|entry| entry.fact.describe().1.contains(text))
        .map(|entry| entry.at_ms)
        .collect()
}

fn seconds(history: &[Entry], text: &str) -> Vec<u64> {
    times(history, text).into_iter().map(|ms| ms / 1000).collect()
}

fn before(history: &[Entry], ms: u64) -> &[Entry] {
    &history[..history.partition_point(|entry| entry.at_ms < ms)]
}

fn disk_full(times: u8) -> Action {
    Action::DiskError { call: Some(DiskCall::Write), full: true, applied: false, times }
}

#[test]
fn an_idle_relay_stays_ready_and_writes_nothing() {
    let history = play(Setup::default(), [(60_000, Action::Wait)]);
    assert_eq!(
        (times(&history, "not ready"), times(before(&history, 60_000), "saved").len()),
        (vec![], 1)
    );
}

#[test]
fn a_silent_connection_is_dropped_after_the_held_wait_and_ten_seconds() {
    for (after_bytes, deadline) in [(0, 12), (30, 11)] {
        let steps =
            [(1000, Action::Silence { after_bytes }), (0, append(0, 3)), (20_000, Action::Wait)];
        let history = play(Setup::default(), steps);
        assert_eq!(seconds(&history, "partition 0: booblik was silent"), [deadline]);
        assert_eq!(landed(before(&history, 13_000), 0).len(), 3);
    }
}

#[test]
fn a_reset_inside_a_frame_and_a_close_are_told_apart_and_end_at_once_on_an_idle_topic() {
    let steps = [
        (1000, Action::Reset { after_bytes: 30 }),
        (0, append(0, 3)),
        (2000, Action::RestartBooblik { down_ms: 0 }),
        (2000, Action::Wait),
    ];
    let history = play(Setup::default(), steps);
    assert_eq!(seconds(&history, "partition 0: the connection to booblik broke"), [1]);
    assert_eq!(seconds(&history, "partition 0: booblik closed"), [3]);
    assert_eq!(seconds(&history, "recovered, partition 0"), [1, 3]);
}

#[test]
fn reconnects_back_off_to_a_cap_and_start_over_after_a_quiet_fetch() {
    let steps = [(0, Action::RefuseConnects { times: 255 }), (60_000, Action::Wait)];
    let attempts = times(&play(Setup::default(), steps), "refused-connect");
    let gaps: Vec<_> = attempts.windows(2).map(|pair| pair[1] - pair[0]).collect();
    assert!(gaps[0] <= 110 && gaps[7..].iter().all(|gap| (2490..=5010).contains(gap)), "{gaps:?}");

    let restart = Action::RestartBooblik { down_ms: 0 };
    let steps = [
        (1000, Action::RefuseConnects { times: 14 }),
        (0, restart.clone()),
        (39_000, restart),
        (2000, Action::Wait),
    ];
    assert!(times(&play(Setup::default(), steps), "recovered, partition 0")[1] < 40_500);
}

#[test]
fn one_spurious_answer_of_any_kind_stops_nothing() {
    for (quirk, is_trouble) in
        [(Quirk::OutOfRange, false), (Quirk::Unavailable, true), (Quirk::Garbled, true)]
    {
        let history = play(
            Setup::default(),
            [(1000, Action::Quirk { partition: 0, quirk }), (0, append(0, 3))],
        );
        assert_eq!(
            (landed(&history, 0).len(), !times(&history, "not ready").is_empty()),
            (4, is_trouble),
            "{quirk:?}"
        );
    }
}

#[test]
fn a_watermark_that_trails_the_reader_is_no_rewind() {
    // The relay is behind, so a fetch takes it beyond the watermark, and the next is out of range.
    let steps = [
        (500, Action::Stop { down_ms: 200 }),
        (100, append(0, 2)),
        (90, Action::TrailWatermark { partition: 0, append: 3, ms: 255 }),
    ];
    let history = play(Setup::default(), steps);
    assert!(history.iter().any(|entry| entry.fact == Fact::Fault(Fault::BeyondWatermark)));
    assert_eq!((landed(&history, 0).len(), times(&history, "not ready")), (6, vec![]));
}

#[test]
fn a_corrupt_record_is_read_three_times_before_it_is_blamed() {
    let steps =
        [(1000, Action::Corrupt { partition: 0, append: 1, back: 0 }), (2000, Action::Wait)];
    let history = play(Setup { skip_bad_records: true, ..Setup::default() }, steps);
    assert_eq!(
        (
            times(&history, "bad-checksum").len(),
            times(&history, "skipped p0, offsets 0 to 0").len()
        ),
        (3, 1)
    );
}

#[test]
fn a_full_disk_stops_sending_at_the_window_and_it_resumes_with_space() {
    let history = play(
        Setup::default(),
        [(1000, disk_full(255)), (0, append(0, 100)), (20_000, Action::Wait)],
    );
    assert_eq!((landed(before(&history, 21_000), 0).len(), landed(&history, 0).len()), (16, 101));
    assert_eq!(
        (
            seconds(&history, "not ready, checkpoint"),
            times(&history, "recovered, checkpoint").len()
        ),
        (vec![1], 1)
    );
    assert!(times(&history, "disk-full").len() < 15, "failed saves back off");
}

#[test]
fn a_slow_disk_is_reported_and_waited_for() {
    let history = play(
        Setup::default(),
        [(1000, Action::SlowDisk { ms: 9000 }), (0, append(0, 1)), (12_000, Action::Wait)],
    );
    assert_eq!(
        (seconds(&history, "has not answered for 5 s"), seconds(&history, "saved p0=1")),
        (vec![6], vec![10])
    );
}

#[test]
fn a_stalled_destination_stops_fetching_at_the_window() {
    let history = play(
        Setup::default(),
        [(1000, Action::Outage { ms: 30_000 }), (0, append(0, 255)), (30_000, Action::Wait)],
    );
    let fetched = |entry: &Entry| {
        if let Fact::Fetched { offsets, .. } = &entry.fact {
            offsets.end - offsets.start
        } else {
            0
        }
    };
    // A segment is 512 bytes, and each fetch is charged 512 more.
    assert_eq!(before(&history, 30_000).iter().map(fetched).sum::<u64>(), 4 * 16);
    assert_eq!(
        (seconds(&history, "waited over 5 s"), seconds(&history, "recovered, delivery")),
        (vec![6], vec![31])
    );
    assert!(!times(&history, "not ready, kafka").is_empty());
}

#[test]
fn a_fetch_takes_a_quarter_of_the_window_or_one_large_record() {
    let setup = Setup { segment_bytes: 9000, window_bytes: 640, ..Setup::default() };
    let history = play(
        setup,
        [
            (1000, append(0, 12)),
            (0, Action::Append { partition: 0, count: 2, bytes: 255 }),
            (2000, Action::Wait),
        ],
    );
    let fetches = history.iter().filter_map(|entry| {
        if let Fact::Fetched { offsets, .. } = &entry.fact { Some(offsets.end) } else { None }
    });
    assert_eq!(fetches.collect::<Vec<_>>(), [5, 10, 12, 13, 14, 15]);
}

#[test]
fn an_outage_of_minutes_ends_unaided_and_repeats_at_most_the_window() {
    let outage = || (50_000, Action::Outage { ms: 60_000 });
    let history = play(
        Setup::default(),
        [
            (1000, append(0, 100)),
            (100, outage().1),
            outage(),
            outage(),
            (65_000, Action::Wait),
            (15_000, Action::Wait),
        ],
    );
    assert_eq!(seconds(&history, "starting a new producer"), [61]);
    // It ends at 161.1 s. A connect begun in it may hang for 10 s, and the backoff after that is up to 5 s.
    assert!((100..=116).contains(&landed(before(&history, 176_700), 0).len()));
}

#[test]
fn a_partition_that_has_forgotten_an_idle_producer_keeps_the_order() {
    let history = play(
        Setup { mirror: true, ..Setup::default() },
        [(1000, append(0, 3)), (30_000, Action::Kafka(KafkaFault::NoOffset)), (0, append(0, 12))],
    );
    assert_eq!(landed(&history, 0)[..15], (0..15).collect::<Vec<_>>());
}

#[test]
fn new_records_wait_for_those_on_their_way_until_100_ms_or_half_a_window() {
    let sent_after_ms = |ack_ms, window_bytes| {
        let steps = [
            (1000, append(0, 1)),
            (1000, Action::Kafka(KafkaFault::SlowAck { ms: ack_ms })),
            (0, append(0, 1)),
            (20, append(0, 1)),
            (1000, Action::Wait),
        ];
        let history = play(Setup { window_bytes, ..Setup::default() }, steps);
        let at = |text| times(&history, text)[0];
        (at("sent p0 2..3") - at("sent p0 1..2"), at("acknowledged p0 1..2") - at("sent p0 1..2"))
    };
    let (sent, acknowledged) = sent_after_ms(40, 4096);
    assert!(
        (acknowledged..=acknowledged + 10).contains(&sent) && sent < 100,
        "{sent}, {acknowledged}"
    );
    assert!((100..=110).contains(&sent_after_ms(500, 4096).0));
    assert!(sent_after_ms(500, 2000).0 <= 40);
}

#[test]
fn patience_with_silent_producers_doubles_and_a_good_one_restores_it() {
    let (silent, minute) = (Action::Kafka(KafkaFault::Silent), (60_000, Action::Wait));
    let twice = [
        (1000, silent.clone()),
        (0, silent.clone()),
        (0, append(0, 9)),
        minute.clone(),
        minute.clone(),
        minute,
    ];
    let history =
        play(Setup::default(), twice.into_iter().chain([(19_000, silent), (0, append(0, 1))]));
    assert_eq!(seconds(&history, "starting a new producer"), [61, 181, 260]);
}

#[test]
fn failing_producers_back_off_and_name_the_cause() {
    let refusals = std::iter::repeat_n((0, Action::Kafka(KafkaFault::Partial { at: 0 })), 8);
    let history =
        play(Setup { backlog: 1, ..Setup::default() }, refusals.chain([(20_000, Action::Wait)]));
    let attempts = times(&history, "partial-failure");
    assert!(
        attempts.len() == 8 && attempts[1] - attempts[0] < 200 && attempts[7] - attempts[6] > 2400,
        "{attempts:?}"
    );
    assert_eq!(times(&history, "TopicAuthorizationFailed").len(), 1);
}

#[test]
fn a_low_size_limit_makes_batches_smaller_at_once_and_no_record_bad() {
    let history = play(
        Setup { backlog: 100, ..Setup::default() },
        [(0, Action::SizeLimit { bytes: 70 }), (3000, Action::Wait)],
    );
    assert_eq!(landed(before(&history, 3000), 0).len(), 100);
    // The direct producer splits its batches, so no new producer is needed.
    assert!(times(&history, "oversize-batch").len() > 1);
    assert_eq!(
        (times(&history, "batches are now"), times(&history, "not ready")),
        (vec![], vec![])
    );
}

#[test]
fn saves_are_paced_under_a_trickle_and_not_when_the_window_waits_for_them() {
    let gaps = |setup, steps: Vec<_>| -> Vec<u64> {
        times(&play(setup, steps), "saving")[1..].windows(2).map(|pair| pair[1] - pair[0]).collect()
    };
    let roomy = Setup { window_bytes: 60_000, window_records: 1000, ..Setup::default() };
    let trickle = gaps(roomy.clone(), vec![(10, append(0, 1)); 100]);
    assert!(trickle.len() > 10 && trickle.iter().all(|&gap| gap >= 40), "{trickle:?}");
    for tight in [
        Setup { window_records: 5, ..roomy.clone() },
        Setup { window_bytes: 4096, partitions: 3, ..roomy },
    ] {
        let backlog = gaps(Setup { backlog: 255, ..tight }, vec![(9000, Action::Wait)]);
        assert!(2 * backlog.iter().filter(|&&gap| gap < 40).count() > backlog.len(), "{backlog:?}");
    }
}

#[test]
fn a_stop_waits_for_what_was_sent_and_not_for_what_was_only_fetched() {
    let steps = [
        (1000, Action::Outage { ms: 1000 }),
        (0, append(0, 60)),
        (500, Action::Stop { down_ms: 5000 }),
        (9000, Action::Wait),
    ];
    let history = play(Setup::default(), steps);
    assert_eq!(landed(before(&history, 5000), 0), [0]);
    assert_eq!(seconds(&history, "exited")[0], 2);
}

#[test]
fn a_record_too_large_is_skipped_alone_or_halts_its_partition_and_hides_what_lies_beyond() {
    let large = Action::Append { partition: 0, count: 1, bytes: 200 };
    let steps = [
        (0, Action::SizeLimit { bytes: 100 }),
        (0, large),
        (0, append(0, 2)),
        (0, Action::Hole { partition: 0, append: 40, back: 20 }),
        (0, append(1, 3)),
    ];
    let setup = Setup { partitions: 2, backlog: 1, mirror: true, ..Setup::default() };
    let steps = || steps.iter().cloned().chain([(9000, Action::Wait)]);

    let history = play(setup.clone(), steps());
    assert_eq!(
        (times(&history, "halted").len(), times(&history, "halted p0, offsets 1 to 1").len()),
        (1, 1)
    );
    assert_eq!((landed(&history, 0), landed(&history, 1).len()), (vec![0], 5));
    let history = play(Setup { skip_bad_records: true, ..setup }, steps());
    assert_eq!(landed(&history, 0)[..3], [0, 2, 3]);
}

#[test]
fn an_error_while_reading_the_checkpoint_is_retried_and_is_no_first_start() {
    let error =
        Action::DiskError { call: Some(DiskCall::Read), full: false, applied: false, times: 2 };
    let history = play(
        Setup { backlog: 3, ..Setup::default() },
        [(1000, error), (0, Action::Stop { down_ms: 0 })],
    );
    assert_eq!(
        (times(&history, "cannot read").len(), times(&history, "loaded p0=3").len()),
        (1, 1)
    );
}

#[test]
fn an_error_while_listing_the_state_directory_is_no_first_start() {
    let error =
        Action::DiskError { call: Some(DiskCall::List), full: false, applied: false, times: 1 };
    let history = play(
        Setup { backlog: 3, imported: Some(2), ..Setup::default() },
        [(0, error), (2000, Action::Wait)],
    );
    assert_eq!((times(&history, "cannot list").len(), landed(&history, 0)), (1, vec![2, 3]));
}

#[test]
fn a_lost_connection_to_booblik_as_the_destination_is_reported_once() {
    let setup = Setup { to_booblik: Some(ToBooblik::default()), ..Setup::default() };
    let history =
        play(setup, [(1000, Action::RestartBooblik { down_ms: 500 }), (9000, Action::Wait)]);
    assert!(!times(&history, "not ready, booblik").is_empty());
    assert_eq!(times(&history, "not ready, delivery"), [0; 0]);
}

#[test]
fn until_caught_up_stops_at_the_ends_it_saw_first() {
    let setup =
        Setup { until_caught_up: true, backlog: 100, window_bytes: 1024, ..Setup::default() };
    let history = play(setup.clone(), [(200, append(0, 5)), (3000, Action::Wait)]);
    assert_eq!(landed(before(&history, times(&history, "exited")[0]), 0).len(), 100);

    let history = play(
        setup,
        [(150, Action::LoseTail { partition: 0, count: 10, refill: 0 }), (9000, Action::Wait)],
    );
    assert_eq!(landed(before(&history, times(&history, "exited")[0]), 0).len(), 90);
}

#[test]
fn a_rate_limit_holds_in_every_second_of_a_backfill_also_after_a_pause() {
    let max_records_per_second = std::num::NonZero::new(100);
    let setup = Setup {
        partitions: 2,
        backlog: 200,
        window_records: 200,
        max_records_per_second,
        ..Setup::default()
    };
    let history = holds(&Plan::new(setup, [(20_000, append(0, 255)), (3000, Action::Wait)]));
    let times = |entry: &booblik_sim::history::Entry| match &entry.fact {
        Fact::Sent(records) => vec![entry.at_ms; records.payloads.len()],
        _ => Vec::new(),
    };
    let sent: Vec<_> = history.iter().flat_map(times).collect();
    assert!(sent.windows(111).all(|run| run[110] - run[0] >= 1000));
    assert!(sent[399] - sent[0] < 4100);
}
