//! `--on-bad-record dead-letter`.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use booblik_sim::history::message::Message;
use fault_tests::{assert_says, produce};
use rdkafka::ClientConfig;
use serde_json::{Value, json};

use crate::rig::Rig;

fn dead_letters(rig: &Rig) -> String {
    let mut paths: Vec<_> =
        fs::read_dir(rig.file("dead-letters")).unwrap().map(|it| it.unwrap().path()).collect();
    paths.sort();
    paths.iter().map(|path| fs::read_to_string(path).unwrap()).collect()
}

#[test]
fn the_position_waits_until_the_letter_can_be_stored() {
    let rig = Rig::new();
    rig.log(2, |log| (log.append(&["a", "bad", "c"]), log.corrupt(1)));
    fs::write(rig.file("dead-letters"), "in the way").unwrap();
    let relay = rig.start("--on-bad-record dead_letter");
    relay.becomes_unready("dead letters: cannot create");
    assert_eq!(relay.positions(), [0, 0, 1]);
    fs::remove_file(rig.file("dead-letters")).unwrap();
    relay.checkpoints(&[0, 0, 3]);

    let dead_letter: Value = serde_json::from_str(&dead_letters(&rig)).unwrap();
    let fields =
        ["source", "partition", "offset", "cause", "key", "value"].map(|it| &dead_letter[it]);
    // The value is as it was read: "cad".
    assert_eq!(json!(fields), json!(["booblik", 2, 1, "corrupt", null, "Y2Fk"]));
    assert_says(&relay.log(), &["stored as dead letters partition=2", "offsets 1 to 1 "]);
    assert_eq!(relay.metric(r#"dead_letters_total{partition="2",topic="in"}"#), Some(1.0));
    assert_says(&rig.ask("verify", 0), &["1 stored as dead letters: offsets 1"]);
}

#[test]
fn a_kafka_record_is_kept_whole_as_in_the_sample_of_version_1_which_verify_reads() {
    let (rig, flags) = (Rig::with_segments(57), "--direction kafka-to-booblik --envelope");
    let producer =
        ClientConfig::new().set("bootstrap.servers", rig.kafka.bootstrap_servers()).create();
    let headers = vec![("trace".to_owned(), None), ("t".to_owned(), Some(vec![0, 0xFF]))];
    let large = Message {
        timestamp_ms: 1_700_000_000_000,
        key: Some("user-1".into()),
        headers,
        ..Message::default()
    };
    produce(&producer.unwrap(), "out", &[Message::default(), large]);
    rig.catch_up(&format!("{flags} --on-bad-record dead-letter"), 0);
    assert_eq!(dead_letters(&rig), include_str!("../fixtures/v1.dead-letters.jsonl"));
    assert_says(&rig.ask(&format!("verify {flags}"), 0), &["1 stored as dead letters: offsets 1"]);
    fs::remove_dir_all(rig.file("dead-letters")).unwrap();
    assert_says(&rig.ask(&format!("verify {flags}"), 1), &["1 MISSING: offsets 1"]);
}

#[test]
fn the_letters_of_two_topics_in_one_directory_name_their_topic_and_are_for_the_owner_alone() {
    let rig = Rig::new();
    for topic in ["in", "other"] {
        rig.broker.set_partitions(topic, 3);
        rig.broker.with_log(topic, 1, |log| log.append(&[topic]));
        rig.catch_up(&format!("--booblik-topic {topic} --envelope --on-bad-record dead-letter"), 0);
    }
    let dead_letter = |line: &str| {
        serde_json::from_str::<Value>(line)
            .map(|it| format!("{} {}", it["booblik_topic"], it["value"]))
    };
    let mut found: Vec<_> =
        dead_letters(&rig).lines().map(|line| dead_letter(line).unwrap()).collect();
    found.sort();
    assert_eq!(found, [r#""in" "aW4=""#, r#""other" "b3RoZXI=""#]);
    for file in fs::read_dir(rig.file("dead-letters")).unwrap() {
        assert_eq!(file.unwrap().metadata().unwrap().permissions().mode() & 0o777, 0o600);
    }
}
