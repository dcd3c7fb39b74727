//! The formats of the envelope and of the commit metadata. The seeds are fixed.

use booblik_relay::format::commit_metadata;
use booblik_relay::format::envelope::Envelope;
use booblik_sim::history::message::Message;
use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const V1: &[u8] = include_bytes!("fixtures/v1.envelope");

fn written(envelope: &Envelope) -> Vec<u8> {
    let mut bytes = Vec::new();
    envelope.write(&mut bytes);
    bytes
}

#[test]
fn the_sample_of_version_1_opens_whole() {
    let sample = Envelope {
        timestamp_ms: 1_700_000_000_000,
        key: Some(b"user-1"),
        headers: vec![("trace", Some(b"\0\xFF")), ("trace", None)],
        value: Some(b"hello"),
    };
    assert_eq!((written(&sample), sample.content_bytes()), (V1.to_vec(), 23));
    assert_eq!(Envelope::read(V1), Some(sample));
}

#[test]
fn another_version_a_null_or_garbled_name_and_too_many_headers_are_refused() {
    for (at, bytes) in
        [(3, &[2][..]), (12, &[0xFF, 0xFF, 0xFF, 0xFE]), (26, &[0xFF; 4]), (30, &[0xFF])]
    {
        let changed = [&V1[..at], bytes, &V1[at + bytes.len()..]].concat();
        assert_eq!(Envelope::read(&changed), None, "{at}");
    }
    for (count, opens) in [(100_000, true), (100_001, false)] {
        let bytes = written(&Envelope { headers: vec![("", None); count], ..Envelope::plain(b"") });
        assert_eq!(Envelope::read(&bytes).is_some(), opens);
    }
}

#[test]
fn the_sample_of_each_commit_metadata_version_opens_whole_and_any_other_text_is_no_fingerprint() {
    let (v1, v2) =
        (include_str!("fixtures/v1.commit-note"), include_str!("fixtures/v2.commit-note"));
    let checksum = commit_metadata::checksum(1_700_000_000_000, Some(b"user-1"), Some(b"hello"));
    let stamp = commit_metadata::Stamp {
        topic_id: Some(0xABCD),
        booblik_topic: "orders".into(),
        booblik_address: "booblik:9092".into(),
    };
    for (sample, expected) in [(v1, None), (v2, Some(stamp.clone()))] {
        let (position, found) = commit_metadata::decode(7, sample);
        assert_eq!((commit_metadata::before(position), found), (Some(checksum), expected));
        assert_eq!(commit_metadata::encode(position, &stamp), v2);
    }
    for (next, metadata) in [(7, ""), (7, "booblik-relay 3 0"), (7, "booblik-relay 1 x"), (0, v1)] {
        assert_eq!(
            commit_metadata::before(commit_metadata::decode(next, metadata).0),
            None,
            "{metadata}"
        );
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn both_encoders_agree_and_only_the_whole_envelope_opens(
        timestamp_ms: i64,
        key in option::of(vec(any::<u8>(), 0..4)),
        headers in vec((".{0,3}", option::of(vec(any::<u8>(), 0..4))), 0..4),
        value in option::of(vec(any::<u8>(), 0..4)),
    ) {
        let message = Message { timestamp_ms, key, headers, value, ..Message::default() };
        let headers = message.headers.iter().map(|(name, value)| (&**name, value.as_deref())).collect();
        let envelope = Envelope { timestamp_ms, key: message.key.as_deref(), headers, value: message.value.as_deref() };
        let bytes = message.envelope();
        prop_assert_eq!(&written(&envelope), &bytes);
        prop_assert_eq!(Envelope::read(&bytes), Some(envelope));
        prop_assert!((0..bytes.len()).all(|length| Envelope::read(&bytes[..length]).is_none()));
        prop_assert!(Envelope::read(&[&bytes[..], &[0]].concat()).is_none());
    }

    #[test]
    fn whatever_opens_is_written_back_the_same(changes in vec((0..V1.len(), any::<u8>()), 1..3)) {
        let mut bytes = V1.to_vec();
        for (at, byte) in changes {
            bytes[at] = byte;
        }
        prop_assert!(Envelope::read(&bytes).is_none_or(|envelope| written(&envelope) == bytes));
    }
}
