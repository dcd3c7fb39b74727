//! `--key-from`, which takes each record's key out of its JSON.

use fault_tests::assert_says;

use crate::rig::Rig;

/// The expected partitions are those of Java's `BuiltInPartitioner.partitionForKey`.
#[test]
fn both_producers_send_a_key_where_javas_would_and_leave_the_value_as_it_is() {
    for producer in ["direct", "librdkafka"] {
        let (rig, keys) = (Rig::new(), ["a", "b", "c", "d", "e", "f"]);
        let records = keys.map(|key| format!(r#"{{ "customer": {{"id": "{key}"}} }}"#));
        rig.log(2, |log| log.append(&records));
        rig.catch_up(&format!("--key-from /customer/id --producer {producer}"), 0);
        let mut arrived: Vec<_> = rig
            .arrivals()
            .into_iter()
            .map(|it| (it.key.unwrap(), it.payload, it.partition))
            .collect();
        arrived.sort();
        let expected = keys.into_iter().zip(records).zip([1, 2, 1, 2, 2, 0]);
        assert_eq!(
            arrived,
            expected.map(|((key, record), at)| (key.into(), record.into(), at)).collect::<Vec<_>>()
        );
    }
}

#[test]
fn a_record_without_the_field_follows_the_bad_record_policy() {
    let rig = Rig::new();
    rig.log(0, |log| log.append(&[r#"{"id":1}"#, r#"{"id":null}"#, "text", r#"{"id":2}"#]));
    assert_says(&rig.ask("check --key-from /id", 1), &["FAIL  partition 0", "RELAY_KEY_FROM"]);
    assert_says(
        &rig.catch_up("--key-from /id", 1),
        &["halted partition=0", "offsets 1 to 2 ", "correct --key-from"],
    );
    assert_eq!(rig.arrived(), [r#"{"id":1}"#]);
    rig.catch_up("--key-from /id --on-bad-record dead-letter", 0);
    assert_eq!(rig.arrived(), [r#"{"id":1}"#, r#"{"id":2}"#]);
    assert_says(&rig.ask("verify --key-from /id", 0), &["2 stored as dead letters"]);
}

#[test]
fn skip_does_not_drain_a_topic_because_of_a_mistyped_pointer() {
    let rig = Rig::new();
    rig.log(0, |log| log.append(&[r#"{"id":1}"#; 50]));
    assert_says(
        &rig.catch_up("--key-from /ID --on-bad-record skip", 1),
        &["a setting is probably wrong"],
    );
    assert_says(&rig.ask("--key-from id", 2), &["JSON Pointer"]);
    assert_says(&rig.ask("--key-from /id --envelope", 2), &["their own keys"]);
}
