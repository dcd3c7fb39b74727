//! What `verify` found, and what it means that a source record is not in the destination.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use serde::Serialize;

use crate::core::Logs;

/// The most ranges that are kept for each partition and finding. The counts stay exact beyond that.
pub const MAX_RANGES: usize = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Finding {
    Missing,
    /// The record is lost, or else was deleted by the destination's retention or compaction. Nothing
    /// shows which.
    Uncertain,
    NotYetRelayed,
    DeadLettered,
    Bad,
    PastSourceRetention,
    PastDestinationRetention,
    Unreadable,
}

#[derive(Debug, Default, PartialEq, Eq, Serialize)]
pub struct Offsets {
    pub count: u64,
    /// The first and the last offset of each range.
    pub ranges: Vec<(u64, u64)>,
}

impl Offsets {
    fn add(&mut self, offsets: Range<u64>) {
        self.count += offsets.end - offsets.start;
        let has_room = self.ranges.len() < MAX_RANGES;
        match self.ranges.last_mut() {
            Some((_, last)) if *last + 1 == offsets.start => *last = offsets.end - 1,
            _ if has_room => self.ranges.push((offsets.start, offsets.end - 1)),
            _ => {}
        }
    }
}

#[derive(Debug, Default, PartialEq, Eq, Serialize)]
pub struct PartitionAudit {
    pub arrived: u64,
    pub duplicates: u64,
    #[serde(flatten)]
    pub findings: BTreeMap<Finding, Offsets>,
}

#[derive(Debug, Default)]
pub struct Audit {
    pub partitions: BTreeMap<u32, PartitionAudit>,
    /// How many records of the destination match no record of the source.
    pub foreign: u64,
    /// How many records of the destination may come from a part of the source that is gone.
    pub untraceable: u64,
}

/// What is known before any record is read.
#[derive(Debug, Default)]
pub struct Scope {
    /// The offsets to verify. They start at the log's start, or later.
    pub source: Logs,
    pub destination: Logs,
    /// Where the relay began in each partition, as far as the operator has said.
    pub began: BTreeMap<u32, u64>,
    /// The relay's positions. Every record before them should be in the destination.
    pub positions: BTreeMap<u32, u64>,
    pub dead_letters: BTreeSet<(u32, u64)>,
    /// Source partition n went to n modulo the destination's count.
    pub is_mirrored: bool,
    pub is_compacted: bool,
    /// Partitions whose older records are left out, and so cannot show how far back the destination reaches.
    pub unanchored: BTreeSet<u32>,
}

/// The lowest offset of each source partition that was found in each destination partition.
#[derive(Debug, Default)]
pub struct OldestOffsets(BTreeMap<(u32, u32), u64>);

impl OldestOffsets {
    pub fn insert(&mut self, source: u32, offset: u64, destination: u32) {
        let oldest = self.0.entry((source, destination)).or_insert(offset);
        *oldest = offset.min(*oldest);
    }

    pub fn horizon(&self, scope: &Scope, source: u32) -> Horizon {
        let anywhere = self.0.range((source, 0)..=(source, u32::MAX)).map(|(_, &at)| at).min();
        let is_home = |at: u32| {
            !scope.is_mirrored || (source as usize) % scope.destination.len() == at as usize
        };
        let trimmed = scope.destination.iter().filter(|&(&at, log)| log.start > 0 && is_home(at));
        let is_emptied =
            scope.destination.iter().all(|(&at, log)| !is_home(at) || log.start == log.end);
        let otherwise = anywhere.unwrap_or(if is_emptied { u64::MAX } else { 0 });
        let oldest: Vec<_> = trimmed.map(|(&at, _)| self.0.get(&(source, at)).copied()).collect();
        Horizon {
            below: oldest.iter().map(|it| it.unwrap_or(otherwise)).max().unwrap_or(0),
            is_open: oldest.contains(&None) || scope.is_compacted,
        }
    }
}

/// The offsets that the destination has records of, and the source no longer has. A bit stands for each.
#[derive(Debug, Default)]
pub struct TrimmedOffsets(BTreeMap<(u32, u64), u64>);

impl TrimmedOffsets {
    pub fn insert(&mut self, partition: u32, offset: u64) {
        *self.0.entry((partition, offset / 64)).or_default() |= 1 << (offset % 64);
    }

    fn of(&self, partition: u32) -> impl Iterator<Item = u64> {
        let offsets = |(&(_, word), &bits): (&(u32, u64), &u64)| {
            (0..64).filter(move |bit| bits >> bit & 1 == 1).map(move |bit| word * 64 + bit)
        };
        self.0.range((partition, 0)..=(partition, u64::MAX)).flat_map(offsets)
    }
}

/// What the destination may have deleted of one source partition.
#[derive(Clone, Copy, Debug)]
pub struct Horizon {
    /// Records below this are older than what a trimmed partition still holds.
    pub below: u64,
    /// Whether newer records may have been deleted too. That is so after compaction, or if a trimmed
    /// partition has no record left to compare with.
    is_open: bool,
}

impl Horizon {
    /// Whether the destination would still have the record of this offset.
    pub fn spares(self, offset: u64) -> bool {
        !self.is_open && offset >= self.below
    }
}

impl Audit {
    pub fn partition(&mut self, partition: u32) -> &mut PartitionAudit {
        self.partitions.entry(partition).or_default()
    }

    pub fn add(&mut self, partition: u32, finding: Finding, offsets: Range<u64>) {
        if !offsets.is_empty() {
            self.partition(partition).findings.entry(finding).or_default().add(offsets);
        }
    }

    /// Takes a source record that is not in the destination. `flaw` is the reason, if one is known.
    pub fn absent(
        &mut self,
        scope: &Scope,
        (partition, offset): (u32, u64),
        flaw: Option<Finding>,
        horizon: Horizon,
    ) {
        let finding = match flaw {
            _ if scope.dead_letters.contains(&(partition, offset)) => Finding::DeadLettered,
            Some(Finding::Unreadable) => Finding::Unreadable,
            _ if scope.positions.get(&partition).is_none_or(|&next| offset >= next) => {
                Finding::NotYetRelayed
            }
            Some(flaw) => flaw,
            None if offset < horizon.below && scope.unanchored.contains(&partition) => {
                Finding::Uncertain
            }
            None if offset < horizon.below => Finding::PastDestinationRetention,
            None if horizon.is_open => Finding::Uncertain,
            None => Finding::Missing,
        };
        self.add(partition, finding, offset..offset + 1);
    }

    /// Accounts for the offsets that the source has deleted. With `evidence`, from provenance headers,
    /// one is missing if the relay had begun before it and the destination would still have it.
    pub fn gone(
        &mut self,
        scope: &Scope,
        partition: u32,
        evidence: Option<(&TrimmedOffsets, Horizon)>,
    ) {
        let end = scope.source.get(&partition).map_or(0, |log| log.start);
        let began = scope.began.get(&partition).copied();
        let mut next = began.unwrap_or(0);
        self.partition(partition);
        if let Some((trimmed, horizon)) = evidence.filter(|(_, horizon)| !horizon.is_open)
            && let Some(first) = began.or(trimmed.of(partition).next())
        {
            let owed = first.max(horizon.below)
                ..end.min(scope.positions.get(&partition).copied().unwrap_or(0));
            let dead_letters = scope.dead_letters.range((partition, 0)..=(partition, u64::MAX));
            let mut dead_letters = dead_letters.map(|&(_, offset)| offset).peekable();
            let mut from = owed.start;
            for found in trimmed.of(partition).filter(|at| owed.contains(at)).chain([owed.end]) {
                while from < found {
                    while dead_letters.next_if(|&at| at < from).is_some() {}
                    let stop = dead_letters.peek().map_or(found, |&at| at.min(found));
                    if from < stop {
                        self.add(partition, Finding::PastSourceRetention, next..from);
                        self.add(partition, Finding::Missing, from..stop);
                        next = stop;
                    }
                    from = stop + 1;
                }
                from = found.saturating_add(1);
            }
        }
        self.add(partition, Finding::PastSourceRetention, next..end);
    }

    pub fn total(&self, finding: Finding) -> u64 {
        self.partitions
            .values()
            .filter_map(|it| Some(it.findings.get(&finding)?.count))
            .fold(0, u64::saturating_add)
    }

    /// The destination's retention can only explain as many absent records as it has ever deleted. If more
    /// than that were blamed on it, some of them are lost. Nothing shows which, so all of them are
    /// reported as missing.
    pub fn conclude(mut self, scope: &Scope) -> Self {
        let taken =
            scope.destination.values().fold(0_u64, |sum, log| sum.saturating_add(log.start));
        let doubts = [Finding::PastDestinationRetention, Finding::Uncertain];
        if !scope.is_compacted && doubts.iter().map(|&it| self.total(it)).sum::<u64>() > taken {
            for PartitionAudit { findings, .. } in self.partitions.values_mut() {
                let mut all = Offsets::default();
                for part in
                    doubts.iter().chain(&[Finding::Missing]).filter_map(|it| findings.remove(it))
                {
                    let count = all.count + part.count;
                    part.ranges.into_iter().for_each(|(first, last)| all.add(first..last + 1));
                    all.count = count;
                }
                findings.extend((all.count > 0).then_some((Finding::Missing, all)));
            }
        }
        self
    }
}
