//! What each step of a plan does to the world.

use super::{RECORD_BYTES, ToKafka, checkpoint};
use crate::history::{Fact, Fault};
use crate::model::booblik::Topic;
use crate::model::disk::{self, Failing};

use crate::plan::{Action, Crash, Damage, Data, Names, PowerCut};

impl ToKafka<'_> {
    pub(super) fn take_step(&mut self, action: &Action) {
        let process = self.process.clone();
        let kafka = || process.kafka.0.borrow_mut();
        match *action {
            Action::Append { partition, count, bytes } => {
                self.stage.topic.append(self.stage.topic.pick(partition), count, bytes);
            }
            Action::Crash(ref chain) => {
                process.state.borrow_mut().crashes.push(chain.clone().into())
            }
            Action::Stop { down_ms } => {
                if self.relay_up_ms.is_none() && self.stop_down_ms.replace(down_ms).is_none() {
                    self.history.fired(Fault::CleanStop);
                    process.stop();
                }
            }
            Action::DiskError { call, full, applied, times } => {
                process.fail_disks(Some(Failing { call, full, applied, times }))
            }
            Action::SlowDisk { ms } => process.disk.slow_down(Some(ms)),
            Action::DamageCheckpoint { how, at } => self.damage_checkpoint(how, at),
            Action::Retention { partition, append, keep_bytes } => {
                self.append_then(partition, append, |topic, at| topic.retain(at, keep_bytes))
            }
            Action::Hole { partition, append, back } => {
                self.append_then(partition, append, |topic, at| topic.punch_hole(at, back))
            }
            Action::Corrupt { partition, append, back } => {
                self.append_then(partition, append, |topic, at| topic.corrupt(at, back))
            }
            Action::TrailWatermark { partition, append, ms } => {
                self.stage.topic.trail(self.stage.topic.pick(partition), ms);
                self.append_then(partition, append, |_, _| ());
            }
            Action::LoseTail { partition, count, refill } => {
                self.rewind(partition, refill, |topic, at| topic.lose_tail(at, count))
            }
            Action::Wipe { partition, refill } => self.rewind(partition, refill, Topic::wipe),
            Action::AddPartition { append } => {
                self.stage.restart_booblik(0);
                let partition = self.stage.topic.add_partition();
                self.stage.topic.append(partition, append, RECORD_BYTES);
            }
            Action::Kafka(fault) => kafka().faults.push_back(fault),
            Action::Outage { ms } => kafka().go_down(ms),
            Action::SizeLimit { bytes } => kafka().size_limit = bytes.into(),
            _ => self.stage.apply(action),
        }
    }

    fn append_then(&mut self, partition: u8, count: u8, then: impl FnOnce(&Topic, u32)) {
        let partition = self.stage.topic.pick(partition);
        self.stage.topic.append(partition, count, RECORD_BYTES);
        then(&self.stage.topic, partition);
    }

    /// Only a restart can take records back.
    fn rewind(&mut self, partition: u8, refill: u8, lose: impl FnOnce(&Topic, u32)) {
        self.stage.restart_booblik(0);
        lose(&self.stage.topic, self.stage.topic.pick(partition));
        self.append_then(partition, refill, |_, _| ());
    }

    fn damage_checkpoint(&mut self, how: Damage, at: u16) {
        let orderly = PowerCut { names: Names::Kept, data: Data::Kept };
        if self.relay_up_ms.is_none() {
            self.process.crash(None, &Crash::default());
            self.bury();
        }
        self.process.disk.cut_power(orderly);
        if self.backup.is_none() {
            self.backup =
                self.process.disk.rewrite(&checkpoint(), |bytes| disk::damage(bytes, how, at));
            if self.backup.is_some() {
                self.history.fired(Fault::DamageAtRest);
                self.history.record(Fact::Damaged(true));
            }
        }
    }
}
