//! The yardstick: rdkafka's `ThreadedProducer` with the relay's settings, making its records up. It
//! reads no broker, checks no checksum and saves nothing.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use booblik_relay::app::command_line;
use booblik_relay::pipeline::context::FIRST_BATCH_BYTES;
use booblik_relay::ports::Adapters;
use rdkafka::ClientContext;
use rdkafka::error::RDKafkaErrorCode::QueueFull;
use rdkafka::producer::{BaseRecord, DeliveryResult, Producer, ProducerContext, ThreadedProducer};

use crate::payload;

#[derive(clap::Args)]
pub(crate) struct Bare {
    records: u64,
    bytes: usize,
    partitions: u8,
    #[arg(long)]
    steady: bool,
}

#[derive(Default)]
struct Counter(AtomicU64);

impl ClientContext for Counter {}

impl ProducerContext for Counter {
    type DeliveryOpaque = ();

    fn delivery(&self, result: &DeliveryResult<'_>, (): ()) {
        self.0.fetch_add(result.is_ok().into(), Ordering::Relaxed);
    }
}

impl Bare {
    /// Like a relay, it takes its settings from the environment, and stays until it is ended.
    pub(crate) fn main(self) -> anyhow::Result<()> {
        let cli = command_line::read(std::iter::empty()).1;
        let (config, topic) =
            (cli.kafka_sink().config(FIRST_BATCH_BYTES), cli.settings().topics.kafka_topic);
        let producer: ThreadedProducer<_> = config.create_with_context(Counter::default())?;
        for _ in 0..2 {
            producer.client().fetch_metadata(Some(&topic), Duration::from_secs(10))?;
        }
        // Naming the partition, as the relay does, is faster than librdkafka's partitioner. It changes
        // after 10 ms of a steady flow, or after what one fetch would bring.
        let run = if self.steady {
            payload::STEADY_RATE / 100
        } else {
            (1 << 20) / (self.bytes as u64 + 8)
        };
        let send = |number: u64, payload: &[u8]| {
            let partition = i32::try_from(number / run % u64::from(self.partitions)).unwrap_or(0);
            let record = || BaseRecord::<(), _>::to(&topic).partition(partition).payload(payload);
            // Any other error loses the record, and the benchmark notices that.
            while producer
                .send(record())
                .is_err_and(|(error, _)| error.rdkafka_error_code() == Some(QueueFull))
            {
                std::thread::sleep(Duration::from_micros(500));
            }
        };
        if self.steady {
            payload::steadily(self.records, self.bytes, send);
        } else {
            let mut payload = vec![b'.'; self.bytes];
            for number in 0..self.records {
                payload::stamp(&mut payload, number, 0);
                send(number, &payload);
            }
        }
        crate::child::wait_for_parent()
    }
}
