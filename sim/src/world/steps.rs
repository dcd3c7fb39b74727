//! What each step of a plan does to the world.

use super::{RECORD_BYTES, RELAY, World, checkpoint};
use crate::history::{Fact, Fault};
use crate::model::booblik::{TOPIC, Topic};
use crate::model::disk::{self, Failing};
use crate::model::network::BOOBLIK;
use crate::plan::{Action, Crash, Damage, Data, Names, PowerCut};

impl World<'_> {
    pub(super) fn apply(&mut self, action: &Action) {
        let (process, now_ms) = (self.process.clone(), self.history.now_ms());
        let network = || process.network.faults.borrow_mut();
        let kafka = || process.kafka.0.borrow_mut();
        match *action {
            Action::Wait => {}
            Action::Append { partition, count, bytes } => {
                self.topic.append(self.topic.pick(partition), count, bytes);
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
                process.disk.fail(Some(Failing { call, full, applied, times }))
            }
            Action::SlowDisk { ms } => process.disk.slow_down(Some(ms)),
            Action::DamageCheckpoint { how, at } => self.damage_checkpoint(how, at),
            Action::Delay { ms } => {
                self.sim.hold(RELAY, BOOBLIK);
                self.release_ms = Some(now_ms + u64::from(ms));
            }
            Action::SplitFrames { bytes } => network().split_bytes = Some(bytes),
            Action::Reset { after_bytes } => {
                network().cut = Some((Fault::Reset, after_bytes.into()))
            }
            Action::Silence { after_bytes } => {
                network().cut = Some((Fault::Silence, after_bytes.into()))
            }
            Action::RefuseConnects { times } => network().refusals = times,
            Action::RestartBooblik { down_ms } => self.restart_booblik(down_ms),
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
                self.topic.trail(self.topic.pick(partition), ms);
                self.append_then(partition, append, |_, _| ());
            }
            Action::LoseTail { partition, count, refill } => {
                self.rewind(partition, refill, |topic, at| topic.lose_tail(at, count))
            }
            Action::Wipe { partition, refill } => self.rewind(partition, refill, Topic::wipe),
            Action::Quirk { partition, quirk } => {
                self.topic.broker.set_quirk(TOPIC, self.topic.pick(partition), Some(quirk))
            }
            Action::AddPartition { append } => {
                self.restart_booblik(0);
                let partition = self.topic.add_partition();
                self.topic.append(partition, append, RECORD_BYTES);
            }
            Action::Kafka(fault) => kafka().faults.push_back(fault),
            Action::Outage { ms } => kafka().go_down(ms),
            Action::SizeLimit { bytes } => kafka().size_limit = bytes.into(),
        }
    }

    fn append_then(&mut self, partition: u8, count: u8, then: impl FnOnce(&Topic, u32)) {
        let partition = self.topic.pick(partition);
        self.topic.append(partition, count, RECORD_BYTES);
        then(&self.topic, partition);
    }

    /// Only a restart can take records back.
    fn rewind(&mut self, partition: u8, refill: u8, lose: impl FnOnce(&Topic, u32)) {
        self.restart_booblik(0);
        lose(&self.topic, self.topic.pick(partition));
        self.append_then(partition, refill, |_, _| ());
    }

    fn restart_booblik(&mut self, down_ms: u16) {
        self.history.fired(Fault::BooblikRestart);
        self.sim.crash(BOOBLIK);
        self.booblik_up_ms = Some(self.history.now_ms() + u64::from(down_ms));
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
