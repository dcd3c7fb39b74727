//! Chooses between the direct producer and librdkafka's, once for a route.

use std::convert::Infallible;
use std::rc::Rc;
use std::time::Duration;

use clap::ValueEnum;
use futures_util::future::Either;
use kafka_protocol::messages::ProduceRequest;
use tokio::sync::OnceCell;
use tracing::info;

use super::librdkafka::{LibrdkafkaProducer, LibrdkafkaSink};
use super::{KafkaOptions, now_ms};
use crate::core::transaction::Spans;
use crate::core::{Batch, Error, Report, Result, Settings};
use crate::kafka::brokers::Brokers;
use crate::kafka::connection::{api_versions, newest};
use crate::kafka::pool::ConnectionPool;
use crate::kafka::producer::config::{Compression, ProducerConfig};
use crate::kafka::producer::{DirectProducer, DirectSink};
use crate::ports::{Producer, Sink, Transactor};

/// The newest version of the produce request that Kafka 3.0 has. Brokers without it are not tested.
const OLDEST_PRODUCE: i16 = 9;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum ProducerChoice {
    Auto,
    Direct,
    Librdkafka,
}

pub struct KafkaSink {
    options: KafkaOptions,
    pub(super) brokers: Rc<Brokers>,
    direct: DirectSink,
    librdkafka: LibrdkafkaSink,
    is_direct: OnceCell<bool>,
}

impl KafkaSink {
    pub fn new(options: KafkaOptions, settings: &Settings, pool: &Rc<ConnectionPool>) -> Self {
        let (brokers, client) = (options.brokers(pool), &options.client);
        let defaults = ProducerConfig::new(settings, now_ms);
        let linger_ms = client.value("linger.ms").and_then(|ms| ms.parse::<f64>().ok());
        let config = ProducerConfig {
            format: options.format(settings),
            mirror: options.mirror,
            compression: client
                .value("compression.type")
                .and_then(|it| it.parse().ok())
                .unwrap_or(Compression::None),
            max_batch_bytes: client.batch_bytes.unwrap_or(usize::MAX),
            linger: linger_ms
                .and_then(|ms| Duration::try_from_secs_f64(ms / 1000.0).ok())
                .unwrap_or_default(),
            request_timeout_ms: client.number("request.timeout.ms", defaults.request_timeout_ms),
            transaction_timeout_ms: client
                .number("transaction.timeout.ms", defaults.transaction_timeout_ms),
            may_create_topic: client.is_on("allow.auto.create.topics"),
            ..defaults
        };
        Self {
            direct: DirectSink::new(brokers.clone(), config),
            librdkafka: LibrdkafkaSink::new(options.clone(), settings, brokers.clone()),
            options,
            brokers,
            is_direct: OnceCell::new(),
        }
    }

    /// Which of the two producers the route gets, and why. It may have to ask Kafka.
    pub async fn choose(&self) -> Result<(ProducerChoice, String)> {
        use ProducerChoice::{Direct, Librdkafka};
        let (KafkaOptions { producer, client, .. }, asked) =
            (&self.options, "RELAY_PRODUCER asks for it");
        if *producer == Librdkafka {
            return Ok((Librdkafka, asked.to_owned()));
        }
        if let Some(names) = client.needs_librdkafka() {
            return Ok((Librdkafka, format!("the direct producer does not have {names}")));
        }
        let offer = self.brokers.ask_any(&api_versions()).await?;
        let old = "the broker's protocol is older than Kafka 3.0's";
        match (*producer, newest::<ProduceRequest>(&offer) >= OLDEST_PRODUCE) {
            (Direct, true) => Ok((Direct, asked.to_owned())),
            (Direct, false) => Err(Error::retry(old).remedy("set RELAY_PRODUCER to auto")),
            (_, true) => Ok((Direct, "no setting and no broker needs librdkafka".to_owned())),
            (_, false) => Ok((Librdkafka, old.to_owned())),
        }
    }

    async fn is_direct(&self) -> Result<bool> {
        let choose = async || {
            let (producer, reason) = self.choose().await?;
            info!(producer = producer.to_string(), reason, "producing");
            Ok(producer == ProducerChoice::Direct)
        };
        self.is_direct.get_or_try_init(choose).await.copied()
    }

    pub(super) async fn fence(&self, partition: u32, batch_bytes: usize) -> Result<KafkaProducer> {
        if self.is_direct().await? {
            self.direct.fence(partition, batch_bytes).await.map(KafkaProducer::Direct)
        } else {
            self.librdkafka.fence(partition, batch_bytes).await.map(KafkaProducer::Librdkafka)
        }
    }

    pub(super) async fn work(&self) -> Infallible {
        self.direct.work().await
    }
}

impl Sink for KafkaSink {
    type Producer = KafkaProducer;

    async fn connect(&self, batch_bytes: usize) -> Result<KafkaProducer> {
        if self.is_direct().await? {
            self.direct.connect(batch_bytes).await.map(KafkaProducer::Direct)
        } else {
            self.librdkafka.connect(batch_bytes).await.map(KafkaProducer::Librdkafka)
        }
    }
}

pub enum KafkaProducer {
    Direct(DirectProducer),
    Librdkafka(LibrdkafkaProducer),
}

/// Makes the same call on whichever producer it is.
macro_rules! either {
    ($producer:expr, $it:ident => $call:expr) => {
        match $producer {
            Self::Direct($it) => $call,
            Self::Librdkafka($it) => $call,
        }
    };
}

impl Producer for KafkaProducer {
    fn send(&self, partition: u32, batch: Batch) -> impl Future<Output = Report> {
        match self {
            Self::Direct(it) => Either::Left(it.send(partition, batch)),
            Self::Librdkafka(it) => Either::Right(it.send(partition, batch)),
        }
    }

    async fn check(&self) -> Result<()> {
        either!(self, it => it.check().await)
    }

    async fn work(&self) -> Error {
        either!(self, it => it.work().await)
    }
}

impl Transactor for KafkaProducer {
    async fn write(&self, partition: u32, key: &str, value: &str) -> Result<()> {
        either!(self, it => it.write(partition, key, value).await)
    }

    fn take_spans(&self) -> Spans {
        either!(self, it => it.take_spans())
    }

    async fn commit(&self) -> Result<()> {
        either!(self, it => it.commit().await)
    }
}
