//! Reading Kafka's batches. The sample was encoded by kafka-python: three records in each of formats 0, 1
//! and 2, under each codec that the format has, with snappy in Java's framing.
#![allow(clippy::unwrap_used, clippy::panic)]

use std::ops::Range;

use booblik_relay::core::halt::Cause;
use booblik_relay::kafka::log_cursor::{LogCursor, Step};
use booblik_relay::kafka::record_batch::{Batches, Record};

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
    for (first, batch) in (18..).step_by(3).zip(format_2.windows(2)).skip(1) {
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

/// What Kafka serves: from the first batch that ends after `offset`, in the first segment whose lengths lead to one.
fn serve<'a>(segments: &[(u64, &'a [u8])], offset: u64, max_bytes: usize) -> &'a [u8] {
    let first = segments.iter().rposition(|it| it.0 <= offset).unwrap_or(0);
    for &(_, mut rest) in &segments[first..] {
        while rest.len() >= 61 {
            let number =
                |at: Range<usize>| rest[at].iter().fold(0, |sum, &it| sum << 8 | u64::from(it));
            let size = 12 + usize::try_from(number(8..12)).unwrap();
            if size > rest.len() {
                break;
            }
            if number(0..8).saturating_add(number(23..27)) >= offset {
                return &rest[..max_bytes.max(size).min(rest.len())];
            }
            rest = &rest[size..];
        }
    }
    &[]
}

/// The keys that a reader gets, and whether it stops at damage.
fn walk(segments: &[(u64, &[u8])], max_bytes: usize) -> (Vec<(u64, String)>, bool) {
    let (mut walk, mut seen, mut strikes) = (LogCursor::new(18), Vec::new(), 0);
    for _ in 0..50 {
        if walk.next >= END || strikes == 3 {
            return (seen, strikes == 3);
        }
        let served = serve(segments, walk.wanted().0, max_bytes + walk.known_bytes);
        let mut reply = Batches::new(served.to_vec().into(), walk.wanted().0, END, None);
        let mut step =
            if served.is_empty() { walk.passed_over().unwrap() } else { walk.step(&mut reply) };
        while let Step::Batch(batch) = step {
            let mut see = |it: Record| {
                seen.push((it.offset, String::from_utf8_lossy(it.key.unwrap()).into()))
            };
            if batch.head.offsets.end > walk.next {
                batch.records(1000, &mut see).unwrap();
                strikes = 0;
            }
            walk.pass(&batch);
            step = walk.step(&mut reply);
        }
        strikes += u32::from(matches!(step, Step::Damaged(_)));
    }
    panic!("it does not end");
}

#[test]
fn a_changed_offset_or_length_never_passes_for_compaction_however_replies_are_cut() {
    let starts = starts();
    let at = &starts[starts.len() - 6..];
    let keys = |offsets: Range<u64>| offsets.map(|it| (it, format!("k{it}"))).collect::<Vec<_>>();
    for max_bytes in (0..900).step_by(7).map(|it| it + at[1] - at[0] + 12) {
        // The second batch is in the middle of the only segment, or ends the first of two.
        for roll in [5, 2] {
            let segments = |bytes| {
                [(18, at[0]..at[roll]), (18 + 3 * roll as u64, at[roll]..at[5])]
                    .map(|(base, it)| (base, <[u8]>::get(bytes, it).unwrap()))
            };
            assert_eq!(walk(&segments(SAMPLE), max_bytes), (keys(18..END), false));
            for (byte, bit) in (6..12).flat_map(|byte| (0..8).map(move |bit| (byte, bit))) {
                let mut bytes = SAMPLE.to_vec();
                bytes[at[1] + byte] ^= 1 << bit;
                let found = walk(&segments(Vec::leak(bytes)), max_bytes);
                assert_eq!(found, (keys(18..21), true), "{max_bytes} {roll} {byte} {bit}");
            }
        }
        let compacted =
            [(18, &SAMPLE[at[0]..at[1]]), (21, &SAMPLE[at[2]..at[3]]), (27, &SAMPLE[at[4]..])];
        assert_eq!(
            walk(&compacted, max_bytes),
            ([18..21, 24..27, 30..33].map(keys).concat(), false)
        );
    }
}
