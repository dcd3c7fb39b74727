//! A refused record fails its whole transaction, and still meets its policy.

use std::fs;

use fault_tests::{Relay, assert_says};

use crate::scene::Scene;
use crate::shared_kafka;

#[test]
#[ignore = "needs real Kafka: run ci/kafka-tests"]
fn oversize_records_halt_a_partition_or_become_dead_letters_and_their_neighbours_arrive_once() {
    let scene = Scene::new(shared_kafka(), true, &[("max.message.bytes", "130000")]);
    scene.append_sized(0, &[50, 50, 200_000, 200_000, 50, 200_000, 50]);
    scene.append(1, 300, 1024);
    let halted = scene.tool("--until-caught-up", 1);
    assert_says(&halted, &["halted", "partition=0", "offsets 2 to 2", "offsets set 0=3"]);

    let replica = Relay::spawn(scene.replica_command().env("RELAY_ON_BAD_RECORD", "dead-letter"));
    replica.checkpoints(&[7, 300, 0]);
    replica.becomes_ready();
    let count = |name| replica.metric(&format!("{name}_total{{partition=\"0\",topic=\"in\"}}"));
    // A dead letter is stored and counted again if its transaction fails, so the test asks `verify`
    // which dead letters there are.
    let files = fs::read_dir(scene.state.path().join("none/dead-letters")).unwrap().count();
    let files = f64::from(u8::try_from(files).unwrap());
    assert_eq!([count("records"), count("dead_letters")], [Some(2.0), Some(files)]);
    assert_says(&scene.tool("verify", 0), &["3 stored as dead letters: offsets 2 to 3, 5"]);
    assert_eq!(scene.offsets(), [(0, vec![0, 1, 4, 6]), (1, (0..300).collect())].into());
}

#[test]
#[ignore = "needs real Kafka: run ci/kafka-tests"]
fn a_rewind_halts_a_partition_and_a_replay_repeats_its_log() {
    let scene = Scene::new(shared_kafka(), true, &[]);
    scene.append(0, 5, 0);
    scene.tool("--until-caught-up", 0);
    scene.broker.with_log("in", 0, |log| log.lose_tail(3)).unwrap();
    scene.append(0, 3, 20);
    assert_says(&scene.tool("check", 1), &["FAIL", "partition 0", "rewound"]);
    assert_says(&scene.tool("--until-caught-up", 1), &["halted", "rewound"]);
    scene.tool("--until-caught-up --on-rewind replay", 0);
    scene.tool("verify", 0);
    assert_eq!(scene.offsets(), [(0, (0..5).chain(0..6).collect())].into());
}
