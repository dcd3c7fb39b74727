//! Checks what reached Kafka. Every record must come from booblik, must arrive in order if
//! partitions are mirrored, and may arrive again only if a fault caused that.

use booblik_relay::core::position::Positions;

use super::{Checker, Judge, Sent};
use crate::history::Records;
use crate::plan::guarantee::Guarantee::{BoundedDuplicates, ExactlyOnce, NoInvention, Order};

impl Checker {
    pub(super) fn on_landed(&mut self, records: &Records) {
        for (offset, payload) in records.offsets().zip(&records.payloads) {
            let is_there = |&number: &usize| {
                (self.ledger.records[number].partition, self.ledger.records[number].offset)
                    == (records.partition, offset)
            };
            match self.ledger.find(payload).filter(is_there) {
                Some(number) => self.on_arrived(number),
                None => self.broken(
                    NoInvention,
                    format!(
                        "as p{} offset {offset}, Kafka got a payload that booblik never held there",
                        records.partition
                    ),
                ),
            }
        }
    }

    fn on_arrived(&mut self, number: usize) {
        let record = &mut self.ledger.records[number];
        record.landings += 1;
        let newest = *self
            .newest
            .entry(record.partition)
            .and_modify(|newest| *newest = number.max(*newest))
            .or_insert(number);
        if record.landings > record.allowed_landings {
            let detail = format!(
                "{} has arrived {} times, and there is cause for {}",
                record.name(),
                record.landings,
                record.allowed_landings
            );
            self.broken(
                if self.setup.exactly_once { ExactlyOnce } else { BoundedDuplicates },
                detail,
            );
        } else if self.setup.mirror
            && record.landings == 1
            && newest > number
            && !record.is_excused
            && !record.is_destroyed
            && !record.is_torn
        {
            let (late, early) = (record.name(), self.ledger.records[newest].name());
            self.broken(Order, format!("{late} first arrived after {early}"));
        }
    }

    /// An incarnation's first save shows where it starts, and therefore which records of the
    /// previous incarnation it may repeat.
    pub(super) fn on_saved(&mut self, positions: &Positions) {
        (self.stored, self.begun) = (Some(positions.clone()), Vec::new());
        self.imported.retain(|partition, imported| positions.get(partition) == Some(imported));
        if std::mem::replace(&mut self.incarnation.has_saved, true) {
            return;
        }
        let Sent { numbers, windows, replays } = std::mem::take(&mut self.sent);
        let (mut repeats, allowed) = (0, windows * u64::from(self.setup.window_records));
        for number in numbers {
            let record = &mut self.ledger.records[number];
            if positions
                .get(&record.partition)
                .is_none_or(|position| record.offset >= position.next)
            {
                record.allowed_landings += u32::from(windows > 0);
                // After a replay, an offset does not tell whether the record was saved.
                repeats += u64::from(!replays.contains_key(&record.partition));
            }
        }
        if repeats > allowed {
            self.broken(
                BoundedDuplicates,
                format!(
                    "{repeats} records were sent and not saved, and there is cause for {allowed}"
                ),
            );
        }
    }
}
