//! Checks what booblik holds. Every record must come from Kafka, lie in its key's partition, keep
//! its key's order, and appear again only if a fault caused that.

use std::collections::{BTreeMap, BTreeSet};
use std::num::Wrapping;

use super::{Checker, Location};
use crate::checker::Judge;
use crate::history::Records;
use crate::plan::guarantee::Guarantee::{BoundedDuplicates, NoInvention, NoLoss, Order};

pub(super) struct Arrival {
    from: Location,
    /// The record's partition and offset in booblik.
    to: Location,
    /// How many budgets existed when the record arrived. A later fault cannot excuse a repeat.
    budgets: usize,
}

/// The partition in which a key belongs, computed as booblik's protocol document describes.
fn key_partition(key: &[u8], java_hash: bool, partitions: u32) -> u32 {
    let (mut fnv, mut java) = (Wrapping(2_166_136_261_u32), Wrapping(1_i32));
    for &byte in key {
        fnv = (fnv ^ Wrapping(byte.into())) * Wrapping(16_777_619);
        java = java * Wrapping(31) + Wrapping(i8::from_be_bytes([byte]).into());
    }
    let count = partitions.cast_signed();
    if java_hash { ((java.0 % count + count) % count).cast_unsigned() } else { fnv.0 % partitions }
}

impl Checker {
    pub(super) fn on_stored(&mut self, records: &Records) {
        for (offset, payload) in records.offsets().zip(&records.payloads) {
            if self.deleted.contains(payload) {
                continue;
            }
            let found = self.by_payload.get(payload).and_then(|&(partition, offset)| {
                Some((
                    (partition, offset),
                    self.partitions.get_mut(&partition)?.records.get_mut(&offset)?,
                ))
            });
            let Some((from, record)) = found else {
                let detail = format!(
                    "booblik's p{} offset {offset} is no committed record of Kafka",
                    records.partition
                );
                return self.broken(NoInvention, detail);
            };
            record.was_written = true;
            self.arrivals.push(Arrival {
                from,
                to: (records.partition, offset),
                budgets: self.budgets.len(),
            });
            let key_partition = record
                .key
                .as_ref()
                .map(|key| key_partition(key, self.to_booblik.java_hash, self.booblik_partitions));
            if key_partition.is_some_and(|key_partition| key_partition != records.partition) {
                self.broken(
                    Order,
                    format!("p{} offset {} is not in its key's partition", from.0, from.1),
                );
            }
        }
    }

    pub(super) fn on_lost_tail(&mut self, partition: u32, end: u64) {
        self.arrivals.retain(|Arrival { to, .. }| to.0 != partition || to.1 < end);
    }

    /// Judges all arrivals. This waits until the run or the topic ends, because a power cut can
    /// take back what booblik has written.
    pub(super) fn judge_arrivals(&mut self) {
        let (mut seen, mut newest, mut late) = (BTreeSet::new(), BTreeMap::new(), None);
        let mut repeats = Vec::new();
        for &Arrival { from: (partition, offset), budgets, .. } in &self.arrivals {
            let record = &self.partitions[&partition].records[&offset];
            if !seen.insert((partition, offset)) {
                repeats.push(((partition, offset), budgets));
            } else if record.key.is_some() && !record.is_excused {
                let earlier = newest.insert((partition, &record.key), offset);
                late = late.or(earlier.filter(|&earlier| earlier > offset).map(|earlier| {
                    format!("p{partition} offset {offset} first arrived after offset {earlier}, which has its key")
                }));
            }
        }
        let lost = self.partitions.iter().find_map(|(&partition, it)| {
            let mut passed = it.records.range(..it.committed?);
            let (offset, _) = passed
                .find(|(offset, it)| !it.is_excused && !seen.contains(&(partition, **offset)))?;
            Some(format!(
                "p{partition} offset {offset} is not in booblik, and the group has passed it"
            ))
        });
        let repeated = repeats.into_iter().find(|&(place, budgets)| !self.charge(place, budgets));
        let repeated = repeated.map(|((partition, offset), _)| {
            format!("p{partition} offset {offset} was repeated, and no fault gives cause for that")
        });
        for (guarantee, detail) in [(NoLoss, lost), (Order, late), (BoundedDuplicates, repeated)] {
            if let Some(detail) = detail {
                self.broken(guarantee, detail);
            }
        }
    }
}
