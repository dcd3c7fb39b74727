//! The world of one relay from booblik to Kafka, with its disk.

use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::Result;
use booblik_relay::core::position::Position;

use super::forward::{QUIET_MS, source};
use super::process::{End, Process};
use super::stage::{Stage, is_due};
use super::{NEVER, RERUN_MS, World};
use crate::history::{Fact, Fault, Recorder};
use crate::models::booblik::topics;
use crate::models::disk::{self, Failing};
use crate::models::network::Network;
use crate::plan::{Action, Crash, Damage, Data, Names, Plan, PowerCut};

const RELAY: &str = "relay";

pub(super) struct ToKafka<'a> {
    plan: &'a Plan,
    stage: Stage<'a>,
    history: Recorder,
    process: Process,
    /// When the relay comes back, if it is down.
    relay_up_ms: Option<u64>,
    booted_ms: u64,
    /// How long the relay stays down after the stop it has been asked for.
    stop_down_ms: Option<u16>,
    /// The checkpoint as it was before it was damaged.
    backup: Option<Vec<u8>>,
}

impl<'a> ToKafka<'a> {
    pub(super) fn new(plan: &'a Plan, history: &Recorder) -> Self {
        let mut seeds = fastrand::Rng::with_seed(plan.seed);
        let (topic, offset_files) = source(&plan.setup, history);
        let network = Network { faults: Rc::default(), history: history.clone() };
        let process = Process::new(plan, network.clone(), &mut seeds, offset_files);
        let mut stage = Stage::new(topic, network, seeds.u64(..));
        stage.host(RELAY, process.clone(), plan);
        Self {
            plan,
            stage,
            history: history.clone(),
            process,
            relay_up_ms: None,
            booted_ms: 0,
            stop_down_ms: None,
            backup: None,
        }
    }

    fn heal(&mut self) {
        let Process { state, disk, kafka, .. } = &self.process;
        state.borrow_mut().crashes.clear();
        self.process.fail_disks(None);
        disk.slow_down(None);
        kafka.0.borrow_mut().heal();
        self.stage.heal();
    }

    fn is_steady(&self) -> bool {
        let state = self.process.state.borrow();
        // Before a replay, the position may pass a halted offset in the earlier log.
        let may_move = self.plan.setup.replay_rewinds
            && !state.incarnation.halts.is_empty()
            && self.history.now_ms() < state.saved_ms + QUIET_MS;
        self.relay_up_ms.is_none()
            && self.stop_down_ms.is_none()
            && state.incarnation.has_started
            && !may_move
    }

    /// Whether each partition's last save stands at its halt, or else at an end.
    fn has_reached(&self, is_end: impl Fn(u32, Position) -> bool) -> bool {
        let state = self.process.state.borrow();
        self.stage.topic.partitions().all(|partition| {
            let saved = state.saved.get(&partition).copied().unwrap_or(Position::bare(0));
            state
                .incarnation
                .halts
                .get(&partition)
                .map_or_else(|| is_end(partition, saved), |&offset| saved.next == offset)
        })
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

    /// Takes down a relay whose life has ended, and schedules the next.
    fn bury(&mut self) {
        let down_ms = match self.process.state.borrow().incarnation.end {
            _ if self.relay_up_ms.is_some() => return,
            None => return,
            Some(End::Crashed { down_ms }) => down_ms.into(),
            Some(End::Exited { is_refusal: false }) => {
                self.stop_down_ms.map_or(RERUN_MS, u64::from)
            }
            // Without a backup nothing will change, so it stays down.
            Some(End::Exited { is_refusal: true }) => self.backup.take().map_or(NEVER, |backup| {
                self.process.disk.rewrite(&checkpoint(), |bytes| *bytes = backup);
                self.history.record(Fact::Damaged(false));
                RERUN_MS
            }),
        };
        self.stage.sim.crash(RELAY);
        (self.relay_up_ms, self.stop_down_ms) =
            (Some(self.history.now_ms().saturating_add(down_ms)), None);
    }
}

impl World for ToKafka<'_> {
    fn process(&self) -> &Process {
        &self.process
    }

    fn apply(&mut self, action: &Action) {
        let process = self.process.clone();
        match *action {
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
            _ => self.stage.apply_towards(&process.kafka, action),
        }
    }

    fn tick(&mut self) -> Result<()> {
        self.stage.restore();
        if is_due(&mut self.relay_up_ms, self.history.now_ms()) {
            self.booted_ms = self.history.now_ms();
            self.stage.sim.bounce(RELAY);
        }
        self.stage.topic.tick();
        self.process.kafka.0.borrow_mut().tick();
        self.stage.step()?;
        self.bury();
        Ok(())
    }

    /// The relay must reach the logs' ends with no new record to wake it. Then it must relay one
    /// more, which shows that the ends it stands at are those of the current logs.
    fn finish(&mut self) -> Result<()> {
        self.heal();
        let deadline_ms = self.catch_up_deadline_ms(&self.plan.setup, self.stage.topic.records);
        let mut is_done = self.tick_until(deadline_ms, |world| {
            world.has_reached(|partition, saved| saved.next == world.stage.topic.end(partition))
        })?;
        let (until_caught_up, appended_ms) =
            (self.plan.setup.until_caught_up, self.history.now_ms());
        if is_done {
            let ends = self.stage.topic.append_last();
            is_done = self.tick_until(deadline_ms, |world| {
                let is_at_rest = if until_caught_up {
                    world.booted_ms > appended_ms && world.relay_up_ms.is_some()
                } else {
                    world.is_steady() && world.process.unready().is_empty()
                };
                is_at_rest
                    && world.has_reached(|partition, saved| ends.get(&partition) == Some(&saved))
            })?;
        }
        let unready = if until_caught_up { Vec::new() } else { self.process.unready() };
        if is_done && !until_caught_up {
            self.process.stop();
            self.tick_until(deadline_ms, |world| world.relay_up_ms.is_some())?;
        }
        self.relay_up_ms = self.relay_up_ms.and(Some(NEVER));
        self.tick_until(self.history.now_ms() + 20_000, |world| {
            world.process.kafka.0.borrow().is_idle()
        })?;
        self.history.record(Fact::Letters(self.process.durable_letters()));
        self.history.record(Fact::Ended { unready });
        Ok(())
    }
}

fn checkpoint() -> PathBuf {
    Path::new(disk::DIR).join(topics().file_name("checkpoint"))
}
