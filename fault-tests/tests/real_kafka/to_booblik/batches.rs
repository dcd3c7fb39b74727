//! Batches that are damaged, or that unpack to far more than they take.

use booblik_sim::history::message::Message;
use fault_tests::{assert_says, produce};

use super::bridge::Bridge;
use crate::shared_kafka;

fn in_partition(bridge: &Bridge, partition: u32, count: u32) -> Vec<Message> {
    bridge.messages(count).into_iter().map(|it| Message { partition, ..it }).collect()
}

#[test]
#[ignore = "needs real Kafka: run ci/kafka-tests"]
fn a_damaged_batch_halts_its_partition_alone_or_is_skipped_exactly() {
    let bridge = Bridge::new(shared_kafka(), &[]);
    let producer = bridge.new_producer(&[("linger.ms", "200")]);
    for (partition, count, is_damaged) in
        [(0, 17, false), (0, 5, true), (0, 8, false), (1, 100, false)]
    {
        produce(&producer, &bridge.topic, &in_partition(&bridge, partition, count));
        if is_damaged {
            let node = &bridge.kafka.nodes[0];
            let end = node.segment_bytes(&bridge.topic, partition).unwrap();
            node.damage(&bridge.topic, partition, end - 2, b'#').unwrap();
        }
    }
    let damage = ["partition=0", "offsets 17 to 21 (5 in all)", "damaged"];
    for policy in ["halt", "dead-letter"] {
        assert_says(&bridge.catch_up(&format!("--on-bad-record {policy}"), 1), &damage);
        assert_eq!((bridge.committed(), bridge.stored().len()), (vec![17, 100, 0], 117));
    }
    assert_says(&bridge.ask("check", 1), &["FAIL  partition 0: offsets 17 to 21"]);
    assert_says(&bridge.catch_up("--on-bad-record skip", 0), &damage);
    assert_eq!((bridge.committed(), bridge.stored().len()), (vec![30, 100, 0], 125));
    assert_says(&bridge.ask("verify", 0), &["5 unreadable in the source: offsets 17 to 21"]);
}

/// A batch's checksum covers neither its offset nor its length, so damage to those misleads the
/// broker too.
#[test]
#[ignore = "needs real Kafka: run ci/kafka-tests"]
fn a_changed_offset_or_length_halts_too() {
    let bridge = Bridge::new(shared_kafka(), &[]);
    let producer = bridge.new_producer(&[("linger.ms", "200")]);
    // The offset is raised, the offset is lowered, and the length reaches beyond the log.
    for (partition, (at, byte)) in (0..).zip([(7, 81), (7, 1), (9, 1)]) {
        let node = &bridge.kafka.nodes[0];
        produce(&producer, &bridge.topic, &in_partition(&bridge, partition, 17));
        let second = node.segment_bytes(&bridge.topic, partition).unwrap();
        for count in [17, 17, 100] {
            produce(&producer, &bridge.topic, &in_partition(&bridge, partition, count));
        }
        node.damage(&bridge.topic, partition, second + at, byte).unwrap();
    }
    let log = bridge.catch_up("", 1);
    (0..3).for_each(|at| assert_says(&log, &[&format!("halted partition={at}"), "offsets 17 to "]));
    assert_eq!((bridge.committed(), bridge.stored().len()), (vec![17; 3], 51));
}

/// The records are too large for this booblik and are skipped, so that the test need not hold them all.
#[test]
#[ignore = "needs real Kafka: run ci/kafka-tests"]
fn memory_does_not_follow_the_compression_of_a_backlog() {
    let bridge = Bridge::new(shared_kafka(), &[]);
    let producer =
        bridge.new_producer(&[("compression.type", "zstd"), ("batch.num.messages", "1")]);
    let zeros =
        vec![Message { value: Some(vec![0; 900_000]), timestamp_ms: 1, ..Message::default() }; 50];
    (0..12).for_each(|_| produce(&producer, &bridge.topic, &zeros));
    let relay = bridge.start("--on-bad-record skip --log-level info");
    relay.checkpoints(&[600, 0, 0]);
    assert!(relay.peak_memory() < 160, "{} MiB", relay.peak_memory());
}

#[test]
#[ignore = "needs real Kafka: run ci/kafka-tests"]
fn a_batch_of_60_mb_is_relayed_and_one_past_the_limit_is_refused_by_name() {
    let bridge = Bridge::new(shared_kafka(), &[]);
    let large = "100000000";
    let producer = bridge.new_producer(&[
        ("compression.type", "zstd"),
        ("linger.ms", "2000"),
        ("batch.size", large),
        ("message.max.bytes", large),
    ]);
    let pad = |mut it: Message| {
        it.value.get_or_insert_default().resize(50_000, b'.');
        it
    };
    produce(
        &producer,
        &bridge.topic,
        &in_partition(&bridge, 0, 1200).into_iter().map(pad).collect::<Vec<_>>(),
    );
    produce(&bridge.producer, &bridge.topic, &in_partition(&bridge, 1, 10));
    let log = bridge.catch_up("--on-bad-record skip -X receive.message.max.bytes=50000000", 1);
    assert_says(
        &log,
        &["halted partition=0", "offsets 0 to 1199", "50000000 bytes of receive.message.max.bytes"],
    );
    assert_eq!(bridge.stored().len(), 10);
    assert_eq!((bridge.finish(bridge.start("")), bridge.stored().len()), (0, 1210));
}
