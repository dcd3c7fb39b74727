//! Supervises up to three relays in one consumer group. A relay that has died or exited is started
//! again, unless the group was scaled down.

use anyhow::Result;

use super::RERUN_MS;
use super::hosts::{Hosts, is_due};
use super::process::{End, Process};
use crate::history::Fault;
use crate::models::disk::Failing;
use crate::models::group::SimGroup;
use crate::plan::{Action, Crash, MAX_RELAYS, Plan, Reload};

const HOSTS: [&str; MAX_RELAYS as usize] = ["relay-0", "relay-1", "relay-2"];

/// A relay's process, and the times at which it stops and starts.
pub(super) struct Relay {
    pub(super) process: Process,
    /// When the relay last started.
    pub(super) booted_ms: Option<u64>,
    ended_ms: u64,
    /// When the relay starts again, if it is down.
    pub(super) up_ms: Option<u64>,
    /// How long the relay will stay down, if it has been asked to stop.
    pub(super) stop_down_ms: Option<u64>,
}

impl Relay {
    pub(super) fn new(process: Process, up_ms: Option<u64>) -> Self {
        Self { process, booted_ms: None, ended_ms: 0, up_ms, stop_down_ms: None }
    }

    /// Applies a step that strikes one process, and ignores any other step.
    pub(super) fn apply(&mut self, action: &Action) {
        match *action {
            Action::Crash(ref chain) => {
                self.process.state.borrow_mut().crashes.push(chain.clone().into())
            }
            Action::DiskError { call, full, applied, times } => {
                self.process.fail_disks(Some(Failing { call, full, applied, times }))
            }
            Action::Reload(reload) => self.process.reload(reload),
            Action::Stop { down_ms } => self.stop(down_ms.into()),
            _ => {}
        }
    }

    /// Ends the faults of the process, and brings its route back if a reload has removed it.
    pub(super) fn heal(&self) {
        self.process.heal();
        if self.process.state.borrow().file.is_removed {
            self.process.reload(Reload::Changed);
        }
    }

    fn stop(&mut self, down_ms: u64) {
        if self.up_ms.is_none() && self.stop_down_ms.replace(down_ms).is_none() {
            self.process.history.fired(Fault::CleanStop);
            self.process.stop();
        }
    }
}

pub(super) struct Members<'a> {
    plan: &'a Plan,
    pub(super) group: SimGroup,
    pub(super) relays: Vec<Relay>,
    /// How many relays should run, counted from the first.
    pub(super) scale: usize,
}

impl<'a> Members<'a> {
    pub(super) fn new(
        plan: &'a Plan,
        group: SimGroup,
        mut process: impl FnMut() -> Process,
    ) -> Self {
        let relay = |number| {
            Relay::new(Process { member: Some((group.clone(), number)), ..process() }, Some(0))
        };
        Self { plan, relays: (0..MAX_RELAYS).map(relay).collect(), group, scale: 1 }
    }

    /// The process that the plan's crashes, stops and disk errors strike.
    pub(super) fn first(&self) -> &Process {
        &self.relays[0].process
    }

    pub(super) fn set_scale(&mut self, scale: usize) {
        self.scale = scale;
        self.relays[scale..].iter_mut().for_each(|relay| relay.stop(0));
    }

    pub(super) fn kill_all(&self) {
        for Relay { process, .. } in self.running() {
            if process.state.borrow().incarnation.end.is_none() {
                process.crash(None, &Crash::default());
            }
        }
    }

    /// Whether a relay has just refused to run.
    pub(super) fn has_refused(&self) -> bool {
        let now_ms = self.first().history.now_ms();
        self.relays.iter().any(|it| {
            it.ended_ms == now_ms
                && matches!(
                    it.process.state.borrow().incarnation.end,
                    Some(End::Exited { is_refusal: true })
                )
        })
    }

    pub(super) fn running(&self) -> impl Iterator<Item = &Relay> {
        self.relays.iter().filter(|relay| relay.up_ms.is_none())
    }

    pub(super) fn unready(&self) -> Vec<String> {
        let lasting = self.running().filter(|_| !self.plan.setup.until_caught_up);
        lasting.flat_map(|relay| relay.process.unready()).collect()
    }

    pub(super) fn durable_dead_letters(&self) -> Vec<(u32, u64, Vec<u8>)> {
        self.relays.iter().flat_map(|it| it.process.durable_dead_letters()).collect()
    }

    /// Applies a step that concerns the relays or their group, and ignores any other step.
    pub(super) fn apply(&mut self, action: &Action) {
        match *action {
            Action::Scale { relays } => self.set_scale(relays.clamp(1, MAX_RELAYS).into()),
            Action::Expire { relay, ms } => {
                self.group.change(|it| it.expire(relay % MAX_RELAYS, ms))
            }
            Action::Group(fault) => self.group.change(|it| it.faults.push(fault)),
            Action::Outage { ms } => self.group.change(|it| it.go_down(ms)),
            _ => self.relays[0].apply(action),
        }
    }

    pub(super) fn heal(&mut self) {
        self.relays[0].heal();
        self.group.change(|it| (it.faults.clear(), it.go_down(0)));
        // Relays that come and go by themselves would keep the group from ever settling.
        if self.plan.setup.until_caught_up {
            self.set_scale(1);
        }
    }

    /// Starts the relays that are due, advances the group and the hosts by one tick, and takes down
    /// the relays that have ended.
    pub(super) fn tick(&mut self, hosts: &mut Hosts<'a>) -> Result<()> {
        let now_ms = self.first().history.now_ms();
        hosts.restore();
        for (relay, host) in self.relays.iter_mut().zip(HOSTS).take(self.scale) {
            if is_due(&mut relay.up_ms, now_ms) {
                match relay.booted_ms.replace(now_ms) {
                    Some(_) => hosts.sim.bounce(host),
                    None => hosts.host(host, relay.process.clone(), self.plan),
                }
            }
        }
        self.group.tick();
        hosts.step()?;
        hosts.topic.tick();
        for (relay, host) in self.relays.iter_mut().zip(HOSTS).filter(|(it, _)| it.up_ms.is_none())
        {
            let down_ms = match relay.process.state.borrow().incarnation.end {
                None => continue,
                Some(End::Crashed { down_ms }) => down_ms.into(),
                Some(End::Exited { .. }) => relay.stop_down_ms.unwrap_or(RERUN_MS),
            };
            hosts.sim.crash(host);
            relay.ended_ms = relay.process.history.now_ms();
            (relay.up_ms, relay.stop_down_ms) = (Some(now_ms + down_ms), None);
        }
        Ok(())
    }
}
