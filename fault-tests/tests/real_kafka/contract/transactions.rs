//! The same contract for transactions, fencing and the group, through the `StateTopic` port.
//!
//! A script is a list of calls by two clients, `a` and `b`. An outcome has a word for each call that
//! gives one, and after `=>` the numbers of the records that a `read_committed` consumer gets.

use std::collections::BTreeMap;
use std::time::Duration;

use booblik_relay::app::command_line;
use booblik_relay::core::transaction::Outcome;
use booblik_relay::ports::{Adapters, Isolation, Producer, StateTopic, Transactor, with_producers};
use booblik_sim::brokers::kafka::log::Stored;
use booblik_sim::models::group::SimGroup;
use booblik_sim::models::state::SimState;
use booblik_sim::plan::TransactionFault;
use booblik_sim::real::read_back::read_topic;
use fault_tests::pipes::Pipes;
use futures_util::future::join;
use tokio::time::sleep;

use super::{batch, block_on, number, within};
use crate::{new_topic_name, proxy, shared_kafka};

const SEEDS: u64 = 60;

/// A name, a script, and what Kafka 4.3.1 was seen to make of it.
const CASES: &[(&str, &str, &str)] = &[
    (
        "a position shows with its commit, and an open one hides the log's end",
        "a.fence a.send a.write b.read a.commit b.read a.send a.write b.read a.commit",
        "ok ok ok none,hidden ok 1 ok ok 1,hidden ok => 0 2",
    ),
    (
        "a fence aborts what is open, and its owner can do nothing more",
        "a.fence a.send a.write b.fence b.read a.commit b.send b.write b.commit b.read",
        "ok ok ok ok none no ok ok ok 3 => 2",
    ),
    (
        "a fenced producer that had nothing open cannot send",
        "a.fence a.send a.write a.commit b.fence a.send a.commit b.read",
        "ok ok ok ok ok no no 1 => 0",
    ),
    (
        "a fenced producer cannot write a position",
        "a.fence b.fence a.write b.read",
        "ok ok no none =>",
    ),
    ("a dropped producer aborts", "a.fence a.send a.write a.drop b.read", "ok ok ok none =>"),
    (
        "a fence keeps a late commit out of the next transaction",
        "a.fence a.send a.write a.commit-twice b.fence b.send b.write late b.read b.drop",
        "ok ok ok ok ok ok ok 1,hidden => 0",
    ),
    (
        "and a late abort",
        "a.fence a.send a.drop-late b.fence b.send late b.write b.commit b.read",
        "ok ok ok ok ok ok 2 => 1",
    ),
    (
        "without one, a late commit ends the next transaction early",
        "a.fence a.send a.write a.commit-twice a.send late a.send b.fence b.read",
        "ok ok ok ok ok no ok 1 => 0 2",
    ),
    (
        "and the position then gets a transaction of its own",
        "a.fence a.send a.write a.commit-twice a.send late a.write a.commit b.read",
        "ok ok ok ok ok ok ok 3 => 0 2",
    ),
    (
        "only members confirm while the group has any",
        "b.confirm a.join a.confirm b.confirm a.leave b.confirm",
        "ok 2 ok no ok",
    ),
    (
        "an assignment stands until its owner joins again",
        "a.join b.comes a.confirm b.confirm b.leave a.revoked a.confirm a.join",
        "2 Asked,ok,1+1 ok ok Asked ok 2",
    ),
];

/// The cases that end otherwise under version 2 of the transaction protocol, where a late commit is refused.
const UNDER_VERSION_2: &[(&str, &str)] = &[
    ("without one, a late commit ends the next transaction early", "ok ok ok ok ok ok ok 1 => 0"),
    ("and the position then gets a transaction of its own", "ok ok ok ok ok ok ok 3 => 0 2"),
];

/// The log's end counts as hidden only if it stays hidden, because markers take time to arrive.
async fn read(client: &impl StateTopic) -> String {
    let mut word = String::new();
    for pause_ms in [0, 100, 400, 1500, 4000] {
        sleep(Duration::from_millis(pause_ms)).await;
        let end = client.bounds(0).await.unwrap().end;
        let found = client.last(0, "key", 0, Isolation::ReadCommitted).await.unwrap();
        word = found.value.map_or("none".to_owned(), |it| String::from_utf8(it).unwrap());
        if found.reached >= end {
            return word;
        }
    }
    word + ",hidden"
}

/// `plan` is told of each fault before the call that has it, and of `None` when a copy is due.
async fn play<T: StateTopic>(
    script: &str,
    [a, b]: [T; 2],
    plan: impl Fn(Option<TransactionFault>),
) -> Vec<String> {
    with_producers(&a, with_producers(&b, call_each(script, [&a, &b], plan))).await
}

async fn call_each<T: StateTopic>(
    script: &str,
    [a, b]: [&T; 2],
    plan: impl Fn(Option<TransactionFault>),
) -> Vec<String> {
    let (mut producers, mut words, mut count) = (BTreeMap::new(), Vec::new(), 0);
    let verdict = |is_ok| if is_ok { "ok" } else { "no" }.to_owned();
    let settle = || sleep(Duration::from_millis(700));
    a.extend(2, true).await.unwrap();
    settle().await;
    for call in script.split(' ') {
        let (who, verb) = call.split_once('.').unwrap_or(("a", call));
        let client = if who == "b" { b } else { a };
        match verb {
            "commit-twice" => plan(Some(TransactionFault::RepeatedCommit)),
            "drop-late" => plan(Some(TransactionFault::DelayedAbort)),
            "late" => plan(None),
            _ => {}
        }
        let word = async {
            Some(match verb {
                "fence" => {
                    verdict(client.fence(0, 1000).await.map(|it| producers.insert(who, it)).is_ok())
                }
                "send" => verdict(producers[who].send(0, batch(count, &[50])).await.is_empty()),
                "write" => {
                    verdict(producers[who].write(0, "key", &count.to_string()).await.is_ok())
                }
                "commit" | "commit-twice" => verdict(producers[who].commit().await.is_ok()),
                "read" => read(client).await,
                "confirm" => verdict(client.confirm(0).await.is_ok()),
                "comes" => {
                    let yields = async {
                        let how = a.revoked().await;
                        settle().await;
                        (how, verdict(a.confirm(0).await.is_ok()), a.join().await.unwrap())
                    };
                    let ((how, confirmed, first), second) = join(yields, b.join()).await;
                    assert_ne!(Ok(&first), second.as_ref());
                    format!("{how:?},{confirmed},{}+{}", first.len(), second.unwrap().len())
                }
                "join" => client.join().await.unwrap().len().to_string(),

                "revoked" => format!("{:?}", client.revoked().await),
                _ => {
                    match verb {
                        "leave" => client.leave().await,
                        "drop" | "drop-late" => drop(producers.remove(who)),
                        other => assert_eq!(other, "late"),
                    }
                    settle().await;
                    return None;
                }
            })
        };
        words.extend(within(20, word).await.unwrap_or(Some("?".to_owned())));
        count += usize::from(matches!(verb, "send" | "write"));
    }
    // A fence returns only once the last transaction's markers are written.
    a.fence(0, 1000).await.unwrap();
    words
}

fn outcome(script: &str, mut words: Vec<String>, landed: impl Iterator<Item = Vec<u8>>) -> String {
    if script.contains("fence") {
        words.push("=>".to_owned());
        words.extend(landed.map(|payload| number(&payload).to_string()));
    }
    words.join(" ")
}

fn on_model(script: &str, is_version_2: bool, seed: u64) -> String {
    let pipes @ Pipes { kafka, history, .. } = &Pipes::new(seed, is_version_2, |_, _| ());
    let group = SimGroup::of_state(history.clone(), seed);
    let clients = [0, 1].map(|relay| SimState {
        kafka: kafka.clone(),
        sink: pipes.sink(relay),
        member: group.client(relay, false),
        may_read: true,
    });
    let plan = |fault| kafka.cluster().faults.transactions.extend(fault);
    let words = pipes.run(|| group.tick(), play(script, clients, plan));
    let cluster = kafka.cluster();
    let batches = cluster.log((0, 0)).unwrap().read(0, Isolation::ReadCommitted).iter();
    let landed =
        batches.filter(|it| it.outcome == Some(Outcome::Commit)).flat_map(Stored::messages);
    outcome(script, words, landed.filter_map(|it| it.value))
}

/// What Kafka was seen to make of a case, under a version of the transaction protocol.
fn seen(&(name, _, seen): &(&str, &str, &'static str), is_version_2: bool) -> &'static str {
    UNDER_VERSION_2.iter().find(|it| is_version_2 && it.0 == name).map_or(seen, |it| it.1)
}

/// librdkafka speaks version 1, and the direct producer speaks version 2 with this Kafka.
#[test]
#[ignore = "needs real Kafka: run ci/kafka-tests"]
fn real_kafka_gives_each_transaction_the_listed_outcome() {
    let (kafka, mut wrong) = (shared_kafka(), Vec::new());
    let (deliver_copy, port) = (proxy::copy_ends(&kafka.nodes[0]), kafka.nodes[0].proxy_port);
    for case @ (name, script, _) in CASES {
        for producer in ["librdkafka", "direct"] {
            let topic = new_topic_name();
            kafka.create_topic(&topic, 1, &[]).unwrap();
            let flags = format!(
                "--direction booblik-to-kafka --state kafka --booblik-topic in --kafka-topic {topic} --kafka-bootstrap 127.0.0.1:{port} --producer {producer}"
            );
            let (_, cli) = command_line::read(flags.split(' ').map(Into::into));
            let plan = |fault: Option<_>| {
                if fault.is_none() {
                    deliver_copy()
                }
            };
            let words = block_on(play(script, [(); 2].map(|()| cli.wiring().state_topic()), plan));
            let landed =
                read_topic(&kafka.bootstrap, &topic).unwrap().into_iter().map(|it| it.payload);
            let outcome = outcome(script, words, landed);
            wrong.extend(
                (outcome != seen(case, producer == "direct")).then_some((name, producer, outcome)),
            );
        }
    }
    assert_eq!(wrong, []);
}

/// A seed decides when a late request arrives. Where that matters, some seed must give the real outcome,
/// and otherwise every seed must.
#[test]
fn the_simulated_kafka_gives_each_transaction_the_real_outcome() {
    for case @ (name, script, _) in CASES {
        for is_version_2 in [false, true] {
            let seen = seen(case, is_version_2);
            let mut outcomes = (0..SEEDS).map(|seed| on_model(script, is_version_2, seed));
            if !is_version_2 && UNDER_VERSION_2.iter().any(|it| it.0 == *name) {
                assert!(outcomes.any(|it| it == seen), "{name}");
            } else {
                assert_eq!(
                    outcomes.find(|it| it != seen),
                    None,
                    "{name}, version 2: {is_version_2}"
                );
            }
        }
    }
}
