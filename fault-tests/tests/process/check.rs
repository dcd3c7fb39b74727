//! `check`, and the commands that need no broker.

use std::fs;
use std::process::Command;

use fault_tests::{assert_says, output};

use crate::rig::{RELAY, Rig};

#[test]
fn a_good_setup_passes_and_nothing_is_relayed_or_written() {
    let rig = Rig::new();
    rig.append(0, 5);
    for direction in ["booblik-to-kafka", "kafka-to-booblik"] {
        let flags =
            format!("--direction {direction} --on-bad-record dead-letter -X key.serializer=x");
        let text = rig.ask(
            &format!(
                "-X value.serializer=x --envelope check {flags} --state-dir {}",
                rig.file("new").display()
            ),
            0,
        );
        assert_says(&text, &["ok    kafka:", "has out, with 3 partitions"]);
        assert_says(&text, &["note  settings:", "value.serializer key.serializer"]);
        assert_says(&text, &["ok    dead letters:", "can make"]);
    }
    assert_eq!((rig.arrived().len(), fs::read_dir(&rig.state).unwrap().count()), (0, 0));
}

#[test]
fn each_fault_has_its_line_with_the_remedy() {
    let rig = Rig::with_segments(160);
    fs::write(rig.file("plain"), "").unwrap();
    let state = rig.file("plain/state");
    let text = rig.ask(
        &format!("--booblik-topic typo check --kafka-topic typo --state-dir {}", state.display()),
        1,
    );
    assert_says(&text, &["FAIL  booblik:", "check BOOBLIK_TOPIC"]);
    assert_says(&text, &["FAIL  kafka:", "correct KAFKA_TOPIC"]);
    assert_says(&text, &["FAIL  state:", "plain is no directory"]);

    fs::write(rig.file("in-1.offset"), "3").unwrap();
    rig.append(1, 25);
    rig.log(1, |log| log.retain(0));
    assert_says(
        &rig.ask("check", 1),
        &["FAIL  partition 1: offsets 3 to 19 ", "offsets set 1=20 --yes"],
    );
    assert_eq!(rig.ask_json("check --on-gap skip", 0)["ok"], true);
    fs::write(rig.file("in.checkpoint"), "").unwrap();
    assert_says(&rig.ask("check", 1), &["FAIL  positions:", "offsets reset"]);
}

#[test]
fn help_and_completions_need_no_settings_and_show_no_secret() {
    for (arguments, text) in [
        ("--help", "booblik-relay offsets set 0=1200"),
        ("run --help", "--kafka-properties <KAFKA_PROPERTIES>"),
        ("offsets set --help", "PARTITION=OFFSET"),
        ("completions bash", "--on-bad-record"),
        ("completions ZSH", "#compdef booblik-relay"),
        ("--version", "booblik-relay 0."),
        ("run --version", " 0."),
    ] {
        let mut command = Command::new(RELAY);
        let printed = output(
            command.env_clear().env("KAFKA_X_SASL_PASSWORD", "s3cret").args(arguments.split(' ')),
            0,
        );
        assert!(printed.contains(text) && !printed.contains("s3cret"), "{printed}");
    }
}

#[test]
fn the_brokers_may_come_from_the_properties_and_the_group_must_agree() {
    let (rig, name) = (Rig::new(), "client.properties");
    fs::write(
        rig.file(name),
        format!("bootstrap.servers={}\r\ngroup.id=other\r\n", rig.kafka.bootstrap_servers()),
    )
    .unwrap();
    for (direction, status, text) in
        [("booblik-to-kafka", 0, "has out"), ("kafka-to-booblik", 2, "make them agree")]
    {
        let mut command = rig.command(&format!("check --direction {direction}"));
        command.env_remove("KAFKA_BOOTSTRAP").env("KAFKA_PROPERTIES", rig.file(name));
        assert_says(&output(&mut command, status), &[text]);
    }
}

#[test]
fn settings_that_would_not_give_exactly_once_are_named() {
    let rig = Rig::new();
    assert_says(
        &rig.ask("check --state-topic mine", 0),
        &["note", "no effect without RELAY_STATE=kafka"],
    );
    assert_says(
        &rig.ask("check --state kafka --direction kafka-to-booblik", 2),
        &["booblik has no transactions"],
    );
    assert_says(&rig.ask("check --state KAFKA --state-topic out", 2), &["a topic of their own"]);
}
