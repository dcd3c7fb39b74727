//! The relay's two producers against both Kafkas, through the `Sink` port.
//!
//! An outcome has a character for each record's report, chunk by chunk: `a` acknowledged, `T` too
//! large, `R` refused, `-` abandoned, `U` a success without an offset, and `?` no report. `wait`
//! means that no report came while Kafka was frozen. The producer sends one more record
//! at the end. After `=>` come the numbers of the records that landed.

use std::time::Duration;

use booblik_relay::app::command_line;
use booblik_relay::core::delivery::{Failure, Report};
use booblik_relay::ports::{Adapters, Producer, Sink};
use booblik_sim::brokers::kafka::{Server, Topic};
use booblik_sim::real::cluster::Configs;
use futures_util::future::{join_all, maybe_done};
use tokio::time::sleep;

use super::sides::Side;
use super::{batch, block_on, within};
use crate::{own_kafka, proxy, shared_kafka};

/// Warm-up records have numbers from here on, and are left out of an outcome.
const WARM_UP: usize = 100;

#[derive(Clone, Copy)]
struct Case {
    name: &'static str,
    configs: Configs<'static>,
    batch_bytes: usize,
    /// Whether each partition has had a record acknowledged before, which the relay makes sure of.
    is_warm: bool,
    /// The chunks that are sent at once. Each is a partition and the sizes of its records.
    chunks: &'static [(u32, &'static [usize])],
    is_frozen: bool,
    direct: &'static str,
    /// Where librdkafka's outcome depends on timing, there is none.
    librdkafka: Option<&'static str>,
}

const PLAIN: Case = Case {
    name: "no fault",
    configs: &[],
    batch_bytes: 1_000_000,
    is_warm: true,
    chunks: &[(0, &[50, 50]), (0, &[50]), (1, &[50])],
    is_frozen: false,
    direct: "aa a a a => 0 1 2 4 3",
    librdkafka: Some("aa a a a => 0 1 2 4 3"),
};
const LIMITED: Case =
    Case { configs: &[("max.message.bytes", "10000")], librdkafka: None, ..PLAIN };

const CASES: &[Case] = &[
    PLAIN,
    Case {
        name: "a batch over the limit",
        chunks: &[(0, &[6000, 6000, 50])],
        direct: "aaa a => 0 1 2 3",
        librdkafka: Some("TTT - =>"),
        ..LIMITED
    },
    Case {
        name: "a record over the limit, inside a batch",
        chunks: &[(0, &[50, 20_000, 50]), (0, &[50])],
        direct: "aT- - - => 0",
        ..LIMITED
    },
    Case {
        name: "a record over the limit, and batches behind it",
        batch_bytes: 1,
        chunks: &[(0, &[50, 20_000, 20_000, 50])],
        direct: "aT-- - => 0",
        ..LIMITED
    },
    Case {
        name: "a record over the limit, and another partition",
        chunks: &[(0, &[20_000]), (1, &[50])],
        direct: "T a - => 1",
        ..LIMITED
    },
    Case {
        name: "a compacted topic",
        configs: &[("cleanup.policy", "compact")],
        is_warm: false,
        chunks: &[(0, &[50, 50])],
        direct: "RR - =>",
        librdkafka: Some("RR - =>"),
        ..PLAIN
    },
    Case {
        name: "a frozen broker",
        is_frozen: true,
        direct: "wait aa a a a => 0 1 2 4 3",
        librdkafka: Some("wait aa a a a => 0 1 2 4 3"),
        ..PLAIN
    },
];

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

/// `meanwhile` is called once the chunks are on their way.
async fn send(
    case: &Case,
    side: &Side,
    producer: &impl Producer,
    meanwhile: impl AsyncFn(),
) -> Vec<String> {
    let send_one = |partition, number| within(50, producer.send(partition, batch(number, &[50])));
    for partition in (0..2).filter(|_| case.is_warm) {
        assert_eq!(send_one(partition, WARM_UP + partition as usize).await, Some(Report::new()));
    }
    side.freeze(case.is_frozen);
    let (mut words, mut count) = (Vec::new(), 0);
    let send = |&(partition, sizes): &(u32, &[usize])| {
        count += sizes.len();
        Box::pin(maybe_done(producer.send(partition, batch(count - sizes.len(), sizes))))
    };
    let mut flushes: Vec<_> = case.chunks.iter().map(send).collect();
    meanwhile().await;
    if case.is_frozen && within(1, join_all(flushes.iter_mut())).await.is_none() {
        words.push("wait".to_owned());
    }
    side.freeze(false);
    within(50, join_all(flushes.iter_mut())).await;
    for (mut flush, (_, sizes)) in flushes.into_iter().zip(case.chunks) {
        words.push(letters(flush.as_mut().take_output().as_ref(), sizes.len()));
    }
    words.push(letters(send_one(0, count).await.as_ref(), 1));
    words
}

fn play(
    case: &Case,
    side: &Side,
    [producer, bootstrap, topic]: [&str; 3],
    meanwhile: impl AsyncFn(),
) -> String {
    let flags = format!(
        "--direction booblik-to-kafka --booblik-topic in --kafka-topic {topic} --kafka-bootstrap {bootstrap} --partitioning mirror --producer {producer}"
    );
    let mut words = block_on(async {
        let sink = command_line::read(flags.split(' ').map(Into::into)).1.wiring().kafka_sink();
        let producer = sink.connect(case.batch_bytes).await.unwrap();
        tokio::select! {
            words = send(case, side, &producer, meanwhile) => words,
            error = producer.work() => panic!("{error}"),
        }
    });
    words.push("=>".to_owned());
    let landed = side.landed(topic).into_iter().filter(|&number| number < WARM_UP);
    words.extend(landed.map(|number| number.to_string()));
    words.join(" ")
}

fn check(side: &Side) {
    let mut wrong = Vec::new();
    for case in CASES {
        for (producer, seen) in [("direct", Some(case.direct)), ("librdkafka", case.librdkafka)] {
            let Some(seen) = seen else { continue };
            let route = [producer, &side.bootstrap(), &side.new_topic(case.configs)];
            let outcome = play(case, side, route, async || ());
            wrong.extend((outcome != seen).then_some((case.name, producer, outcome)));
        }
    }
    assert_eq!(wrong, []);
}

#[test]
fn the_simulated_kafka_gives_each_producer_the_real_outcomes() {
    check(&Side::simulated());
}

#[test]
#[ignore = "needs real Kafka: run ci/kafka-tests"]
fn real_kafka_gives_each_producer_the_listed_outcomes() {
    check(&Side::Real(own_kafka(1)));
}

/// Too few replicas are in sync for a new producer's first request, and enough for its second. If this
/// test fails after an upgrade, librdkafka may have fixed the flaw that it shows.
#[test]
#[ignore = "needs real Kafka: run ci/kafka-tests"]
fn only_librdkafka_reports_a_lost_first_batch_as_delivered() {
    let case = Case { batch_bytes: 1, is_warm: false, chunks: &[(0, &[50]), (0, &[50])], ..PLAIN };
    let kafka = own_kafka(3);
    let side = Side::Real(kafka.clone());
    let topics = [(); 2].map(|()| side.new_topic(&[("min.insync.replicas", "3")]));
    kafka.nodes[2].kill().unwrap();
    for topic in &topics {
        kafka.wait_in_sync(topic, 2..=2).unwrap();
    }
    let leader = kafka.leader(&topics[0], 0).unwrap();
    let (held, proxy) =
        (proxy::hold_second_produce(leader), format!("127.0.0.1:{}", leader.proxy_port));
    let seen = [("librdkafka", "U a a => 1 2"), ("direct", "a a a => 0 1 2")];
    for ((producer, seen), topic) in seen.into_iter().zip(&topics) {
        let lower_minimum = async || {
            let _second = loop {
                sleep(Duration::from_millis(10)).await;
                if let Ok(second) = held.try_recv() {
                    break second;
                }
            };
            let lower = || kafka.configure_topic(topic, &[("min.insync.replicas", "2")]).unwrap();
            std::thread::scope(|scope| scope.spawn(lower).join().unwrap());
        };
        let meanwhile = async || within(60, lower_minimum()).await.unwrap();
        assert_eq!(play(&case, &side, [producer, &proxy, topic], meanwhile), seen);
    }
}

/// The real broker's container only lends its copy of Java's tools.
#[test]
#[ignore = "needs real Kafka: run ci/kafka-tests"]
fn javas_producers_and_consumer_can_use_the_simulated_kafka() {
    let (real, server) =
        (shared_kafka(), Server::start(vec![Topic::new("a", 1)], 3, "127.0.0.1:0").unwrap());
    let run = |tool, arguments: &str| {
        real.nodes[0].run_tool_against(&server.bootstrap(), tool, arguments).unwrap()
    };
    let produce = "--topic a --num-records 100 --payload-monotonic --throughput 200";
    run("ProducerPerformance", &format!("{produce} --command-property compression.type=gzip"));
    run(
        "ProducerPerformance",
        &format!("{produce} --transactional-id java --transaction-duration-ms 100"),
    );
    let wanted = "--topic a --partition 0 --offset earliest --max-messages 200 --timeout-ms 30000";
    let printed = run(
        "org.apache.kafka.tools.consumer.ConsoleConsumer",
        &format!("{wanted} --isolation-level read_committed"),
    );
    assert!(
        printed.lines().filter_map(|line| line.parse::<u32>().ok()).eq((0..100).chain(0..100)),
        "{printed}"
    );
}
