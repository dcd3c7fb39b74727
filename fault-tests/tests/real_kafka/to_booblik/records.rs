//! What a Kafka topic can hold, and the way back in envelopes.

use std::collections::{BTreeMap, BTreeSet};

use booblik_sim::history::message::Message;
use booblik_sim::real::read_back::read_messages;
use fault_tests::{Relay, assert_says, produce, topics, until};
use rdkafka::producer::Producer;

use super::bridge::{Bridge, KEEP, SEGMENT_BYTES, WAIT};
use crate::{new_topic_name, shared_kafka, shipped};

#[test]
#[ignore = "needs real Kafka: run ci/kafka-tests"]
fn only_committed_records_are_relayed_and_markers_are_no_gap() {
    let bridge = Bridge::new(shared_kafka(), &[]);
    let producer = bridge.new_producer(&[("transactional.id", &bridge.topic)]);
    producer.init_transactions(WAIT).unwrap();
    let begin = || {
        producer.begin_transaction().unwrap();
        produce(&producer, &bridge.topic, &bridge.messages(30));
    };
    for is_kept in [false, true, false, true, true, false] {
        begin();
        if is_kept { producer.commit_transaction(WAIT) } else { producer.abort_transaction(WAIT) }
            .unwrap();
    }
    begin();
    bridge.catch_up("", 0);
    assert_eq!((bridge.committed(), bridge.stored().len()), (vec![66; 3], 90));
    assert_says(&bridge.ask("verify --to-end", 0), &["partition 0: 30 arrived"]);

    let relay = bridge.start("");
    producer.commit_transaction(WAIT).unwrap();
    relay.checkpoints(&[77; 3]);
    assert!(!relay.log().contains("WARN"), "{}", relay.log());
    assert_eq!((bridge.finish(relay), bridge.stored().len()), (0, 120));
}

#[test]
#[ignore = "needs real Kafka: run ci/kafka-tests"]
fn the_offsets_that_compaction_has_emptied_are_no_gap() {
    let eager =
        [("cleanup.policy", "compact"), ("segment.ms", "100"), ("min.cleanable.dirty.ratio", "0")];
    let bridge = Bridge::new(shared_kafka(), &eager);
    let held = || read_messages(&bridge.kafka.bootstrap, &bridge.topic).unwrap();
    // A segment's age is measured by its records' timestamps, which are 1 ms apart.
    for _ in 0..5 {
        bridge.produce(600);
    }
    let last = bridge.messages(603).split_off(600);
    produce(&bridge.producer, &bridge.topic, &last);
    until(|| "compaction".to_owned(), || (held().len() == 63).then_some(()));
    assert_eq!((bridge.finish(bridge.start("")), bridge.stored().len()), (0, 63));
}

#[test]
#[ignore = "needs real Kafka: run ci/kafka-tests"]
fn every_codec_is_read() {
    let bridge = Bridge::new(shared_kafka(), &[]);
    for codec in ["gzip", "snappy", "lz4", "zstd"] {
        let producer = bridge.new_producer(&[("compression.type", codec), ("linger.ms", "100")]);
        produce(&producer, &bridge.topic, &bridge.messages(3000));
    }
    assert_eq!((bridge.finish(bridge.start("")), bridge.stored().len()), (0, 12_000));
}

#[test]
#[ignore = "needs real Kafka: run ci/kafka-tests"]
fn retention_past_the_committed_offset_halts_its_partition_or_is_skipped_exactly() {
    let bridge = Bridge::new(shared_kafka(), &[]);
    bridge.produce(300);
    bridge.inherit([10, 10, 10]);
    bridge.kafka.admin().unwrap().delete_records(&bridge.topic, 1, 40).unwrap();
    let log = bridge.catch_up("", 1);
    assert_says(&log, &["halted partition=1", "offsets 10 to 39 (30 in all)", "--on-gap skip"]);
    assert_eq!((bridge.committed(), bridge.stored().len()), (vec![100, 10, 100], 180));
    assert_says(
        &bridge.catch_up("--on-gap skip", 0),
        &["skipped partition=1", "offsets 10 to 39 "],
    );
    bridge.kafka.admin().unwrap().delete_records(&bridge.topic, 2, 100).unwrap();
    bridge.produce(3);
    assert!(!bridge.catch_up("", 0).contains("WARN"));
    assert_eq!((bridge.committed(), bridge.stored().len()), (vec![101; 3], 243));
}

#[test]
#[ignore = "needs real Kafka: run ci/kafka-tests"]
fn a_committed_offset_beyond_the_log_halts_its_partition_or_is_replayed() {
    let bridge = Bridge::new(shared_kafka(), &[]);
    bridge.produce(30);
    bridge.inherit([10, 500, 0]);
    assert_says(
        &bridge.catch_up("", 1),
        &["halted partition=1", "offset 500", "--on-rewind replay"],
    );
    assert_eq!((bridge.committed(), bridge.stored().len()), (vec![10, 500, 10], 10));
    bridge.catch_up("--on-rewind replay", 0);
    assert_eq!((bridge.committed(), bridge.stored().len()), (vec![10; 3], 20));
}

#[test]
#[ignore = "needs real Kafka: run ci/kafka-tests"]
fn a_log_that_was_replaced_and_has_outgrown_the_position_is_noticed_at_every_start() {
    let bridge = Bridge::new(shared_kafka(), &[]);
    bridge.produce(30);
    bridge.catch_up("--envelope", 0);
    bridge.produce(30);
    bridge.catch_up("", 0);
    bridge.replace_log(90);
    for _ in 0..2 {
        assert_says(
            &bridge.catch_up("", 1),
            &["halted partition=2", "Kafka's log was rewound", "offset 20,"],
        );
    }
    bridge.catch_up("--on-rewind replay", 0);
    assert_eq!((bridge.committed(), bridge.stored().len()), (vec![30; 3], 150));
}

#[test]
#[ignore = "needs real Kafka: run ci/kafka-tests"]
fn null_empty_and_oversize_values_halt_or_are_skipped_and_no_neighbour_repeats() {
    let bridge = Bridge::new(shared_kafka(), &[("max.message.bytes", "20000000")]);
    let mut messages = bridge.messages(300);
    let sized = |bytes| Some(vec![b'.'; bytes]);
    let fits = usize::from(SEGMENT_BYTES) - 8;
    for (index, value) in [
        (30, None),
        (61, sized(0)),
        (89, sized(fits)),
        (92, sized(fits + 1)),
        (150, sized(9 << 20)),
    ] {
        messages[index].value = value;
    }
    produce(&bridge.new_producer(&[("message.max.bytes", "20000000")]), &bridge.topic, &messages);

    let log = bridge.catch_up("", 1);
    assert_says(&log, &["halted partition=0", "offsets 10 to 10", "null or empty", "--envelope"]);
    assert_says(&log, &["halted partition=1", "offsets 20 to 20", "null or empty"]);
    assert_says(&log, &["halted partition=2", "offsets 30 to 30", "59993 bytes"]);
    assert_eq!((bridge.committed(), bridge.stored().len()), (vec![10, 20, 30], 60));

    let log = bridge.catch_up("--on-bad-record skip", 0);
    assert_says(&log, &["skipped partition=0", "offsets 50 to 50", "9437184 bytes"]);
    let mut good: Vec<_> = messages
        .into_iter()
        .filter_map(|it| it.value)
        .filter(|it| (1..=fits).contains(&it.len()))
        .collect();
    good.sort();
    assert!(
        bridge.stored() == good && good.len() == 296 && log.matches("skipped p").count() == 4,
        "{log}"
    );
}

/// Each key's records in the order of their first arrival, and without their place.
fn by_key(messages: Vec<Message>) -> BTreeMap<Option<Vec<u8>>, Vec<Message>> {
    let (mut keys, mut seen) = (BTreeMap::<_, Vec<_>>::new(), BTreeSet::new());
    for message in messages.into_iter().map(|it| Message { partition: 0, offset: 0, ..it }) {
        if seen.insert(message.timestamp_ms) {
            keys.entry(message.key.clone()).or_default().push(message);
        }
    }
    keys.entry(None).or_default().sort();
    keys
}

#[test]
#[ignore = "needs real Kafka: run ci/kafka-tests"]
fn envelopes_bring_back_keys_headers_timestamps_and_tombstones_though_both_relays_are_killed() {
    let mut bridge = Bridge::new(shared_kafka(), &[]);
    bridge.envelope = true;
    let mut messages = bridge.messages(60_000);
    for (number, message) in messages.iter_mut().enumerate() {
        let headers = [
            ("trace", Some(vec![0, 0xFF])),
            ("trace", None),
            ("", Some(Vec::new())),
            ("ключ", Some(vec![1])),
        ];
        message.headers = headers
            .into_iter()
            .take(number % 5)
            .map(|(name, value)| (name.to_owned(), value))
            .collect();
        match number % 21 {
            0 => message.key = Some(Vec::new()),
            1 => message.key = None,
            2 => message.value = None,
            3 => message.value = Some(Vec::new()),
            _ => {}
        }
    }
    messages[7].timestamp_ms = -1;
    produce(&bridge.producer, &bridge.topic, &messages);

    let (copy, state) = (new_topic_name(), tempfile::tempdir().unwrap());
    bridge.kafka.create_topic(&copy, 5, KEEP).unwrap();
    let back = |flags: &[&str]| {
        let mut command = shipped();
        command.env_clear().envs(topics(bridge.port, &bridge.kafka.bootstrap, &copy));
        Relay::spawn(
            command
                .env("STATE_DIR", state.path())
                .args(["--envelope", "--window-records=500"])
                .args(flags),
        )
    };
    bridge.broker.set_force_time(std::time::Duration::from_millis(20));
    let there = bridge.start("");
    for _ in 0..3 {
        back(&[]).relays(2000);
    }
    bridge.kill(there);
    bridge.finish(bridge.start(""));
    back(&["--until-caught-up"]).exits(0);

    let arrived = read_messages(&bridge.kafka.bootstrap, &copy).unwrap();
    let homes: BTreeSet<_> =
        arrived.iter().filter_map(|it| Some((it.key.clone()?, it.partition))).collect();
    assert_eq!(homes.len(), 61, "a key has more than one partition");
    assert!(by_key(arrived) == by_key(messages));
}
