//! Fourteen routes from one file, in all three modes, through reloads and kills under load.

use std::fs;
use std::sync::atomic::{AtomicU64, Ordering};

use booblik_sim::brokers::booblik::{Broker, DEFAULT_SEGMENT_BYTES, Server};
use booblik_sim::history::message::Message;
use booblik_sim::real::read_back::read_topic;
use fault_tests::{Relay, meanwhile, output, produce, until};
use rdkafka::ClientConfig;
use rustix::process::Signal;
use serde_json::Value;

use crate::{new_topic_name, shared_kafka, shipped};

/// Each round changes one entry, and in turn the others.
fn routes_file(port: u16, bootstrap: &str, prefix: &str, round: usize) -> String {
    let [logs, orders, prices] = [2, 1, 0].map(|turn| 1000 + (round + turn) / 3);
    format!(
        r#"direction = "booblik-to-kafka"
booblik-port = {port}
kafka-bootstrap = "{bootstrap}"
kafka-topic = "{prefix}.{{topic}}"
state-dir = "state"
replica-group = "{prefix}-replicas"
create-topics = true
provenance-headers = true
X = ["session.timeout.ms=2000", "heartbeat.interval.ms=300"]

[routes.logs]
topics = "logs-.*"
window-records = {logs}

[routes.orders]
topics = "orders-.*"
state = "kafka"
key-from = "/customer"
window-records = {orders}

[routes.prices]
direction = "kafka-to-booblik"
topics = "{prefix}-prices-.*"
booblik-topic = "{{topic}}"
kafka-group = "{prefix}"
envelope = true
window-records = {prices}
"#
    )
}

/// `ci/twenty-reloads` sets `ROUNDS`.
#[test]
#[ignore = "needs real Kafka: run ci/kafka-tests"]
fn fourteen_routes_lose_nothing_through_reloads_and_kills() {
    let (kafka, prefix, dir) = (shared_kafka(), new_topic_name(), tempfile::tempdir().unwrap());
    let out: Vec<_> =
        (0..12).map(|at| format!("{}-{at}", if at < 9 { "logs" } else { "orders" })).collect();
    let back = ["a", "b"].map(|it| format!("{prefix}-prices-{it}"));
    let broker = Broker::new(DEFAULT_SEGMENT_BYTES, None);
    out.iter().chain(&back).for_each(|topic| broker.set_partitions(topic, 2));
    for topic in &back {
        kafka.create_topic(topic, 1, &[]).unwrap();
    }
    let compacted = format!("{prefix}.orders-9");
    kafka.create_topic(&compacted, 3, &[("cleanup.policy", "compact")]).unwrap();
    let (server, file) =
        (Server::start(broker.clone(), "127.0.0.1:0").unwrap(), dir.path().join("relay.toml"));
    let write = |round| {
        fs::write(&file, routes_file(server.address().port(), &kafka.bootstrap, &prefix, round))
            .unwrap()
    };
    let command = |flags: &str| {
        let mut command = shipped();
        command
            .env_clear()
            .env("RELAY_PRODUCER", fault_tests::producer())
            .args(flags.split(' '))
            .arg("--config")
            .arg(&file);
        command
    };

    let producer = ClientConfig::new().set("bootstrap.servers", &kafka.bootstrap).create().unwrap();
    let steps = AtomicU64::new(0);
    let load = || {
        let step = steps.fetch_add(1, Ordering::Relaxed);
        let record = format!(r#"{{"customer":{},"step":{step}}}"#, step % 50);
        for topic in &out {
            broker.with_log(topic, (step % 2).try_into().unwrap(), |log| log.append(&[&record]));
        }
        for topic in &back {
            produce(
                &producer,
                topic,
                &[Message { value: Some(record.clone().into()), ..Message::default() }],
            );
        }
    };
    write(0);
    let rounds = std::env::var("ROUNDS").map_or(3, |it| it.parse().unwrap());
    meanwhile(load, || {
        for round in 1..=rounds {
            let relay = Relay::spawn(&mut command("--http-port 0"));
            relay.becomes_ready();
            relay.relays(500);
            write(round);
            relay.signal(Signal::HUP);
            relay.logs("reloaded");
            // Every other kill strikes while the changed routes are still draining.
            if round % 2 == 1 {
                relay.logs("}: stopped");
                relay.becomes_ready();
                relay.relays(500);
            }
        }
    });
    let relay = Relay::spawn(&mut command("--http-port 0"));
    let steps = steps.into_inner();
    let has_caught_up = || {
        let stats = relay.stats();
        let partitions = stats["routes"]
            .as_array()?
            .iter()
            .filter_map(|it| it["partitions"].as_array())
            .flatten();
        (partitions.filter_map(|it| it["position"].as_u64()).sum::<u64>() == 14 * steps)
            .then_some(())
    };
    until(|| relay.log(), has_caught_up);
    relay.signal(Signal::TERM);
    relay.exits(0);

    assert_all_arrived(&output(&mut command("verify --to-end --json"), 0), steps);
    let keyed = read_topic(&kafka.bootstrap, &compacted).unwrap();
    assert!(keyed.len() as u64 == steps && keyed.iter().all(|it| it.key.is_some()));
    let created = read_topic(&kafka.bootstrap, &format!("{prefix}.logs-0")).unwrap();
    assert_eq!(created.iter().map(|it| it.partition).max(), Some(1));
    println!("{rounds} reloads and {rounds} kills: all {steps} records of each route have arrived");
}

fn assert_all_arrived(verified: &str, steps: u64) {
    let found: Value = serde_json::from_str(verified.lines().next().unwrap()).unwrap();
    let routes = found["routes"].as_array().unwrap();
    assert_eq!(routes.len(), 14);
    for route in routes {
        let arrived: u64 = route["partitions"]
            .as_array()
            .unwrap()
            .iter()
            .map(|it| it["arrived"].as_u64().unwrap())
            .sum();
        let may_repeat = !route["route"].as_str().unwrap().starts_with("orders");
        assert!(
            arrived == steps
                && route["method"] == "provenance"
                && (may_repeat || route["duplicates"] == 0),
            "{route}"
        );
    }
}
