//! Reading Kafka's batches. The sample was encoded by kafka-python: three records in each of formats 0, 1
//! and 2, under each codec that the format has, with snappy in Java's framing.
#![allow(clippy::unwrap_used)]

use std::ops::Range;

use booblik_relay::decide::event::Cause;
use booblik_relay::decide::record_batch::Batches;

const SAMPLE: &[u8] = include_bytes!("fixtures/kafka-batches");
const END: u64 = 33;

/// The offsets of the records that were shown, each checked in full, and what stopped the reading.
fn read(bytes: &[u8], max_bytes: usize) -> (Vec<u64>, Option<(Range<u64>, Cause)>) {
    let mut offsets = Vec::new();
    for batch in Batches::new(bytes.to_vec().into(), 0, END, None) {
        let batch = match batch {
            Ok(batch) => batch,
            Err(loss) => return (offsets, Some((loss.offsets, loss.cause))),
        };
        let shown = batch.records(max_bytes, &mut |it| {
            let at = it.offset;
            let headers = [(&b"h"[..], None), (b"h", Some(&b"v"[..]))];
            assert_eq!(it.key.unwrap(), format!("k{at}").as_bytes());
            assert_eq!(it.value.unwrap(), at.to_string().repeat(60).as_bytes());
            assert_eq!(it.timestamp_ms, if at < 6 { -1 } else { 1000 + at.cast_signed() });
            assert_eq!(it.headers, headers[..if at < 18 { 0 } else { 2 }]);
            offsets.push(at);
        });
        if let Err(cause) = shown {
            return (offsets, Some((batch.head.offsets, cause)));
        }
    }
    (offsets, None)
}

/// Where each batch starts in the sample, and its end.
fn starts() -> Vec<usize> {
    let next = |&at: &usize| {
        Some(at + 12 + u32::from_be_bytes(*SAMPLE.get(at + 8..)?.first_chunk()?) as usize)
    };
    std::iter::successors(Some(0), next).collect()
}

#[test]
fn every_format_and_codec_is_read_and_a_cut_batch_is_left_for_the_next_fetch() {
    assert_eq!(read(SAMPLE, 1000), ((0..END).collect(), None));
    for cut in 0..SAMPLE.len() {
        let (offsets, stop) = read(&SAMPLE[..cut], 1000);
        assert!(stop.is_none() && offsets.iter().copied().eq(0..offsets.len() as u64), "{cut}");
    }
}

#[test]
fn no_codec_unpacks_past_the_limit() {
    let starts = starts();
    for start in &starts[starts.len() - 5..starts.len() - 1] {
        let (offsets, stop) = read(&SAMPLE[*start..], 100);
        assert_eq!((offsets, stop.unwrap().1), (vec![], Cause::BatchOverLimit { max_bytes: 100 }));
    }
}

/// Only the leader's epoch is covered by no check, and no record depends on it.
#[test]
fn a_changed_byte_in_format_2_shows_no_wrong_record_and_costs_no_other_batch() {
    let starts = starts();
    let format_2 = &starts[starts.len() - 6..starts.len() - 1];
    for (first, batch) in (18..).step_by(3).zip(format_2.windows(2)) {
        for at in batch[0]..batch[1] {
            let mut bytes = SAMPLE.to_vec();
            bytes[at] ^= 0x10;
            let (offsets, stop) = read(&bytes, 1000);
            match at - batch[0] {
                12..16 => assert_eq!(offsets.len() as u64, END),
                // Without its length, nothing shows where the batch ends.
                8..12 => assert_eq!(offsets.len() as u64, first),
                _ => assert_eq!(
                    (offsets.len() as u64, stop),
                    (first, Some((first..first + 3, Cause::Unreadable))),
                    "{at}"
                ),
            }
        }
    }
}
