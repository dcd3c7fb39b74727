//! A Kafka that is throttled by a quota, or frozen.

use std::thread::sleep;
use std::time::Duration;

use fault_tests::{Relay, until};

use crate::scene::Scene;
use crate::{own_kafka, shared_kafka};

/// Gives a client id of the scene's own a quota, and returns the variable that sets that id.
fn quota(scene: &Scene, bytes_a_second: u32) -> (&'static str, &str) {
    let change = format!(
        "--alter --add-config producer_byte_rate={bytes_a_second} --entity-type clients --entity-name {}",
        scene.topic
    );
    scene.kafka.nodes[0].run_tool("kafka.admin.ConfigCommand", &change).unwrap();
    scene.kafka.wait_until_applied().unwrap();
    ("KAFKA_X_CLIENT_ID", &scene.topic)
}

fn is_throttled(relay: &Relay) {
    relay.logs("throttled by a quota");
    assert!(relay.metric(r#"throttled_total{topic="in"}"#) >= Some(1.0));
    assert!(!relay.log().contains("not answer"), "{}", relay.log());
}

/// The quota lets about 90 through at once, and then eight a second.
#[test]
#[ignore = "needs real Kafka: run ci/kafka-tests"]
fn transactions_under_a_small_quota_are_small_enough_to_commit() {
    let scene = Scene::new(shared_kafka(), true, &[]);
    scene.append_to_all(1000, 1000);
    let replica = Relay::spawn(scene.replica_command().envs([quota(&scene, 8000)]));
    until(|| replica.log(), || (replica.positions().iter().sum::<u64>() >= 200).then_some(()));
    is_throttled(&replica);
    drop(replica);
    let aborted = scene.finish([Relay::spawn(&mut scene.replica_command())]);
    assert!(aborted < 100, "{aborted}");
}

#[test]
#[ignore = "needs real Kafka: run ci/kafka-tests"]
fn a_throttled_relay_has_little_enough_on_its_way_to_stop_cleanly() {
    let scene = Scene::new(shared_kafka(), true, &[]);
    scene.append_to_all(5000, 1000);
    let mut command = scene.shipped_command();
    let incarnation = scene
        .boot(command.env("RELAY_WINDOW_RECORDS", "50000").envs([quota(&scene, 200_000)]), false);
    is_throttled(&incarnation);
    incarnation.stop();
    assert_eq!(scene.shipped().finish(), []);
}

/// The test counts processor time, because a busy machine does not add to that.
#[test]
#[ignore = "needs real Kafka: run ci/kafka-tests"]
fn a_relay_is_nearly_idle_while_kafka_is_frozen_under_load() {
    let kafka = own_kafka(1);
    kafka.start_coordinators().unwrap();
    let scenes = [(); 2].map(|()| Scene::new(kafka.clone(), true, &[]));
    let relays = [scenes[0].shipped_command(), scenes[1].replica_command()]
        .map(|mut it| Relay::spawn(&mut it));
    let append = |count| scenes.iter().for_each(|scene| scene.append_to_all(count, 1000));
    append(5000);
    let reach = |end| {
        for relay in &relays {
            relay.checkpoints(&[end; 3])
        }
    };
    reach(5000);
    append(5000);
    kafka.nodes[0].freeze().unwrap();
    append(2000);
    relays[0].becomes_unready("");
    let before = relays.each_ref().map(Relay::processor_ticks);
    sleep(Duration::from_secs(10));
    let used: Vec<_> =
        relays.iter().zip(before).map(|(relay, before)| relay.processor_ticks() - before).collect();
    assert!(used.iter().all(|&ticks| ticks < 50), "{used:?} of 1000");
    kafka.nodes[0].thaw().unwrap();
    reach(12_000);
}
