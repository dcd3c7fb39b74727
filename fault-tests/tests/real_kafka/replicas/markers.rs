//! Transactions that Kafka fails to end. Kafka 4.3.0 to 4.4.0 drop the marker for a partition that has
//! no leader (KAFKA-20734). A Kafka without that bug fails the first test, which checks that it met it.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::mpsc::Sender;

use booblik_sim::history::message::Message;
use booblik_sim::real::cluster::Cluster;
use booblik_sim::real::read_back::{count_written, read_messages};
use fault_tests::{Relay, assert_says, produce};
use rdkafka::producer::Producer;
use rustix::process::Signal;

use super::{COMPACT, DEADLINE, reach};
use crate::scene::Scene;
use crate::{own_kafka, proxy, shared_kafka};

type Permit<'a> = &'a dyn Fn(&dyn Fn()) -> Sender<()>;

/// `ci/dropped-marker` sets `ROUNDS`.
#[test]
#[ignore = "needs real Kafka: run ci/kafka-tests"]
fn a_commit_whose_marker_kafka_drops_loses_nothing() {
    let kafka = own_kafka(3);
    kafka.start_coordinators().unwrap();
    let hold = proxy::hold_next_end(&kafka.nodes);
    for round in 1..=std::env::var("ROUNDS").map_or(1, |it| it.parse().unwrap()) {
        let [aborted, open, in_state] = drop_markers(&kafka, &hold);
        the_next_transaction_is_aborted(&aborted);
        the_transaction_stays_open(&open);
        // The position's own marker decides nothing, so nobody has to free the state topic.
        in_state.finish([in_state.replica()]);
        println!("round {round}: nothing is lost");
    }
}

/// Three routes each have a commit on its way when their replica is killed, and then a broker is
/// killed. That broker has the only copy of the first two routes' destinations, and of the third
/// route's state topic.
fn drop_markers(kafka: &Arc<Cluster>, hold: Permit) -> [Scene; 3] {
    let coordinator = kafka.leader("__transaction_state", 0).unwrap().port;
    let safe = kafka.nodes.iter().position(|it| it.port == coordinator).unwrap();
    let (doomed, proxied) = ((safe + 1) % 3, format!("127.0.0.1:{}", kafka.nodes[safe].proxy_port));
    let place = |name: &str, node: usize, configs| {
        kafka.place_topic(name, &[&[i32::try_from(node).unwrap()][..]; 3], configs).unwrap();
    };
    let routes = [(doomed, safe), (doomed, safe), (safe, doomed)].map(|(records, positions)| {
        let scene = Scene::without_topic(kafka.clone(), true);
        place(&scene.topic, records, &[]);
        place(&scene.state_topic(), positions, COMPACT);
        let replica = Relay::spawn(
            scene
                .replica_command()
                .env("KAFKA_BOOTSTRAP", &proxied)
                .args(["-X", "session.timeout.ms=3000"]),
        );
        replica.checkpoints(&[0; 3]);
        let commit = hold(&|| drop(scene.append(0, 10, 0)));
        drop(replica);
        (scene, commit)
    });
    kafka.nodes[doomed].kill().unwrap();
    kafka.wait_for_no_leader(&routes[0].0.topic, 0).unwrap();
    let scenes = routes.map(|(scene, commit)| {
        drop(commit);
        scene
    });
    // Once the position shows, the commit has arrived. Once a fence has worked, Kafka is done with it.
    let positions =
        |scene: &Scene| read_messages(&kafka.bootstrap, &scene.state_topic()).unwrap().len();
    for scene in &scenes[..2] {
        fault_tests::until(|| "the commit".to_owned(), || (positions(scene) == 5).then_some(()));
    }
    for scene in &scenes {
        drop(scene.transactor(&format!("{}.0", scene.state_topic())));
    }
    kafka.nodes[doomed].revive().unwrap();
    for topic in [
        &scenes[0].topic,
        &scenes[1].topic,
        &scenes[2].state_topic(),
        "__transaction_state",
        "__consumer_offsets",
    ] {
        kafka.wait_in_sync(topic, if topic.starts_with("__") { 3.. } else { 1.. }).unwrap();
    }
    for scene in &scenes[..2] {
        assert!(
            scene.arrivals().is_empty()
                && count_written(&kafka.bootstrap, &scene.topic).unwrap() > 0
        );
    }
    scenes
}

/// Aborts the next transaction, as happens when a replica is killed. The abort marker also aborts
/// the earlier, committed records.
fn the_next_transaction_is_aborted(scene: &Scene) {
    let next = scene.transactor(&format!("{}.0", scene.state_topic()));
    produce(&next, &scene.topic, &[Message::default()]);
    next.abort_transaction(DEADLINE).unwrap();
    let replica = [scene.replica()];
    reach(&replica, &scene.ends());
    let (log, unproven) = (
        replica[0].log(),
        replica[0].metric(r#"unproven_transactions_total{partition="0",topic="in"}"#),
    );
    scene.finish(replica);
    assert_says(&log, &["sending it again", "partition=0 from=0"]);
    assert_eq!(unproven, Some(1.0));
}

/// The records are sent again, and their commit takes the open ones along.
fn the_transaction_stays_open(scene: &Scene) {
    let replica = [scene.replica()];
    reach(&replica, &scene.ends());
    let offsets = scene.offsets().remove(&0).unwrap();
    assert_eq!(BTreeSet::from_iter(offsets.clone()), (0..10).collect());
    let counted = replica[0].metric(r#"repeated_records_total{partition="0",topic="in"}"#).unwrap();
    assert!(
        offsets.len() > 10 && counted.to_string() == (offsets.len() - 10).to_string(),
        "{counted} of {offsets:?}"
    );
    assert_says(&replica[0].log(), &["records may arrive twice"]);
    replica[0].signal(Signal::TERM);
    let [replica] = replica;
    replica.exits(0);
}

#[test]
#[ignore = "needs real Kafka: run ci/kafka-tests"]
fn a_transaction_that_hangs_is_reported_with_a_remedy_that_works_and_holds_no_proof_up() {
    let scene = Scene::new(shared_kafka(), true, &[]);
    let stranger = scene.transactor(&scene.topic);
    produce(&stranger, &scene.topic, &[Message { partition: 2, ..Message::default() }]);
    scene.append_to_all(10, 0);
    let replica = scene.replica();
    replica.checkpoints(&[10; 3]);
    let hanging = || replica.metric(r#"hanging_transaction{topic="in"}"#);
    assert_eq!(hanging(), Some(0.0));
    replica.becomes_unready("hanging transaction: partition 2");
    assert_eq!(hanging(), Some(1.0));

    let reason = replica.get("/ready").1;
    let remedy = reason.split_once("--bootstrap-server ... ").unwrap().1.split_once('`').unwrap().0;
    scene.kafka.nodes[0].run_tool("TransactionsCommand", remedy).unwrap();
    replica.becomes_ready();
    assert_eq!(scene.finish([replica]), 1);
}
