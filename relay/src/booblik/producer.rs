//! booblik as a destination. A producer is one connection, and the [`Outbox`] decides what goes on it.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::convert::Infallible;
use std::future::pending;
use std::time::Duration;

use tokio::sync::{Notify, oneshot};
use tokio::time::timeout;

use super::client::{Client, ClientError};
use super::codec::Ack;
use super::outbox::{Outbox, RequestConfig};
use crate::core::key_partitioner::KeyHash;
use crate::core::{Batch, Error, Report, Result, Settings, Slot};
use crate::format::envelope::{Envelope, KAFKA_PROVENANCE};
use crate::ports::{Dial, Producer, Sink, Socket};

/// An idle connection is tried this often, so that an outage shows before records wait for it.
const IDLE_CHECK: Duration = Duration::from_secs(2);

pub struct BooblikSink<D> {
    dial: D,
    topic: String,
    ack: Ack,
    config: RequestConfig,
    /// The Kafka topic, if envelopes get provenance headers.
    provenance: Option<String>,
}

impl<D> BooblikSink<D> {
    pub fn new(dial: D, settings: &Settings, ack: Ack, key_hash: KeyHash) -> Self {
        let request_bytes = settings.fetch_bytes().div_ceil(2).max(1);
        let config = RequestConfig { key_hash, envelope: settings.envelope, request_bytes };
        let provenance = (settings.provenance_headers && settings.envelope)
            .then(|| settings.topics.kafka_topic.clone());
        Self { dial, topic: settings.topics.booblik_topic.clone(), ack, config, provenance }
    }
}

impl<D: Dial> Sink for BooblikSink<D> {
    type Producer = BooblikProducer<D::Stream>;

    /// Partitions and the size of a segment change only when booblik restarts, so what a
    /// connection has learnt of them stays true while it lasts.
    async fn connect(&self, _: usize) -> Result<Self::Producer> {
        let mut client = Client::connect(&self.dial, &self.topic).await?;
        let partitions = client.describe().await?.into_keys().collect();
        Ok(BooblikProducer {
            client: Cell::new(Some(client)),
            ack: self.ack,
            provenance: self.provenance.clone(),
            outbox: RefCell::new(Outbox::new(self.config, partitions)),
            flushes: RefCell::default(),
            wake: Notify::new(),
        })
    }
}

pub struct BooblikProducer<S> {
    /// The connection waits here until `work` takes it.
    client: Cell<Option<Client<S>>>,
    ack: Ack,
    provenance: Option<String>,
    outbox: RefCell<Outbox>,
    flushes: RefCell<BTreeMap<u64, oneshot::Sender<Report>>>,
    wake: Notify,
}

impl<S: Socket> BooblikProducer<S> {
    async fn send_requests(&self, mut client: Client<S>) -> Result<Infallible, ClientError> {
        // The number of records in each request that is in flight.
        let mut counts = VecDeque::new();
        loop {
            let request = self.outbox.borrow_mut().next_request();
            if let Some(request) = request {
                counts.push_back(request.count);
                client.produce(&request, self.ack).await?;
            } else if let Some(count) = counts.pop_front() {
                let answer = client.produced(count).await?;
                self.outbox.borrow_mut().answer(answer);
                self.hand_out_reports();
            } else if timeout(IDLE_CHECK, self.wake.notified()).await.is_err() {
                client.describe().await?;
            }
        }
    }

    fn hand_out_reports(&self) {
        for (ticket, report) in self.outbox.borrow_mut().take_reports() {
            if let Some(flush) = self.flushes.borrow_mut().remove(&ticket) {
                flush.send(report).ok();
            }
        }
    }
}

impl<S: Socket> Producer for BooblikProducer<S> {
    fn send(&self, partition: u32, batch: Batch) -> impl Future<Output = Report> {
        let traced =
            self.provenance.as_ref().and_then(|topic| with_provenance(topic, partition, &batch));
        let batch = traced.unwrap_or(batch);
        let (flush, report) = oneshot::channel();
        self.flushes.borrow_mut().insert(self.outbox.borrow_mut().add(batch), flush);
        self.hand_out_reports();
        self.wake.notify_one();
        async move {
            match report.await {
                Ok(report) => report,
                Err(_) => pending().await,
            }
        }
    }

    /// `work` looks after the connection, busy or idle.
    async fn check(&self) -> Result<()> {
        Ok(())
    }

    async fn work(&self) -> Error {
        let Some(client) = self.client.take() else { return pending().await };
        let Err(error) = self.send_requests(client).await;
        self.outbox.borrow_mut().break_off(&error.to_string());
        self.hand_out_reports();
        error.into()
    }
}

/// A copy whose envelopes say where in Kafka they came from. The window keeps the original, so that its
/// fingerprints do not depend on the setting. The sender lets only envelopes through.
fn with_provenance(topic: &str, partition: u32, batch: &Batch) -> Option<Batch> {
    let (mut buffer, mut slots, partition) = (Vec::new(), Vec::new(), partition.to_string());
    for (offset, record) in batch.records() {
        let (offset, start) = (offset.to_string(), buffer.len());
        let mut envelope = Envelope::read(record)?;
        let values = [topic, &partition, &offset].map(|text| Some(text.as_bytes()));
        envelope.headers.extend(KAFKA_PROVENANCE.into_iter().zip(values));
        envelope.write(&mut buffer);
        let size = (buffer.len() - start).try_into().ok()?;
        slots.push(Slot { start: start.try_into().ok()?, size, crc: 0 });
    }
    Batch::new(batch.first(), buffer.into(), slots)
}
