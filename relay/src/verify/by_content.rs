//! Compares the two topics by the content of their records. This needs no headers.

use std::collections::BTreeMap;
use std::ops::Range;

use super::findings::{Audit, Finding, OldestOffsets, Scope};
use super::scan::{Ranges, Scan, Scanned, Side, all_offsets};
use crate::core::{Result, offset_count};

/// A destination record, and the source record that has claimed it.
#[derive(Clone, Copy, Default)]
struct Arrival {
    hash: u64,
    offset: u64,
    source: u16,
    destination: u16,
    /// How many source records have claimed a record with this hash. Only the first of equal records
    /// keeps the count.
    claims: u32,
}

/// Matches each source record with one equal record of the destination. Records before the position
/// choose first, since they must have arrived. The comparison holds 24 bytes for each destination
/// record, and 16 for each run of absent ones.
pub async fn by_content(scope: &Scope, logs: &impl Scan) -> Result<Audit> {
    let (mut audit, mut arrivals) = (Audit::default(), Vec::new());
    let offsets = offset_count(&scope.destination);
    // Reserving spares the copies that growing would make. A compacted log needs less, so a failure is
    // no error yet.
    arrivals.try_reserve_exact(offsets.try_into().unwrap_or(usize::MAX)).ok();
    logs.scan(Side::Destination, &all_offsets(&scope.destination), &mut |partition, _, seen| {
        match seen {
            Scanned::Record { hash, .. } => arrivals.push(Arrival {
                hash,
                destination: narrow(partition),
                ..Arrival::default()
            }),
            Scanned::Flawed(flaw) => audit.foreign += u64::from(flaw == Finding::Bad),
        }
    })
    .await?;
    arrivals.sort_unstable_by_key(|it| it.hash);

    let part = |part: &dyn Fn(u32, Range<u64>, u64) -> Range<u64>| -> Ranges {
        let position = |at, log: &Range<u64>| {
            scope.positions.get(&at).map_or(log.start, |&it| it.clamp(log.start, log.end))
        };
        all_offsets(&scope.source)
            .into_iter()
            .map(|(at, log)| (at, part(at, log.clone(), position(at, &log))))
            .collect()
    };
    let mut claims = Claims { arrivals, absent: BTreeMap::new() };
    claims.make(logs, &part(&|_, log, position| log.start..position)).await?;
    // If fewer equal records arrived than were sent, nothing shows which source records they came from.
    let (mut oldest, mut is_contested) = (OldestOffsets::default(), false);
    for equal in claims.arrivals.chunk_by(|a, b| a.hash == b.hash) {
        let claimed = equal.get(..equal[0].claims as usize);
        is_contested |= claimed.is_none();
        claimed
            .into_iter()
            .flatten()
            .for_each(|it| oldest.insert(it.source.into(), it.offset, it.destination.into()));
    }
    if is_contested && scope.destination.values().any(|log| log.start > 0) {
        // Match again, so that the source records that retention can have deleted choose last.
        claims.arrivals.iter_mut().for_each(|it| it.claims = 0);
        claims.absent.clear();
        let boundary = |at, start, position| oldest.horizon(scope, at).below.clamp(start, position);
        claims
            .make(logs, &part(&|at, log, position| boundary(at, log.start, position)..position))
            .await?;
        claims
            .make(logs, &part(&|at, log, position| log.start..boundary(at, log.start, position)))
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
    for equal in claims.arrivals.chunk_by(|a, b| a.hash == b.hash) {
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
    arrivals: Vec<Arrival>,
    absent: BTreeMap<(u32, Option<Finding>), Vec<Range<u64>>>,
}

impl Claims {
    async fn make(&mut self, logs: &impl Scan, ranges: &Ranges) -> Result<()> {
        logs.scan(Side::Source, ranges, &mut |partition, offset, seen| {
            let flaw = match seen {
                Scanned::Flawed(flaw) => Some(flaw),
                Scanned::Record { hash, .. } => match self.claim(hash) {
                    Some(arrivals) => {
                        return (arrivals.source, arrivals.offset) = (narrow(partition), offset);
                    }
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

    fn claim(&mut self, hash: u64) -> Option<&mut Arrival> {
        let index = self.arrivals.partition_point(|it| it.hash < hash);
        let first = self.arrivals.get_mut(index).filter(|it| it.hash == hash)?;
        let next = index + first.claims as usize;
        first.claims = first.claims.checked_add(1)?;
        self.arrivals.get_mut(next).filter(|it| it.hash == hash)
    }
}
