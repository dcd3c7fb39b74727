//! What the encoder writes is read by the simulated Kafka's parser, which shares no code with it.

use booblik_relay::core::window::Chunk;
use booblik_relay::kafka::producer::config::Compression;
use booblik_relay::kafka::producer::encoder::{Encoder, FRAMING_BYTES, Identity, Part};
use booblik_relay::kafka::record_format::RecordFormat;
use booblik_sim::brokers::kafka::batch::{Head, parse};
use booblik_sim::history::message::Message;
use fastrand::Rng;

const HEADER_BYTES: usize = 61;
const CODECS: [Compression; 5] = [
    Compression::None,
    Compression::Gzip,
    Compression::Snappy,
    Compression::Lz4,
    Compression::Zstd,
];

/// The sizes lie around those at which a length needs another byte.
fn field(rng: &mut Rng) -> Option<Vec<u8>> {
    let (size, variety) =
        (rng.choice([0, 1, 60, 8190]).unwrap() + rng.usize(..5), rng.choice([1, 255]).unwrap());
    (rng.u8(..5) > 0).then(|| (0..size).map(|_| rng.u8(..=variety)).collect())
}

fn message(rng: &mut Rng, is_envelope: bool) -> Message {
    if !is_envelope {
        return Message {
            timestamp_ms: 77,
            value: Some([field(rng).unwrap_or_default(), vec![1]].concat()),
            ..Message::default()
        };
    }
    Message {
        timestamp_ms: rng.choice([-1, 0, 1_700_000_000_000, i64::MAX]).unwrap(),
        key: field(rng),
        value: field(rng),
        headers: (0..rng.choice([0, 2, 70]).unwrap())
            .map(|_| ("twice\0é".to_owned(), rng.bool().then(|| vec![7; 64])))
            .collect(),
        ..Message::default()
    }
}

#[test]
fn every_batch_reads_back_whole_and_is_no_larger_than_the_outbox_reckons() {
    let mut compressed = [0; 5];
    for seed in 0..300 {
        let rng = &mut Rng::with_seed(seed);
        let format = RecordFormat {
            is_envelope: rng.bool(),
            provenance: rng.bool().then(|| "in".to_owned()),
            ..RecordFormat::default()
        };
        let (mut parts, mut expected, mut reckoned) = (Vec::new(), Vec::new(), 0);
        for _ in 0..rng.usize(1..4) {
            let (partition, first) =
                (rng.u32(..4096), rng.choice([0, 9, 99_999, 1 << 62]).unwrap());
            let messages: Vec<_> =
                (0..rng.usize(1..4)).map(|_| message(rng, format.is_envelope)).collect();
            let batch =
                fault_tests::batch(first, messages.iter().map(|it| it.payload(format.is_envelope)));
            reckoned += batch
                .sizes()
                .map(|size| size + FRAMING_BYTES + format.provenance_bytes())
                .sum::<usize>();
            parts.push(Part {
                ticket: 0,
                chunk: Chunk { partition, sequence: 0, batch },
                timestamp_ms: 77,
            });
            for (offset, mut message) in (first..).zip(messages) {
                let source = [
                    ("topic", "in".to_owned()),
                    ("partition", partition.to_string()),
                    ("offset", offset.to_string()),
                ];
                let source =
                    source.map(|(name, value)| (format!("booblik.{name}"), Some(value.into())));
                message.headers.extend(source.into_iter().filter(|_| format.provenance.is_some()));
                expected.push(Message { offset: expected.len() as u64, ..message });
            }
        }
        let head = Head {
            producer_id: rng.i64(0..),
            epoch: rng.i16(0..),
            sequence: rng.i32(0..),
            count: expected.len().try_into().unwrap(),
            is_transactional: rng.bool(),
        };
        let (identity, compression) =
            (Identity { id: head.producer_id, epoch: head.epoch }, rng.choice(CODECS).unwrap());
        let encoder = Encoder {
            format: &format,
            compression,
            identity,
            is_transactional: head.is_transactional,
        };
        let bytes = encoder.encode(head.sequence, &parts, reckoned);
        assert!(bytes.len() <= HEADER_BYTES + reckoned, "seed {seed}");
        assert!(parse(&bytes) == Ok((head, expected)), "seed {seed}");
        compressed[usize::from(bytes[22] & 7)] += 1;
    }
    assert!(!compressed.contains(&0), "{compressed:?}");
}
