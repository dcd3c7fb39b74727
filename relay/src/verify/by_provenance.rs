//! Compares the two topics by the provenance headers, which name the source offset of each record.

use std::collections::BTreeMap;
use std::ops::Range;

use super::findings::{Audit, Finding, OldestOffsets, Scope, TrimmedOffsets};
use super::scan::{Ranges, Scan, Scanned, Side, all_offsets};
use crate::core::{Result, offset_count};

/// How many source records a comparison by provenance holds at once, at 16 bytes each.
pub const SLICE_RECORDS: u64 = 1 << 21;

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
pub async fn by_provenance(scope: &Scope, logs: &impl Scan, slice_records: u64) -> Result<Audit> {
    let total = offset_count(&scope.source);
    let slices = total.div_ceil(slice_records).max(1);
    let step = |partition: u32| {
        let log = scope.source.get(&partition)?;
        Some((log, (log.end - log.start).div_ceil(slices).max(1)))
    };
    let (mut audit, mut oldest, mut trimmed) =
        (Audit::default(), OldestOffsets::default(), TrimmedOffsets::default());
    let mut places = BTreeMap::from([(0, all_offsets(&scope.destination))]);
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
                    Scanned::Record { hash, .. } => Slot::Absent(hash),
                    Scanned::Flawed(flaw) => Slot::Flawed(flaw),
                };
            }
        })
        .await?;

        let (here, is_first) = (places.remove(&slice).unwrap_or_default(), u64::from(slice == 0));
        logs.scan(Side::Destination, &here, &mut |at, place, seen| {
            let Scanned::Record { hash, origin: Some((partition, offset)) } = seen else {
                return audit.foreign += is_first;
            };
            let Some((log, step)) = step(partition).filter(|(log, _)| offset < log.end) else {
                return audit.foreign += is_first;
            };
            oldest.insert(partition, offset, at);
            match slots.at(partition, offset) {
                Some(slot) => count_arrival(&mut audit, partition, slot, hash),
                None if offset < log.start => {
                    audit.untraceable += is_first;
                    if offset >= scope.began.get(&partition).copied().unwrap_or(0) {
                        trimmed.insert(partition, offset);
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
                audit.gone(scope, partition, Some((&trimmed, horizon)));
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

fn count_arrival(audit: &mut Audit, partition: u32, slot: &mut Slot, hash: u64) {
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
