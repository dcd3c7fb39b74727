//! Brokers that die, freeze and come back while records flow.

use booblik_sim::history::Fault;

use crate::scene::{Scene, WINDOW_RECORDS};
use crate::{own_kafka, shared_kafka};

/// The idempotent producer rides both out, so nothing repeats either.
#[test]
#[ignore = "needs real Kafka: run ci/kafka-tests"]
fn kafka_is_killed_and_restarted_and_then_frozen_and_thawed() {
    let scene = Scene::new(own_kafka(1), true, &[]);
    let (life, broker) = (scene.witnessed(), &scene.kafka.nodes[0]);
    scene.under_load(|| {
        life.relays(3000);
        broker.kill().unwrap();
        life.becomes_unready("waited over 5 s");
        broker.revive().unwrap();
        life.relays(20_000);
        life.becomes_ready();

        broker.freeze().unwrap();
        life.becomes_unready("waited over 5 s");
        assert_eq!(life.get("/health").0, 200);
        broker.thaw().unwrap();
        life.relays(3000);
    });
    assert_eq!(life.finish(), []);
}

/// The dead relay's last requests wait in the broker's sockets, and may land after its successor has started.
#[test]
#[ignore = "needs real Kafka: run ci/kafka-tests"]
fn the_relay_is_killed_and_restarted_while_kafka_is_frozen() {
    let scene = Scene::new(own_kafka(1), true, &[]);
    let broker = &scene.kafka.nodes[0];
    let second = scene.under_load(|| {
        let first = scene.shipped();
        first.relays(3000);
        broker.freeze().unwrap();
        first.becomes_unready("waited over 5 s");
        first.kill();
        let second = scene.shipped();
        second.becomes_unready("does not answer");
        broker.thaw().unwrap();
        second
    });
    second.finish();
}

#[test]
#[ignore = "needs real Kafka: run ci/kafka-tests"]
fn booblik_restarts_under_load_and_nothing_repeats() {
    let scene = Scene::new(shared_kafka(), true, &[]);
    let life = scene.shipped();
    scene.under_load(|| {
        for _ in 0..3 {
            life.relays(3000);
            scene.restart_booblik(|| life.becomes_unready("partition 0: cannot connect"));
            life.becomes_ready();
        }
    });

    assert_eq!(life.finish(), []);
}

#[test]
#[ignore = "needs real Kafka: run ci/kafka-tests"]
fn with_three_replicas_the_leader_is_killed_and_then_too_few_are_in_sync() {
    let scene = Scene::new(own_kafka(3), true, &[("min.insync.replicas", "2")]);
    let (life, kafka, topic) = (scene.witnessed(), &scene.kafka, &scene.topic);
    life.meets(Fault::Outage);
    let leader = scene.under_load(|| {
        life.relays(5000);
        let leader = kafka.leader(topic, 0).unwrap();
        leader.kill().unwrap();
        kafka.wait_in_sync(topic, 2..=2).unwrap();
        life.relays(5000);
        leader
    });
    life.catches_up();

    let held = life.positions();
    kafka.configure_topic(topic, &[("min.insync.replicas", "3")]).unwrap();
    scene.append_to_all(5000, 0);
    life.becomes_unready("in-sync replicas");
    assert_eq!(life.positions(), held);
    leader.revive().unwrap();
    kafka.wait_in_sync(topic, 3..).unwrap();
    assert!(life.finish().len() <= WINDOW_RECORDS.into());
}
