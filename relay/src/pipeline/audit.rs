//! Compares what the two sides hold, by provenance or else by content.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::decide::audit::{Audit, Finding, Logs, Oldest, Scope, Traces};

/// Source records that a comparison by provenance holds at once, at 16 bytes each.
pub const SLICE_RECORDS: u64 = 1 << 21;

pub type Ranges = BTreeMap<u32, Range<u64>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Source,
    Destination,
}

#[derive(Clone, Copy, Debug)]
pub enum Seen {
    /// `origin` is the partition and offset that its provenance headers give.
    Record { hash: u64, origin: Option<(u32, u64)> },
    /// [`Finding::Bad`] or [`Finding::Unreadable`].
    Flawed(Finding),
}

#[allow(async_fn_in_trait)]
pub trait Scan {
    /// Shows each record with its partition and offset, each partition's in order.
    async fn scan(
        &self,
        side: Side,
        ranges: &Ranges,
        visit: &mut dyn FnMut(u32, u64, Seen),
    ) -> Result<(), String>;
}

fn whole(logs: &Logs) -> Ranges {
    logs.iter().map(|(&partition, log)| (partition, log.start..log.end)).collect()
}

#[derive(Clone, Copy)]
enum Slot {
    Unserved,
    Flawed(Finding),
    /// It is unreadable in the source, and the destination has a record with its offset.
    Untraceable,
    Absent(u64),
    Arrived(u64),
}

/// Takes the source a slice at a time, an equal part of each partition. The first pass over the
/// destination notes where each slice's records lie, and the later ones read only that.
pub async fn by_provenance(
    scope: &Scope,
    logs: &impl Scan,
    slice_records: u64,
) -> Result<Audit, String> {
    let total =
        scope.source.values().fold(0_u64, |sum, log| sum.saturating_add(log.end - log.start));
    let slices = total.div_ceil(slice_records).max(1);
    let step = |partition: u32| {
        let log = scope.source.get(&partition)?;
        Some((log, (log.end - log.start).div_ceil(slices).max(1)))
    };
    let (mut audit, mut oldest, mut traces) =
        (Audit::default(), Oldest::default(), Traces::default());
    let mut places = BTreeMap::from([(0, whole(&scope.destination))]);
    for slice in 0..slices {
        let part = |&partition: &u32| {
            let (log, step) = step(partition)?;
            let at = |slice: u64| log.start.saturating_add(slice * step).min(log.end);
            Some((partition, at(slice)..at(slice + 1)))
        };
        let ranges: Ranges = scope.source.keys().filter_map(part).collect();
        let mut slots = Slots::new(&ranges);
        logs.scan(Side::Source, &ranges, &mut |partition, offset, seen| {
            if let Some(slot) = slots.at(partition, offset) {
                *slot = match seen {
                    Seen::Record { hash, .. } => Slot::Absent(hash),
                    Seen::Flawed(flaw) => Slot::Flawed(flaw),
                };
            }
        })
        .await?;

        let (here, is_first) = (places.remove(&slice).unwrap_or_default(), u64::from(slice == 0));
        logs.scan(Side::Destination, &here, &mut |at, place, seen| {
            let Seen::Record { hash, origin: Some((partition, offset)) } = seen else {
                return audit.foreign += is_first;
            };
            let Some((log, step)) = step(partition).filter(|(log, _)| offset < log.end) else {
                return audit.foreign += is_first;
            };
            oldest.note(partition, offset, at);
            match slots.at(partition, offset) {
                Some(slot) => tick(&mut audit, partition, slot, hash),
                None if offset < log.start => {
                    audit.untraceable += is_first;
                    if offset >= scope.began.get(&partition).copied().unwrap_or(0) {
                        traces.note(partition, offset);
                    }
                }
                None if slice == 0 => {
                    let later = places.entry((offset - log.start) / step).or_default();
                    later.entry(at).or_insert(place..place).end = place + 1;
                }
                None => {}
            }
        })
        .await?;

        for (partition, (first, slots)) in slots.0 {
            let horizon = oldest.horizon(scope, partition);
            if slice == 0 {
                audit.gone(scope, partition, Some((&traces, horizon)));
            }
            let is_owed =
                |offset| scope.positions.get(&partition).is_some_and(|&next| offset < next);
            for (offset, slot) in (first..).zip(slots) {
                match slot {
                    // Whatever it held, no record of the destination has its offset.
                    Slot::Flawed(Finding::Unreadable)
                        if is_owed(offset) && horizon.spares(offset) =>
                    {
                        audit.absent(scope, (partition, offset), None, horizon)
                    }
                    Slot::Untraceable => {
                        audit.add(partition, Finding::Unreadable, offset..offset + 1)
                    }
                    Slot::Absent(_) => audit.absent(scope, (partition, offset), None, horizon),
                    Slot::Flawed(flaw) => {
                        audit.absent(scope, (partition, offset), Some(flaw), horizon)
                    }
                    Slot::Unserved | Slot::Arrived(_) => {}
                }
            }
        }
    }
    Ok(audit.conclude(scope))
}

/// For each partition, its first offset and what is known from there on.
struct Slots(BTreeMap<u32, (u64, Vec<Slot>)>);

impl Slots {
    fn new(ranges: &Ranges) -> Self {
        let empty = |offsets: &Range<u64>| offsets.clone().map(|_| Slot::Unserved).collect();
        Self(ranges.iter().map(|(&at, offsets)| (at, (offsets.start, empty(offsets)))).collect())
    }

    fn at(&mut self, partition: u32, offset: u64) -> Option<&mut Slot> {
        let (first, slots) = self.0.get_mut(&partition)?;
        slots.get_mut(usize::try_from(offset.checked_sub(*first)?).ok()?)
    }
}

fn tick(audit: &mut Audit, partition: u32, slot: &mut Slot, hash: u64) {
    match *slot {
        Slot::Absent(expected) if expected == hash => {
            audit.partition(partition).arrived += 1;
            *slot = Slot::Arrived(hash);
        }
        Slot::Arrived(expected) if expected == hash => audit.partition(partition).duplicates += 1,
        Slot::Flawed(Finding::Unreadable) | Slot::Untraceable => {
            audit.untraceable += 1;
            *slot = Slot::Untraceable;
        }
        _ => audit.foreign += 1,
    }
}

/// A destination record, and the source record that has claimed it.
#[derive(Clone, Copy, Default)]
struct Held {
    hash: u64,
    offset: u64,
    source: u16,
    destination: u16,
    /// In the first of equal ones: how many source records have asked for one.
    claims: u32,
}

/// Each source record claims one equal record, those that are owed before those that are not. It
/// holds 24 bytes for each destination record, and 16 for each run of absent ones.
pub async fn by_content(scope: &Scope, logs: &impl Scan) -> Result<Audit, String> {
    let (mut audit, mut held) = (Audit::default(), Vec::new());
    let offsets =
        scope.destination.values().fold(0_u64, |sum, log| sum.saturating_add(log.end - log.start));
    // Reserving spares the copies that growing would make. A compacted log needs less, so a failure is no error yet.
    held.try_reserve_exact(offsets.try_into().unwrap_or(usize::MAX)).ok();
    logs.scan(
        Side::Destination,
        &whole(&scope.destination),
        &mut |partition, _, seen| match seen {
            Seen::Record { hash, .. } => {
                held.push(Held { hash, destination: narrow(partition), ..Held::default() })
            }
            Seen::Flawed(flaw) => audit.foreign += u64::from(flaw == Finding::Bad),
        },
    )
    .await?;
    held.sort_unstable_by_key(|it| it.hash);

    let part = |part: &dyn Fn(u32, Range<u64>, u64) -> Range<u64>| -> Ranges {
        let position = |at, log: &Range<u64>| {
            scope.positions.get(&at).map_or(log.start, |&it| it.clamp(log.start, log.end))
        };
        whole(&scope.source)
            .into_iter()
            .map(|(at, log)| (at, part(at, log.clone(), position(at, &log))))
            .collect()
    };
    let mut claims = Claims { held, absent: BTreeMap::new() };
    claims.make(logs, &part(&|_, log, position| log.start..position)).await?;
    // Of equal records that are too few, it is not known whose they are.
    let (mut oldest, mut is_contested) = (Oldest::default(), false);
    for equal in claims.held.chunk_by(|a, b| a.hash == b.hash) {
        let claimed = equal.get(..equal[0].claims as usize);
        is_contested |= claimed.is_none();
        claimed
            .into_iter()
            .flatten()
            .for_each(|it| oldest.note(it.source.into(), it.offset, it.destination.into()));
    }
    if is_contested && scope.destination.values().any(|log| log.start > 0) {
        // Again, so that records that retention can have taken come last.
        claims.held.iter_mut().for_each(|it| it.claims = 0);
        claims.absent.clear();
        let edge = |at, start, position| oldest.horizon(scope, at).below.clamp(start, position);
        claims
            .make(logs, &part(&|at, log, position| edge(at, log.start, position)..position))
            .await?;
        claims
            .make(logs, &part(&|at, log, position| log.start..edge(at, log.start, position)))
            .await?;
    }
    claims.make(logs, &part(&|_, log, position| position..log.end)).await?;

    scope.source.keys().for_each(|&partition| audit.gone(scope, partition, None));
    for ((partition, flaw), mut runs) in claims.absent {
        let horizon = oldest.horizon(scope, partition);
        runs.sort_unstable_by_key(|run| run.start);
        runs.into_iter()
            .flatten()
            .for_each(|at| audit.absent(scope, (partition, at), flaw, horizon));
    }
    let is_partial =
        scope.source.values().any(|log| log.start > 0) || audit.total(Finding::Unreadable) > 0;
    for equal in claims.held.chunk_by(|a, b| a.hash == b.hash) {
        let (claimed, spare) = equal.split_at(equal.len().min(equal[0].claims as usize));
        for it in claimed {
            audit.partition(it.source.into()).arrived += 1;
        }
        *match claimed.first() {
            Some(first) => &mut audit.partition(first.source.into()).duplicates,
            None if is_partial => &mut audit.untraceable,
            None => &mut audit.foreign,
        } += spare.len() as u64;
    }
    Ok(audit.conclude(scope))
}

/// Partitions are numbered below 4,096.
fn narrow(partition: u32) -> u16 {
    partition.try_into().unwrap_or(u16::MAX)
}

struct Claims {
    /// Sorted by hash.
    held: Vec<Held>,
    absent: BTreeMap<(u32, Option<Finding>), Vec<Range<u64>>>,
}

impl Claims {
    async fn make(&mut self, logs: &impl Scan, ranges: &Ranges) -> Result<(), String> {
        logs.scan(Side::Source, ranges, &mut |partition, offset, seen| {
            let flaw = match seen {
                Seen::Flawed(flaw) => Some(flaw),
                Seen::Record { hash, .. } => match self.claim(hash) {
                    Some(held) => return (held.source, held.offset) = (narrow(partition), offset),
                    None => None,
                },
            };
            let runs = self.absent.entry((partition, flaw)).or_default();
            match runs.last_mut() {
                Some(run) if run.end == offset => run.end += 1,
                _ => runs.push(offset..offset + 1),
            }
        })
        .await
    }

    fn claim(&mut self, hash: u64) -> Option<&mut Held> {
        let index = self.held.partition_point(|it| it.hash < hash);
        let first = self.held.get_mut(index).filter(|it| it.hash == hash)?;
        let next = index + first.claims as usize;
        first.claims = first.claims.checked_add(1)?;
        self.held.get_mut(next).filter(|it| it.hash == hash)
    }
}
