//! The relay's booblik client against a broker: the simulated one, or the one that
//! `BOOBLIK_TEST_BROKER` names as host:port. That needs a topic `relay-test` that nobody else writes to.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::disallowed_types)]

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use booblik_relay::booblik::client::{Client, ClientError};
use booblik_relay::booblik::codec::{Ack, Fetch, Produce, ReplyError, largest_record_bytes};
use booblik_relay::booblik::frames;
use booblik_relay::booblik::frames::Tail;
use booblik_relay::core::address::Address;
use booblik_relay::core::batch::Batch;
use booblik_relay::core::position::Fingerprint;
use booblik_sim::brokers::booblik::{Broker, DEFAULT_SEGMENT_BYTES, Server};
use bytes::{Buf, BufMut};
use tokio::time::{Instant, sleep};

const TOPIC: &str = "relay-test";

type Connected = Client<tokio::net::TcpStream>;

/// Runs one test at a time, since a real broker's partition is the same for all.
fn with_broker(test: impl AsyncFnOnce(&Address, &mut Connected)) {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    let broker = Broker::new(DEFAULT_SEGMENT_BYTES, None);
    broker.set_partitions(TOPIC, 1);
    let simulated = Server::start(broker, "127.0.0.1:0").unwrap();
    let address = std::env::var("BOOBLIK_TEST_BROKER").unwrap_or(simulated.address().to_string());
    let dial = Address::parse(address.trim()).expect("write BOOBLIK_TEST_BROKER as host:port");
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async {
        let mut client = Client::connect(&dial, TOPIC).await.unwrap();
        client.describe().await.expect("the broker needs relay-test:1 in its BOOBLIK_TOPICS");
        test(&dial, &mut client).await;
    });
}

/// Writes to partition 0, and returns the first record's offset once the watermark, which can trail, has followed.
async fn produce(dial: &Address, payloads: &[&[u8]]) -> u64 {
    let mut frame = b"\0\x01\0\x01\0\0\0\x07\0\x0arelay-test\0\0\0\0\x02".to_vec();
    frame.put_uint(payloads.len() as u64, 4);
    for payload in payloads {
        frame.put_uint(payload.len() as u64, 4);
        frame.put_slice(payload);
    }
    let (mut stream, mut reply) = (TcpStream::connect((&*dial.host, dial.port)).unwrap(), [0; 26]);
    stream.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
    stream.write_all(&[&(frame.len() as u64).to_be_bytes()[4..], &frame].concat()).unwrap();
    stream.read_exact(&mut reply[..10]).unwrap();
    assert_eq!(reply[8..10], [0, 0], "the broker refused the records");
    stream.read_exact(&mut reply[10..]).unwrap();
    let (first, mut client) =
        ((&reply[10..]).get_u64(), Client::connect(dial, TOPIC).await.unwrap());
    for _ in 0..100 {
        if client.describe().await.unwrap()[&0].end >= first + payloads.len() as u64 {
            break;
        }
        sleep(Duration::from_millis(10)).await;
    }
    first
}

/// The whole records of a reply, and what follows them. `None` is out of range.
async fn fetch(
    client: &mut Connected,
    offset: u64,
    max_bytes: usize,
    wait_millis: u32,
) -> Option<(Vec<Vec<u8>>, Tail)> {
    let head =
        client.fetch(Fetch { partition: 0, offset, max_bytes, wait_millis }).await.unwrap()?;
    let (batch, tail) = frames::parse(offset, &client.read(head.record_bytes).await.unwrap());
    Some((
        batch.iter().flat_map(Batch::records).map(|(_, payload)| payload.to_vec()).collect(),
        tail,
    ))
}

#[test]
fn records_come_back_byte_for_byte_and_move_the_end() {
    with_broker(async |dial, client| {
        let every_byte: Vec<u8> = (0..=255).collect();
        let first = produce(dial, &[b"a", &every_byte]).await;
        assert_eq!(
            fetch(client, first, 1000, 0).await,
            Some((vec![b"a".to_vec(), every_byte], Tail::Nothing))
        );
        let bounds = client.describe().await.unwrap()[&0];
        assert_eq!((bounds.start <= first, bounds.end), (true, first + 2));
    });
}

#[test]
fn a_reply_is_cut_at_exactly_the_bytes_asked_for() {
    with_broker(async |dial, client| {
        let first = produce(dial, &[b"abc", b"defgh"]).await;
        for (max_bytes, records, needs_bytes) in [(1, 0, 9), (10, 0, 11), (12, 1, 9), (23, 1, 13)] {
            let (whole, tail) = fetch(client, first, max_bytes, 0).await.unwrap();
            assert_eq!((whole.len(), tail), (records, Tail::Cut { needs_bytes }), "{max_bytes}");
        }
    });
}

#[test]
fn the_largest_legal_record_comes_whole() {
    with_broker(async |dial, client| {
        let largest = vec![b'x'; 8_388_585 - TOPIC.len()];
        let offset = produce(dial, &[&largest]).await;
        assert!(
            fetch(client, offset, largest.len() + 8, 0).await
                == Some((vec![largest], Tail::Nothing))
        );
    });
}

#[test]
fn the_end_is_in_range_and_beyond_it_is_refused_only_after_the_whole_wait() {
    with_broker(async |dial, client| {
        let (end, asked) = (produce(dial, &[b"a"]).await + 1, Instant::now());
        assert_eq!(fetch(client, end + 1, 100, 300).await, None);
        assert!(asked.elapsed() >= Duration::from_millis(250));
        assert_eq!(fetch(client, end, 100, 0).await, Some((vec![], Tail::Nothing)));
        assert_eq!(client.first_in_range(0, end..end + 300).await.unwrap(), Some(end));
        assert_eq!(client.first_in_range(0, end + 1..end + 300).await.unwrap(), None);
    });
}

#[test]
fn a_held_fetch_is_answered_with_the_next_record() {
    with_broker(async |dial, client| {
        let end = produce(dial, &[b"a"]).await + 1;
        let later = async {
            sleep(Duration::from_millis(200)).await;
            produce(dial, &[b"later"]).await
        };
        let expected = Some((vec![b"later".to_vec()], Tail::Nothing));
        assert_eq!(tokio::join!(fetch(client, end, 100, 50_000), later), (expected, end));
    });
}

#[test]
fn a_fingerprint_is_that_of_the_record_before_a_position() {
    with_broker(async |dial, client| {
        let first = produce(dial, &[b"123456789", b"other"]).await;
        let expected = Fingerprint::Record { size: 9, crc: 0xE306_9283 };
        assert_eq!(client.fingerprint(0, first + 1).await.unwrap(), expected);
        for next in [0, first + 3, first + 4] {
            assert_eq!(client.fingerprint(0, next).await.unwrap(), Fingerprint::Absent, "{next}");
        }
    });
}

#[test]
fn an_unknown_topic_or_partition_is_named_as_such() {
    with_broker(async |dial, client| {
        let mut stranger = Client::connect(dial, "нет-такой-темы").await.unwrap();
        for error in
            [stranger.describe().await.unwrap_err(), client.fingerprint(4095, 1).await.unwrap_err()]
        {
            assert!(matches!(error, ClientError::Reply(ReplyError::UnknownTopic)), "{error}");
        }
    });
}

#[test]
fn pipelined_requests_are_answered_in_order_and_a_refusal_leaves_the_connection_good() {
    with_broker(async |_, client| {
        let first = client.describe().await.unwrap()[&0].end;
        for (partition, ack) in [(0, Ack::Forced), (4095, Ack::Forced), (0, Ack::Written)] {
            let records = b"\0\0\0\x01a\0\0\0\x02bc".to_vec();
            client.produce(&Produce { partition, count: 2, records }, ack).await.unwrap();
        }
        assert_eq!(client.produced(2).await.unwrap(), Ok(()));
        assert_eq!(client.produced(2).await.unwrap(), Err(ReplyError::UnknownTopic));
        assert_eq!(client.produced(2).await.unwrap(), Ok(()));
        let fetch = Fetch { partition: 0, offset: first, max_bytes: 100, wait_millis: 1000 };
        let bytes = client.fetch(fetch).await.unwrap().unwrap().record_bytes;
        let batch = frames::parse(first, &client.read(bytes).await.unwrap()).0.unwrap();
        assert_eq!(
            batch.records().flat_map(|(_, payload)| payload).copied().collect::<Vec<_>>(),
            b"abcabc"
        );
    });
}

#[test]
fn the_largest_record_is_taken_and_one_with_a_byte_more_is_not() {
    with_broker(async |_, client| {
        for (more, is_taken) in [(0, true), (1, false)] {
            let (bytes, mut records) = (largest_record_bytes(TOPIC) + more, Vec::new());
            records.put_uint(bytes as u64, 4);
            records.put_bytes(7, bytes);
            client.produce(&Produce { partition: 0, count: 1, records }, Ack::Forced).await.ok();
            assert_eq!(client.produced(1).await.ok(), is_taken.then_some(Ok(())));
        }
    });
}
