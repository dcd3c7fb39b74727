//! Positions that go stale, vanish, or belong to another route.

use std::collections::BTreeSet;

use fault_tests::{Relay, assert_says, until};

use super::bridge::Bridge;
use super::group::wait_for_assignments;
use crate::shared_kafka;

/// A commit that was on its way into the old topic can land in the new one, and meet the rewind policy.
const REPLAY: &str = "--on-rewind replay";

#[track_caller]
fn arrive(bridge: &Bridge, values: &[Vec<u8>], relay: &Relay) {
    let missing = || {
        let stored = BTreeSet::from_iter(bridge.stored());
        values.iter().filter(|it| !stored.contains(*it)).count()
    };
    until(
        || format!("{} records after:\n{}", missing(), relay.log()),
        || (missing() == 0).then_some(()),
    );
}

#[test]
#[ignore = "needs real Kafka: run ci/kafka-tests"]
fn a_topic_that_is_made_again_under_a_relay_that_commits_all_the_time_arrives_whole() {
    let bridge = Bridge::new(shared_kafka(), &[]);
    bridge.produce(1000);
    let relay = bridge.start(&format!("--max-records-per-second 200 {REPLAY}"));
    relay.relays(100);
    arrive(&bridge, &bridge.remake(1200), &relay);
}

#[test]
#[ignore = "needs real Kafka: run ci/kafka-tests"]
fn relays_that_started_at_latest_together_read_a_topic_that_is_made_again_from_its_start() {
    let bridge = Bridge::new(shared_kafka(), &[]);
    bridge.produce(300);
    let relays = [(); 2].map(|()| bridge.start(&format!("--start latest {REPLAY}")));
    wait_for_assignments(&relays.each_ref());
    arrive(&bridge, &bridge.remake(900), &relays[0]);
}

#[test]
#[ignore = "needs real Kafka: run ci/kafka-tests"]
fn under_latest_a_topic_that_was_made_again_meanwhile_is_read_from_its_start() {
    let bridge = Bridge::new(shared_kafka(), &[]);
    bridge.produce(30);
    assert_says(&bridge.catch_up("--start latest", 0), &["latest passes over 30 offsets"]);
    bridge.remake(40);
    assert_says(&bridge.catch_up("--start latest", 0), &["deleted and made again"]);
    assert_eq!(bridge.stored().len(), 40);
}

#[test]
#[ignore = "needs real Kafka: run ci/kafka-tests"]
fn a_group_that_has_lost_its_offsets_is_no_first_start() {
    let bridge = Bridge::new(shared_kafka(), &[]);
    bridge.catch_up("--start latest", 0);
    bridge.produce(50);
    bridge.catch_up("--start latest", 0);
    bridge.produce(50);
    bridge.kafka.admin().unwrap().delete_group(&bridge.topic).unwrap();
    for command in ["check", "--until-caught-up"] {
        assert_says(
            &bridge.ask(&format!("{command} --start latest"), 1),
            &["has run before", "offsets set"],
        );
    }
    // Where the relay cannot keep a start mark, it says which offsets it passes over.
    let unmarked = bridge.ask("--until-caught-up --start latest --state-dir /proc/none", 0);
    assert_says(&unmarked, &["latest passes over 100 offsets"]);
    assert_says(&unmarked, &["cannot keep its start mark"]);
    bridge.kafka.admin().unwrap().delete_group(&bridge.topic).unwrap();
    assert_says(&bridge.catch_up("", 0), &["stored position is lost"]);
    assert_eq!(BTreeSet::from_iter(bridge.stored()).len(), 100);
}

#[test]
#[ignore = "needs real Kafka: run ci/kafka-tests"]
fn a_second_route_through_the_same_group_is_refused_whenever_it_starts() {
    let bridge = Bridge::new(shared_kafka(), &[]);
    bridge.broker.set_partitions("other", 1);
    let (first, refusal) =
        (bridge.start(""), [&bridge.topic, "already carries", "own KAFKA_GROUP"]);
    first.checkpoints(&[0; 3]);
    for command in ["check", "run"] {
        assert_says(&bridge.ask(&format!("{command} --booblik-topic other"), 1), &refusal);
    }
    bridge.produce(300);
    assert_eq!((bridge.finish(first), bridge.stored().len()), (0, 300));

    // The two relays start together, so each may get some partitions before one has to exit.
    let topics = ["one", "two"];
    let relays = topics.map(|topic| {
        bridge.broker.set_partitions(topic, 1);
        bridge.start(&format!("--booblik-topic {topic} --kafka-group {}-new", bridge.topic))
    });
    let count = |topic| {
        bridge.broker.with_log(topic, 0, |log| log.payloads(0).collect::<BTreeSet<_>>().len())
    };
    let is_settled = |(winner, loser): (usize, usize)| {
        count(topics[winner]) == Some(300) && relays[loser].log().contains("already carries")
    };
    until(
        || relays[0].log() + &relays[1].log(),
        || [(0, 1), (1, 0)].into_iter().find(|&it| is_settled(it)),
    );
}

#[test]
#[ignore = "needs real Kafka: run ci/kafka-tests"]
fn offsets_set_names_the_relay_of_another_topic_that_is_in_the_group() {
    let (stopped, running) = (Bridge::new(shared_kafka(), &[]), Bridge::new(shared_kafka(), &[]));
    let other = running.start(&format!("--kafka-group {}", stopped.topic));
    other.checkpoints(&[0; 3]);
    assert_says(
        &stopped.ask("offsets reset --yes", 1),
        &["127.0.0.1", "which reads", &running.topic],
    );
}
