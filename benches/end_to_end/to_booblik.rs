//! A run in the other direction: a backlog in Kafka, drained into the simulated broker.

use std::time::Duration;

use anyhow::{Context, ensure};
use booblik_relay::format::envelope::Envelope;
use booblik_sim::brokers::booblik::{Broker, Log, Server};
use rdkafka::ClientConfig;
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};

use crate::kafka::{Kafka, PATIENCE};
use crate::payload;
use crate::runs::{self, Figures};
use crate::subject::Subject;
use crate::workload::{Destination, TOPIC, Workload};

const PARTITIONS: u32 = 3;

impl Destination for Broker {
    fn count(&self) -> anyhow::Result<u64> {
        Ok((0..PARTITIONS).filter_map(|at| self.with_log(TOPIC, at, |log| log.end())).sum())
    }

    /// Freezes booblik by giving it an fsync that outlasts the measurement.
    fn freeze(&self, is_frozen: bool) -> anyhow::Result<()> {
        self.set_force_time(Duration::from_secs(if is_frozen { 5 } else { 0 }));
        Ok(())
    }
}

fn fill(workload: &Workload, kafka: &Kafka) -> anyhow::Result<()> {
    let producer: BaseProducer = ClientConfig::new()
        .set("bootstrap.servers", &kafka.bootstrap)
        .set("enable.idempotence", "true")
        .set("linger.ms", "100")
        .create()?;
    let mut value = vec![b'.'; workload.bytes];
    for number in 0..workload.records {
        payload::stamp(&mut value, number, 0);
        let key = payload::key(number);
        let record = BaseRecord::to(&kafka.topic).key(&key).payload(&value);
        producer.send(record).map_err(|(error, _)| error)?;
        if number % 50_000 == 49_999 {
            producer.flush(PATIENCE)?;
        }
    }
    producer.flush(PATIENCE)?;
    ensure!(
        kafka.count()? - kafka.dropped()? == workload.records,
        "Kafka has not kept the backlog"
    );
    Ok(())
}

pub(crate) fn run(
    workload: &Workload,
    subject: &Subject,
    kafka: &Kafka,
) -> anyhow::Result<Figures> {
    fill(workload, kafka)?;
    // The segments are small, so that growing one copies little.
    let broker = Broker::new(16 << 20, None);
    broker.set_partitions(TOPIC, PARTITIONS as usize);
    let server = Server::start(broker.clone(), "127.0.0.1:0")?;
    subject.start(workload, &server, kafka)?.explain(|running| {
        let figures = runs::drain(workload, running, &broker)?;
        runs::recount(workload, &broker)?;
        let mut has_arrived = vec![false; workload.records.try_into()?];
        let mut tick = |record: &[u8]| {
            let value = if workload.is_wrapped() { Envelope::read(record)?.value? } else { record };
            let number = usize::try_from(payload::read(value, workload.bytes)?.0).ok()?;
            (!std::mem::replace(has_arrived.get_mut(number)?, true)).then_some(())
        };
        for partition in 0..PARTITIONS {
            let read = broker.with_log(TOPIC, partition, |log: &mut Log| {
                log.payloads(0).try_for_each(&mut tick)
            });
            read.flatten().context("a record arrived twice, or one that nobody wrote")?;
        }
        Ok(figures)
    })
}
