//! The world of up to three relays from Kafka to booblik, in one consumer group.

use std::rc::Rc;
use std::time::Duration;

use booblik_relay::decide::batch::Position;
use booblik_relay::decide::checkpoint::Positions;

use super::stage::{Stage, is_due};
use super::{NEVER, RECORD_BYTES, RERUN_MS, World};
use crate::history::{Fact, Fault, Recorder};
use crate::model::booblik::Topic;
use crate::model::disk::Failing;
use crate::model::group::{Coordinator, SimGroup};
use crate::model::network::Network;
use crate::model::source::Source;
use crate::plan::{self, Action, MAX_RELAYS, Plan};
use crate::process::{End, Process};

const HOSTS: [&str; MAX_RELAYS as usize] = ["relay-0", "relay-1", "relay-2"];
/// Long enough for a power cut to find records that are written and not yet forced.
const FORCE_TIME: Duration = Duration::from_millis(15);
const MAX_PARTITIONS: usize = 8;

struct Relay {
    process: Process,
    is_hosted: bool,
    /// When it comes back, if it is down.
    up_ms: Option<u64>,
    /// How long it stays down after the stop it has been asked for.
    stop_down_ms: Option<u64>,
}

impl Relay {
    fn stop(&mut self, down_ms: u64) {
        if self.up_ms.is_none() && self.stop_down_ms.replace(down_ms).is_none() {
            self.process.history.fired(Fault::CleanStop);
            self.process.stop();
        }
    }
}

pub(super) struct ToBooblik<'a> {
    plan: &'a Plan,
    stage: Stage<'a>,
    history: Recorder,
    group: SimGroup,
    relays: Vec<Relay>,
    /// The first this many are to run.
    scale: usize,
}

impl<'a> ToBooblik<'a> {
    pub(super) fn new(plan: &'a Plan, to_booblik: plan::ToBooblik, history: &Recorder) -> Self {
        let (setup, mut seeds) = (&plan.setup, fastrand::Rng::with_seed(plan.seed));
        let topic = Topic::new(history.clone(), to_booblik.partitions, setup.segment_bytes);
        topic.broker.set_force_time(FORCE_TIME);
        history.record(Fact::Listed(topic.partitions().end));
        let mut source = Source::new(history.clone(), seeds.u64(..), to_booblik.keys);
        let partitions = 0..u32::from(setup.partitions);
        partitions.clone().for_each(|at| source.append(at, setup.backlog, RECORD_BYTES.into()));
        let group = SimGroup::new(history.clone(), seeds.u64(..), source);
        if let Some(next) = setup.imported.map(u64::from) {
            let positions: Positions = partitions.map(|at| (at, Position::bare(next))).collect();
            group.change(|it| it.committed.clone_from(&positions));
            history.record(Fact::Inherited(positions));
        }

        let network = Network { faults: Rc::default(), history: history.clone() };
        let relay = |number| {
            let process = Process::new(plan, network.clone(), &mut seeds, None);
            let process = Process { member: Some((group.clone(), number)), ..process };
            Relay { process, is_hosted: false, up_ms: Some(0), stop_down_ms: None }
        };
        let relays = (0..MAX_RELAYS).map(relay).collect();
        let stage = Stage::new(topic, network, seeds.u64(..));
        Self { plan, stage, history: history.clone(), group, relays, scale: 1 }
    }

    fn set_scale(&mut self, scale: usize) {
        self.scale = scale;
        self.relays[scale..].iter_mut().for_each(|relay| relay.stop(0));
    }

    fn source(&self, partition: u8, change: impl FnOnce(&mut Source, u32)) {
        self.group.change(|Coordinator { source, .. }| change(source, source.pick(partition)));
    }

    fn running(&self) -> impl Iterator<Item = &Relay> {
        self.relays.iter().filter(|relay| relay.up_ms.is_none())
    }

    fn unready(&self) -> Vec<String> {
        let lasting = self.running().filter(|_| !self.plan.setup.until_caught_up);
        lasting.flat_map(|relay| relay.process.unready()).collect()
    }

    /// Whether each partition is committed up to its end, or up to where its owner has halted.
    fn has_caught_up(&self) -> bool {
        let halt = |partition| {
            let halt =
                |relay: &Relay| relay.process.state.borrow().life.halts.get(&partition).copied();
            self.relays[..self.scale].iter().find_map(halt)
        };
        self.group.look(|it| {
            it.source.logs.iter().all(|(&partition, log)| {
                it.committed.get(&partition).is_some_and(|&Position { next, .. }| {
                    let unrelayed = log.messages.range(next..).next().map_or(NEVER, |(&at, _)| at);
                    halt(partition).map_or(next == log.offsets.end, |offset| offset <= unrelayed)
                })
            })
        })
    }
}

impl World for ToBooblik<'_> {
    fn process(&self) -> &Process {
        &self.relays[0].process
    }

    fn apply(&mut self, action: &Action) {
        let usual = RECORD_BYTES.into();
        match *action {
            Action::Append { partition, count, bytes } => {
                self.source(partition, |it, at| it.append(at, count, bytes.into()))
            }
            Action::Unserved { partition, count } => {
                self.source(partition, |it, at| it.leave_out(at, count))
            }
            Action::BadRecord { partition, oversize } => self.source(partition, |it, at| {
                it.append(at, 1, usual);
                if oversize {
                    it.append(at, 1, self.plan.setup.segment_bytes.into());
                } else {
                    it.append_valueless(at);
                }
                it.append(at, 1, usual);
            }),
            Action::Retention { partition, append, keep_bytes } => {
                self.source(partition, |it, at| {
                    it.append(at, append, usual);
                    it.retain(at, u64::from(keep_bytes) / u64::from(RECORD_BYTES));
                })
            }
            Action::AddKafkaPartition { append } => self.group.change(|it| {
                if let Some(next) =
                    it.source.logs.keys().last().filter(|_| it.source.logs.len() < MAX_PARTITIONS)
                {
                    self.history.fired(Fault::AddedKafkaPartition);
                    it.source.append(next + 1, append, usual);
                    it.is_rebalancing = true;
                }
            }),
            Action::Crash(ref chain) => {
                self.process().state.borrow_mut().crashes.push(chain.clone().into())
            }
            Action::DiskError { call, full, applied, times } => {
                self.process().fail_disks(Some(Failing { call, full, applied, times }))
            }
            Action::Stop { down_ms } => self.relays[0].stop(down_ms.into()),
            Action::Scale { relays } => self.set_scale(relays.clamp(1, MAX_RELAYS).into()),
            Action::Expire { relay, ms } => {
                self.group.change(|it| it.expire(relay % MAX_RELAYS, ms))
            }
            Action::Group(fault) => self.group.change(|it| it.faults.push(fault)),
            Action::Outage { ms } => self.group.change(|it| it.go_down(ms)),
            Action::SlowDisk { ms } => {
                self.history.fired(Fault::SlowDisk);
                self.stage.topic.broker.set_force_time(Duration::from_millis(ms.into()));
            }
            Action::CutBooblikPower { down_ms } => {
                self.stage.restart_booblik(down_ms);
                self.stage.topic.cut_power();
            }
            Action::AddPartition { .. } => {
                self.stage.restart_booblik(0);
                self.history.record(Fact::Listed(self.stage.topic.add_partition() + 1));
            }
            _ => self.stage.apply(action),
        }
    }

    fn tick(&mut self) -> Result<(), String> {
        let now_ms = self.history.now_ms();
        self.stage.restore();
        for (relay, host) in self.relays.iter_mut().zip(HOSTS).take(self.scale) {
            if is_due(&mut relay.up_ms, now_ms) {
                if std::mem::replace(&mut relay.is_hosted, true) {
                    self.stage.sim.bounce(host);
                } else {
                    self.stage.host(host, relay.process.clone(), self.plan);
                }
            }
        }
        self.group.tick();
        self.stage.step()?;
        self.stage.topic.tick();
        self.stage.topic.note_writes();
        for (relay, host) in self.relays.iter_mut().zip(HOSTS).filter(|(it, _)| it.up_ms.is_none())
        {
            let down_ms = match relay.process.state.borrow().life.end {
                None => continue,
                Some(End::Crashed { down_ms }) => down_ms.into(),
                Some(End::Exited { .. }) => relay.stop_down_ms.unwrap_or(RERUN_MS),
            };
            self.stage.sim.crash(host);
            (relay.up_ms, relay.stop_down_ms) = (Some(now_ms + down_ms), None);
        }
        Ok(())
    }

    fn finish(&mut self) -> Result<(), String> {
        self.process().state.borrow_mut().crashes.clear();
        self.group.change(|it| (it.faults.clear(), it.go_down(0)));
        self.stage.topic.broker.set_force_time(FORCE_TIME);
        self.process().fail_disks(None);
        self.stage.heal();
        // Relays that come and go by themselves would keep the group from ever settling.
        if self.plan.setup.until_caught_up {
            self.set_scale(1);
        }
        let deadline_ms = self.catch_up_deadline_ms(self.group.look(|it| it.source.records));
        self.tick_until(deadline_ms, |world| world.has_caught_up() && world.unready().is_empty())?;
        let unready = self.unready();
        self.set_scale(0);
        self.tick_until(deadline_ms, |world| world.running().next().is_none())?;
        self.history.record(Fact::Letters(
            self.relays.iter().flat_map(|it| it.process.durable_letters()).collect(),
        ));
        self.history.record(Fact::Ended { unready });
        Ok(())
    }
}
