use bytes::Buf;

use super::*;
use crate::core::batch::tests::batch;

/// With the Java hash and three partitions, the keys `b`, `c` and `a` go to 0, 1 and 2, and `e` to 0.
/// Each word is a key, a colon and a value.
fn records(words: &str) -> Batch {
    let envelope = |word: &str| {
        let ((key, value), mut bytes) = (word.split_once(':').unwrap(), Vec::new());
        Envelope { key: Some(key.as_bytes()), ..Envelope::plain(value.as_bytes()) }
            .write(&mut bytes);
        bytes
    };
    let envelopes: Vec<_> = words.split(' ').map(envelope).collect();
    batch(0, &envelopes.iter().map(Vec::as_slice).collect::<Vec<_>>())
}

/// Each request that may leave now, as its partition and its values.
fn leave(outbox: &mut Outbox) -> Vec<String> {
    let show = |request: Produce| {
        let (mut rest, mut text) = (&request.records[..], request.partition.to_string());
        for _ in 0..request.count {
            let size = rest.get_u32() as usize;
            text = format!("{text} {}", str::from_utf8(rest.split_off(..size).unwrap()).unwrap());
        }
        text
    };
    std::iter::from_fn(|| outbox.next_request()).map(show).collect()
}

/// Values of one byte are proven, and a request holds this many of them.
fn proven(records_each: usize, partitions: u32) -> Outbox {
    let config =
        RequestConfig { key_hash: KeyHash::Java, envelope: false, request_bytes: 5 * records_each };
    let mut outbox = Outbox::new(config, (0..partitions).collect());
    outbox.add(records("a:."));
    assert_eq!(leave(&mut outbox).len(), 1);
    outbox.answer(Ok(()));
    assert_eq!(outbox.take_reports(), [(0, Report::new())]);
    outbox
}

#[test]
fn when_the_middle_of_three_partitions_refuses_only_its_record_fails() {
    let mut outbox = proven(10, 3);
    let ticket = outbox.add(records("b:0 c:1 a:2"));
    assert_eq!(leave(&mut outbox), ["0 0", "1 1", "2 2"]);
    for answer in [Ok(()), Err(ReplyError::Unavailable), Ok(())] {
        assert_eq!(outbox.take_reports(), []);
        outbox.answer(answer);
    }
    let refused = Failure::Refused(ReplyError::Unavailable.to_string());
    assert_eq!(outbox.take_reports(), [(ticket, [(1, refused)].into())]);
    let later = outbox.add(records("b:3"));
    assert_eq!(outbox.take_reports(), [(later, [(0, Failure::Abandoned)].into())]);
    assert!(leave(&mut outbox).is_empty());
}

#[test]
fn a_partitions_requests_overlap_only_if_they_are_full_and_share_no_key() {
    let mut outbox = proven(2, 3);
    outbox.add(records("b:0 b:1 e:2 e:3 e:4 b:5 h:6"));
    assert_eq!(leave(&mut outbox), ["0 0 1", "0 2 3"]);
    outbox.answer(Ok(()));
    assert!(leave(&mut outbox).is_empty());
    outbox.answer(Ok(()));
    assert_eq!(leave(&mut outbox), ["0 4 5"]);
    outbox.add(records("h:7"));
    outbox.answer(Ok(()));
    assert_eq!(leave(&mut outbox), ["0 6 7"]);
}

#[test]
fn a_record_larger_than_any_before_is_tried_alone_and_holds_back_what_follows() {
    let mut outbox = proven(10, 3);
    let ticket = outbox.add(records("b:0 e:11 c:22 a:333 c:4"));
    assert_eq!(leave(&mut outbox), ["0 0", "0 11"]);
    outbox.answer(Ok(()));
    assert!(leave(&mut outbox).is_empty());
    outbox.answer(Ok(()));
    assert_eq!(leave(&mut outbox), ["1 22", "2 333"]);
    outbox.answer(Ok(()));
    outbox.answer(Err(ReplyError::TooLarge));
    let report = [(3, Failure::Bad(Cause::Oversize { bytes: 3 })), (4, Failure::Abandoned)];
    assert_eq!(outbox.take_reports(), [(ticket, report.into())]);
}

#[test]
fn a_refusal_for_size_blames_no_record_that_was_not_on_trial() {
    let mut outbox = proven(10, 3);
    outbox.add(records("b:0"));
    leave(&mut outbox);
    outbox.answer(Err(ReplyError::TooLarge));
    assert!(matches!(outbox.take_reports()[0].1[&0], Failure::Refused(_)));
}

#[test]
fn a_broken_connection_leaves_in_doubt_only_what_was_on_its_way() {
    let mut outbox = proven(1, 3);
    let ticket = outbox.add(records("b:0 c:1 c:2"));
    leave(&mut outbox);
    outbox.answer(Ok(()));
    outbox.break_off("gone");
    let report = [(1, Failure::Refused("gone".into())), (2, Failure::Abandoned)];
    assert_eq!(outbox.take_reports(), [(ticket, report.into())]);
}

#[test]
fn requests_are_limited_in_records_and_in_how_many_are_on_their_way() {
    let distinct = |count| (0..count).map(|key| format!("{key}:.")).collect::<Vec<_>>().join(" ");
    for (records_each, partitions, count, requests, first_records) in
        [(20_000, 1, 10_001, 1, 10_000), (2, 1, 100, 4, 2), (1000, 64, 1000, 32, 0)]
    {
        let mut outbox = proven(records_each, partitions);
        outbox.add(records(&distinct(count)));
        let left = leave(&mut outbox);
        assert_eq!(left.len(), requests);
        assert!(partitions > 1 || left[0].matches('.').count() == first_records);
    }
}

#[test]
fn partitions_take_turns() {
    let mut outbox = proven(1, 3);
    outbox.add(records("b:0 e:1 h:2 k:3 n:4 c:5 a:6"));
    assert_eq!(leave(&mut outbox), ["0 0", "1 5", "2 6", "0 1"]);
}
