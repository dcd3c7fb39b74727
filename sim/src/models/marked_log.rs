//! Models a Kafka partition that transactions write to.
//!
//! The partition knows nothing of the coordinator. A producer's records stay open until that
//! producer's next marker arrives. They take that marker's outcome, even if the marker was meant
//! for another transaction.

use booblik_relay::core::transaction::{BatchHead, Outcome};
use booblik_relay::ports::{Isolation, LastValue, Page};

use crate::history::Records;

pub(super) enum Body {
    Records(Records),
    State { relay: u8, key: String, value: Vec<u8> },
    Marker,
}

pub(super) struct Entry {
    first: u64,
    producer: u32,
    pub(super) body: Body,
    /// The entry's marker is on its way, or has arrived.
    is_decided: bool,
    /// The outcome that a reader sees, once the entry's marker has arrived.
    outcome: Option<Outcome>,
}

#[derive(Default)]
pub(super) struct MarkedLog {
    entries: Vec<Entry>,
    pub(super) end: u64,
    /// The index of the first entry that is still open.
    stable: usize,
}

impl Entry {
    fn count(&self) -> u64 {
        if let Body::Records(records) = &self.body { records.payloads.len() as u64 } else { 1 }
    }
}

impl MarkedLog {
    /// Appends an entry, and returns its first offset.
    pub(super) fn append(&mut self, producer: u32, body: Body) -> u64 {
        let entry = Entry { first: self.end, producer, body, is_decided: false, outcome: None };
        let end = self.end + entry.count();
        self.entries.push(entry);
        std::mem::replace(&mut self.end, end)
    }

    /// The entries that the producer's next marker will end. Each is returned only once.
    pub(super) fn decide(&mut self, producer: u32) -> impl Iterator<Item = &Body> {
        let open = self.entries[self.stable..]
            .iter_mut()
            .filter(move |it| it.producer == producer && it.outcome.is_none());
        open.filter_map(|it| (!std::mem::replace(&mut it.is_decided, true)).then_some(&it.body))
    }

    pub(super) fn mark(&mut self, producer: u32, outcome: Outcome) {
        self.append(producer, Body::Marker);
        for entry in self.entries[self.stable..].iter_mut().filter(|it| it.producer == producer) {
            entry.outcome.get_or_insert(outcome);
        }
        self.stable +=
            self.entries[self.stable..].iter().take_while(|it| it.outcome.is_some()).count();
    }

    /// The offset and the producer of the oldest open transaction.
    pub(super) fn open(&self) -> Option<(u64, u32)> {
        self.entries.get(self.stable).map(|it| (it.first, it.producer))
    }

    /// The entries that a reader gets from an offset on, and the offset at which it stops.
    fn read(&self, from: u64, isolation: Isolation) -> (&[Entry], u64) {
        let (count, end) = match (isolation, self.open()) {
            (Isolation::ReadCommitted, Some((offset, _))) => (self.stable, offset),
            _ => (self.entries.len(), self.end),
        };
        let entries = &self.entries[..count];
        (&entries[entries.partition_point(|it| it.first + it.count() <= from)..], end)
    }

    pub(super) fn page(&self, from: u64, most: usize, isolation: Isolation) -> Page {
        let head = |it: &Entry| {
            let is_marker = matches!(it.body, Body::Marker);
            BatchHead {
                offsets: it.first..it.first + it.count(),
                records: it.count(),
                producer: Some(it.producer.into()),
                is_marker,
                outcome: it.outcome.filter(|_| is_marker || isolation == Isolation::ReadCommitted),
            }
        };
        let batches = self.read(from, isolation).0.iter().take(most).map(head).collect();
        Page { batches, stable: self.open().map_or(self.end, |(offset, _)| offset), end: self.end }
    }

    pub(super) fn last(&self, wanted: &str, from: u64, isolation: Isolation) -> LastValue {
        let (entries, reached) = self.read(from, isolation);
        let counts = |it: &&Entry| {
            isolation == Isolation::ReadUncommitted || it.outcome == Some(Outcome::Commit)
        };
        let value = entries.iter().rev().filter(counts).find_map(|it| match &it.body {
            Body::State { key, value, .. } if key == wanted => Some(value.clone()),
            _ => None,
        });
        LastValue { value, reached }
    }
}
