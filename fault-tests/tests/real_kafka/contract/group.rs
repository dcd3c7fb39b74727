//! The same contract for the consumer group and its topic, through the `Group` port.
//!
//! A script is a list of calls by two clients, `a` and `b`, and of changes to the topic, which has two
//! partitions. An outcome has a word for each call. Offsets and records are those of partition 0.

use std::time::Duration;

use booblik_relay::app::command_line;
use booblik_relay::core::position::Position;
use booblik_relay::format::commit_metadata::Stamp;
use booblik_relay::ports::{Adapters, Group, ReadError, Reader};
use booblik_sim::brokers::kafka::{Server, Topic};
use booblik_sim::history::Recorder;
use booblik_sim::history::message::Message;
use booblik_sim::models::group::SimGroup;
use fault_tests::produce;
use futures_util::future::join;
use rdkafka::ClientConfig;
use tokio::runtime::Builder;
use tokio::time::sleep;

use super::within;
use crate::{new_topic_name, shared_kafka};

const SEEDS: u64 = 50;

/// A name, a script, and what Kafka 4.3.1 was seen to make of it.
const CASES: &[(&str, &str, &str)] = &[
    (
        "an offset outlasts its member",
        "a.offset a.join a.commit:3 b.offset a.leave b.offset",
        "none 2 ok 3 3",
    ),
    (
        "an outsider commits only to an empty group",
        "b.commit:1 a.join b.commit:2 a.offset a.leave b.commit:4 a.offset",
        "ok 2 no 1 ok 4",
    ),
    (
        "an offset may go back, or beyond the log",
        "a.join a.commit:9 a.offset a.commit:2 a.offset",
        "2 ok 9 ok 2",
    ),
    (
        "a member commits until it joins again",
        "a.join b.comes a.offset b.leave a.revoked a.join",
        "2 Asked,ok,1+1 7 Asked 2",
    ),
    ("a deleted group has no offsets", "a.join a.commit:3 a.leave delete b.offset", "2 ok none"),
    (
        "a topic that is made again has another id and no offsets",
        "a.commit:3 remake b.offset b.id",
        "ok none new",
    ),
    (
        "a commit for the old topic lands in the new one, with its stamp",
        "a.commit:3 remake a.commit:4 b.offset",
        "ok ok 4,stale",
    ),
    (
        "a reader gets records, and then the end",
        "append append a.open:2 a.read append a.read",
        "2..10 10..15",
    ),
    (
        "it reads neither before the start nor beyond the end",
        "append trim a.open:2 a.read a.open:3 a.read a.open:6 a.read",
        "out-of-range 3..5 out-of-range",
    ),
    (
        "it does not go on in a topic that is made again",
        "append a.open:0 a.read remake append append a.read",
        "0..5 out-of-range",
    ),
];

/// Reads up to the partition's end.
async fn read(reader: &mut impl Reader) -> String {
    let mut first = None;
    loop {
        match reader.poll().await {
            Err(ReadError::OutOfRange | ReadError::Diverged(_)) => {
                return "out-of-range".to_owned();
            }
            Err(ReadError::Failed(reason)) => return reason.to_string(),
            Ok(polled) => {
                first = first.or(polled.batches.first().map(|(_, batch)| batch.first()));
                if let Some((first, (_, end))) = first.zip(polled.ends.first()) {
                    return format!("{first}..{end}");
                }
            }
        }
    }
}

/// `change` is told of each word that is no call: five more records, a trim to the last two, and so on.
async fn play<G: Group>(script: &str, [a, b]: [G; 2], change: impl Fn(&str)) -> String {
    let stamp = Stamp {
        topic_id: a.describe().await.unwrap().topic_id,
        booblik_topic: "in".into(),
        booblik_address: "b:1".into(),
    };
    let commit = async |client: &G, next| {
        let is_ok = client.commit(&[(0, Position::bare(next))].into(), &stamp).await.is_ok();
        if is_ok { "ok" } else { "no" }.to_owned()
    };
    let (mut words, mut reader) = (Vec::new(), None);
    for call in script.split(' ') {
        let Some((who, call)) = call.split_once('.') else {
            change(call);
            continue;
        };
        let (client, (verb, number)) =
            (if who == "b" { &b } else { &a }, call.split_once(':').unwrap_or((call, "0")));
        let word = async {
            Some(match verb {
                "join" => client.join().await.unwrap().len().to_string(),
                "revoked" => format!("{:?}", client.revoked().await),
                "commit" => commit(client, number.parse().unwrap()).await,
                "read" => read(reader.as_mut().unwrap()).await,
                "id" => if client.describe().await.unwrap().topic_id == stamp.topic_id {
                    "same"
                } else {
                    "new"
                }
                .to_owned(),
                "offset" => {
                    let found = client.describe().await.unwrap();
                    let stale = found.stale_topic(0).map_or("", |_| ",stale");
                    found.partitions[&0]
                        .committed
                        .map_or("none".to_owned(), |it| format!("{}{stale}", it.next))
                }
                "comes" => {
                    let yields = async {
                        (a.revoked().await, commit(&a, 7).await, a.join().await.unwrap().len())
                    };
                    let ((how, committed, first), second) = join(yields, b.join()).await;
                    format!("{how:?},{committed},{first}+{}", second.unwrap().len())
                }
                "open" => {
                    return reader
                        .replace(client.read(&[(0, number.parse().unwrap())].into()))
                        .and(None);
                }
                other => {
                    assert_eq!(other, "leave");
                    client.leave().await;
                    sleep(Duration::from_millis(700)).await;
                    return None;
                }
            })
        };
        words.extend(within(30, word).await.unwrap_or(Some("?".to_owned())));
    }
    words.join(" ")
}

fn on_model(script: &str, seed: u64) -> String {
    let history = Recorder::default();
    let group = SimGroup::of_topic(history.clone(), seed);
    let change = |word: &str| match word {
        "append" => group.append(5),
        "trim" => group.retain(2),
        "remake" => group.remake(0, 0),
        _ => group.delete(),
    };
    let clock = async {
        loop {
            sleep(Duration::from_millis(10)).await;
            history.advance(10);
            group.tick();
        }
    };
    let clients = [0, 1].map(|relay| group.client(relay, false));
    let runtime = Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    runtime.block_on(async { tokio::select! { biased; words = play(script, clients, change) => words, never = clock => never } })
}

/// Plays a script with the relay's own clients. The group has the topic's name.
fn on_the_wire(script: &str, bootstrap: &str, topic: &str, change: impl Fn(&str)) -> String {
    let change = |word: &str| match word {
        "append" => {
            let producer =
                ClientConfig::new().set("bootstrap.servers", bootstrap).create().unwrap();
            produce(&producer, topic, &vec![Message::default(); 5]);
        }
        _ => change(word),
    };
    let flags = format!(
        "--direction kafka-to-booblik --booblik-topic in --kafka-topic {topic} --kafka-group {topic} --kafka-bootstrap {bootstrap}"
    );
    let (_, cli) = command_line::read(flags.split(' ').map(Into::into));
    let clients = [(); 2].map(|()| cli.wiring().group());
    Builder::new_current_thread()
        .enable_all()
        .build()
        .unwrap()
        .block_on(play(script, clients, change))
}

/// The simulated Kafka cannot delete a group.
#[test]
fn the_simulated_kafka_gives_each_outcome_of_a_group_seen_on_real_kafka() {
    std::thread::scope(|scope| {
        for (name, script, seen) in CASES.iter().filter(|it| !it.1.contains("delete")) {
            scope.spawn(move || {
                let server = Server::start(vec![Topic::new("t", 2)], 2, "127.0.0.1:0").unwrap();
                let change = |word: &str| match word {
                    "trim" => server.change(|it| it.topics[0].partitions[0].start = 3),
                    _ => server.change(|it| it.remake(0)),
                };
                assert_eq!(on_the_wire(script, &server.bootstrap(), "t", change), *seen, "{name}");
            });
        }
    });
}

#[test]
#[ignore = "needs real Kafka: run ci/kafka-tests"]
fn real_kafka_gives_each_outcome_of_a_group_that_the_model_is_held_to() {
    let kafka = shared_kafka();
    for (name, script, seen) in CASES {
        let topic = new_topic_name();
        let create = || kafka.create_topic(&topic, 2, &[("retention.ms", "-1")]).unwrap();
        create();
        let change = |word: &str| match word {
            "trim" => kafka.admin().unwrap().delete_records(&topic, 0, 3).unwrap(),
            "remake" => kafka.delete_topic(&topic).map(|()| create()).unwrap(),
            _ => kafka.admin().unwrap().delete_group(&topic).unwrap(),
        };
        // The cluster's calls block on a runtime of their own.
        let change =
            |word: &str| std::thread::scope(|scope| scope.spawn(|| change(word)).join().unwrap());
        assert_eq!(on_the_wire(script, &kafka.bootstrap, &topic, change), *seen, "{name}");
    }
}

#[test]
fn the_model_always_gives_the_outcome_of_a_group_seen_on_real_kafka() {
    for (name, script, seen) in CASES {
        (0..SEEDS).for_each(|seed| assert_eq!(on_model(script, seed), *seen, "{name}"));
    }
}
