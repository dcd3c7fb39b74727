//! Kafka's transaction coordinator and the state topic's logs, under the protocol that librdkafka speaks.
//!
//! An epoch changes only with a new producer or a timeout, and not with each transaction. So a
//! request to end one names no transaction, and ends whichever is open when it arrives.

use std::collections::{BTreeMap, BTreeSet};

use booblik_relay::decide::batch::Position;
use booblik_relay::decide::checkpoint;
use booblik_relay::pipeline::ports::Found;
use booblik_relay::pipeline::topic_store::START;
use tokio::sync::oneshot;

use crate::history::{Fact, Fault, Recorder, Records};
use crate::plan::TransactionFault;
use crate::process::route;

/// Shorter than Kafka's, so that a run in which nobody fences stays short.
const TIMEOUT_MS: u64 = 30_000;

#[derive(Clone, Copy)]
pub(super) struct Writer {
    pub(super) relay: u8,
    pub(super) id: u32,
    pub(super) epoch: u32,
}

struct Open {
    relay: u8,
    since_ms: u64,
    records: Vec<Records>,
    /// Its places in the state topic.
    slots: Vec<(usize, usize)>,
}

#[derive(Default)]
struct Id {
    epoch: u32,
    open: Option<Open>,
    /// How many transactions it has opened.
    opened: u32,
    /// How the last one ended, and whether its producer knows that.
    ended: Option<(Outcome, bool)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Outcome {
    Commit,
    Abort,
}

enum Slot {
    /// It has no outcome until its marker is written.
    Record {
        key: String,
        value: Vec<u8>,
        outcome: Option<Outcome>,
    },
    Marker,
}

struct Markers {
    id: u32,
    due_ms: u64,
    outcome: Outcome,
    slots: Vec<(usize, usize)>,
}

struct Request {
    writer: Writer,
    outcome: Outcome,
    due_ms: u64,
    fault: Option<TransactionFault>,
    /// It is held up until its id has opened more transactions than this.
    held_past: Option<u32>,
    reply: Option<oneshot::Sender<Result<(), String>>>,
}

pub struct Transactions {
    history: Recorder,
    rng: fastrand::Rng,
    pub faults: Vec<TransactionFault>,
    ids: BTreeMap<u32, Id>,
    logs: Vec<Vec<Slot>>,
    requests: Vec<Request>,
    markers: Vec<Markers>,
    /// For each partition, what was last committed, by which replica and when.
    pub(crate) placed: BTreeMap<u32, (Position, u8, u64)>,
}

impl Transactions {
    pub(super) fn new(history: Recorder, seed: u64) -> Self {
        Self {
            history,
            rng: fastrand::Rng::with_seed(seed),
            faults: Vec::new(),
            ids: BTreeMap::new(),
            logs: Vec::new(),
            requests: Vec::new(),
            markers: Vec::new(),
            placed: BTreeMap::new(),
        }
    }

    pub(super) fn is_idle(&self) -> bool {
        self.markers.is_empty()
            && self.requests.iter().all(|it| it.held_past.is_some())
            && self.ids.values().all(|id| id.open.is_none())
    }

    /// No fault comes after this.
    pub(super) fn heal(&mut self) {
        self.faults.clear();
        self.requests.retain(|request| request.held_past.is_none());
    }

    pub(super) fn take_fault(
        &mut self,
        fits: fn(&TransactionFault) -> bool,
    ) -> Option<TransactionFault> {
        self.faults.iter().position(fits).map(|index| self.faults.remove(index))
    }

    pub(super) fn tick(&mut self) {
        let now_ms = self.history.now_ms();
        let is_due = |request: &mut Request| {
            let id = &self.ids[&request.writer.id];
            let is_next = |past| id.opened > past && id.open.is_some() && self.rng.bool();
            request.due_ms <= now_ms && request.held_past.is_none_or(is_next)
        };
        for request in self.requests.extract_if(.., is_due).collect::<Vec<_>>() {
            self.arrive(request);
        }
        let is_late =
            |id: &Id| id.open.as_ref().is_some_and(|it| it.since_ms + TIMEOUT_MS <= now_ms);
        while let Some((&id, _)) = self.ids.iter().find(|(_, id)| is_late(id)) {
            self.history.fired(Fault::TransactionTimeout);
            self.bump(id);
        }
        self.write_markers(|markers| markers.due_ms <= now_ms);
    }

    /// Aborts what is open, and refuses the producer from now on.
    fn bump(&mut self, id: u32) -> u32 {
        self.end(id, Outcome::Abort, false);
        let id = self.ids.entry(id).or_default();
        (id.epoch, id.ended) = (id.epoch + 1, None);
        id.epoch
    }

    /// A new producer gets its epoch only once the last transaction's markers are written.
    pub(super) fn try_fence(&mut self, id: u32) -> Option<u32> {
        let is_busy = |this: &Self| this.markers.iter().any(|markers| markers.id == id);
        let epoch = (!is_busy(self)).then(|| self.bump(id));
        epoch.filter(|_| !is_busy(self))
    }

    fn is_current(&self, writer: Writer) -> Result<(), String> {
        if self.ids[&writer.id].epoch == writer.epoch {
            return Ok(());
        }
        self.history.fired(Fault::FencedProducer);
        Err("fenced".to_owned())
    }

    /// A partition refuses records for a transaction that has ended behind its producer's back. One
    /// that was not yet in it takes them, and thereby opens the next.
    pub(super) fn admit(&mut self, writer: Writer) -> Result<(), String> {
        self.is_current(writer)?;
        match self.ids[&writer.id].ended {
            Some((Outcome::Abort, true)) => Err("its transaction has ended".to_owned()),
            Some((_, false)) if self.rng.bool() => Err("its transaction has ended".to_owned()),
            _ => Ok(()),
        }
    }

    fn open(&mut self, writer: Writer) -> &mut Open {
        self.write_markers(|markers| markers.id == writer.id);
        let (id, since_ms) = (self.ids.entry(writer.id).or_default(), self.history.now_ms());
        (id.opened, id.ended) = (id.opened + u32::from(id.open.is_none()), None);
        id.open.get_or_insert(Open {
            relay: writer.relay,
            since_ms,
            records: Vec::new(),
            slots: Vec::new(),
        })
    }

    pub(super) fn add(&mut self, writer: Writer, records: Records) {
        self.open(writer).records.push(records);
    }

    pub(super) fn write(
        &mut self,
        writer: Writer,
        partition: u32,
        key: &str,
        value: &str,
    ) -> Result<(), String> {
        self.is_current(writer)?;
        self.open(writer);
        let log = self.logs.get_mut(partition as usize).ok_or("no such partition")?;
        log.push(Slot::Record { key: key.to_owned(), value: value.into(), outcome: None });
        let slot = (partition as usize, log.len() - 1);
        self.open(writer).slots.push(slot);
        Ok(())
    }

    pub(super) fn commit(&mut self, writer: Writer) -> oneshot::Receiver<Result<(), String>> {
        use TransactionFault::{
            DelayedAbort, DelayedCommit, FailedFence, FailedRead, RepeatedCommit, SlowCommit,
            SlowMarkers,
        };
        let fault = self.take_fault(|it| {
            !matches!(it, DelayedAbort | SlowMarkers { .. } | FailedFence | FailedRead)
        });
        let (reply, answer) = oneshot::channel();
        let mut request = self.request(writer, Outcome::Commit, fault);
        if let Some(SlowCommit { ms }) = fault {
            self.history.fired(Fault::SlowCommit);
            request.due_ms += u64::from(ms);
        }
        if matches!(fault, Some(DelayedCommit | RepeatedCommit)) {
            let held = Request {
                held_past: Some(self.ids[&writer.id].opened),
                ..self.request(writer, Outcome::Commit, fault)
            };
            self.requests.push(held);
        }
        if fault != Some(DelayedCommit) {
            self.requests.push(Request { reply: Some(reply), ..request });
        }
        answer
    }

    pub(super) fn abort(&mut self, writer: Writer) {
        let id = &self.ids[&writer.id];
        if id.open.is_some() && id.epoch == writer.epoch {
            let opened = id.opened;
            let fault = self.take_fault(|it| *it == TransactionFault::DelayedAbort);
            let request = Request {
                held_past: fault.map(|_| opened),
                ..self.request(writer, Outcome::Abort, fault)
            };
            self.requests.push(request);
        }
    }

    fn request(
        &mut self,
        writer: Writer,
        outcome: Outcome,
        fault: Option<TransactionFault>,
    ) -> Request {
        let due_ms = self.history.now_ms() + self.rng.u64(0..20);
        Request { writer, outcome, due_ms, fault, held_past: None, reply: None }
    }

    fn arrive(&mut self, Request { writer, outcome, fault, held_past, reply, .. }: Request) {
        let fired = match fault {
            Some(TransactionFault::LostCommit) => return self.history.fired(Fault::LostCommit),
            Some(TransactionFault::LostReply) => Some(Fault::LostCommitReply),
            Some(TransactionFault::DelayedCommit) => Some(Fault::DelayedCommit),
            Some(TransactionFault::DelayedAbort) => Some(Fault::DelayedAbort),
            Some(TransactionFault::Timeout) => Some(Fault::TransactionTimeout),
            _ => None,
        };
        fired.inspect(|&fault| self.history.fired(fault));
        if fired == Some(Fault::TransactionTimeout) && self.ids[&writer.id].epoch == writer.epoch {
            self.bump(writer.id);
        }
        let result = self.is_current(writer).and_then(|()| {
            let Id { open, ended, .. } = &self.ids[&writer.id];
            if let Some(open) = open
                && held_past.is_some()
                && fault == Some(TransactionFault::RepeatedCommit)
                && open.slots.is_empty()
            {
                self.history.fired(Fault::TornTransaction);
                open.records.iter().for_each(|it| self.history.record(Fact::Torn(it.clone())));
            }
            if ended.is_some_and(|(earlier, _)| earlier != outcome) {
                return Err("its transaction has ended".to_owned());
            }
            self.end(writer.id, outcome, held_past.is_none());
            Ok(())
        });
        reply.filter(|_| fired != Some(Fault::LostCommitReply)).map(|reply| reply.send(result));
    }

    /// The outcome is final from here on, though readers see it only with the markers.
    fn end(&mut self, number: u32, outcome: Outcome, is_known: bool) {
        let id = self.ids.entry(number).or_default();
        id.ended = Some((outcome, is_known));
        let Some(Open { relay, records, slots, .. }) = id.open.take() else { return };
        let (is_commit, now_ms) = (outcome == Outcome::Commit, self.history.now_ms());
        let fact = if is_commit { Fact::Landed } else { Fact::Aborted };
        records.into_iter().map(fact).for_each(|fact| self.history.record(fact));
        for &(partition, offset) in slots.iter().filter(|_| is_commit) {
            if let Slot::Record { key, value, .. } = &self.logs[partition][offset]
                && let Ok(positions) = checkpoint::decode(value, &route())
            {
                self.placed.extend(
                    positions.iter().map(|(&at, &position)| (at, (position, relay, now_ms))),
                );
                self.history.record(Fact::Placed { relay, is_start: key == START, positions });
            }
        }
        let mut due_ms = now_ms + self.rng.u64(0..30);
        if let Some(TransactionFault::SlowMarkers { ms }) =
            self.take_fault(|it| matches!(it, TransactionFault::SlowMarkers { .. }))
        {
            self.history.fired(Fault::SlowMarkers);
            due_ms += u64::from(ms);
        }
        self.markers.push(Markers { id: number, due_ms, outcome, slots });
    }

    fn write_markers(&mut self, is_due: impl Fn(&Markers) -> bool) {
        for Markers { outcome: decided, slots, .. } in self.markers.extract_if(.., |it| is_due(it))
        {
            for &(partition, offset) in &slots {
                if let Slot::Record { outcome, .. } = &mut self.logs[partition][offset] {
                    *outcome = Some(decided);
                }
            }
            for partition in slots.iter().map(|slot| slot.0).collect::<BTreeSet<_>>() {
                self.logs[partition].push(Slot::Marker);
            }
        }
    }

    pub(super) fn partitions(&self) -> u32 {
        self.logs.len().try_into().unwrap_or(u32::MAX)
    }

    pub(super) fn grow(&mut self, partitions: u32) {
        self.logs.resize_with(self.logs.len().max(partitions as usize), Vec::new);
    }

    pub(super) fn high_watermark(&self, partition: u32) -> u64 {
        self.logs.get(partition as usize).map_or(0, |log| log.len() as u64)
    }

    pub(super) fn last(&self, partition: u32, wanted: &str, from: u64) -> Found {
        let log = self.logs.get(partition as usize).into_iter().flatten();
        let mut found = Found::default();
        for slot in log.take_while(|slot| !matches!(slot, Slot::Record { outcome: None, .. })) {
            if let Slot::Record { key, value, outcome: Some(Outcome::Commit) } = slot
                && key == wanted
                && found.reached >= from
            {
                found.value = Some(value.clone());
            }
            found.reached += 1;
        }
        found
    }
}
