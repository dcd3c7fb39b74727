//! What booblik can do to a reader.

use std::io::{Read, Write};
use std::net::TcpListener;

use fault_tests::{assert_says, payloads, until};

use crate::rig::Rig;

#[test]
fn the_largest_legal_record_is_relayed_even_through_a_small_window() {
    let rig = Rig::new();
    let largest = vec![b'x'; 8_388_585 - "in".len()];
    rig.append(0, 2);
    rig.log(1, |log| log.append(&[&largest]));
    rig.catch_up("--window-bytes 4096 --partitioning mirror", 0);
    let mut arrived: Vec<_> = rig.arrivals().into_iter().map(|arrival| arrival.payload).collect();
    arrived.sort();
    assert!(arrived == [b"0:000000".to_vec(), b"0:000001".to_vec(), largest]);
}

#[test]
fn latest_is_stored_at_once_and_does_not_apply_to_an_added_partition() {
    let rig = Rig::new();
    rig.append(0, 10);
    rig.catch_up("--start latest", 0);
    rig.append(0, 5);
    let relay = rig.start("--start latest");
    relay.checkpoints(&[15, 0, 0]);
    rig.broker.set_partitions("in", 4);
    rig.append(3, 7);
    rig.server.restart();
    relay.checkpoints(&[15, 0, 0, 7]);
    assert_eq!(rig.arrived(), [payloads(0, 10..15), payloads(3, 0..7)].concat());
}

#[test]
fn a_partition_that_the_broker_lost_keeps_its_position() {
    let rig = Rig::new();
    rig.append(2, 5);
    let relay = rig.start("");
    relay.checkpoints(&[0, 0, 5]);
    rig.broker.set_partitions("in", 2);
    rig.server.restart();
    relay.logs("no longer has this partition");
    relay.becomes_ready();
    drop(relay);

    let log = rig.catch_up("", 0);
    assert_says(&log, &["no longer has this partition", "partition=2"]);
    assert_eq!(log.matches("WARN").count(), 1, "{log}");
    assert_says(
        &std::fs::read_to_string(rig.file("in.checkpoint")).unwrap(),
        &["partition 2 next 5"],
    );
}

#[test]
fn a_partition_that_vanishes_before_its_end_is_not_caught_up() {
    let rig = Rig::new();
    rig.append(2, 1000);
    rig.kafka.broker_down(1).unwrap();
    let relay = rig.start("--until-caught-up --window-bytes 4096");
    until(|| relay.log(), || (relay.stats()["partitions"][2]["end"] == 1000).then_some(()));
    rig.broker.set_partitions("in", 2);
    rig.server.restart();
    relay.logs("recovered part=\"booblik\"");
    rig.kafka.broker_up(1).unwrap();
    relay.becomes_unready("partition 2: booblik has no such topic or partition");
}

#[test]
fn retention_up_to_the_position_loses_nothing_and_leaves_a_warning() {
    let rig = Rig::with_segments(50 * 16);
    rig.append(0, 50);
    rig.catch_up("", 0);
    rig.append(0, 10);
    rig.log(0, |log| log.retain(0));
    assert_says(&rig.catch_up("", 0), &["WARN", "a rewind would not show", "position=50"]);
    assert!(!rig.catch_up("", 0).contains("WARN"));
    assert_eq!(rig.arrived(), payloads(0, 0..60));
}

#[test]
fn holes_are_skipped_to_their_exact_ends_and_not_over_the_record_between_them() {
    let rig = Rig::with_segments(200 * 16);
    rig.append(0, 450);
    rig.log(0, |log| (log.punch_hole(50), log.punch_hole(201)));
    assert_says(&rig.catch_up("", 1), &["offsets 50 to 199", "hole", "--on-gap skip"]);
    assert_says(&rig.catch_up("--on-gap skip", 0), &["skipped", "offsets 201 to 399"]);
    assert_eq!(
        rig.arrived(),
        [payloads(0, 0..50), payloads(0, 200..201), payloads(0, 400..450)].concat()
    );
}

#[test]
fn a_corrupt_record_meets_the_bad_record_policy_and_its_neighbours_arrive_once() {
    let rig = Rig::new();
    rig.append(1, 10);
    rig.log(1, |log| log.corrupt(4));
    assert_says(
        &rig.catch_up("", 1),
        &["partition=1", "offsets 4 to 4", "checksum", "--on-bad-record skip"],
    );
    assert_eq!(rig.arrived(), payloads(1, 0..4));
    rig.catch_up("--on-bad-record skip", 0);
    assert_eq!(rig.arrived(), [payloads(1, 0..4), payloads(1, 5..10)].concat());
}

#[test]
fn a_missing_booblik_topic_is_waited_for() {
    let rig = Rig::new();
    let relay = rig.start("--booblik-topic заказы");
    relay.becomes_unready("no such topic");
    rig.broker.set_partitions("заказы", 1);
    relay.becomes_ready();
    assert!(rig.file("заказы.checkpoint").exists());
}

#[test]
fn topics_named_like_directories_have_their_own_files() {
    let rig = Rig::new();
    for topic in [".", ".."] {
        rig.broker.set_partitions(topic, 1);
        rig.catch_up(&format!("--booblik-topic {topic}"), 0);
        assert!(rig.file(&format!("{topic}.checkpoint")).is_file());
    }
}

#[test]
fn a_peer_that_is_not_booblik_gets_a_clear_error_and_a_new_connection() {
    let (rig, listener) = (Rig::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    let relay = rig.start(&format!("--booblik-port {}", listener.local_addr().unwrap().port()));
    for (reply, reason) in [
        (&b"HTTP/1.1 400 Bad Request\r\n\r\n"[..], "a reply of 1213486160 bytes"),
        (b"\0\0\0\x02ab", "shorter than its header"),
        (b"\0\0\0\x06\0\0\0\x09\0\0", "it answers another request"),
        (b"\0\0\0\x06\0\0\0\x01\0\x63", "error 99"),
        (b"\0\0\0\x40\0\0\0\x01\0\0", "closed the connection"),
    ] {
        let (mut stream, _) = listener.accept().unwrap();
        stream.read_exact(&mut [0; 20]).unwrap();
        stream.write_all(reply).unwrap();
        drop(stream);
        relay.logs(reason);
    }
    assert_eq!(relay.get("/health"), (200, "ok".to_owned()));
}

#[test]
fn a_damaged_size_halts_its_partition_with_the_offset_or_is_skipped() {
    let rig = Rig::new();
    rig.append(0, 10);
    rig.append(1, 5);
    rig.log(0, |log| log.corrupt_size(4, 0, 7));
    rig.ask("offsets reset --yes", 0);
    assert_says(&rig.ask("check", 1), &["FAIL  partition 0: offsets 4 to 6"]);
    for policy in ["halt", "dead-letter"] {
        let log = rig.catch_up(&format!("--on-bad-record {policy}"), 1);
        assert_says(&log, &["halted partition=0", "offsets 4 to 6", "damaged"]);
        assert_eq!(rig.arrived().len(), 9);
    }
    assert_says(
        &rig.catch_up("--on-bad-record skip", 0),
        &["skipped partition=0", "offsets 4 to 6"],
    );
    assert_says(&rig.ask("verify", 0), &["3 unreadable in the source: offsets 4 to 6"]);
    assert_eq!(rig.arrived().len(), 12);
}

#[test]
fn a_position_after_a_damaged_size_is_no_rewind() {
    let rig = Rig::new();
    rig.append(0, 5);
    rig.log(0, |log| log.corrupt_size(4, 0, 5));
    rig.catch_up("--on-bad-record skip", 0);
    rig.append(0, 1);
    rig.catch_up("", 0);
    assert_eq!(rig.arrived().len(), 5);
}

#[test]
fn a_size_that_takes_in_a_neighbour_halts_under_every_policy() {
    let rig = Rig::new();
    rig.append(0, 10);
    rig.log(0, |log| log.corrupt_size(4, 3, 5));
    assert_says(
        &rig.catch_up("--on-bad-record skip", 1),
        &["offsets 4 to 4", "and should be 8", "correct those four bytes"],
    );
    assert_eq!(rig.arrived().len(), 4);
}
