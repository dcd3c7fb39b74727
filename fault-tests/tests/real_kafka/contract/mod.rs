//! Holds the simulated Kafka to the real one. Each case lists what Kafka 4.3.1 was seen to do. Plain
//! `cargo test` requires that of the simulated Kafka, and `ci/kafka-tests` of the real one.

mod group;
mod producers;
mod requests;
mod sides;
mod transactions;

use std::time::Duration;

use booblik_relay::core::batch::Batch;

use tokio::time::timeout;

/// Each payload starts with its record's number.
fn batch(first: usize, sizes: &[usize]) -> Batch {
    fault_tests::batch(
        first as u64,
        (first..).zip(sizes).map(|(number, &size)| format!("{number:.<size$}")),
    )
}

fn number(payload: &[u8]) -> usize {
    str::from_utf8(payload).unwrap().trim_end_matches('.').parse().unwrap()
}

async fn within<T>(seconds: u64, work: impl Future<Output = T>) -> Option<T> {
    timeout(Duration::from_secs(seconds), work).await.ok()
}

fn block_on<T>(work: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(work)
}
