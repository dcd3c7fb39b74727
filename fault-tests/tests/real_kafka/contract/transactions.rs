//! The same contract for transactions, fencing and the group, through the `StateTopic` port.
//!
//! A script is a list of calls by two clients, `a` and `b`. An outcome has a word for each call that
//! gives one, and after `=>` the numbers of the records that a `read_committed` consumer gets.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use booblik_relay::app::command_line;
use booblik_relay::ports::{Adapters, Isolation, Producer, StateTopic, Transactor};
use booblik_sim::history::{Fact, Recorder};
use booblik_sim::models::group::SimGroup;
use booblik_sim::models::kafka::SimKafka;
use booblik_sim::models::state::SimState;
use booblik_sim::plan::TransactionFault;
use booblik_sim::real::read_back::read_topic;
use futures_util::future::join;
use tokio::runtime::Builder;
use tokio::time::sleep;

use super::{batch, number, within};
use crate::{new_topic_name, proxy, shared_kafka};

const SEEDS: u64 = 200;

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
    let (mut producers, mut words, mut count) = (BTreeMap::new(), Vec::new(), 0);
    let verdict = |is_ok| if is_ok { "ok" } else { "no" }.to_owned();
    let settle = || sleep(Duration::from_millis(700));
    a.extend(2, true).await.unwrap();
    settle().await;
    for call in script.split(' ') {
        let (who, verb) = call.split_once('.').unwrap_or(("a", call));
        let client = if who == "b" { &b } else { &a };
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

fn on_model(script: &str, seed: u64) -> String {
    let history = Recorder::default();
    let (kafka, group) =
        (SimKafka::new(history.clone(), seed, true), SimGroup::of_state(history.clone(), seed));
    let clients = [0, 1].map(|relay| SimState {
        kafka: kafka.clone(),
        member: group.client(relay, false),
        may_read: true,
        is_alive: Rc::new(|| true),
    });
    let plan = |fault| kafka.0.borrow_mut().transactions.faults.extend(fault);
    let clock = async {
        loop {
            sleep(Duration::from_millis(10)).await;
            history.advance(10);
            kafka.0.borrow_mut().tick();
            group.tick();
        }
    };
    let runtime = Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    let words = runtime.block_on(async {
        tokio::select! { biased; words = play(script, clients, plan) => words, never = clock => never }
    });
    let landed = history.take().into_iter().flat_map(|entry| match entry.fact {
        Fact::Landed(records) => records.payloads,
        _ => Vec::new(),
    });
    outcome(script, words, landed)
}

fn model_gives(script: &str, outcome: &str) -> bool {
    (0..SEEDS).any(|seed| on_model(script, seed) == outcome)
}

#[test]
#[ignore = "needs real Kafka: run ci/kafka-tests"]
fn every_real_outcome_of_a_transaction_is_one_that_the_model_can_give() {
    let (kafka, mut impossible) = (shared_kafka(), Vec::new());
    let (deliver_copy, port) = (proxy::copy_ends(&kafka.nodes[0]), kafka.nodes[0].proxy_port);
    for (name, script, _) in CASES {
        let topic = new_topic_name();
        kafka.create_topic(&topic, 1, &[]).unwrap();
        let flags = format!(
            "--direction booblik-to-kafka --state kafka --booblik-topic in --kafka-topic {topic} --kafka-bootstrap 127.0.0.1:{port}"
        );
        let (_, cli) = command_line::read(flags.split(' ').map(Into::into));
        let clients = [(); 2].map(|()| cli.state_topic());
        let plan = |fault: Option<_>| {
            if fault.is_none() {
                deliver_copy()
            }
        };
        let words = Builder::new_current_thread()
            .enable_all()
            .build()
            .unwrap()
            .block_on(play(script, clients, plan));
        let landed = read_topic(&kafka.bootstrap, &topic).unwrap().into_iter().map(|it| it.payload);
        let outcome = outcome(script, words, landed);
        println!("{name}: {outcome}");
        if !model_gives(script, &outcome) {
            impossible.push((name, outcome));
        }
    }
    assert_eq!(impossible, []);
}

#[test]
fn the_model_gives_each_outcome_of_a_transaction_seen_on_real_kafka() {
    let missed = CASES.iter().filter(|(_, script, seen)| !model_gives(script, seen));
    assert_eq!(
        missed.map(|(name, script, _)| (*name, on_model(script, 0))).collect::<Vec<_>>(),
        []
    );
}

/// Exactly-once delivery rests on these cases, so the model must have no other outcome for them.
#[test]
fn the_model_always_fences() {
    for (name, script, seen) in CASES
        .iter()
        .filter(|(name, ..)| !name.contains("without one") && !name.contains("then gets"))
    {
        assert!((0..SEEDS).all(|seed| on_model(script, seed) == *seen), "{name}");
    }
}
