//! `--envelope` on the way into Kafka.

use booblik_sim::history::message::Message;
use booblik_sim::real::read_back::read_messages;
use fault_tests::assert_says;

use crate::rig::Rig;

fn keyed(key: &str) -> Message {
    let headers = vec![("trace".to_owned(), None)];
    Message { timestamp_ms: 7, key: Some(key.into()), headers, ..Message::default() }
}

fn arrived(rig: &Rig) -> Vec<Message> {
    let mut arrived = read_messages(&rig.kafka.bootstrap_servers(), "out").unwrap();
    arrived.sort();
    arrived
}

#[test]
fn a_record_that_is_no_envelope_halts_or_is_skipped_and_no_neighbour_repeats() {
    let (rig, good) = (Rig::new(), keyed("a").envelope());
    let newer = [&good[..3], &[2], &good[4..]].concat();
    let records = [
        good.clone(),
        b"plain".to_vec(),
        newer,
        good.clone(),
        good[..good.len() - 1].to_vec(),
        good,
    ];
    rig.log(1, |log| log.append(&records));
    let log = rig.catch_up("--envelope", 1);
    assert_says(
        &log,
        &["halted partition=1", "offsets 1 to 2 ", "no envelope", "--on-bad-record skip"],
    );
    assert_eq!(arrived(&rig).len(), 1);
    let log = rig.catch_up("--envelope --on-bad-record skip", 0);
    assert_says(&log, &["skipped partition=1", "offsets 4 to 4 "]);
    assert_eq!(arrived(&rig).len(), 3);
}

/// The expected partitions are those of Java's `BuiltInPartitioner.partitionForKey`.
#[test]
fn a_key_goes_where_javas_producer_puts_it_unless_partitions_are_mirrored() {
    for (flags, expected) in [("", [1, 2, 1, 2, 2, 0]), ("--partitioning mirror", [2; 6])] {
        let (rig, keys) = (Rig::new(), ["a", "b", "c", "d", "e", "f"]);
        rig.log(2, |log| log.append(&keys.map(|key| keyed(key).envelope())));
        rig.catch_up(&format!("--envelope {flags}"), 0);
        let mut arrived = arrived(&rig);
        arrived.sort_by_key(|it| it.key.clone());
        assert_eq!(arrived.iter().map(|it| it.partition).collect::<Vec<_>>(), expected);
    }
}

#[test]
fn provenance_follows_the_envelopes_own_headers_and_time_zero_stays_in_1970() {
    for (producer, arrives_at_ms) in [("direct", 0), ("librdkafka", 1)] {
        let rig = Rig::new();
        rig.log(0, |log| log.append(&[Message { timestamp_ms: 0, ..keyed("a") }.envelope()]));
        rig.catch_up(&format!("--envelope --provenance-headers --producer {producer}"), 0);
        let Message { timestamp_ms, headers, value, .. } = arrived(&rig).remove(0);
        let names: Vec<_> = headers.iter().map(|(name, _)| name.as_str()).collect();
        assert_eq!(names, ["trace", "booblik.topic", "booblik.partition", "booblik.offset"]);
        assert_eq!((timestamp_ms, value), (arrives_at_ms, None));
    }
}

#[test]
fn skip_does_not_drain_a_topic_of_plain_records_that_is_read_as_envelopes() {
    let rig = Rig::new();
    rig.append(0, 50);
    let log = rig.catch_up("--envelope --on-bad-record skip", 1);
    assert_says(&log, &["halted partition=0", "a setting is probably wrong", "without --envelope"]);
    rig.catch_up("", 0);
    assert_eq!(rig.arrived().len(), 50);
}
