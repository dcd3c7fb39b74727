//! Every record between its fetch and its checkpoint.
//!
//! - A partition's position moves only over an unbroken run of settled entries.
//! - At most `max_records` records have been sent and are not yet covered by a completed save.
//!   That is what a crash can repeat.
//! - A batch's hold, its share of the memory limit, is dropped only when all of it is saved.
//!
//! Entries are keyed by a sequence number and not by offset, because a replay takes offsets back.

use std::collections::{BTreeMap, VecDeque};

use super::batch::{Batch, Position};
use super::checkpoint::Positions;
use super::throttle::Rate;

/// Records to hand to the producer together.
#[derive(Clone, Debug)]
pub struct Chunk {
    pub partition: u32,
    pub sequence: u64,
    pub batch: Batch,
}

impl Chunk {
    pub fn split_off(&mut self, count: u64) -> Option<Self> {
        let batch = self.batch.split_off(count)?;
        Some(Self { partition: self.partition, sequence: self.sequence + count, batch })
    }

    /// Divides it into runs of records of one kind. `kind` is given each record and its place.
    pub fn runs<K: PartialEq>(self, kind: impl Fn(u64, &[u8]) -> K) -> Vec<(Self, K)> {
        let mut runs: Vec<(u64, K)> = Vec::new();
        for (index, (_, record)) in (0..).zip(self.batch.records()) {
            match (runs.last_mut(), kind(index, record)) {
                (Some((count, last)), kind) if *last == kind => *count += 1,
                (_, kind) => runs.push((1, kind)),
            }
        }
        let mut rest = Some(self);
        let cut = |(count, kind)| {
            let mut run = rest.take()?;
            rest = run.split_off(count);
            Some((run, kind))
        };
        runs.into_iter().map_while(cut).collect()
    }
}

#[derive(Debug)]
enum Stage {
    Fetched(Batch),
    Sent(Batch),
    /// Acknowledged, or accounted for by a policy. `sent` records of it count against the limit.
    Settled {
        end: Position,
        sent: u64,
    },
}

#[derive(Debug)]
struct Entry<Hold> {
    stage: Stage,
    hold: Option<Hold>,
}

impl<Hold> Entry<Hold> {
    fn sent(&self) -> u64 {
        match &self.stage {
            Stage::Fetched(_) => 0,
            Stage::Sent(batch) => batch.count(),
            Stage::Settled { sent, .. } => *sent,
        }
    }
}

/// Kafka cannot order the first two batches of a producer that is new to it, or that it has
/// forgotten, as it has no sequence to hold them to. So each partition sends one record, and the
/// rest once that is acknowledged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Flow {
    First,
    AwaitingFirst,
    Open,
}

#[derive(Debug)]
struct Lane<Hold> {
    position: Position,
    entries: BTreeMap<u64, Entry<Hold>>,
    /// The sequence number of the next entry.
    tail: u64,
    /// The current producer has been given everything before this sequence number.
    cursor: u64,
    flow: Flow,
    closed: bool,
}

impl<Hold> Lane<Hold> {
    /// Makes an entry start at `sequence`, if that lies inside one. The hold goes with the later part.
    fn cut(&mut self, sequence: u64) {
        if let Some((start, entry)) = self.entries.range_mut(..sequence).next_back() {
            let stage = match &mut entry.stage {
                Stage::Fetched(batch) => batch.split_off(sequence - start).map(Stage::Fetched),
                Stage::Sent(batch) => batch.split_off(sequence - start).map(Stage::Sent),
                Stage::Settled { .. } => None,
            };
            if let Some(stage) = stage {
                let hold = entry.hold.take();
                self.entries.insert(sequence, Entry { stage, hold });
            }
        }
    }

    /// The next records to send, and how many of them are sent for the first time.
    fn take(&mut self, max_new: u64, max_bytes: u64, rate: Rate) -> Option<(u64, Batch, u64)> {
        let unsettled =
            |(_, entry): &(&u64, &Entry<Hold>)| !matches!(entry.stage, Stage::Settled { .. });
        let (&sequence, entry) = self.entries.range(self.cursor..).find(unsettled)?;
        let fitting = |batch: &Batch| batch.fitting(max_bytes).max(1);
        let (count, is_new) = match &entry.stage {
            Stage::Fetched(_) if max_new == 0 => return None,
            Stage::Fetched(batch) => (fitting(batch).min(max_new).min(rate.burst(batch)), true),
            Stage::Sent(batch) => (fitting(batch), false),
            Stage::Settled { .. } => return None,
        };
        let count = match self.flow {
            Flow::AwaitingFirst => return None,
            Flow::First => {
                self.flow = Flow::AwaitingFirst;
                1
            }
            Flow::Open => count,
        };
        self.cursor = sequence + count;
        self.cut(self.cursor);
        let entry = self.entries.get_mut(&sequence)?;
        let (Stage::Fetched(batch) | Stage::Sent(batch)) = &entry.stage else { return None };
        let batch = batch.clone();
        entry.stage = Stage::Sent(batch.clone());
        Some((sequence, batch, if is_new { count } else { 0 }))
    }

    /// Forgets everything from `sequence` on, takes no more, and returns how much of it was sent.
    fn close(&mut self, sequence: u64) -> u64 {
        self.closed = true;
        self.cut(sequence);
        self.entries.split_off(&sequence).values().map(Entry::sent).sum()
    }
}

/// The positions to save, and how much of the window that save will free.
#[derive(Debug)]
pub struct Snapshot {
    pub positions: Positions,
    entries: usize,
}

#[derive(Debug)]
pub struct Window<Hold> {
    lanes: BTreeMap<u32, Lane<Hold>>,
    /// Entries that the positions have passed, oldest first, until a save covers them.
    unsaved: VecDeque<Entry<Hold>>,
    max_records: u64,
    rate: Rate,
    sent_records: u64,
    /// The partition whose turn is next, so that a busy one cannot starve the others.
    turn: u32,
}

impl<Hold> Window<Hold> {
    pub fn new(max_records: u64) -> Self {
        Self {
            lanes: BTreeMap::new(),
            unsaved: VecDeque::new(),
            max_records,
            rate: Rate::default(),
            sent_records: 0,
            turn: 0,
        }
    }

    /// Keeps chunks as small as a rate needs them.
    pub fn paced(self, rate: Rate) -> Self {
        Self { rate, ..self }
    }

    /// Starts a partition at `position` unless it is known already, and returns where it stands.
    pub fn open(&mut self, partition: u32, position: Position) -> Position {
        let lane = Lane {
            position,
            entries: BTreeMap::new(),
            tail: 0,
            cursor: 0,
            flow: Flow::First,
            closed: false,
        };
        self.lanes.entry(partition).or_insert(lane).position
    }

    pub fn partitions(&self) -> impl ExactSizeIterator<Item = u32> {
        self.lanes.keys().copied()
    }

    pub fn is_open(&self, partition: u32) -> bool {
        self.lanes.get(&partition).is_some_and(|lane| !lane.closed)
    }

    pub fn push(&mut self, partition: u32, batch: Batch, hold: Hold) {
        self.append(partition, batch.count(), Stage::Fetched(batch), hold);
    }

    /// Moves the position to `end`, without records, once everything before is settled.
    pub fn jump(&mut self, partition: u32, end: Position, hold: Hold) {
        self.append(partition, 1, Stage::Settled { end, sent: 0 }, hold);
    }

    fn append(&mut self, partition: u32, length: u64, stage: Stage, hold: Hold) {
        if let Some(lane) = self.lanes.get_mut(&partition).filter(|lane| !lane.closed) {
            lane.entries.insert(lane.tail, Entry { stage, hold: Some(hold) });
            lane.tail += length;
            self.advance(partition);
        }
    }

    /// The next records to send, if the limit allows any. A chunk is at most a quarter of the
    /// limit, so that one can be saved while others are on their way. It has one record, or as many
    /// as fit into `max_bytes`.
    pub fn next_chunk(&mut self, max_bytes: usize) -> Option<Chunk> {
        let max_new = (self.max_records - self.sent_records).min(self.max_records.div_ceil(4));
        let rate = self.rate;
        let take = |(&partition, lane): (&u32, &mut Lane<Hold>)| {
            Some((partition, lane.take(max_new, max_bytes as u64, rate)?))
        };
        let (partition, (sequence, batch, new)) =
            match self.lanes.range_mut(self.turn..).find_map(take) {
                Some(found) => found,
                None => self.lanes.range_mut(..self.turn).find_map(take)?,
            };
        self.sent_records += new;
        self.turn = partition + 1;
        Some(Chunk { partition, sequence, batch })
    }

    /// Marks all or part of a chunk as acknowledged.
    pub fn settle(&mut self, chunk: &Chunk) {
        self.pass(chunk, |_| Flow::Open);
    }

    /// Marks it as accounted for by a policy. If it was to go first, the next record does.
    pub fn skip(&mut self, chunk: &Chunk) {
        self.pass(chunk, |flow| if flow == Flow::Open { Flow::Open } else { Flow::First });
    }

    fn pass(&mut self, chunk: &Chunk, flow: fn(Flow) -> Flow) {
        let Some(lane) = self.lanes.get_mut(&chunk.partition) else { return };
        lane.flow = flow(lane.flow);
        lane.cut(chunk.sequence);
        lane.cut(chunk.sequence + chunk.batch.count());
        if let Some(entry) = lane.entries.get_mut(&chunk.sequence) {
            entry.stage = Stage::Settled { end: chunk.batch.end(), sent: chunk.batch.count() };
            self.advance(chunk.partition);
        }
    }

    fn advance(&mut self, partition: u32) {
        let Some(lane) = self.lanes.get_mut(&partition) else { return };
        while let Some(front) = lane.entries.first_entry()
            && let Stage::Settled { end, .. } = front.get().stage
        {
            lane.position = end;
            self.unsaved.push_back(front.remove());
        }
    }

    /// Offers every unsettled record again, for a new producer.
    pub fn resend(&mut self) {
        for lane in self.lanes.values_mut() {
            (lane.cursor, lane.flow) = (0, Flow::First);
        }
    }

    /// Makes each partition with nothing on its way begin with one record again. Kafka forgets a
    /// producer that has been idle for long, and a topic that is made again never knew it.
    pub fn distrust_idle(&mut self) {
        for lane in self.lanes.values_mut() {
            if !lane.entries.values().any(|entry| matches!(entry.stage, Stage::Sent(_))) {
                lane.flow = Flow::First;
            }
        }
    }

    /// Stops a partition just before `chunk`, and frees the window for the others. Returns false
    /// if it had already stopped earlier than that.
    pub fn halt(&mut self, chunk: &Chunk) -> bool {
        let Some(lane) = self.lanes.get_mut(&chunk.partition) else { return false };
        lane.cut(chunk.sequence);
        let is_news = lane.entries.contains_key(&chunk.sequence);
        self.sent_records -= lane.close(chunk.sequence);
        is_news
    }

    /// Forgets what was never sent, which the next start fetches again without repeating anything.
    pub fn close(&mut self) {
        for lane in self.lanes.values_mut() {
            let unsent =
                lane.entries.iter().find(|(_, entry)| matches!(entry.stage, Stage::Fetched(_)));
            lane.close(unsent.map_or(lane.tail, |(&sequence, _)| sequence));
        }
    }

    /// What to save, if a position has moved since the last completed save.
    pub fn snapshot(&self) -> Option<Snapshot> {
        let positions = self.lanes.iter().map(|(&partition, lane)| (partition, lane.position));
        (!self.unsaved.is_empty())
            .then(|| Snapshot { positions: positions.collect(), entries: self.unsaved.len() })
    }

    /// Frees what the latest snapshot covered. Call it only when that save has completed.
    pub fn saved(&mut self, snapshot: &Snapshot) {
        self.sent_records -=
            self.unsaved.drain(..snapshot.entries).map(|entry| entry.sent()).sum::<u64>();
    }

    /// Every batch that is not settled, with its partition.
    pub fn unsettled(&self) -> impl Iterator<Item = (u32, &Batch)> {
        self.lanes.iter().flat_map(|(&partition, lane)| {
            lane.entries.values().filter_map(move |entry| match &entry.stage {
                Stage::Fetched(batch) | Stage::Sent(batch) => Some((partition, batch)),
                Stage::Settled { .. } => None,
            })
        })
    }

    /// The records that a crash now could repeat.
    pub fn sent_records(&self) -> u64 {
        self.sent_records
    }

    pub fn is_empty(&self) -> bool {
        self.unsaved.is_empty() && self.lanes.values().all(|lane| lane.entries.is_empty())
    }
}

#[cfg(test)]
mod tests;
