//! Models Kafka's transaction coordinator and the logs that it sends markers to, under the protocol
//! that librdkafka speaks.
//!
//! An epoch changes only with a new producer or a timeout, and not with each transaction. A commit
//! or an abort therefore names no transaction, and ends whichever one is open when the request
//! arrives.

use std::collections::{BTreeMap, BTreeSet};

use booblik_relay::core::error::{Error, Result};
use booblik_relay::core::position::{Position, Positions};
use booblik_relay::core::transaction::Outcome;
use booblik_relay::format::checkpoint;
use booblik_relay::format::state_record::StateRecord;
use booblik_relay::modes::exactly_once::state_store::{POSITION, START};
use tokio::sync::oneshot;

use super::booblik::topics;
use super::marked_log::{Body, MarkedLog};
use super::take_fault;
use crate::history::{Fact, Fault, Recorder, Records};
use crate::plan::{MarkerFault, TransactionFault};

/// The transaction timeout. It is shorter than Kafka's, so that a run in which nobody fences stays
/// short.
const TIMEOUT_MS: u64 = 30_000;

/// A transactional producer: its relay, its transactional id and its epoch.
#[derive(Clone, Copy)]
pub(super) struct Writer {
    pub(super) relay: u8,
    pub(super) id: u32,
    pub(super) epoch: u32,
}

/// A partition of the destination topic or of the state topic.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Place {
    Destination(u32),
    State(u32),
}

/// A transaction that is still open.
#[derive(Default)]
struct Open {
    since_ms: u64,
    records: Vec<Records>,
    places: BTreeSet<Place>,
    is_torn: bool,
}

/// What the coordinator knows about one transactional id.
#[derive(Default)]
struct Id {
    epoch: u32,
    open: Option<Open>,
    /// How many transactions this id has opened.
    opened: u32,
    /// How the last transaction ended, and whether its producer knows that.
    ended: Option<(Outcome, bool)>,
}

struct Markers {
    id: u32,
    due_ms: u64,
    outcome: Outcome,
    places: BTreeSet<Place>,
}

struct Request {
    writer: Writer,
    outcome: Outcome,
    due_ms: u64,
    fault: Option<TransactionFault>,
    /// The request is delayed until its id has opened more transactions than this.
    held_past: Option<u32>,
    reply: Option<oneshot::Sender<Result<()>>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum StateDamage {
    /// This partition's last position reads as garbage.
    Garbled(u32),
    Emptied,
}

pub struct Transactions {
    history: Recorder,
    rng: fastrand::Rng,
    pub faults: Vec<TransactionFault>,
    ids: BTreeMap<u32, Id>,
    pub marker_faults: Vec<MarkerFault>,
    pub(super) logs: BTreeMap<Place, MarkedLog>,
    pub(super) state_partitions: u32,
    pub(crate) damage: Option<StateDamage>,
    requests: Vec<Request>,
    markers: Vec<Markers>,
    /// For each partition: its proven position, the replica that stored the position, and when.
    pub(crate) positions: BTreeMap<u32, (Position, u8, u64)>,
}

impl Transactions {
    pub(super) fn new(history: Recorder, seed: u64) -> Self {
        Self {
            history,
            rng: fastrand::Rng::with_seed(seed),
            faults: Vec::new(),
            ids: BTreeMap::new(),
            marker_faults: Vec::new(),
            logs: BTreeMap::new(),
            state_partitions: 0,
            damage: None,
            requests: Vec::new(),
            markers: Vec::new(),
            positions: BTreeMap::new(),
        }
    }

    pub(super) fn log(&mut self, place: Place) -> &mut MarkedLog {
        self.logs.entry(place).or_default()
    }

    pub(super) fn is_idle(&self) -> bool {
        self.markers.is_empty()
            && self.requests.iter().all(|it| it.held_past.is_some())
            && self.ids.values().all(|id| id.open.is_none())
    }

    /// Disarms every fault, and drops the delayed requests.
    pub(super) fn heal(&mut self) {
        self.faults.clear();
        self.marker_faults.clear();
        self.requests.retain(|request| request.held_past.is_none());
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

    /// Aborts the open transaction and raises the epoch, which fences the current producer.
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

    fn is_current(&self, writer: Writer) -> Result<()> {
        if self.ids[&writer.id].epoch == writer.epoch {
            return Ok(());
        }
        self.history.fired(Fault::FencedProducer);
        Err(Error::retry("fenced"))
    }

    /// Decides whether a producer may write. If its transaction has ended without its knowledge, a
    /// partition that was in the transaction refuses the records. Any other partition takes them,
    /// and thereby opens the next transaction. The model picks between those two at random.
    pub(super) fn admit(&mut self, writer: Writer) -> Result<()> {
        self.is_current(writer)?;
        match self.ids[&writer.id].ended {
            Some((Outcome::Abort, true)) => Err(Error::retry("its transaction has ended")),
            Some((_, false)) if self.rng.bool() => Err(Error::retry("its transaction has ended")),
            _ => Ok(()),
        }
    }

    fn open(&mut self, writer: Writer) -> &mut Open {
        self.write_markers(|markers| markers.id == writer.id);
        let (id, since_ms) = (self.ids.entry(writer.id).or_default(), self.history.now_ms());
        // The producer mistakes this transaction for the rest of one that was committed early.
        let is_torn = id.ended == Some((Outcome::Commit, false));
        (id.opened, id.ended) = (id.opened + u32::from(id.open.is_none()), None);
        id.open.get_or_insert(Open { since_ms, is_torn, ..Open::default() })
    }

    /// Adds records to the producer's transaction, and returns their first offset in the
    /// destination partition.
    pub(super) fn add(&mut self, writer: Writer, partition: u32, records: Records) -> u64 {
        let (place, open) = (Place::Destination(partition), self.open(writer));
        open.records.push(records.clone());
        open.places.insert(place);
        let first = self.log(place).append(writer.id, Body::Records(records));
        if let Some(fault) = take_fault(&mut self.marker_faults, |&it| {
            matches!(it, MarkerFault::DelayedCommit | MarkerFault::DelayedAbort)
        }) {
            self.history.fired(Fault::DelayedMarker);
            self.open(writer).is_torn = true;
            self.mark_at_once(
                place,
                writer.id,
                if fault == MarkerFault::DelayedCommit { Outcome::Commit } else { Outcome::Abort },
            );
        }
        first
    }

    fn mark_at_once(&mut self, place: Place, id: u32, outcome: Outcome) {
        self.decide(place, id, outcome);
        self.log(place).mark(id, outcome);
    }

    /// Aborts each transaction that the coordinator has forgotten, as an operator does when the
    /// relay asks for that.
    pub(crate) fn abort_hanging(&mut self) {
        let is_known = |place: &Place, id: u32| {
            let open = self.ids[&id].open.iter().map(|it| &it.places);
            open.chain(self.markers.iter().filter(|it| it.id == id).map(|it| &it.places))
                .any(|it| it.contains(place))
        };
        let open = self.logs.iter().filter_map(|(&place, log)| Some((place, log.open()?.1)));
        for (place, id) in open.filter(|(place, id)| !is_known(place, *id)).collect::<Vec<_>>() {
            self.history.fired(Fault::HangingTransaction);
            self.mark_at_once(place, id, Outcome::Abort);
        }
    }

    /// Records what a marker will make of the records that it ends.
    fn decide(&mut self, place: Place, id: u32, outcome: Outcome) {
        let mut stored = BTreeMap::new();
        for body in self.logs.entry(place).or_default().decide(id) {
            match body {
                Body::Records(records) if outcome == Outcome::Commit => {
                    self.history.record(Fact::Landed(records.clone()))
                }
                Body::Records(records) => self.history.record(Fact::Aborted(records.clone())),
                // Only format 1 takes effect at the commit. A record in format 2 took effect when
                // it was written.
                Body::State { relay, key, value } if outcome == Outcome::Commit => {
                    stored.insert(
                        key != START,
                        checkpoint::decode(value, &topics()).ok().map(|it| (*relay, it)),
                    );
                }
                _ => {}
            }
        }
        for (is_position, found) in stored {
            if let Some((relay, positions)) = found {
                self.store_positions(relay, !is_position, positions);
            }
        }
    }

    fn store_positions(&mut self, relay: u8, is_start: bool, positions: Positions) {
        let now_ms = self.history.now_ms();
        self.positions
            .extend(positions.iter().map(|(&at, &position)| (at, (position, relay, now_ms))));
        self.history.record(Fact::StateStored { relay, is_start, positions });
    }

    pub(super) fn write(
        &mut self,
        writer: Writer,
        partition: u32,
        key: &str,
        value: &str,
    ) -> Result<()> {
        self.is_current(writer)?;
        (partition < self.state_partitions)
            .then_some(())
            .ok_or(Error::retry("no such partition"))?;
        let (place, relay) = (Place::State(partition), writer.relay);
        self.open(writer).places.insert(place);
        self.log(place)
            .append(writer.id, Body::State { relay, key: key.to_owned(), value: value.into() });
        if let Ok(StateRecord { proven, trusts_commit: false, .. }) =
            StateRecord::decode(value.as_bytes(), &topics(), partition)
            && key == POSITION
        {
            self.store_positions(relay, false, [(partition, proven)].into());
        }
        Ok(())
    }

    pub(super) fn commit(&mut self, writer: Writer) -> oneshot::Receiver<Result<()>> {
        use TransactionFault::{
            DelayedAbort, DelayedCommit, FailedFence, FailedRead, RepeatedCommit, SlowCommit,
            SlowMarkers,
        };
        let fault = take_fault(&mut self.faults, |it| {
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
            let fault = take_fault(&mut self.faults, |it| *it == TransactionFault::DelayedAbort);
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
                && !open.places.iter().any(|it| matches!(it, Place::State(_)))
            {
                self.history.fired(Fault::TornTransaction);
                open.records.iter().for_each(|it| self.history.record(Fact::Torn(it.clone())));
            }
            if ended.is_some_and(|(earlier, _)| earlier != outcome) {
                return Err(Error::retry("its transaction has ended"));
            }
            self.end(writer.id, outcome, held_past.is_none());
            Ok(())
        });
        reply.filter(|_| fired != Some(Fault::LostCommitReply)).map(|reply| reply.send(result));
    }

    /// Ends the open transaction. Its outcome is final from here on, although readers see it only
    /// when the markers arrive.
    fn end(&mut self, number: u32, outcome: Outcome, is_known: bool) {
        let id = self.ids.entry(number).or_default();
        id.ended = Some((outcome, is_known));
        let Some(Open { records, mut places, mut is_torn, .. }) = id.open.take() else { return };
        let spoils = |fault, place: &Place| match place {
            Place::Destination(_) => fault == MarkerFault::Dropped,
            Place::State(_) => fault == MarkerFault::DroppedInState,
        };
        if let Some(fault) =
            take_fault(&mut self.marker_faults, |&fault| places.iter().any(|it| spoils(fault, it)))
        {
            self.history.fired(Fault::DroppedMarker);
            let candidates: Vec<_> =
                places.iter().copied().filter(|it| spoils(fault, it)).collect();
            places.remove(&candidates[self.rng.usize(..candidates.len())]);
            is_torn |= fault == MarkerFault::Dropped;
        }
        records.into_iter().filter(|_| is_torn).for_each(|it| self.history.record(Fact::Torn(it)));
        for &place in &places {
            self.decide(place, number, outcome);
        }
        let mut due_ms = self.history.now_ms() + self.rng.u64(0..30);
        if let Some(TransactionFault::SlowMarkers { ms }) =
            take_fault(&mut self.faults, |it| matches!(it, TransactionFault::SlowMarkers { .. }))
        {
            self.history.fired(Fault::SlowMarkers);
            due_ms += u64::from(ms);
        }
        self.markers.push(Markers { id: number, due_ms, outcome, places });
    }

    fn write_markers(&mut self, is_due: impl Fn(&Markers) -> bool) {
        for Markers { id, outcome, places, .. } in self.markers.extract_if(.., |it| is_due(it)) {
            for place in places {
                self.logs.entry(place).or_default().mark(id, outcome);
            }
        }
    }
}
