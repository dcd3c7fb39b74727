//! The yardstick: a loop that turns each fetch from booblik into record batches and sends them,
//! idempotent and with `acks=all`. It saves no position, tries nothing again, and knows one broker.

use anyhow::{Context, ensure};
use booblik_relay::adapters::kafka::now_ms;
use booblik_relay::app::command_line;
use booblik_relay::booblik::client::Client;
use booblik_relay::booblik::codec::Fetch;
use booblik_relay::booblik::frames;
use booblik_relay::core::window::Chunk;
use booblik_relay::kafka::connection::Connection;
use booblik_relay::kafka::producer::config::Compression;
use booblik_relay::kafka::producer::encoder::{Encoder, FRAMING_BYTES, Identity, Part};
use booblik_relay::pipeline::context::FIRST_BATCH_BYTES;

use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::{
    ApiKey, InitProducerIdRequest, ProduceRequest, RequestHeader, TopicName,
};
use kafka_protocol::protocol::Encodable;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

const PRODUCE_VERSION: i16 = 9;
const MAX_IN_FLIGHT: usize = 5;

/// Like a relay, it takes its settings from the environment, and stays until it is ended.
pub(crate) fn main() -> anyhow::Result<()> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(drain())?;
    crate::child::wait_for_parent()
}

async fn drain() -> anyhow::Result<()> {
    let cli = command_line::read(std::iter::empty()).1;
    let (settings, bootstrap) = (cli.settings(), std::env::var("KAFKA_BOOTSTRAP")?);
    let (format, topic) =
        (cli.kafka().format(&settings), TopicName(settings.topics.kafka_topic.into()));
    let mut first =
        Connection::greet(Box::new(TcpStream::connect(&bootstrap).await?), "bare", 1 << 20).await?;
    let given =
        first.call(&InitProducerIdRequest::default().with_transactional_id(None), 1).await?;
    ensure!(given.error_code == 0, "Kafka gives no producer id");
    let identity = Identity { id: given.producer_id.0, epoch: given.producer_epoch };
    let encoder = Encoder {
        format: &format,
        compression: Compression::None,
        identity,
        is_transactional: false,
    };

    let mut kafka = TcpStream::connect(&bootstrap).await?;
    kafka.set_nodelay(true)?;
    let mut booblik = Client::connect(&cli.booblik(), &settings.topics.booblik_topic).await?;
    let mut logs = booblik.describe().await?;
    // Each fetch must fit into one batch.
    let share = if format.provenance.is_some() { 2 } else { 1 };
    let (max_bytes, overhead) =
        (FIRST_BATCH_BYTES / share, FRAMING_BYTES + format.provenance_bytes());
    let (mut frame, mut in_flight) = (Vec::new(), 0);
    while !logs.is_empty() {
        for (&partition, log) in &mut logs {
            let fetch = Fetch { partition, offset: log.start, max_bytes, wait_millis: 0 };
            let head = booblik.fetch(fetch).await?.context("the offset is out of range")?;
            let reply = booblik.read(head.record_bytes).await?;
            let batch = frames::parse(log.start, &reply).0.context("a fetch has no record")?;
            let (sequence, capacity) =
                (log.start.try_into()?, batch.bytes() + overhead * usize::try_from(batch.count())?);
            log.start = batch.end().next;

            let part = Part {
                ticket: 0,
                chunk: Chunk { partition, sequence: 0, batch },
                timestamp_ms: now_ms(),
            };
            let records = Some(encoder.encode(sequence, &[part], capacity).into());
            let data = PartitionProduceData::default()
                .with_index(partition.cast_signed())
                .with_records(records);
            let data = TopicProduceData::default()
                .with_name(topic.clone())
                .with_partition_data(vec![data]);
            let request = ProduceRequest::default()
                .with_acks(-1)
                .with_timeout_ms(30_000)
                .with_topic_data(vec![data]);
            frame.resize(4, 0);
            let header = RequestHeader::default().with_request_api_version(PRODUCE_VERSION);
            header.encode(&mut frame, ApiKey::Produce.request_header_version(PRODUCE_VERSION))?;
            request.encode(&mut frame, PRODUCE_VERSION)?;
            let length = u32::try_from(frame.len() - 4)?;
            frame[..4].copy_from_slice(&length.to_be_bytes());
            kafka.write_all(&frame).await?;
            in_flight += 1;
            if in_flight == MAX_IN_FLIGHT {
                skip_reply(&mut kafka).await?;
                in_flight -= 1;
            }
        }
        logs.retain(|_, log| log.start < log.end);
    }
    for _ in 0..in_flight {
        skip_reply(&mut kafka).await?;
    }
    Ok(())
}

/// A refusal loses records, and the benchmark notices that.
async fn skip_reply(kafka: &mut TcpStream) -> std::io::Result<()> {
    let length = kafka.read_u32().await?;
    kafka.read_exact(&mut vec![0; length as usize]).await.map(drop)
}
