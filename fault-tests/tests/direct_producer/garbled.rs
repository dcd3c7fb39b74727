//! Bytes between a direct producer and the simulated Kafka are changed at random. Neither side may
//! panic, and a new producer must work once the changes end.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use booblik_relay::core::{Error, Result};
use booblik_relay::kafka::producer::DirectSink;
use booblik_relay::ports::{Producer, Sink, Transactor};
use booblik_sim::brokers::kafka::Topic;
use booblik_sim::models::kafka::GROUP;
use fault_tests::batch;
use fault_tests::pipes::Pipes;
use tokio::time::{sleep, timeout};

async fn produce(sink: &DirectSink, is_transactional: bool) -> Result<()> {
    let producer =
        if is_transactional { sink.fence(0, 100).await? } else { sink.connect(100).await? };
    let send = async {
        for partition in 0..2 {
            let report = producer.send(partition, batch(0, [[b'x'; 50]; 3])).await;
            report.is_empty().then_some(()).ok_or(Error::retry("refused"))?;
            if is_transactional {
                producer.write(0, "key", "value").await?;
                producer.commit().await?;
            }
        }
        Ok(())
    };
    tokio::select! { biased; result = send => result, error = producer.work() => Err(error) }
}

/// Returns how many runs the changes have made fail.
fn garble(replies: bool) -> usize {
    let fails = |&seed: &u64| {
        let rng = Rc::new(RefCell::new(Some(fastrand::Rng::with_seed(seed))));
        let changes = rng.clone();
        let pipes = Pipes::new(seed, seed % 3 == 0, move |bytes, is_reply| {
            if let Some(rng) = &mut *changes.borrow_mut()
                && is_reply == replies
                && bytes.len() > 4
                && rng.u8(..6) == 0
            {
                let (at, any) = (rng.usize(..bytes.len()), rng.u8(..));
                let (end, byte) = (
                    bytes.len().min(at + rng.usize(1..5)),
                    rng.choice([0, 1, 0x7F, 0xFF, any]).unwrap(),
                );
                bytes[at..end].fill(byte);
            }
        });
        pipes.kafka.cluster().topics[1] = Topic::new(GROUP, 1);
        let sink = pipes.sink(0);
        let attempt = || timeout(Duration::from_secs(3), produce(&sink, seed % 3 < 2));
        let job = async {
            let first = attempt().await;
            rng.take();
            // A changed greeting holds until its connection has idled out, and a throttle for a minute.
            for pause in [1, 5, 40, 40, 40] {
                if attempt().await == Ok(Ok(())) {
                    return first != Ok(Ok(()));
                }
                sleep(Duration::from_secs(pause)).await;
            }
            panic!("seed {seed} never recovers: {:?}", attempt().await);
        };
        pipes.run(|| (), async {
            tokio::select! { biased; fails = job => fails, never = sink.work() => match never {} }
        })
    };
    (0..600).filter(fails).count()
}

#[test]
fn the_producer_outlives_any_change_to_a_reply() {
    assert!(garble(true) > 100);
}

#[test]
fn the_simulated_kafka_outlives_any_change_to_a_request() {
    assert!(garble(false) > 100);
}
