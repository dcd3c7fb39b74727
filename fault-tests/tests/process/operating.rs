//! Settings, routes, logs, signals and exit statuses.

use std::io::Write;

use fault_tests::{Relay, assert_says, until};
use rustix::process::Signal;
use serde_json::json;

use crate::rig::Rig;

#[test]
fn a_healthy_relay_is_ready_and_quiet_and_shows_no_payload() {
    let rig = Rig::new();
    rig.append(1, 1);
    let relay = rig.start("run --name east");
    relay.checkpoints(&[0, 1, 0]);
    relay.becomes_ready();
    let partition = |partition, end| json!({"partition": partition, "position": end, "end": end, "relayed": end, "skipped": 0, "halted": null});
    let stats = json!({
        "name": "east", "direction": "BOOBLIK_TO_KAFKA", "from": "in", "to": "out", "relayed": 1, "batches": 1, "position": 1,
        "restarts": 0, "lastFailure": null, "lastRecord": null, "partitions": [partition(0, 0), partition(1, 1), partition(2, 0)],
    });
    assert_eq!(relay.stats(), stats);
    assert_eq!((relay.get("/health?probe"), relay.get("/other").0), ((200, "ok".to_owned()), 404));
    relay.signal(Signal::INT);
    let log = relay.exits(0);
    assert_eq!(
        (log.lines().count(), log.matches(" INFO ").count(), log.contains("1:000000")),
        (5, 5, false),
        "{log}"
    );
}

#[test]
fn the_last_record_is_shown_when_asked_for_as_120_characters_of_text() {
    let rig = Rig::new();
    rig.log(0, |log| log.append(&[[b"\xff\"\n", "я".repeat(500).as_bytes()].concat()]));
    let relay = rig.start("--show-last-record");
    relay.checkpoints(&[1, 0, 0]);
    assert_eq!(relay.stats()["lastRecord"], format!("\u{fffd}\"\n{}", "я".repeat(117)));
}

#[test]
fn idle_and_garbled_http_clients_do_not_block_the_routes() {
    let rig = Rig::new();
    let relay = rig.start("");
    let mut clients: Vec<_> = (0..20).map(|_| relay.http()).collect();
    clients[0].write_all(b"\0\xff nonsense\r\n\r\n").unwrap();
    clients[1].write_all(b"GET /hea").unwrap();
    assert_eq!(relay.get("/health").0, 200);
}

#[test]
fn with_kafka_away_the_deadline_or_a_second_signal_ends_the_drain() {
    for (seconds, signals, reason) in
        [(1, 1, "5 sent records not checkpointed"), (3600, 2, "stopped at once")]
    {
        let rig = Rig::new();
        rig.append(0, 1);
        let relay = rig.start(&format!("--shutdown-seconds {seconds}"));
        relay.checkpoints(&[1, 0, 0]);
        rig.kafka.broker_down(1).unwrap();
        rig.append(0, 5);
        until(|| relay.log(), || (relay.stats()["partitions"][0]["end"] == 6).then_some(()));
        for _ in 0..signals {
            relay.signal(Signal::TERM);
            relay.logs("stopping");
        }
        assert_says(&relay.exits(1), &[reason]);
    }
}

#[test]
fn a_signal_before_catching_up_is_a_failure() {
    let rig = Rig::new();
    let relay = rig.start("--until-caught-up --booblik-topic missing");
    relay.logs("no such topic");
    relay.signal(Signal::TERM);
    assert_says(&relay.exits(1), &["before it had caught up"]);
}

#[test]
fn variables_work_as_env_files_and_kubernetes_write_them_and_a_flag_wins() {
    let rig = Rig::new();
    rig.append(0, 1);
    let mut command = rig.command("--on-gap skip --provenance-headers=off");
    command.envs([
        ("RELAY_DIRECTION", "BOOBLIK_TO_KAFKA\r"),
        ("BOOBLIK_PORT", &format!("tcp://{}", rig.server.address())),
        ("BOOBLIK_TOPIC", "\"in\"\r"),
        ("RELAY_UNTIL_CAUGHT_UP", " True"),
        ("RELAY_START", ""),
        ("RELAY_ON_GAP", "overridden nonsense"),
        ("RELAY_PROVENANCE_HEADERS", "1"),
        ("RELAY_STATE", "File"),
        ("KAFKA_GROUP", "unused"),
    ]);
    Relay::spawn(&mut command).exits(0);
    assert_eq!(rig.arrivals().iter().map(|arrival| arrival.headers.len()).collect::<Vec<_>>(), [0]);
}

#[test]
fn bad_usage_exits_2_and_names_the_variable_and_the_remedy() {
    let rig = Rig::new();
    for (variable, value, remedy) in [
        ("BOOBLIK_PORT", "909z", "from 1 to 65535"),
        ("BOOBLIK_TOPIC", "a/b", "1 to 249 letters"),
        ("KAFKA_TOPIC", " ", "--kafka-topic"),
        ("RELAY_DIRECTION", "sideways", "use booblik-to-kafka or kafka-to-booblik"),
        ("BOOBLIK_ACK", "0", "use forced or written"),
        ("RELAY_ON_GAP", "dead-letter", "use halt or skip"),
        ("KAFKA_X_SSL_ENABLED_PROTOCOLS", "TLSv1.3", "cannot rule out"),
        ("KAFKA_BOOTSTRAP", "", "--kafka-bootstrap"),
        ("RELAY_STATE", "disk", "use file or kafka"),
        ("RELAY_STATE_TOPIC", "a b", "a Kafka topic is"),
        ("RELAY_WINDOW_RECORDS", "0", "from 1 to"),
        ("RELAY_UNTIL_CAUGHT_UP", "maybe", "on or off"),
    ] {
        assert_says(
            &Relay::spawn(rig.command("").env(variable, value)).exits(2),
            &[variable, remedy],
        );
    }
}

#[test]
fn a_taken_http_port_is_named() {
    let rig = Rig::new();
    let port = rig.server.address().port();
    assert_says(
        &rig.catch_up(&format!("--http-port {port}"), 1),
        &[&format!("127.0.0.1:{port}"), "HTTP_PORT"],
    );
}
