//! Both Kafkas' answers to single requests, among them those that only a late or a faulty client sends.
//!
//! In a script, `3+2` produces two records from sequence number 3. A suffix changes that batch: `@1` gives
//! it that epoch, and `!` damages its last record in the way that follows. `init` asks for an identity,
//! and `fence` does so with a transactional id. `old.` makes a call with the identity before the latest.
//! A repeated commit waits for the markers. Until they are written, real Kafka still takes a late batch.
//! An outcome has each answer's offset or error, and after `=>` the records that a consumer gets.

use std::time::Duration;

use booblik_relay::adapters::kafka::now_ms;
use booblik_relay::kafka::connection::{Call, Connection};
use bytes::{Bytes, BytesMut};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::add_partitions_to_txn_request::AddPartitionsToTxnTopic;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::{
    AddPartitionsToTxnRequest, EndTxnRequest, InitProducerIdRequest, ProduceRequest, TopicName,
    TransactionalId,
};
use kafka_protocol::records::{
    Compression, Record, RecordBatchEncoder, RecordEncodeOptions, TimestampType,
};
use tokio::net::TcpStream;

use super::block_on;
use super::sides::Side;
use crate::shared_kafka;

/// A name, the version of the transaction protocol, a script, and its outcome.
const CASES: &[(&str, u8, &str, &str)] = &[
    (
        "a repeat gets the first copy's offset",
        1,
        "init 0+2 2+1 0+2 2+1 3+1",
        "ok 0 2 0 2 3 => 0 1 2 6",
    ),
    (
        "a gap is refused, and so is a repeat with other bounds",
        1,
        "init 0+2 3+1 0+1 1+2 2+1",
        "ok 0 OutOfOrderSequenceNumber OutOfOrderSequenceNumber OutOfOrderSequenceNumber 2 => 0 1 6",
    ),
    (
        "only five batches are remembered",
        1,
        "init 0+1 1+1 2+1 3+1 4+1 5+1 1+1 0+1",
        "ok 0 1 2 3 4 5 1 OutOfOrderSequenceNumber => 0 1 2 3 4 5",
    ),
    (
        "an unknown producer may start anywhere",
        1,
        "init 7+1 0+1",
        "ok 0 OutOfOrderSequenceNumber => 0",
    ),
    ("sequence numbers wrap to zero", 1, "init 2147483647+1 0+1", "ok 0 1 => 0 1"),
    (
        "a new epoch starts at zero, and ends the old one",
        1,
        "init 0+1 1+1@1 0+1@1 1+1",
        "ok 0 OutOfOrderSequenceNumber 1 InvalidProducerEpoch => 0 2",
    ),
    (
        "a refused batch uses up no sequence number",
        1,
        "init 0+1 1+2!large 1+3!future 1+3!keyless 1+1!checksum 1+1",
        "ok 0 MessageTooLarge InvalidTimestamp[2] InvalidRecord[2] CorruptMessage 1 => 0 10",
    ),
    (
        "version 1 needs the partition added, and keeps its epoch",
        1,
        "fence 0+1 add 0+1 commit commit abort add 1+1 abort add 2+1 commit",
        "ok TransactionAbortable ok 0 ok ok InvalidTxnState ok 2 ok ok 4 ok => 1 3",
    ),
    (
        "under version 1 a late commit ends the next transaction",
        1,
        "fence add 0+1 commit add 1+1 commit commit 2+1",
        "ok ok 0 ok ok 2 ok ok TransactionAbortable => 0 1",
    ),
    (
        "a fence aborts, under version 1",
        1,
        "fence add 0+1 fence old.1+1 old.commit old.add add 0+1 commit",
        "ok ok 0 ok InvalidProducerEpoch ProducerFenced ProducerFenced ok 2 ok => 2",
    ),
    (
        "version 2 adds the partition, and starts each transaction at zero",
        2,
        "fence 0+2 0+2 commit old.commit 0+1 abort 0+1 commit",
        "ok 0 0 ok ok 3 ok 5 ok => 0 1 5",
    ),
    (
        "under version 2 nothing late reaches the next transaction",
        2,
        "fence 0+1 commit old.commit old.1+1 0+1 old.commit old.abort old.1+1 abort",
        "ok 0 ok ok InvalidProducerEpoch 2 ProducerFenced ProducerFenced InvalidProducerEpoch ok => 0",
    ),
    (
        "a fence aborts, under version 2",
        2,
        "fence 0+1 fence old.1+1 old.commit 0+1 commit",
        "ok 0 ok InvalidProducerEpoch ProducerFenced 2 ok => 2",
    ),
    (
        "only version 2 can abort nothing",
        2,
        "fence commit abort 0+1 commit",
        "ok InvalidTxnState ok 0 ok => 0",
    ),
    ("version 1 cannot", 1, "fence abort", "ok InvalidTxnState =>"),
];

struct Client {
    connection: Connection,
    topic: TopicName,
    transactional_id: Option<TransactionalId>,
    is_version_2: bool,
    /// Each producer id and epoch that it has had.
    identities: Vec<(i64, i16)>,
    records: i32,
}

impl Client {
    /// Asks again while the answer is that the last transaction's markers are still on their way.
    async fn ask<R: Call>(
        &mut self,
        request: R,
        version: i16,
        code: impl Fn(&R::Response) -> i16,
    ) -> (R::Response, Option<ResponseError>) {
        use ResponseError::{ConcurrentTransactions, NotEnoughReplicas};
        for _ in 0..1000 {
            let answer = self.connection.call(&request, version).await.unwrap();
            match ResponseError::try_from_code(code(&answer)) {
                Some(ConcurrentTransactions | NotEnoughReplicas) => {
                    tokio::time::sleep(Duration::from_millis(20)).await
                }
                error => return (answer, error),
            }
        }
        panic!("the markers never arrive");
    }

    async fn call(&mut self, call: &str) -> String {
        let (call, back) = call.strip_prefix("old.").map_or((call, 0), |call| (call, 1));
        let (id, epoch) = self.identities.iter().rev().nth(back).copied().unwrap_or_default();
        let name = TransactionalId(self.topic.0.clone());
        let error = match call {
            "init" | "fence" => {
                self.transactional_id = (call == "fence").then_some(name);
                let request = InitProducerIdRequest::default()
                    .with_transactional_id(self.transactional_id.clone())
                    .with_transaction_timeout_ms(60_000);
                let (answer, error) = self.ask(request, 4, |it| it.error_code).await;
                self.identities.push((answer.producer_id.0, answer.producer_epoch));
                error
            }
            "add" => {
                let topic = AddPartitionsToTxnTopic::default()
                    .with_name(self.topic.clone())
                    .with_partitions(vec![0]);
                let request = AddPartitionsToTxnRequest::default()
                    .with_v3_and_below_transactional_id(name)
                    .with_v3_and_below_producer_id(id.into())
                    .with_v3_and_below_producer_epoch(epoch)
                    .with_v3_and_below_topics(vec![topic]);
                self.ask(request, 3, |it| {
                    it.results_by_topic_v3_and_below[0].results_by_partition[0].partition_error_code
                })
                .await
                .1
            }
            "commit" | "abort" => {
                let request = EndTxnRequest::default()
                    .with_transactional_id(name)
                    .with_producer_id(id.into())
                    .with_producer_epoch(epoch)
                    .with_committed(call == "commit");
                let (answer, error) =
                    self.ask(request, 4 + i16::from(self.is_version_2), |it| it.error_code).await;
                if self.is_version_2 && error.is_none() && back == 0 {
                    self.identities.push((answer.producer_id.0, answer.producer_epoch));
                }
                error
            }
            batch => return self.produce(batch, id, epoch).await,
        };
        error.map_or("ok".to_owned(), |error| format!("{error:?}"))
    }

    /// The batch comes from `kafka-protocol`'s encoder, which neither the relay nor the simulator uses.
    fn batch(&mut self, batch: &str, producer_id: i64, epoch: i16) -> Bytes {
        let (batch, damage) = batch.split_once('!').unwrap_or((batch, ""));
        let (batch, epoch) =
            batch.split_once('@').map_or((batch, epoch), |(it, at)| (it, at.parse().unwrap()));
        let (first, count) = batch.split_once('+').unwrap();
        let (first, count): (i32, i32) = (first.parse().unwrap(), count.parse().unwrap());
        let record = |index: i32| {
            let is = |kind| damage == kind && index == count - 1;
            let (number, size) = (self.records + index, if is("large") { 20_000 } else { 8 });
            Record {
                transactional: self.transactional_id.is_some(),
                control: false,
                delete_horizon: false,
                partition_leader_epoch: -1,
                producer_id,
                producer_epoch: epoch,
                timestamp_type: TimestampType::Creation,
                offset: index.into(),
                sequence: first + index,
                timestamp: now_ms() + if is("future") { 7_200_000 } else { 0 },
                key: (!is("keyless")).then(|| number.to_string().into()),
                value: Some(format!("{number:.<size$}").into()),
                headers: kafka_protocol::indexmap::IndexMap::new(),
            }
        };
        let (records, mut bytes): (Vec<_>, _) = ((0..count).map(record).collect(), BytesMut::new());
        let options = RecordEncodeOptions { version: 2, compression: Compression::None };
        RecordBatchEncoder::encode(&mut bytes, &records, &options).unwrap();
        bytes[17] ^= u8::from(damage == "checksum");
        self.records += count;
        bytes.into()
    }

    async fn produce(&mut self, batch: &str, id: i64, epoch: i16) -> String {
        let partition =
            PartitionProduceData::default().with_records(Some(self.batch(batch, id, epoch)));
        let topic = TopicProduceData::default()
            .with_name(self.topic.clone())
            .with_partition_data(vec![partition]);
        let request = ProduceRequest::default()
            .with_transactional_id(self.transactional_id.clone())
            .with_acks(-1)
            .with_timeout_ms(30_000)
            .with_topic_data(vec![topic]);
        let version = 11 + i16::from(self.is_version_2);
        let (answer, error) = self
            .ask(request, version, |it| it.responses[0].partition_responses[0].error_code)
            .await;
        let answer = &answer.responses[0].partition_responses[0];
        let culprits: Vec<_> = answer.record_errors.iter().map(|it| it.batch_index).collect();
        match error {
            None => answer.base_offset.to_string(),
            Some(error) if culprits.is_empty() => format!("{error:?}"),
            Some(error) => format!("{error:?}{culprits:?}"),
        }
    }
}

async fn play(bootstrap: &str, topic: &str, version: u8, script: &str) -> Vec<String> {
    let stream = Box::new(TcpStream::connect(bootstrap).await.unwrap());
    let mut client = Client {
        connection: Connection::greet(stream, "contract", 1 << 20).await.unwrap(),
        topic: TopicName(topic.to_owned().into()),
        transactional_id: None,
        is_version_2: version == 2,
        identities: Vec::new(),
        records: 0,
    };
    let mut words = Vec::new();
    for call in script.split(' ') {
        words.push(client.call(call).await);
    }
    // A fence returns only once the last transaction's markers are written.
    assert_eq!(client.call("fence").await, "ok");
    words
}

fn check(side: &Side) {
    let mut wrong = Vec::new();
    for &(name, version, script, seen) in CASES {
        let topic =
            side.new_topic(&[("max.message.bytes", "10000"), ("cleanup.policy", "compact")]);
        let mut words = block_on(play(&side.bootstrap(), &topic, version, script));
        words.push("=>".to_owned());
        words.extend(side.landed(&topic).iter().map(usize::to_string));
        wrong.extend((words.join(" ") != seen).then_some((name, words.join(" "))));
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn the_simulated_kafka_answers_each_request_as_the_real_one() {
    check(&Side::simulated());
}

#[test]
#[ignore = "needs real Kafka: run ci/kafka-tests"]
fn real_kafka_gives_each_request_the_listed_answer() {
    check(&Side::Real(shared_kafka()));
}
