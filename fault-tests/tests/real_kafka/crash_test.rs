//! `crash-test --kafka`, with real Kafka behind the harness's proxy.

use booblik_sim::checker::verdict::Outcome;
use booblik_sim::plan::guarantee::Guarantee;
use fault_tests::scenarios::Scenarios;
use fault_tests::until;

use crate::{shared_kafka, shipped};

#[test]
#[ignore = "needs real Kafka: run ci/kafka-tests"]
fn the_relay_passes_a_planted_bug_is_caught_and_no_topic_is_left() {
    let (kafka, relay) = (shared_kafka(), shipped());
    let flags = format!("--direction kafka-to-booblik --ordered --kafka {}", kafka.bootstrap);
    let only = ["clean-restart", "kafka-away", "rebalance", "retention", "topic-made-again"];
    let passed = Scenarios::play(&flags, &[relay.get_program().to_str().unwrap()], &only).passed();
    passed.says("retention", &["halted partition=0", "offsets 336 to 435"]);
    passed.repeats_nothing(&["clean-restart", "rebalance"]);
    // This is judged only if the proxy has seen the fetches from which a start resumed.
    let verdict = &passed.0["clean-restart"].verdicts[1];
    assert_eq!((verdict.guarantee, verdict.outcome), (Guarantee::NoTruncatedReplay, Outcome::Kept));

    // The commit comes to light only if the program has reached its coordinator through the proxy.
    let buggy = [env!("CARGO_BIN_EXE_victim"), "victim", "--bug=commit-before-ack"];
    let verdicts = &Scenarios::play(&flags, &buggy, &["booblik-slow"]).0["booblik-slow"].verdicts;
    let broken = verdicts.iter().filter(|it| it.outcome == Outcome::Broken);
    assert!(broken.map(|it| it.guarantee).eq([Guarantee::NoEarlyCheckpoint]), "{verdicts:#?}");

    let admin = kafka.admin().unwrap();
    let is_clean = || {
        admin
            .metadata(None)
            .unwrap()
            .topics()
            .iter()
            .all(|it| !it.name().starts_with("crash-test-"))
    };
    until(|| "the deletion of the scenarios' topics".to_owned(), || is_clean().then_some(()));
}
