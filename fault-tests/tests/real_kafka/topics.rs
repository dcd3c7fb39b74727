//! Topics that refuse records, or are not there.

use std::thread::sleep;
use std::time::Duration;

use booblik_sim::history::{Fact, Fault};
use fault_tests::{assert_says, output};

use crate::scene::{Scene, WINDOW_RECORDS};
use crate::{own_kafka, shared_kafka};

const SMALL: &[(&str, &str)] = &[("max.message.bytes", "32768")];

#[test]
#[ignore = "needs real Kafka: run ci/kafka-tests"]
fn a_size_limit_below_a_batch_makes_batches_smaller_and_no_record_bad() {
    for mirror in [true, false] {
        let scene = Scene::new(shared_kafka(), mirror, SMALL);
        scene.append_to_all(1000, 1024);
        let incarnation = scene.recorded();
        incarnation.meets(Fault::OversizeBatch);
        // The direct producer splits its batches without a word.
        if fault_tests::producer() == "librdkafka" {
            incarnation.logs("sending smaller ones");
        }
        assert_eq!(incarnation.finish(), []);
    }
}

#[test]
#[ignore = "needs real Kafka: run ci/kafka-tests"]
fn a_size_limit_below_a_record_halts_its_partition_alone_until_the_limit_is_raised() {
    let scene = Scene::new(shared_kafka(), true, SMALL);
    scene.append_to_all(100, 0);
    scene.record(Fact::Oversize(scene.append(1, 1, 40_000)));
    scene.append_to_all(100, 0);
    let incarnation = scene.recorded();
    incarnation.meets(Fault::OversizeRecord);
    incarnation.becomes_unready("partition 1 halted");
    incarnation.checkpoints(&[200, 100, 200]);
    assert_says(
        &incarnation.log(),
        &["halted", "offsets 100 to 100", "40000 bytes", "max.message.bytes"],
    );
    incarnation.stop();
    scene.judge();

    scene.kafka.configure_topic(&scene.topic, &[]).unwrap();
    assert_eq!(scene.recorded().finish(), []);
}

#[test]
#[ignore = "needs real Kafka: run ci/kafka-tests"]
fn records_over_the_size_limit_are_skipped_and_their_neighbours_are_not() {
    let mut scene = Scene::new(shared_kafka(), true, SMALL);
    scene.setup.skip_bad_records = true;
    for round in 0..9 {
        scene.append_to_all(round as usize, 0);
        scene.record(Fact::Oversize(scene.append(round % 3, 1, 40_000)));
    }
    let incarnation = scene.recorded();
    incarnation.meets(Fault::OversizeRecord);
    incarnation.catches_up();
    assert_eq!(
        (incarnation.log().matches("WARN skipped").count(), incarnation.relayed()),
        (9, 108),
        "{}",
        incarnation.log()
    );
    assert_eq!(incarnation.finish(), []);
}

#[test]
#[ignore = "needs real Kafka: run ci/kafka-tests"]
fn a_missing_topic_is_waited_for() {
    let mut scene = Scene::without_topic(shared_kafka(), false);
    scene.setup.skip_bad_records = true;
    scene.append_to_all(100, 0);
    let incarnation = scene.shipped();
    incarnation.becomes_unready("create the topic");
    scene.create_topic(&[]);
    assert_eq!(incarnation.finish(), []);
}

#[test]
#[ignore = "needs real Kafka: run ci/kafka-tests"]
fn a_topic_is_deleted_and_made_again_first_unseen_and_then_with_records_waiting() {
    let mut scene = Scene::new(shared_kafka(), false, &[]);
    scene.setup.skip_bad_records = true;
    scene.append_to_all(1000, 0);
    let incarnation = scene.recorded();
    incarnation.catches_up();
    incarnation.meets(Fault::Outage);
    scene.delete_topic();
    scene.create_topic(&[]);
    scene.append_to_all(1000, 0);
    incarnation.catches_up();

    scene.delete_topic();
    scene.append_to_all(1000, 0);
    incarnation.becomes_unready("create the topic");
    assert_eq!(incarnation.positions(), [2000; 3]);
    scene.create_topic(&[]);
    assert!(incarnation.finish().len() <= WINDOW_RECORDS.into());
}

#[test]
#[ignore = "needs real Kafka: run ci/kafka-tests"]
fn a_compacted_topic_is_named_as_the_cause_and_takes_the_records_once_it_is_changed() {
    let mut scene = Scene::new(shared_kafka(), false, &[("cleanup.policy", "compact")]);
    scene.setup.skip_bad_records = true;
    scene.append_to_all(100, 0);
    let incarnation = scene.shipped();
    incarnation.becomes_unready("a compacted topic refuses records without a key");
    assert_eq!(incarnation.positions(), [0; 3]);
    scene.kafka.configure_topic(&scene.topic, &[("cleanup.policy", "delete")]).unwrap();
    incarnation.finish();
}

/// A broker that does not know a producer accepts any batch as that producer's first. So the broker
/// would accept the batch behind a refused one, if the relay let the two travel together.
#[test]
#[ignore = "needs real Kafka: run ci/kafka-tests"]
fn nothing_overtakes_a_refused_record_of_a_producer_that_is_new_or_forgotten() {
    let scene = Scene::new(own_kafka(1), true, SMALL);
    let refuse = |partition, scene: &Scene| {
        let records = scene.append_sized(partition, &[1_100_000, 0, 0]);
        records.runs([true]).for_each(|first| scene.record(Fact::Oversize(first)));
    };
    refuse(0, &scene);
    scene.append(1, 10, 0);
    let incarnation = scene.recorded();
    incarnation.meets(Fault::OversizeRecord);
    incarnation.becomes_unready("partition 0 halted");
    scene.append(1, 10, 0);
    incarnation.checkpoints(&[0, 20, 0]);

    // A new topic knows no producer, like a partition that has been idle for a day.
    scene.delete_topic();
    scene.create_topic(SMALL);
    sleep(Duration::from_secs(10));
    // A frozen broker cannot refuse the first batch before the second has left.
    scene.kafka.nodes[0].freeze().unwrap();
    refuse(1, &scene);
    sleep(Duration::from_secs(1));
    scene.kafka.nodes[0].thaw().unwrap();
    incarnation.becomes_unready("partition 1 halted");
    incarnation.stop();
    scene.kafka.configure_topic(&scene.topic, &[("max.message.bytes", "2000000")]).unwrap();
    assert_eq!(scene.recorded().finish(), []);
}

#[test]
#[ignore = "needs real Kafka: run ci/kafka-tests"]
fn a_record_too_large_for_kafka_becomes_a_dead_letter_and_verify_accounts_for_all() {
    let scene = Scene::new(shared_kafka(), true, &[("max.message.bytes", "32768")]);
    scene.append_sized(1, &[10, 10, 3 << 20, 10]);
    let run = |arguments: &str, status| {
        let mut command = scene.shipped_command();
        output(
            command
                .args(arguments.split(' '))
                .args(["--on-bad-record=dead-letter", "--provenance-headers"]),
            status,
        )
    };
    run("--until-caught-up", 0);
    let dead_letter =
        std::fs::read_dir(scene.state.path().join("dead-letters")).unwrap().next().unwrap();
    let dead_letter: serde_json::Value =
        serde_json::from_slice(&std::fs::read(dead_letter.unwrap().path()).unwrap()).unwrap();
    assert_eq!(
        (dead_letter["cause"].as_str(), dead_letter["value"].as_str().map(str::len)),
        (Some("too-large"), Some(4 << 20))
    );

    scene.kafka.admin().unwrap().delete_records(&scene.topic, 1, 1).unwrap();
    let text = run("verify", 0);
    assert_says(&text, &["1 stored as dead letters: offsets 2"]);
    assert_says(&text, &["1 past the destination's retention: offsets 0"]);
    run("check", 0);
    scene.kafka.configure_topic(&scene.topic, &[("cleanup.policy", "compact")]).unwrap();
    assert_says(&run("check", 1), &["FAIL  writing:", "not compacted"]);
}
