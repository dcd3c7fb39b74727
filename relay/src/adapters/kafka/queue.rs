//! librdkafka's queue: records go in by the batch, and a report for each batch comes out.
//!
//! This is the project's only unsafe code. The rdkafka crate takes one record at a time, copies it,
//! and looks up its topic and its partition. `rd_kafka_produce_batch` does without all that, but
//! then librdkafka reads each payload in place, from its own threads, until it has reported on it. So:
//!
//! - A batch is put into [`PendingReports`] before any of its records is queued.
//! - It leaves only when each record has had its one outcome: a delivery report, or a refusal to queue it.
//! - What is never reported stays until the producer's context is dropped, which rdkafka does after
//!   it has destroyed the client and joined its threads.

use std::collections::BTreeMap;
use std::ffi::{CString, c_int};
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::{Mutex, MutexGuard, PoisonError};

use rdkafka::TopicPartitionList;
use rdkafka::bindings::{
    rd_kafka_flush, rd_kafka_message_t, rd_kafka_pause_partitions, rd_kafka_produce_batch,
    rd_kafka_resume_partitions, rd_kafka_topic_destroy, rd_kafka_topic_new,
};
use rdkafka::config::ClientConfig;
use rdkafka::error::{KafkaError, KafkaResult};
use rdkafka::message::{DeliveryResult, Message, OwnedHeaders};
use rdkafka::producer::{BaseRecord, Producer, ProducerContext, ThreadedProducer};
use rdkafka::types::RDKafkaRespErr::{
    RD_KAFKA_RESP_ERR__INVALID_ARG as INVALID, RD_KAFKA_RESP_ERR_NO_ERROR as QUEUED,
};
use tokio::sync::oneshot;

use super::context::Context;
use super::errors::failure;
use crate::core::transaction::{self, Spans};
use crate::core::{Batch, Failure, Report, ReportCollector};

/// How many records are queued in one call. They are few enough that their descriptors stay in the
/// processor's cache.
const SLICE: usize = 512;

/// A record that is more than a value.
pub(super) struct Outgoing<'a> {
    pub(super) key: Option<&'a [u8]>,
    pub(super) is_placed_by_key: bool,
    pub(super) value: Option<&'a [u8]>,
    pub(super) timestamp_ms: Option<i64>,
    pub(super) headers: Option<OwnedHeaders>,
}

/// Makes an [`Outgoing`] from a record of a batch and its offset.
pub(super) type Open<'f> = &'f dyn for<'a> Fn(u64, &'a [u8]) -> Outgoing<'a>;

pub(super) struct Queue {
    producer: ThreadedProducer<Reports>,
    topic: String,
    c_topic: CString,
}

impl Queue {
    pub(super) fn new(config: &ClientConfig, topic: &str) -> KafkaResult<Self> {
        let traced = config.get("transactional.id").map(|_| Spans::new());
        let own = Mutex::new(PendingReports { traced, ..PendingReports::default() });
        let producer = config.create_with_context(Reports { own })?;
        Ok(Self { producer, topic: topic.to_owned(), c_topic: CString::new(topic)? })
    }

    /// The client, for everything but sending: metadata, fatal errors, purges and transactions.
    pub(super) fn producer(&self) -> &impl Producer<Reports> {
        &self.producer
    }

    /// Whether any record has failed, after which no batch is queued.
    pub(super) fn has_failed(&self) -> bool {
        self.producer.context().lock().has_failed
    }

    /// Where the records are that were acknowledged since the last call. Only a transactional producer
    /// notes that.
    pub(super) fn take_spans(&self) -> Spans {
        self.producer.context().lock().traced.as_mut().map(std::mem::take).unwrap_or_default()
    }

    /// How many records have been reported on, if any is still awaited.
    pub(super) fn progress(&self) -> Option<usize> {
        let awaited = self.producer.context().lock();
        (!awaited.by_first_ticket.is_empty()).then_some(awaited.reported)
    }

    /// Keeps librdkafka from sending to the topic, or lets it again for at least a few milliseconds.
    #[expect(unsafe_code, reason = "rdkafka offers these calls only to consumers")]
    pub(super) fn set_paused(&self, partitions: u32, is_paused: bool) {
        let mut list = TopicPartitionList::new();
        list.add_partition_range(&self.topic, 0, partitions.cast_signed() - 1);
        let client = self.producer.client().native_ptr();
        // SAFETY: the client and the list outlive the calls, which keep neither.
        unsafe {
            if is_paused {
                rd_kafka_pause_partitions(client, list.ptr());
            } else {
                rd_kafka_resume_partitions(client, list.ptr());
                // Only this wakes the brokers' threads. Its result means nothing.
                rd_kafka_flush(client, 5);
            }
        }
    }

    /// Queues the batch for a partition. Records that need to be opened go one by one. `oversize`
    /// is the first record that no request has room for, by its place in the batch.
    pub(super) fn send(
        &self,
        partition: i32,
        batch: &Batch,
        open: Option<Open>,
        oversize: Option<(usize, Failure)>,
    ) -> oneshot::Receiver<Report> {
        let reports = self.producer.context();
        let (first_ticket, report, mut has_failed) =
            reports.lock().expect(batch.count(), Some(batch.clone()));
        let fitting = oversize.as_ref().map_or(usize::MAX, |(index, _)| *index);
        let mut all = (first_ticket..).zip(batch.records());
        let mut records = all.by_ref().take(fitting).peekable();
        // Gapless mode does not cover a record that never got into the queue, so nothing may follow one.
        while !has_failed && records.peek().is_some() {
            let refused = match open {
                None => self.queue_in_place(partition, records.by_ref().take(SLICE)),
                Some(open) => Vec::from_iter(records.find_map(|(ticket, (offset, record))| {
                    let record = open(offset, record);
                    let record = BaseRecord {
                        topic: &self.topic,
                        partition: (!record.is_placed_by_key).then_some(partition),
                        payload: record.value,
                        key: record.key,
                        timestamp: record.timestamp_ms,
                        headers: record.headers,
                        delivery_opaque: ticket,
                    };
                    Some((ticket, self.producer.send(record).err()?.0))
                })),
            };
            for (ticket, error) in refused {
                has_failed = true;
                reports.lock().add(ticket, Err(failure(&error, &self.topic)));
            }
        }
        for (ticket, _) in records {
            reports.lock().add(ticket, Err(Failure::Abandoned));
        }
        let mut oversize = oversize.map(|(_, failure)| failure);
        for (ticket, _) in all {
            reports.lock().add(ticket, Err(oversize.take().unwrap_or(Failure::Abandoned)));
        }
        report
    }

    /// Queues a copy of one record for any topic.
    pub(super) fn send_to(
        &self,
        topic: &str,
        partition: i32,
        key: &str,
        value: &str,
    ) -> oneshot::Receiver<Report> {
        let reports = self.producer.context();
        let (ticket, report, _) = reports.lock().expect(1, None);
        let record = BaseRecord::with_opaque_to(topic, ticket).partition(partition);
        if let Err((error, _)) = self.producer.send(record.key(key).payload(value)) {
            reports.lock().add(ticket, Err(failure(&error, topic)));
        }
        report
    }

    /// Queues records of an awaited batch in place, and returns those that were refused. A refusal
    /// takes all records behind it too, since none is too large for the producer.
    #[expect(unsafe_code, reason = "it gains over half, end to end; see docs/performance.md")]
    fn queue_in_place<'a>(
        &self,
        partition: i32,
        records: impl Iterator<Item = (usize, (u64, &'a [u8]))>,
    ) -> Vec<(usize, KafkaError)> {
        let describe = |(ticket, (_, payload)): (usize, (u64, &[u8]))| rd_kafka_message_t {
            // librdkafka sets this for every record that it is given.
            err: INVALID,
            rkt: null_mut(),
            partition,
            payload: payload.as_ptr().cast_mut().cast(),
            len: payload.len(),
            key: null_mut(),
            key_len: 0,
            offset: 0,
            // rdkafka hands this back as the report's `usize`, and never reads through it.
            _private: without_provenance_mut(ticket),
        };
        let mut messages = Vec::with_capacity(SLICE);
        messages.extend(records.map(describe));
        let count = c_int::try_from(messages.len()).unwrap_or(0);
        // SAFETY: the client and the name outlive the calls, and the topic's handle is released once.
        // `messages` has `count` entries, and is not kept. Without flags librdkafka neither writes
        // to a payload nor frees it, and the module's rules keep each alive while it is read.
        unsafe {
            let client = self.producer.client().native_ptr();
            let topic = rd_kafka_topic_new(client, self.c_topic.as_ptr(), null_mut());
            if !topic.is_null() {
                rd_kafka_produce_batch(topic, partition, 0, messages.as_mut_ptr(), count);
                rd_kafka_topic_destroy(topic);
            }
        }
        let refused = messages.into_iter().filter(|message| message.err != QUEUED);
        let refusal = |rd_kafka_message_t { err, _private: ticket, .. }| {
            (ticket.addr(), KafkaError::MessageProduction(err.into()))
        };
        refused.map(refusal).collect()
    }
}

/// Routes each record's delivery report to the collector of its batch. Every record has a ticket, and
/// those of a batch are consecutive.
pub(super) type Reports = Context<Mutex<PendingReports>>;

#[derive(Default)]
pub(super) struct PendingReports {
    by_first_ticket: BTreeMap<usize, (ReportCollector, oneshot::Sender<Report>, Option<Batch>)>,
    tickets: usize,
    reported: usize,
    traced: Option<Spans>,
    has_failed: bool,
}

impl Reports {
    fn lock(&self) -> MutexGuard<'_, PendingReports> {
        self.own.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl PendingReports {
    /// Returns the batch's first ticket, its report, and whether an earlier record has failed.
    fn expect(
        &mut self,
        count: u64,
        batch: Option<Batch>,
    ) -> (usize, oneshot::Receiver<Report>, bool) {
        let (first, (sender, receiver)) = (self.tickets, oneshot::channel());
        self.tickets += usize::try_from(count).unwrap_or(usize::MAX);
        self.by_first_ticket.insert(first, (ReportCollector::new(count), sender, batch));
        (first, receiver, self.has_failed)
    }

    /// A delivery is the record's partition and offset.
    fn add(&mut self, ticket: usize, delivery: Result<(i32, i64), Failure>) {
        self.has_failed |= delivery.is_err();
        self.reported += 1;
        let Some((&first, (collector, _, batch))) =
            self.by_first_ticket.range_mut(..=ticket).next_back()
        else {
            return;
        };
        // A record of the state topic comes without a batch.
        if let (Some(spans), Some(_), &Ok((partition, offset @ 0..))) =
            (&mut self.traced, batch, &delivery)
        {
            transaction::extend(spans, partition.cast_unsigned(), offset.cast_unsigned());
        }
        if let Some(report) =
            collector.add((ticket - first) as u64, delivery.map(|(_, offset)| offset))
            && let Some((_, sender, _)) = self.by_first_ticket.remove(&first)
        {
            // Nobody listens once the producer has been given up.
            sender.send(report).ok();
        }
    }
}

impl ProducerContext for Reports {
    type DeliveryOpaque = usize;

    fn delivery(&self, result: &DeliveryResult<'_>, ticket: usize) {
        let delivery = match result {
            Ok(message) => Ok((message.partition(), message.offset())),
            Err((error, message)) => Err(failure(error, message.topic())),
        };
        self.lock().add(ticket, delivery);
    }
}

#[cfg(test)]
mod tests;
