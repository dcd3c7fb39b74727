//! Envelopes that Kafka refuses for what they are, with a checkpoint and exactly once.

use std::process::Command;

use booblik_sim::history::message::Message;
use booblik_sim::inject::port_recorder::wall_clock_ms;
use booblik_sim::real::cluster::Configs;
use fault_tests::{Relay, assert_says, output};
use rustix::process::Signal;

use crate::scene::Scene;
use crate::shared_kafka;

const TWO_HOURS_MS: i64 = 7_200_000;
const COMPACT: Configs = &[("cleanup.policy", "compact")];

/// Runs a test in both modes. It is given the relay's command for any arguments.
fn in_both_modes(configs: Configs, test: impl Fn(&Scene, &dyn Fn(&str) -> Command)) {
    for state in ["file", "kafka"] {
        let scene = Scene::new(shared_kafka(), false, configs);
        test(&scene, &|arguments| {
            let mut command = scene.shipped_command();
            command
                .env("RELAY_STATE", state)
                .env("RELAY_ENVELOPE", "on")
                .args(arguments.split(' '));
            command
        });
    }
}

/// Appends envelopes with keys of their own and the present time, each as `change` leaves it.
fn append(scene: &Scene, partition: u32, count: u64, change: impl Fn(u64, &mut Message)) {
    let first = scene.ends()[partition as usize];
    let envelope = |offset| {
        let name = Some(format!("{partition}:{offset}").into_bytes());
        let timestamp_ms = wall_clock_ms().cast_signed();
        let mut message =
            Message { timestamp_ms, key: name.clone(), value: name, ..Message::default() };
        change(offset, &mut message);
        message.envelope()
    };
    let envelopes: Vec<_> = (first..first + count).map(envelope).collect();
    scene.broker.with_log("in", partition, |log| log.append(&envelopes)).unwrap();
}

fn distinct(scene: &Scene) -> usize {
    scene
        .arrivals()
        .into_iter()
        .map(|it| it.payload)
        .collect::<std::collections::BTreeSet<_>>()
        .len()
}

#[test]
#[ignore = "needs real Kafka: run ci/kafka-tests"]
fn a_timestamp_that_kafka_refuses_is_skipped_alone_and_the_relay_stops_cleanly() {
    in_both_modes(&[], |scene, command| {
        append(scene, 0, 101, |at, it| it.timestamp_ms += TWO_HOURS_MS * i64::from(at == 13));
        append(scene, 1, 100, |_, _| ());
        let relay = Relay::spawn(&mut command("--on-bad-record skip"));
        relay.checkpoints(&[101, 100, 0]);
        relay.signal(Signal::TERM);
        assert_says(&relay.exits(0), &["skipped partition=0", "offsets 13 to 13", "timestamp"]);
        assert_eq!(distinct(scene), 200);
    });
}

#[test]
#[ignore = "needs real Kafka: run ci/kafka-tests"]
fn two_refused_timestamps_in_one_batch_are_named_with_the_topics_limit() {
    in_both_modes(&[], |scene, command| {
        append(scene, 0, 10, |at, it| {
            it.key = Some(vec![1]);
            it.timestamp_ms += TWO_HOURS_MS * i64::from(at == 4 || at == 6);
        });
        let words = ["offsets 4 to 4", "ms ahead", "message.timestamp.after.max.ms of 3600000"];
        assert_says(&output(&mut command("check"), 1), &words);
        let log = output(&mut command("--until-caught-up"), 1);
        assert_says(&log, &words);
        assert!(!log.contains("compact") && distinct(scene) == 4, "{log}");
        output(&mut command("--until-caught-up --on-bad-record dead-letter"), 0);
        assert_says(
            &output(&mut command("verify"), 0),
            &["2 stored as dead letters: offsets 4, 6"],
        );
    });
}

#[test]
#[ignore = "needs real Kafka: run ci/kafka-tests"]
fn a_compacted_topic_has_one_keyless_record_skipped_and_not_a_whole_topic_of_them() {
    in_both_modes(COMPACT, |scene, command| {
        let skip = "--until-caught-up --on-bad-record skip";
        append(scene, 0, 20, |at, it| drop(it.key.take_if(|_| at % 10 == 0)));
        assert_says(
            &output(&mut command(skip), 0),
            &["skipped partition=0", "offsets 10 to 10", "no key"],
        );
        append(scene, 0, 50, |_, it| it.key = None);
        let log = output(&mut command(skip), 1);
        assert_says(
            &log,
            &["halted partition=0", "offsets 20 to 20", "a setting is probably wrong"],
        );
        assert!(!log.contains("WARN skipped") && distinct(scene) == 18, "{log}");
    });
}

#[test]
#[ignore = "needs real Kafka: run ci/kafka-tests"]
fn a_header_whose_name_has_a_nul_arrives_whole() {
    in_both_modes(&[], |scene, command| {
        append(scene, 0, 1, |_, it| it.headers = vec![("a\0b".to_owned(), Some(vec![1]))]);
        output(&mut command("--until-caught-up"), 0);
        assert_says(&output(&mut command("verify"), 0), &["partition 0: 1 arrived"]);
    });
}

#[test]
#[ignore = "needs real Kafka: run ci/kafka-tests"]
fn check_and_offsets_show_name_a_record_that_is_too_large_before_and_after_its_halt() {
    let scene = Scene::new(shared_kafka(), true, &[("max.message.bytes", "32768")]);
    scene.append_sized(1, &[10, 40_000, 10]);
    let run = |arguments: &str, status| {
        output(scene.shipped_command().args(arguments.split(' ')), status)
    };
    assert_says(&run("check", 1), &["FAIL  partition 1: offsets 1 to 1", "max.message.bytes"]);
    run("--until-caught-up", 1);
    assert_says(&run("offsets show", 0), &["offsets 1 to 1", "too large"]);
    assert_says(
        &run("check --on-bad-record skip", 0),
        &["note  partition 1", "the policy will apply"],
    );
}
