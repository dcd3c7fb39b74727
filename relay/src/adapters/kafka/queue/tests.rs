//! The rules that make the unsafe call sound. `docs/development.md` says how to run them under Valgrind.

use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::mocking::MockCluster;
use rdkafka::producer::DefaultProducerContext;
use rdkafka::{Offset, TopicPartitionList};

use super::*;
use crate::booblik::frames::tests::frames;
use crate::booblik::frames::{self};

const DEADLINE: Duration = Duration::from_secs(60);

fn with_headers(_: u64, value: &[u8]) -> Outgoing<'_> {
    let (value, headers) = (Some(value), Some(OwnedHeaders::new()));
    Outgoing { key: None, is_placed_by_key: false, value, timestamp_ms: None, headers }
}
type Mock = MockCluster<'static, DefaultProducerContext>;

fn start(queue_records: usize) -> (Mock, Queue) {
    let kafka = MockCluster::new(1).unwrap();
    kafka.create_topic("out", 1, 1).unwrap();
    let mut config = ClientConfig::new();
    config.set("bootstrap.servers", kafka.bootstrap_servers()).set("enable.idempotence", "true");
    config.set("queue.buffering.max.messages", queue_records.to_string());
    let queue = Queue::new(&config, "out").unwrap();
    queue.producer.client().fetch_metadata(Some("out"), DEADLINE).unwrap();
    (kafka, queue)
}

/// More than one slice, with a record so large that librdkafka writes it to the socket in place.
fn payloads() -> Vec<Vec<u8>> {
    (0..2 * SLICE)
        .map(|number| number.to_string().into_bytes())
        .chain([vec![b'x'; 100_000]])
        .collect()
}

/// Sends a batch that nobody else holds, and returns a way to see whether its bytes are alive.
fn send(
    queue: &Queue,
    partition: i32,
    headers: Option<Open>,
) -> (oneshot::Receiver<Report>, Weak<[u8]>) {
    let buffer: Arc<[u8]> =
        frames(&payloads().iter().map(Vec::as_slice).collect::<Vec<_>>()).into();
    let alive = Arc::downgrade(&buffer);
    (
        queue.send(
            partition,
            &frames::parse(0, &Bytes::from_owner(buffer)).0.unwrap(),
            headers,
            None,
        ),
        alive,
    )
}

fn landed(kafka: &Mock) -> Vec<Vec<u8>> {
    let mut config = ClientConfig::new();
    config.set("bootstrap.servers", kafka.bootstrap_servers()).set("group.id", "test");
    let (consumer, mut start) =
        (config.create::<BaseConsumer>().unwrap(), TopicPartitionList::new());
    start.add_partition_offset("out", 0, Offset::Offset(0)).unwrap();
    consumer.assign(&start).unwrap();
    let next = |_| consumer.poll(DEADLINE).unwrap().unwrap().payload().unwrap().to_vec();
    (0..consumer.fetch_watermarks("out", 0, DEADLINE).unwrap().1).map(next).collect()
}

fn awaited(queue: &Queue) -> usize {
    queue.producer.context().lock().by_first_ticket.len()
}

#[test]
fn a_batch_lives_through_an_outage_arrives_whole_and_is_then_freed() {
    let (kafka, queue) = start(100_000);
    kafka.broker_down(1).unwrap();
    let (report, alive) = send(&queue, 0, None);
    assert_eq!(alive.strong_count(), 1);
    kafka.broker_up(1).unwrap();
    assert_eq!(report.blocking_recv().unwrap(), Report::new());
    assert_eq!((awaited(&queue), alive.strong_count()), (0, 0));

    assert!(landed(&kafka) == payloads());
}

#[test]
fn a_client_that_ends_with_a_request_on_the_wire_reports_and_frees_the_batch() {
    let (kafka, queue) = start(100_000);
    assert_eq!(send(&queue, 0, None).0.blocking_recv().unwrap(), Report::new());
    kafka.broker_round_trip_time(1, DEADLINE).unwrap();
    let (report, alive) = send(&queue, 0, None);
    std::thread::sleep(Duration::from_millis(200));
    assert_eq!(alive.strong_count(), 1);
    drop(queue);
    assert!(report.blocking_recv().unwrap().into_values().eq(vec![Failure::Abandoned; 1025]));
    assert_eq!(alive.strong_count(), 0);

    kafka.broker_round_trip_time(1, Duration::ZERO).unwrap();
    assert!([payloads(), payloads()].concat().starts_with(&landed(&kafka)));
}

#[test]
fn a_batch_that_nobody_waits_for_lives_until_the_client_is_gone() {
    let (kafka, queue) = start(100_000);
    kafka.broker_down(1).unwrap();
    let (_, alive) = send(&queue, 0, None);
    assert_eq!(alive.strong_count(), 1);
    drop(queue);
    assert_eq!(alive.strong_count(), 0);
}

#[test]
fn a_full_queue_fails_the_rest_of_the_batch_and_every_later_one() {
    for headers in [None, Some(&with_headers as _)] {
        let (kafka, queue) = start(700);
        kafka.broker_down(1).unwrap();
        let (report, alive) = send(&queue, 0, headers);
        assert_eq!(alive.strong_count(), 1, "the first 700 records are still in the queue");
        kafka.broker_up(1).unwrap();
        let report = report.blocking_recv().unwrap();
        assert!(report.keys().copied().eq(700..=1024));
        assert!(matches!(&report[&700], Failure::Refused(reason) if reason.contains("QueueFull")));
        assert_eq!(report[&1024], Failure::Abandoned);

        let later = send(&queue, 0, headers).0.blocking_recv().unwrap();
        assert!(later.into_values().eq(vec![Failure::Abandoned; 1025]));
        assert_eq!((awaited(&queue), alive.strong_count()), (0, 0));
    }
}

#[test]
fn a_partition_that_does_not_exist_fails_every_record() {
    let (_kafka, queue) = start(100_000);
    let report = send(&queue, 7, None).0.blocking_recv().unwrap();
    assert_eq!((report.len(), awaited(&queue)), (1025, 0));
    assert!(matches!(&report[&0], Failure::Refused(reason) if reason.contains("UnknownPartition")));
}
