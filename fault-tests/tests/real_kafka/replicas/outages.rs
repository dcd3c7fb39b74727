//! Brokers that die under replicas.

use std::sync::Arc;

use booblik_relay::core::position::Position;
use booblik_relay::format::checkpoint;
use booblik_sim::history::message::Message;
use booblik_sim::real::cluster::Cluster;
use fault_tests::{Relay, meanwhile, produce, until};
use rdkafka::producer::Producer;

use super::{COMPACT, DEADLINE, reach};
use crate::own_kafka;
use crate::scene::Scene;

const ADVICE: &str = "run `kafka-transactions.sh --bootstrap-server ... ";
const TRANSACTIONS: &str = "__transaction_state";

#[test]
#[ignore = "needs real Kafka: run ci/kafka-tests"]
fn replicas_ride_out_the_death_of_the_only_broker_and_a_restart_of_booblik() {
    let scene = Scene::new(own_kafka(1), true, &[]);
    scene.append_to_all(10, 0);
    let replicas = [scene.replica(), scene.replica()];
    reach(&replicas, &scene.ends());
    // A kill in the middle of a commit can leave it open for good, which the next test is about.
    // So the kill waits until `verify` has read past the last commits, and the load comes after it.
    scene.tool("verify", 0);
    scene.kafka.nodes[0].kill().unwrap();
    let work = || {
        replicas[0].becomes_unready("");
        scene.kafka.nodes[0].revive().unwrap();
        scene.kafka.wait_for_leaders(&scene.topic).unwrap();
        scene.restart_booblik(|| replicas[1].becomes_unready("booblik:"));
        reach(&replicas, &scene.ends());
    };
    meanwhile(|| scene.append_to_all(5, 0), work);
    replicas.iter().for_each(Relay::becomes_ready);
    scene.finish(replicas);
}

/// These cases are one test, because three brokers are slow to start.
#[test]
#[ignore = "needs real Kafka: run ci/kafka-tests"]
fn of_three_brokers_the_coordinator_is_killed_and_then_a_partitions_only_leader() {
    let kafka = own_kafka(3);
    kafka.start_coordinators().unwrap();
    the_coordinator_is_killed_under_load(&kafka);
    kafka_fails_to_end_a_transaction(&kafka);
}

fn the_coordinator_is_killed_under_load(kafka: &Arc<Cluster>) {
    let scene = Scene::new(kafka.clone(), true, &[("min.insync.replicas", "2")]);
    let replicas = [scene.replica(), scene.replica()];
    let work = || {
        reach(&replicas, &scene.ends());
        replicas[0].relays(500);
        let coordinator = kafka.leader(TRANSACTIONS, 0).unwrap();
        coordinator.kill().unwrap();
        kafka.wait_in_sync(TRANSACTIONS, 2..=2).unwrap();
        reach(&replicas, &scene.ends());
        coordinator
    };
    meanwhile(|| scene.append_to_all(5, 0), work).revive().unwrap();
    kafka.wait_in_sync(&scene.topic, 3..).unwrap();
    scene.finish(replicas);
}

/// Under KAFKA-20734, a partition that has no leader when a transaction ends never gets the marker.
/// This transaction is aborted, and its position covers records that never arrived. The test fails
/// against a Kafka without that bug.
fn kafka_fails_to_end_a_transaction(kafka: &Arc<Cluster>) {
    let scene = Scene::new(kafka.clone(), true, &[]);
    let topic = scene.state_topic();
    kafka.place_topic(&topic, &[&[0], &[2], &[1]], COMPACT).unwrap();
    scene.append_to_all(10, 0);
    scene.tool("--until-caught-up", 0);
    scene.append_to_all(10, 0);

    let owner = scene.transactor(&format!("{topic}.1"));
    let value = checkpoint::encode(&scene.topics(), &[(1, Position::bare(20))].into());
    let (key, value) = (Some("position".into()), Some(value.into()));
    produce(&owner, &topic, &[Message { partition: 1, key, value, ..Message::default() }]);
    kafka.nodes[2].kill().unwrap();
    kafka.wait_for_no_leader(&topic, 1).unwrap();
    owner.abort_transaction(DEADLINE).unwrap();
    // Once a fence has worked, the coordinator is done with the abort.
    drop(scene.transactor(&format!("{topic}.1")));
    kafka.nodes[2].revive().unwrap();
    kafka.wait_for_leaders(&topic).unwrap();

    let replica = scene.replica();
    replica.logs(ADVICE);
    // The next takeover is slow too, and must not put a vaguer reason in place of the advice.
    let restarts = || replica.stats()["restarts"].as_u64().unwrap();
    let before = restarts();
    until(|| replica.log(), || (restarts() > before).then_some(()));
    replica.checkpoints(&[20, 20]);
    let log = replica.log();
    let (advice, later) = log.split_once(ADVICE).unwrap().1.split_once('`').unwrap();
    assert!(!later.contains(r#"partition 1" reason="Kafka has taken"#), "{log}");

    kafka.nodes[0].run_tool("TransactionsCommand", advice).unwrap();
    scene.finish([replica]);
}
