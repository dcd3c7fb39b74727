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
fn the_brokers_and_the_group_may_come_from_the_properties() {
    let (rig, name) = (Rig::new(), "client.properties");
    fs::write(
        rig.file(name),
        format!("bootstrap.servers={}\r\ngroup.id=other\r\n", rig.kafka.bootstrap_servers()),
    )
    .unwrap();
    for (flags, text) in [
        ("booblik-to-kafka", "no effect here: group.id"),
        ("kafka-to-booblik --kafka-group mine", "group.id is overridden by KAFKA_GROUP"),
    ] {
        let mut command = rig.command(&format!("check --direction {flags}"));
        command.env_remove("KAFKA_BOOTSTRAP").env("KAFKA_PROPERTIES", rig.file(name));
        assert_says(&output(&mut command, 0), &[text]);
    }
    let log = rig.catch_up(
        &format!("--direction kafka-to-booblik --kafka-properties {}", rig.file(name).display()),
        0,
    );
    assert_says(&log, &["starting", "group=\"other\""]);
}

#[test]
fn a_file_for_kafkas_own_tools_starts_the_relay_and_only_less_security_is_refused() {
    let rig = Rig::new();
    rig.append(0, 5);
    let run = |lines: &str, scheme: &str, status| {
        let file = rig.file("client.properties");
        fs::write(
            &file,
            format!("bootstrap.servers={scheme}://{}\n{lines}", rig.kafka.bootstrap_servers()),
        )
        .unwrap();
        let mut command = rig.command("--until-caught-up");
        output(command.env_remove("KAFKA_BOOTSTRAP").env("KAFKA_PROPERTIES", file), status)
    };
    let log = run(
        "batch.size=65536\nacks=1\ntopic=orders\nmax.request.size=1046528",
        "SASL_PLAINTEXT",
        0,
    );
    assert_says(&log, &["WARN", "line 3: acks is overridden"]);
    assert_eq!(rig.arrived().len(), 5);
    assert_says(&run("", "SASL_SSL", 2), &["asks for TLS"]);
    let refusal =
        run("security.protocol=SSL\nssl.enabled.protocols=TLSv1.3\nssl.key.pasword=x", "SSL", 2);
    assert!(
        refusal.contains("line 3: ssl.enabled") && refusal.contains("line 4: ssl.key"),
        "{refusal}"
    );
}

#[test]
fn check_and_offsets_show_name_a_halt_that_is_to_come_and_that_of_a_running_relay() {
    let rig = Rig::new();
    rig.append(1, 5);
    assert_says(
        &rig.ask("check --envelope", 1),
        &["FAIL  partition 1: offsets 0 to 0", "no envelope"],
    );
    let relay = rig.start("--envelope");
    relay.becomes_unready("halted");
    // Without `--envelope`, only the relay can say so.
    let port = format!("--http-port {}", relay.http().peer_addr().unwrap().port());
    assert_says(
        &rig.ask(&format!("check {port}"), 1),
        &["FAIL  partition 1: the running relay has halted"],
    );
    assert_says(&rig.ask(&format!("offsets show {port}"), 0), &["has halted", "no envelope"]);
    assert_eq!(rig.ask_json(&format!("health {port}"), 0)["ok"], true);
}

#[test]
fn a_command_that_cannot_finish_still_prints_one_object() {
    let rig = Rig::new();
    rig.catch_up("", 0);
    for command in ["verify", "offsets show", "offsets reset", "health"] {
        let text = rig.ask(&format!("{command} --json --booblik-topic typo"), 1);
        let objects: Vec<serde_json::Value> =
            text.lines().filter_map(|it| serde_json::from_str(it).ok()).collect();
        assert!(objects.len() == 1 && objects[0]["error"].is_string(), "{text}");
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
