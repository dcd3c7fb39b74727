//! Holds the simulator's model of Kafka to the real one. The same cases run against both, through
//! the relay's `Sink` port, and every real outcome must be one that some seed of the model gives.

mod cases;
mod group;
mod sides;
mod transactions;

use std::pin::pin;
use std::time::Duration;

use booblik_relay::booblik::frames;
use booblik_relay::core::batch::Batch;
use booblik_relay::core::delivery::{Failure, Report};
use booblik_relay::ports::{Producer, Sink};
use booblik_sim::brokers::booblik::stored_record;
use futures_util::future::{join_all, maybe_done};
use tokio::time::{sleep, timeout};

use self::cases::{CASES, Case, Disruption, FALSE_REPORT};
use self::sides::{Model, Real, Side};
use crate::own_kafka;

const SEEDS: u64 = 5000;
/// Warm-up records have numbers from here on, and are left out of an outcome.
const WARM_UP: usize = 100;

/// Each payload starts with its record's number.
fn batch(first: usize, sizes: &[usize]) -> Batch {
    let frame = |(number, size)| stored_record(format!("{number:.<size$}").as_bytes());
    let frames = (first..).zip(sizes.iter().copied()).flat_map(frame).collect();
    frames::parse(first as u64, &frames).0.unwrap()
}

fn number(payload: &[u8]) -> usize {
    str::from_utf8(payload).unwrap().trim_end_matches('.').parse().unwrap()
}

fn letters(report: Option<&Report>, count: usize) -> String {
    let letter = |index| match report.map(|report| report.get(&index)) {
        None => '?',
        Some(None) => 'a',
        Some(Some(Failure::TooLarge | Failure::Bad(_))) => 'T',
        Some(Some(Failure::Refused(_) | Failure::Invalid { .. })) => 'R',
        Some(Some(Failure::Abandoned | Failure::Bystander)) => '-',
        Some(Some(Failure::Unconfirmed)) => 'U',
    };
    (0..count as u64).map(letter).collect()
}

async fn within<T>(seconds: u64, work: impl Future<Output = T>) -> Option<T> {
    timeout(Duration::from_secs(seconds), work).await.ok()
}

fn play(case: &Case, side: &impl Side) -> String {
    let connect = |_| side.run(within(10, side.sink().connect(case.batch_bytes)))?.ok();
    let Some(producer) = (0..3).find_map(connect) else {
        return "no producer".to_owned();
    };
    let send_one =
        |partition, number| side.run(within(50, producer.send(partition, batch(number, &[50]))));
    for partition in (0..2).filter(|_| case.is_warm) {
        assert_eq!(send_one(partition, WARM_UP + partition as usize), Some(Report::new()));
    }

    side.begin_upset();
    let (mut words, mut count) = (Vec::new(), 0);
    let send = |&(partition, sizes): &(u32, &[usize])| {
        count += sizes.len();
        Box::pin(maybe_done(producer.send(partition, batch(count - sizes.len(), sizes))))
    };
    let mut flushes: Vec<_> = case.chunks.iter().map(send).collect();
    if matches!(case.disruption, Disruption::Frozen | Disruption::Restarted) {
        side.run(within(1, join_all(flushes.iter_mut())));
        if flushes.iter_mut().all(|flush| flush.as_mut().output_mut().is_none()) {
            words.push("wait".to_owned());
        }
    }
    if case.is_dropped {
        drop(flushes);
        drop(producer);
        side.end_upset();
        side.run(async { sleep(Duration::from_secs(2)).await });
    } else {
        side.end_upset();
        side.run(within(50, pin!(join_all(flushes.iter_mut()))));
        for (mut flush, (_, sizes)) in flushes.into_iter().zip(case.chunks) {
            words.push(letters(flush.as_mut().take_output().as_ref(), sizes.len()));
        }
        words.push(letters(send_one(0, count).as_ref(), 1));
    }

    let mut landed: Vec<(u32, usize)> =
        side.landed().iter().map(|(partition, payload)| (*partition, number(payload))).collect();
    // Only a mirrored partition has an order.
    landed
        .sort_by_key(|&(partition, number)| if case.mirror { partition as usize } else { number });
    words.push("=>".to_owned());
    words.extend(
        landed.iter().filter(|(_, number)| *number < WARM_UP).map(|(_, number)| number.to_string()),
    );
    words.join(" ")
}

fn model_gives(case: &Case, outcome: &str) -> bool {
    (0..SEEDS).any(|seed| play(case, &Model::new(case, seed)) == outcome)
}

#[test]
#[ignore = "needs real Kafka: run ci/kafka-tests"]
fn every_real_outcome_is_one_that_the_model_can_give() {
    let (kafka, mut impossible) = (own_kafka(1), Vec::new());
    for case in CASES.iter().filter(|case| case.disruption != Disruption::ReplicasReturn) {
        let outcome = play(case, &Real::new(case, &kafka));
        println!("{}: {outcome}", case.name);
        if !model_gives(case, &outcome) {
            impossible.push((case.name, outcome));
        }
    }
    assert_eq!(impossible, []);
}

/// If this test fails after an upgrade, librdkafka or Kafka may have fixed the flaw that it shows.
#[test]
#[ignore = "needs real Kafka: run ci/kafka-tests"]
fn real_kafka_reports_a_lost_first_batch_as_delivered_without_an_offset() {
    assert_eq!(play(&FALSE_REPORT, &Real::new(&FALSE_REPORT, &own_kafka(3))), FALSE_REPORT.seen);
}

#[test]
fn the_model_gives_each_outcome_seen_on_real_kafka() {
    let missed = CASES.iter().filter(|case| !model_gives(case, case.seen));
    assert_eq!(missed.map(|case| case.name).collect::<Vec<_>>(), [""; 0]);
}

/// The order guarantee rests on this. If the model allowed such a write, the contract could not
/// catch real Kafka making one.
#[test]
fn the_model_never_writes_a_mirrored_record_behind_a_refused_one() {
    let case = CASES.iter().find(|case| case.name.contains("batches behind it")).unwrap();
    for seed in 0..SEEDS {
        let outcome = play(case, &Model::new(case, seed));
        assert!(outcome.ends_with("=> 0") || outcome.ends_with("=>"), "{outcome}");
    }
}
