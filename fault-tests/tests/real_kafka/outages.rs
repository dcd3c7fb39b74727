//! Brokers that die, freeze and come back while records flow.

use booblik_sim::history::Fault;

use crate::scene::{Scene, WINDOW_RECORDS};
use crate::{own_kafka, shared_kafka};

/// The idempotent producer survives both outages, so no record repeats either.
#[test]
#[ignore = "needs real Kafka: run ci/kafka-tests"]
fn kafka_is_killed_and_restarted_and_then_frozen_and_thawed() {
    let scene = Scene::new(own_kafka(1), true, &[]);
    let (incarnation, broker) = (scene.recorded(), &scene.kafka.nodes[0]);
    scene.under_load(|| {
        incarnation.relays(3000);
        broker.kill().unwrap();
        incarnation.becomes_unready("waited over 5 s");
        broker.revive().unwrap();
        incarnation.relays(20_000);
        incarnation.becomes_ready();

        broker.freeze().unwrap();
        incarnation.becomes_unready("waited over 5 s");
        assert_eq!(incarnation.get("/health").0, 200);
        broker.thaw().unwrap();
        incarnation.relays(3000);
    });
    assert_eq!(incarnation.finish(), []);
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
    let incarnation = scene.shipped();
    scene.under_load(|| {
        for _ in 0..3 {
            incarnation.relays(3000);
            scene.restart_booblik(|| incarnation.becomes_unready("partition 0: cannot connect"));
            incarnation.becomes_ready();
        }
    });

    assert_eq!(incarnation.finish(), []);
}

#[test]
#[ignore = "needs real Kafka: run ci/kafka-tests"]
fn with_three_replicas_the_leader_is_killed_and_then_too_few_are_in_sync() {
    let scene = Scene::new(own_kafka(3), true, &[("min.insync.replicas", "2")]);
    let (incarnation, kafka, topic) = (scene.recorded(), &scene.kafka, &scene.topic);
    incarnation.meets(Fault::Outage);
    let leader = scene.under_load(|| {
        incarnation.relays(5000);
        let leader = kafka.leader(topic, 0).unwrap();
        leader.kill().unwrap();
        kafka.wait_in_sync(topic, 2..=2).unwrap();
        incarnation.relays(5000);
        leader
    });
    incarnation.catches_up();

    let held = incarnation.positions();
    kafka.configure_topic(topic, &[("min.insync.replicas", "3")]).unwrap();
    scene.append_to_all(5000, 0);
    incarnation.becomes_unready("in-sync replicas");
    assert_eq!(incarnation.positions(), held);
    leader.revive().unwrap();
    kafka.wait_in_sync(topic, 3..).unwrap();
    assert!(incarnation.finish().len() <= WINDOW_RECORDS.into());
}
