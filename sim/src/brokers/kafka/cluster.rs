//! The cluster's state: its topics, who leads what, and its clock.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use booblik_relay::core::address::Address;
use booblik_relay::core::transaction::Outcome;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::offset_commit_request::OffsetCommitRequestPartition;
use kafka_protocol::messages::{EndTxnRequest, GroupId, ProduceRequest};
use kafka_protocol::protocol::StrBytes;

use super::faults::{Faults, Tamper};
use super::group::Group;
use super::log::{Log, Stored};
use crate::history::Fault;
use crate::history::message::Message;
use crate::plan::TransactionFault;

/// A topic's index among the cluster's topics, and one of its partitions.
pub type Place = (usize, u32);

pub struct Topic {
    pub name: String,
    /// A topic without any does not exist.
    pub partitions: Vec<Log>,
    pub max_message_bytes: usize,
    /// A compacted topic refuses records without a key. Nothing is ever compacted away.
    pub is_compacted: bool,
    /// How far a timestamp may lie ahead of the cluster's clock.
    pub max_ahead_ms: u64,
    /// How often the topic was deleted and created again. Each time gives it another id.
    pub remakes: u64,
}

impl Topic {
    /// It has Kafka 4's default limits.
    pub fn new(name: &str, partitions: u32) -> Self {
        Self {
            name: name.to_owned(),
            partitions: (0..partitions).map(|_| Log::default()).collect(),
            max_message_bytes: 1_048_588,
            is_compacted: false,
            max_ahead_ms: 3_600_000,
            remakes: 0,
        }
    }
}

/// What really happened in the cluster, whatever its clients were told.
pub enum Event<'a> {
    Fault(Fault),
    Written(Place, &'a Stored),
    /// A reply leaves that gives this batch's offset.
    Acknowledged(Place, &'a Stored),
    /// These batches of a transaction have their outcome for good, although their marker may be on its way.
    Decided(Place, Vec<&'a Stored>, Outcome),
    /// The batch's transaction is not kept whole.
    Torn(Place, &'a Stored),
    /// The record is too large even for a batch of its own.
    Oversize(Place, Message),
    /// A consumer is sent these offsets, of which the first is the one it asked for.
    Fetched(Place, Range<u64>),
    /// A group has committed this offset.
    Committed(Place, i64),
}

/// Who has sent a request to which broker, and in which version.
#[derive(Clone)]
pub(super) struct Call {
    pub(super) broker: usize,
    pub(super) version: i16,
    pub(super) client: StrBytes,
}

/// What the coordinator knows about one transactional id.
#[derive(Default)]
pub(super) struct TransactionalId {
    /// The current producer's id and epoch.
    pub(super) producer: (i64, i16),
    /// Under version 2: those with which it ended its last transaction.
    pub(super) previous: Option<(i64, i16)>,
    pub(super) timeout_ms: u64,
    pub(super) open: Option<Transaction>,
    /// How many transactions this id has opened.
    pub(super) opened: u32,
    /// How the last transaction ended, and whether its producer knows that.
    pub(super) ended: Option<(Outcome, bool)>,
    /// The last transaction's markers, until they are written.
    pub(super) markers: Option<Markers>,
}

#[derive(Default)]
pub(super) struct Transaction {
    pub(super) since_ms: u64,
    pub(super) places: BTreeSet<Place>,
    /// Each batch's partition, and its place in that log.
    pub(super) batches: Vec<(Place, usize)>,
    pub(super) is_torn: bool,
}

pub(super) struct Markers {
    pub(super) producer: (i64, i16),
    pub(super) due_ms: u64,
    pub(super) outcome: Outcome,
    pub(super) places: BTreeSet<Place>,
}

pub struct Cluster {
    pub topics: Vec<Topic>,
    /// Whether it offers version 2 of the transaction protocol (KIP-890) beside version 1.
    pub has_transactions_v2: bool,
    /// The epoch with which each transactional id begins. A high one soon needs a new producer id.
    pub first_epoch: i16,
    /// Partitions forget their producers once nothing has been written for this long.
    pub forgets_after_ms: u64,
    pub faults: Faults,
    pub observer: Box<dyn Fn(Event)>,
    pub tamper: Option<Box<dyn Tamper>>,
    pub(super) addresses: Vec<Address>,
    pub(super) now_ms: u64,
    pub(super) rng: fastrand::Rng,
    /// Tells this cluster's topics from those of any other that had the same address.
    pub(super) id: u64,
    /// How often all leaders and coordinators have moved on to the next broker.
    moves: usize,
    /// Until when some batch is written, or held up by a fault.
    pub(super) busy_until_ms: u64,
    pub(super) producer_ids: i64,
    pub(super) ids: BTreeMap<String, TransactionalId>,
    pub(super) groups: BTreeMap<GroupId, Group>,
    pub(super) offsets: BTreeMap<(GroupId, Place), OffsetCommitRequestPartition>,
    /// Requests that the network delays, each until a time.
    pub(super) late_batches: Vec<(u64, Call, ProduceRequest)>,
    /// Each of these is delayed until its id has opened more transactions than the number says.
    pub(super) late_ends: Vec<(u32, TransactionFault, Call, EndTxnRequest)>,
}

impl Cluster {
    /// It has a broker for each address, and there must be at least one.
    pub fn new(addresses: Vec<Address>, topics: Vec<Topic>, seed: u64) -> Self {
        Self {
            topics,
            has_transactions_v2: true,
            first_epoch: 0,
            forgets_after_ms: 86_400_000,
            faults: Faults::default(),
            observer: Box::new(|_| ()),
            tamper: None,
            addresses,
            now_ms: 0,
            rng: fastrand::Rng::with_seed(seed),
            id: seed,
            moves: 0,
            busy_until_ms: 0,
            producer_ids: 0,
            ids: BTreeMap::new(),
            groups: BTreeMap::new(),
            offsets: BTreeMap::new(),
            late_batches: Vec::new(),
            late_ends: Vec::new(),
        }
    }

    pub fn log(&self, (topic, partition): Place) -> Option<&Log> {
        self.topics.get(topic)?.partitions.get(partition as usize)
    }

    /// The partition must exist.
    pub(super) fn log_mut(&mut self, (topic, partition): Place) -> &mut Log {
        &mut self.topics[topic].partitions[partition as usize]
    }

    pub(super) fn stored(&self, (topic, partition): Place, index: usize) -> &Stored {
        &self.topics[topic].partitions[partition as usize].batches[index]
    }

    /// Every partition of every topic.
    pub fn logs(&self) -> impl Iterator<Item = (Place, &Log)> {
        let topics = self.topics.iter().enumerate();
        topics.flat_map(|(topic, it)| {
            (0..).zip(&it.partitions).map(move |(at, log)| ((topic, at), log))
        })
    }

    pub(super) fn topic(&self, name: &str) -> Option<usize> {
        self.topics.iter().position(|it| it.name == name && !it.partitions.is_empty())
    }

    pub(super) fn place(&self, name: &str, partition: i32) -> Result<Place, ResponseError> {
        let place = self.topic(name).zip(partition.try_into().ok());
        place.filter(|&it| self.log(it).is_some()).ok_or(ResponseError::UnknownTopicOrPartition)
    }

    /// Finds a partition that the called broker leads.
    pub(super) fn led(
        &self,
        call: &Call,
        name: &str,
        partition: i32,
    ) -> Result<Place, ResponseError> {
        let place = self.place(name, partition)?;
        (self.leader(place) == call.broker)
            .then_some(place)
            .ok_or(ResponseError::NotLeaderOrFollower)
    }

    pub(super) fn leader(&self, (topic, partition): Place) -> usize {
        (topic + partition as usize + self.moves) % self.addresses.len()
    }

    /// The broker that coordinates a transactional id or a group.
    pub(super) fn coordinator(&self, id: &str) -> usize {
        self.leader((0, id.bytes().last().unwrap_or(0).into()))
    }

    pub(super) fn coordinates(&self, call: &Call, id: &str) -> Result<(), ResponseError> {
        (self.coordinator(id) == call.broker).then_some(()).ok_or(ResponseError::NotCoordinator)
    }

    pub fn move_leaders(&mut self) {
        self.moves += 1;
    }

    pub(super) fn fired(&self, fault: Fault) {
        (self.observer)(Event::Fault(fault));
    }

    /// Every broker stands still for this long, with its connections open.
    pub fn go_down(&mut self, ms: u16) {
        (self.faults.down_until_ms, self.faults.has_blocked) = (self.now_ms + u64::from(ms), false);
    }

    /// Whether an outage holds up a request now. The first such request reports the fault.
    pub fn blocks(&mut self) -> bool {
        let is_down = self.now_ms < self.faults.down_until_ms;
        if is_down && !std::mem::replace(&mut self.faults.has_blocked, true) {
            self.fired(Fault::Outage);
        }
        is_down
    }

    pub(super) fn stay_busy(&mut self, ms: u64) {
        self.busy_until_ms = self.busy_until_ms.max(self.now_ms + ms);
    }

    /// Whether nothing is left that would change a log by itself.
    pub fn is_idle(&self) -> bool {
        self.late_batches.is_empty()
            && self.ids.values().all(|it| it.open.is_none() && it.markers.is_none())
    }

    /// Disarms every fault. A producer that was fenced or silenced stays so.
    pub fn heal(&mut self) {
        let Faults { fenced, silenced, .. } = std::mem::take(&mut self.faults);
        self.faults = Faults { fenced, silenced, ..Faults::default() };
        self.late_ends.clear();
    }

    /// Sets the clock, and does what is due by then.
    pub fn tick(&mut self, now_ms: u64) {
        let was_ms = std::mem::replace(&mut self.now_ms, now_ms);
        if now_ms < self.faults.down_until_ms {
            return self.stay_busy(0);
        }
        if (was_ms..now_ms).contains(&(self.busy_until_ms + self.forgets_after_ms)) {
            self.topics
                .iter_mut()
                .flat_map(|it| &mut it.partitions)
                .for_each(Log::forget_producers);
        }
        self.deliver_late_batches();
        self.tick_transactions();
        self.groups.values_mut().for_each(|group| group.tick(now_ms));
    }
}
