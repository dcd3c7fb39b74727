//! The settings and routes of the other direction. `real_kafka` has its groups and its records.

use booblik_sim::history::message::Message;
use booblik_sim::real::read_back::read_messages;
use fault_tests::{Relay, assert_says, produce};
use rdkafka::ClientConfig;
use rustix::process::Signal;

use crate::rig::Rig;

fn with_records(keys: &[Option<&str>]) -> Rig {
    let (rig, mut config) = (Rig::new(), ClientConfig::new());
    let producer = config.set("bootstrap.servers", rig.kafka.bootstrap_servers()).create().unwrap();
    let message = |key: Option<&str>| Message {
        key: key.map(Vec::from),
        value: Some(key.unwrap_or("-").into()),
        ..Message::default()
    };
    produce(&producer, "out", &keys.iter().copied().map(message).collect::<Vec<_>>());
    rig
}

fn stored(rig: &Rig) -> [String; 3] {
    let text = |payload: &[u8]| String::from_utf8_lossy(payload).into_owned();
    [0, 1, 2].map(|partition| rig.log(partition, |log| log.payloads(0).map(text).collect()))
}

#[test]
fn the_originals_variables_work_and_stats_have_its_shape() {
    let rig = with_records(&[Some("user-1"), None, None, None, Some("user-1")]);
    let mut command = rig.command("--show-last-record --provenance-headers");
    // This direction needs no disk.
    command.env("RELAY_DIRECTION", "KAFKA_TO_BOOBLIK").env("STATE_DIR", "/proc/none");
    let relay = Relay::spawn(command.env("KAFKA_GROUP", "\"old group\"\r"));
    relay.checkpoints(&[5, 0, 0]);
    relay.becomes_ready();
    let stats = relay.stats();
    let fields =
        ["direction", "from", "to", "relayed", "lastRecord"].map(|it| stats[it].to_string());
    assert_eq!(fields.join(" "), r#""KAFKA_TO_BOOBLIK" "out" "in" 5 "user-1""#);
    relay.signal(Signal::TERM);
    let log = relay.exits(0);
    assert_says(&log, &["starting", "group=\"old group\""]);
    assert_says(&log, &["WARN", "RELAY_PROVENANCE_HEADERS has no effect"]);
    assert_eq!(stored(&rig), ["-", "user-1-user-1", "-"]);
}

#[test]
fn the_java_hash_keeps_the_older_placement_and_only_ack_1_is_lost_to_a_power_cut() {
    for (ack, expected) in [("", ["be", "c", "a"]), ("--booblik-ack 1", [""; 3])] {
        let rig = with_records(&["a", "b", "c", "e"].map(Some));
        rig.catch_up(&format!("--direction kafka-to-booblik --key-hash Java {ack}"), 0);
        assert_eq!(stored(&rig), ["be", "c", "a"]);
        (0..3).for_each(|partition| {
            rig.log(partition, booblik_sim::brokers::booblik::Log::cut_power)
        });
        assert_eq!(stored(&rig), expected);
    }
}

#[test]
fn a_missing_topic_on_either_side_is_named_and_a_stop_is_clean_meanwhile() {
    let rig = Rig::new();
    for (flag, reason) in
        [("--kafka-topic", "correct KAFKA_TOPIC"), ("--booblik-topic", "check BOOBLIK_TOPIC")]
    {
        let relay = rig.start(&format!("--direction kafka-to-booblik {flag} typo"));
        relay.becomes_unready(reason);
        relay.signal(Signal::TERM);
        relay.exits(0);
    }
}

#[test]
fn a_group_name_with_a_control_character_is_bad_usage_in_this_direction_only() {
    let rig = Rig::new();
    for (direction, status) in [("kafka-to-booblik", 2), ("booblik-to-kafka", 0)] {
        let mut command = rig.command(&format!("--until-caught-up --direction {direction}"));
        Relay::spawn(command.env("KAFKA_GROUP", "a\nb")).exits(status);
    }
}

#[test]
fn a_partition_without_a_leader_is_named_and_holds_up_no_other() {
    let rig = with_records(&[None]);
    rig.catch_up("--direction kafka-to-booblik", 0);
    let producer =
        ClientConfig::new().set("bootstrap.servers", rig.kafka.bootstrap_servers()).create();
    produce(&producer.unwrap(), "out", &[Message { value: Some(vec![1]), ..Message::default() }]);
    rig.kafka.partition_leader("out", 2, None).unwrap();
    let relay = rig.start("--direction kafka-to-booblik");
    relay.checkpoints(&[2, 0, 0]);
    relay.becomes_unready("partition 2 has no leader");
}

#[test]
fn envelopes_say_where_they_came_from_and_verify_then_tells_equal_records_apart() {
    let (rig, flags) = (with_records(&[Some("a"); 3]), "--direction kafka-to-booblik --envelope");
    rig.catch_up(&format!("{flags} --provenance-headers"), 0);
    let stored: Vec<Vec<u8>> = (0..3)
        .flat_map(|at| rig.log(at, |log| log.payloads(0).map(Vec::from).collect::<Vec<_>>()))
        .collect();
    let source = read_messages(&rig.kafka.bootstrap_servers(), "out").unwrap();
    let traced = source.into_iter().map(|message| {
        let texts = [
            ("kafka.topic", "out".to_owned()),
            ("kafka.partition", "0".to_owned()),
            ("kafka.offset", message.offset.to_string()),
        ];
        Message {
            headers: texts.map(|(name, text)| (name.to_owned(), Some(text.into()))).into(),
            ..message
        }
        .envelope()
    });
    assert_eq!(stored, traced.collect::<Vec<_>>());

    // A second copy of the first record takes the place of the last.
    (0..3).for_each(|at| rig.log(at, |log| log.lose_tail(log.end().saturating_sub(1))));
    rig.log(0, |log| log.append(&stored[..1]));
    let found = rig.ask_json(&format!("verify {flags} --provenance-headers"), 1);
    assert_eq!(
        [&found["method"], &found["missing"], &found["duplicates"]].map(ToString::to_string),
        ["\"provenance\"", "1", "1"]
    );
    assert_eq!(rig.ask_json(&format!("verify {flags}"), 0)["missing"], 0);
}
