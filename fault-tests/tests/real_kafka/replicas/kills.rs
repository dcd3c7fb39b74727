//! Brokers and relays that are killed at seeded moments while records flow.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::thread::sleep;
use std::time::Duration;

use booblik_sim::real::cluster::{Cluster, Extra, Shape};
use fault_tests::{Relay, meanwhile};

use super::handover::hasty;
use super::reach;
use crate::own_kafka;
use crate::scene::Scene;

/// Relays one topic with a checkpoint file and one exactly once. Each kill strikes either a broker, or the
/// first relay and one of the two replicas.
fn kill(kafka: &Arc<Cluster>, kills: u32) {
    kafka.start_coordinators().unwrap();
    let (brokers, mut rng) = (kafka.nodes.len(), fastrand::Rng::with_seed(15));
    let majority = (brokers / 2 + 1).to_string();
    let scenes @ [file, exact] =
        &[(); 2].map(|()| Scene::new(kafka.clone(), true, &[("min.insync.replicas", &majority)]));
    let start_relay = || Relay::spawn(&mut file.shipped_command());
    let start_replica = || Relay::spawn(&mut hasty(exact.replica_command()));
    let (mut relay, mut replicas) = (vec![start_relay()], vec![start_replica(), start_replica()]);
    for number in 1..=kills {
        let work = || {
            reach(&relay, &file.ends());
            reach(&replicas, &exact.ends());
            sleep(Duration::from_millis(rng.u64(..200)));
            if number % 4 == 0 {
                let broker = &kafka.nodes[rng.usize(..brokers)];
                broker.kill().unwrap();
                // The broker comes back before its session ends, or after its partitions have new leaders.
                sleep(Duration::from_millis(rng.u64(..5000)));
                broker.revive().unwrap();
                for topic in
                    [&file.topic, &exact.topic, &exact.state_topic(), "__transaction_state"]
                {
                    kafka.wait_in_sync(topic, brokers..).unwrap();
                }
            } else {
                drop((relay.pop(), replicas.swap_remove(rng.usize(..2))));
                relay.push(start_relay());
                replicas.push(start_replica());
            }
        };
        meanwhile(|| scenes.iter().for_each(|scene| scene.append_to_all(1, 0)), work);
    }
    reach(&relay, &file.ends());
    let (mut arrived, mut repeats) = (file.offsets(), 0);
    for (partition, end) in (0..).zip(file.ends()) {
        let (offsets, mut seen) = (arrived.remove(&partition).unwrap(), BTreeSet::new());
        assert!(
            offsets.iter().copied().filter(|&it| seen.insert(it)).eq(0..end),
            "partition {partition}"
        );
        repeats += offsets.len() - seen.len();
    }
    println!(
        "after {kills} kills, {} records arrived in order with a file, and {repeats} repeats",
        file.ends().iter().sum::<u64>()
    );
    exact.finish(replicas);
}

/// `ci/hundred-kills` sets `KILLS`.
#[test]
#[ignore = "needs real Kafka: run ci/kafka-tests"]
fn kills_of_three_brokers_and_of_relays_lose_nothing_in_either_mode() {
    kill(&own_kafka(3), std::env::var("KILLS").map_or(4, |it| it.parse().unwrap()));
}

#[test]
#[ignore = "needs real Kafka: run ci/kafka-tests"]
fn a_cluster_with_only_version_1_of_transactions_loses_nothing_either() {
    let extra = Extra { format: "--feature transaction.version=1".to_owned(), ..Extra::default() };
    kill(&Arc::new(Cluster::start(Shape { brokers: 1, is_short_lived: true }, &extra).unwrap()), 3);
}
