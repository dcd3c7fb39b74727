//! `verify`, as a command. `tests/audit.rs` has its arithmetic.

use std::fs;

use booblik_sim::history::message::Message;
use fault_tests::{assert_says, produce};
use rdkafka::ClientConfig;
use serde_json::json;

use crate::rig::Rig;

fn write_to_kafka(rig: &Rig, values: &[&str]) {
    let producer =
        ClientConfig::new().set("bootstrap.servers", rig.kafka.bootstrap_servers()).create();
    let message = |&value: &&str| Message { value: Some(value.into()), ..Message::default() };
    produce(&producer.unwrap(), "out", &values.iter().map(message).collect::<Vec<_>>());
}

#[test]
fn both_methods_tell_a_loss_from_what_is_late_expired_unreadable_repeated_or_foreign() {
    for (flags, method) in [("--provenance-headers", "provenance"), ("", "content")] {
        let rig = Rig::with_segments(160);
        rig.append(1, 30);
        rig.catch_up(flags, 0);
        rig.append(1, 20);
        for position in [35, 47] {
            rig.ask(&format!("offsets set 1={position} --yes"), 0);
            rig.catch_up(flags, 0);
        }
        rig.append(1, 4);
        write_to_kafka(&rig, &["stranger"]);
        let found = rig.ask_json(&format!("verify {flags}"), 1);
        let expected = json!({
            "partition": 1, "arrived": 45, "duplicates": 3,
            "missing": {"count": 5, "ranges": [[30, 34]]},
            "not_yet_relayed": {"count": 4, "ranges": [[50, 53]]},
        });
        assert_eq!(found["partitions"][1], expected);
        assert_eq!((&found["method"], &found["foreign"]), (&json!(method), &json!(1)));
        rig.ask(&format!("verify {flags} --from 1=35"), 0);

        rig.log(1, |log| (log.retain(720), log.punch_hole(30), log.corrupt(41)));
        // Provenance still shows that nothing arrived for some of the offsets in the hole.
        let text = rig.ask(&format!("verify {flags}"), (method == "provenance").into());
        assert_says(&text, &["10 past the source's retention: offsets 0 to 9"]);
        let (unreadable, missing) = match method {
            "provenance" => (
                "6 unreadable in the source: offsets 35 to 39, 41",
                "9 MISSING: offsets 30 to 34, 50 to 53",
            ),
            _ => {
                ("11 unreadable in the source: offsets 30 to 39, 41", "4 MISSING: offsets 50 to 53")
            }
        };
        assert_says(&text, &[unreadable]);
        assert_says(&rig.ask(&format!("verify {flags} --to-end"), 1), &[missing]);
    }
}

#[test]
fn it_finds_what_the_original_relay_dropped_among_equal_payloads() {
    let rig = Rig::new();
    rig.log(0, |log| log.append(&["tick", "a", "tick", "b", "tick"]));
    write_to_kafka(&rig, &["tick", "tick", "b", "b"]);
    assert_says(&rig.ask("verify", 1), &["no position is stored", "--to-end"]);
    fs::write(rig.file("in-0.offset"), "5").unwrap();
    let text = rig.ask("verify", 1);
    assert_says(&text, &["partition 0: 3 arrived, 1 duplicates"]);
    assert_says(&text, &["2 MISSING: offsets 1, 4"]);
}

#[test]
fn a_record_that_took_over_a_relayed_offset_is_missing() {
    let rig = Rig::new();
    rig.log(0, |log| log.append(&["a", "b", "c"]));
    rig.catch_up("--provenance-headers", 0);
    rig.log(0, |log| (log.lose_tail(1), log.append(&[&vec![b'x'; 3 << 20][..], b"c"])));
    let text = rig.ask("verify --provenance-headers", 1);
    assert_says(&text, &["1 MISSING: offsets 1"]);
    assert_says(&text, &["1 foreign records"]);
    rig.log(0, booblik_sim::brokers::booblik::Log::wipe);
    assert_says(&rig.ask("verify", 1), &["no longer has partition 0 up to its position, 3"]);
}

#[test]
fn from_kafka_to_booblik_envelopes_are_compared_whole() {
    let (rig, flags) = (Rig::new(), "--direction kafka-to-booblik --envelope");
    write_to_kafka(&rig, &["a", "", "b"]);
    rig.catch_up(flags, 0);
    assert_says(&rig.ask(&format!("verify {flags}"), 0), &["partition 0: 3 arrived"]);
    assert_says(&rig.ask("verify --direction kafka-to-booblik", 1), &["check that --envelope"]);
    let changed = Message { key: Some(vec![1]), value: Some("b".into()), ..Message::default() };
    rig.log(2, |log| (log.lose_tail(0), log.append(&[changed.envelope()])));
    assert_says(&rig.ask(&format!("verify {flags}"), 1), &["1 MISSING: offsets 2"]);
}

#[test]
fn provenance_proves_the_loss_of_what_the_source_no_longer_has() {
    let (rig, flags) = (Rig::with_segments(160), "--provenance-headers");
    rig.append(0, 20);
    rig.catch_up(flags, 0);
    rig.append(0, 380);
    rig.log(0, |log| log.retain(160));
    rig.ask("offsets set 0=earliest --yes", 0);
    rig.catch_up(flags, 0);
    let text = rig.ask(&format!("verify {flags}"), 1);
    assert_says(&text, &["370 MISSING: offsets 20 to 389"]);
    assert_says(&text, &["20 past the source's retention: offsets 0 to 19"]);
    rig.ask(&format!("verify {flags} --from 0=390"), 0);
}
