//! What goes to booblik on one connection: records wait here until their request is answered.
//!
//! booblik answers requests in order, and goes on to the next after it has refused one. So:
//!
//! - Two requests with a key in common are never on their way together. A retry cannot be overtaken.
//! - A record that is larger than all that booblik has taken so far is on trial: it has a request to
//!   itself, and nothing behind it leaves before the answer. A refusal for size thus names one
//!   record, and none of its neighbours has to be written twice.
//! - After any failure nothing more leaves.

use std::collections::{BTreeMap, VecDeque};

use bytes::BufMut;

use super::codec::{Produce, ReplyError};
use crate::core::key_partitioner::{KeyHash, KeyPartitioner};
use crate::core::{Batch, Cause, Failure, Report, ReportCollector};
use crate::format::envelope::Envelope;

/// booblik makes an object of each record of a request, on a heap of 64 MiB.
const MAX_REQUEST_RECORDS: usize = 10_000;
/// The most requests in flight. Their answers fit any socket buffer, so they can wait while more is written.
const MAX_REQUESTS: usize = 32;
/// The most bytes in flight, as a number of full requests.
const MAX_FULL_REQUESTS: usize = 4;

#[derive(Clone, Copy, Debug, Default)]
pub struct RequestConfig {
    pub key_hash: KeyHash,
    /// Whether booblik gets the envelope, or only the value in it.
    pub envelope: bool,
    /// The size of a full request. A larger record has a request to itself.
    pub request_bytes: usize,
}

#[derive(Debug, Default)]
struct Request {
    partition: u32,
    /// Each record with its size before it, until the request leaves.
    records: Vec<u8>,
    bytes: usize,
    tickets: Vec<u64>,
    key_hashes: Vec<i64>,
    is_full: bool,
    /// The size of the one record, if it is on trial.
    trial: Option<usize>,
}

impl Request {
    /// Whether this request may leave while `earlier` is in flight. A request that is not full waits
    /// for the earlier one of its partition, and collects more records meanwhile.
    fn may_follow(&self, earlier: &mut Self) -> bool {
        self.partition != earlier.partition
            || self.is_full && {
                earlier.key_hashes.sort_unstable();
                self.key_hashes.iter().all(|hash| earlier.key_hashes.binary_search(hash).is_err())
            }
    }
}

/// Every record has a ticket, and those of a batch are consecutive.
#[derive(Debug, Default)]
pub struct Outbox {
    config: RequestConfig,
    partitioner: KeyPartitioner,
    tickets: u64,
    /// Batches that are in no request yet, each with its first ticket.
    waiting: VecDeque<(u64, Batch)>,
    queued: BTreeMap<u32, VecDeque<Request>>,
    sent: VecDeque<Request>,
    /// The partition whose turn is next, so that a busy one cannot starve the others.
    turn: u32,
    proven_bytes: usize,
    has_trial: bool,
    has_failed: bool,
    collectors: BTreeMap<u64, ReportCollector>,
    reports: Vec<(u64, Report)>,
}

impl Outbox {
    pub fn new(config: RequestConfig, partitions: Vec<u32>) -> Self {
        Self { config, partitioner: KeyPartitioner::new(partitions), ..Self::default() }
    }

    /// Takes a batch of envelopes, and returns the ticket that its report will have.
    pub fn add(&mut self, batch: Batch) -> u64 {
        let ticket = self.tickets;
        self.tickets += batch.count();
        self.collectors.insert(ticket, ReportCollector::new(batch.count()));
        self.waiting.push_back((ticket, batch));
        if self.has_failed {
            self.abandon_unsent();
        }
        ticket
    }

    /// The next request that may leave.
    pub fn next_request(&mut self) -> Option<Produce> {
        let sent_bytes: usize = self.sent.iter().map(|request| request.bytes).sum();
        if self.sent.len() == MAX_REQUESTS
            || sent_bytes >= MAX_FULL_REQUESTS * self.config.request_bytes
        {
            return None;
        }
        self.fill_requests();
        let mut fronts = (self.queued.range(self.turn..).chain(self.queued.range(..self.turn)))
            .filter_map(|(_, queue)| queue.front());
        let partition = fronts
            .find(|front| self.sent.iter_mut().all(|earlier| front.may_follow(earlier)))?
            .partition;
        let mut queue = self.queued.remove(&partition)?;
        let mut request = queue.pop_front()?;
        self.queued.extend((!queue.is_empty()).then_some((partition, queue)));
        self.turn = partition + 1;
        let (count, records) = (request.tickets.len(), std::mem::take(&mut request.records));
        self.sent.push_back(request);
        Some(Produce { partition, count, records })
    }

    fn fill_requests(&mut self) {
        while !self.has_trial
            && let Some((first, mut batch)) = self.waiting.pop_front()
        {
            let mut placed = 0;
            for (offset, record) in batch.records() {
                self.place(first + placed, offset, record);
                placed += 1;
                if self.has_trial {
                    break;
                }
            }
            if let Some(rest) = batch.split_off(placed) {
                self.waiting.push_front((first + placed, rest));
            }
        }
    }

    fn place(&mut self, ticket: u64, offset: u64, record: &[u8]) {
        // The sender lets only envelopes through, and only those with something to store.
        let (key, value) = Envelope::read(record).map_or((None, None), |it| (it.key, it.value));
        let payload = if self.config.envelope { record } else { value.unwrap_or_default() };
        let key_hash = key.map(|key| self.config.key_hash.of(key));
        let (partition, bytes) = (self.partitioner.pick(key_hash, offset), 4 + payload.len());
        let trial = (payload.len() > self.proven_bytes).then_some(payload.len());
        self.has_trial = trial.is_some();

        let queue = self.queued.entry(partition).or_default();
        if let Some(last) = queue.back_mut() {
            last.is_full |= self.has_trial
                || last.bytes + bytes > self.config.request_bytes
                || last.tickets.len() == MAX_REQUEST_RECORDS;
        }
        if queue.back().is_none_or(|last| last.is_full) {
            queue.push_back(Request {
                partition,
                is_full: self.has_trial,
                trial,
                ..Request::default()
            });
        }
        let Some(request) = queue.back_mut() else { return };
        request.records.put_uint(payload.len() as u64, 4);
        request.records.put_slice(payload);
        request.bytes += bytes;
        request.tickets.push(ticket);
        request.key_hashes.extend(key_hash);
    }

    /// Takes booblik's answer to the oldest request on its way.
    pub fn answer(&mut self, answer: Result<(), ReplyError>) {
        let Some(Request { tickets, trial, .. }) = self.sent.pop_front() else { return };
        let outcome = answer.map_err(|error| match (error, trial) {
            (ReplyError::TooLarge, Some(bytes)) => Failure::Bad(Cause::Oversize { bytes }),
            (error, _) => Failure::Refused(error.to_string()),
        });
        if outcome.is_err() {
            self.abandon_unsent();
        } else if let Some(bytes) = trial {
            (self.proven_bytes, self.has_trial) = (bytes, false);
        }
        self.settle(tickets, &outcome);
    }

    /// The connection is gone. What was on its way may or may not be written.
    pub fn break_off(&mut self, reason: &str) {
        self.abandon_unsent();
        let sent = std::mem::take(&mut self.sent).into_iter().flat_map(|request| request.tickets);
        self.settle(sent, &Err(Failure::Refused(reason.to_owned())));
    }

    fn abandon_unsent(&mut self) {
        self.has_failed = true;
        let queued = std::mem::take(&mut self.queued).into_values().flatten();
        let waiting = std::mem::take(&mut self.waiting).into_iter();
        let tickets = (queued.flat_map(|request| request.tickets))
            .chain(waiting.flat_map(|(first, batch)| first..first + batch.count()));
        self.settle(tickets, &Err(Failure::Abandoned));
    }

    fn settle(&mut self, tickets: impl IntoIterator<Item = u64>, outcome: &Result<(), Failure>) {
        for ticket in tickets {
            if let Some((&first, collector)) = self.collectors.range_mut(..=ticket).next_back()
                && let Some(report) = collector.add(ticket - first, outcome.clone().map(|()| 0))
            {
                self.collectors.remove(&first);
                self.reports.push((first, report));
            }
        }
    }

    /// The batches whose records all have their outcome.
    pub fn take_reports(&mut self) -> Vec<(u64, Report)> {
        std::mem::take(&mut self.reports)
    }
}

#[cfg(test)]
mod tests;
