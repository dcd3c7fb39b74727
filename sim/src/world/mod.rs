//! Plays a plan: two turmoil hosts and the models, moved one tick at a time.
//!
//! After the last step every fault is healed. The relay then has a bounded time to catch up or
//! halt, and is stopped. A relay that dies or exits is always started again.

mod steps;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use booblik_relay::decide::batch::{Fingerprint, Position};
use turmoil::net::TcpListener;

use crate::history::{Entry, Fact, Fault, Recorder};
use crate::model::booblik::{TOPIC, Topic};
use crate::model::disk::{self, SimDisk};
use crate::model::kafka::SimKafka;
use crate::model::network::{BOOBLIK, Faults, Network, PORT};
use crate::plan::Plan;
use crate::process::{self, End, Passage, Process};

const RELAY: &str = "relay";
const TICK_MS: u64 = 10;
/// Time for the last step's fault to strike before it is healed.
const SETTLE_MS: u64 = 600;
/// The time to catch up is this, plus the plan's own length, because the relay's patience with a
/// silent producer grows with the time already lost to them, plus a share for each record.
const CATCH_UP_MS: u64 = 90_000;
const CATCH_UP_MS_PER_RECORD: u64 = 300;
const NEVER: u64 = u64::MAX;
/// A relay with work left either saves within this time or says that it is stalled.
const QUIET_MS: u64 = 6000;
/// Between the runs of a relay that exits by itself.
const RERUN_MS: u64 = 200;
/// The size of the records that come with a fault.
const RECORD_BYTES: u8 = 24;

pub fn play(plan: &Plan) -> Vec<Entry> {
    run(plan, false).0
}

/// The edges that the relay passes after its last crash, if any, until the faults are healed.
pub(crate) fn passages(plan: &Plan) -> Vec<Passage> {
    run(plan, true).1
}

fn run(plan: &Plan, wants_passages: bool) -> (Vec<Entry>, Vec<Passage>) {
    let history = Recorder::default();
    let played = catch_unwind(AssertUnwindSafe(|| {
        let mut world = World::new(plan, history.clone());
        world.process.state.borrow_mut().passages = wants_passages.then(Vec::new);
        world.play_steps()?;
        let passages = world.process.state.borrow_mut().passages.take();
        if passages.is_none() {
            world.finish()?;
        }
        Ok(passages.unwrap_or_default())
    }));
    let passages = played.unwrap_or_else(|panic| Err(message(panic))).unwrap_or_else(|message| {
        history.record(Fact::Panicked(message));
        Vec::new()
    });
    (history.take(), passages)
}

fn message(panic: Box<dyn std::any::Any + Send>) -> String {
    match panic.downcast::<String>() {
        Ok(text) => *text,
        Err(panic) => panic.downcast_ref::<&str>().unwrap_or(&"a panic").to_string(),
    }
}

struct World<'a> {
    plan: &'a Plan,
    sim: turmoil::Sim<'a>,
    history: Recorder,
    topic: Topic,
    process: Process,
    // When each thing that is down or held comes back.
    relay_up_ms: Option<u64>,
    booblik_up_ms: Option<u64>,
    release_ms: Option<u64>,
    booted_ms: u64,
    /// How long the relay stays down after the stop it has been asked for.
    stop_down_ms: Option<u16>,
    /// The checkpoint as it was before it was damaged.
    backup: Option<Vec<u8>>,
}

impl<'a> World<'a> {
    fn new(plan: &'a Plan, history: Recorder) -> Self {
        let (setup, mut seeds) = (&plan.setup, fastrand::Rng::with_seed(plan.seed));
        let mut topic = Topic::new(history.clone(), setup.partitions, setup.segment_bytes);
        for partition in topic.partitions() {
            topic.append(partition, setup.backlog, RECORD_BYTES);
        }
        let offset_files = setup.imported.map(|next| {
            let position =
                Position { next: next.min(setup.backlog).into(), before: Fingerprint::Unknown };
            history.record(Fact::Inherited(
                topic.partitions().map(|partition| (partition, position)).collect(),
            ));
            topic
                .partitions()
                .map(|partition| {
                    (format!("{TOPIC}-{partition}.offset"), position.next.to_string().into_bytes())
                })
                .collect()
        });
        let process = Process {
            state: Rc::default(),
            disk: SimDisk::new(history.clone(), seeds.u64(..), offset_files),
            kafka: SimKafka::new(history.clone(), seeds.u64(..), setup.mirror),
            network: Network { faults: Rc::default(), history: history.clone() },
            history: history.clone(),
        };

        let mut sim = turmoil::Builder::new()
            .rng_seed(seeds.u64(..))
            .tick_duration(Duration::from_millis(TICK_MS))
            .max_message_latency(Duration::from_millis(2 * TICK_MS))
            .tcp_capacity(4096)
            .build();
        let (broker, relay) = (topic.broker.clone(), process.clone());
        sim.host(BOOBLIK, move || {
            let broker = broker.clone();
            async move {
                let listener = TcpListener::bind(("0.0.0.0", PORT)).await?;
                Err(broker.serve(async || Ok(listener.accept().await?.0)).await.into())
            }
        });
        sim.host(RELAY, move || {
            let main = relay.boot(plan);
            async move {
                main.await;
                Ok(())
            }
        });
        Self {
            plan,
            sim,
            history,
            topic,
            process,
            relay_up_ms: None,
            booblik_up_ms: None,
            release_ms: None,
            booted_ms: 0,
            stop_down_ms: None,
            backup: None,
        }
    }

    fn play_steps(&mut self) -> Result<(), String> {
        let mut due_ms = 0;
        for step in &self.plan.steps {
            due_ms += u64::from(step.wait_ms);
            self.tick_until(due_ms, |_| false)?;
            self.history.record(Fact::Step(step.action.clone()));
            self.apply(&step.action);
        }
        self.tick_until(due_ms + SETTLE_MS, |_| false).map(drop)
    }

    /// The relay must reach the logs' ends with no new record to wake it. Then it must relay one
    /// more, which shows that the ends it stands at are those of the current logs.
    fn finish(&mut self) -> Result<(), String> {
        self.heal();
        let deadline_ms = 2 * self.history.now_ms()
            + CATCH_UP_MS
            + CATCH_UP_MS_PER_RECORD * u64::from(self.topic.records);
        let mut is_done = self.tick_until(deadline_ms, |world| {
            world.has_reached(|partition, saved| saved.next == world.topic.end(partition))
        })?;
        let (until_caught_up, appended_ms) =
            (self.plan.setup.until_caught_up, self.history.now_ms());
        if is_done {
            let ends = self.topic.append_last();
            is_done = self.tick_until(deadline_ms, |world| {
                let is_at_rest = if until_caught_up {
                    world.booted_ms > appended_ms && world.relay_up_ms.is_some()
                } else {
                    world.is_steady() && world.unready().is_empty()
                };
                is_at_rest
                    && world.has_reached(|partition, saved| ends.get(&partition) == Some(&saved))
            })?;
        }
        let unready = if until_caught_up { Vec::new() } else { self.unready() };
        if is_done && !until_caught_up {
            self.process.stop();
            self.tick_until(deadline_ms, |world| world.relay_up_ms.is_some())?;
        }
        self.relay_up_ms = self.relay_up_ms.and(Some(NEVER));
        self.tick_until(self.history.now_ms() + 20_000, |world| {
            world.process.kafka.0.borrow().is_idle()
        })?;
        self.history.record(Fact::Ended { unready });
        Ok(())
    }

    /// Ends every fault. What a fault has broken for good, such as a connection, stays broken.
    fn heal(&mut self) {
        let Process { state, disk, kafka, network, .. } = &self.process;
        state.borrow_mut().crashes.clear();
        disk.fail(None);
        disk.slow_down(None);
        network.faults.replace(Faults::default());
        let mut cluster = kafka.0.borrow_mut();
        cluster.faults.clear();
        cluster.go_down(0);
        for due_ms in [&mut self.booblik_up_ms, &mut self.release_ms] {
            *due_ms = due_ms.and(Some(0));
        }
        self.history.record(Fact::Healed);
        self.topic.heal();
    }

    fn is_steady(&self) -> bool {
        let state = self.process.state.borrow();
        // Before a replay, the position may pass a halted offset in the earlier log.
        let may_move = self.plan.setup.replay_rewinds
            && !state.life.halts.is_empty()
            && self.history.now_ms() < state.saved_ms + QUIET_MS;
        self.relay_up_ms.is_none()
            && self.stop_down_ms.is_none()
            && state.life.has_started
            && !may_move
    }

    /// Whether each partition's last save stands at its halt, or else at an end.
    fn has_reached(&self, is_end: impl Fn(u32, Position) -> bool) -> bool {
        let state = self.process.state.borrow();
        self.topic.partitions().all(|partition| {
            let saved = state.saved.get(&partition).copied().unwrap_or(Position::bare(0));
            state
                .life
                .halts
                .get(&partition)
                .map_or_else(|| is_end(partition, saved), |&offset| saved.next == offset)
        })
    }

    fn unready(&self) -> Vec<String> {
        let life = &self.process.state.borrow().life;
        life.status.problems().split_off(life.halts.len())
    }

    /// Returns whether `is_done` came first.
    fn tick_until(
        &mut self,
        deadline_ms: u64,
        is_done: impl Fn(&Self) -> bool,
    ) -> Result<bool, String> {
        while !is_done(self) {
            if self.history.now_ms() >= deadline_ms {
                return Ok(false);
            }
            self.tick()?;
        }
        Ok(true)
    }

    fn tick(&mut self) -> Result<(), String> {
        let now_ms = self.history.now_ms();
        let is_due =
            |due_ms: &mut Option<u64>| due_ms.take_if(|due_ms| *due_ms <= now_ms).is_some();
        if is_due(&mut self.release_ms) {
            self.sim.links(|mut links| {
                if links.any(|mut link| link.next().is_some()) {
                    self.history.fired(Fault::Delay);
                }
            });
            self.sim.release(RELAY, BOOBLIK);
        }
        if is_due(&mut self.booblik_up_ms) {
            self.sim.bounce(BOOBLIK);
        }
        if is_due(&mut self.relay_up_ms) {
            self.booted_ms = now_ms;
            self.sim.bounce(RELAY);
        }
        self.topic.tick();
        self.process.kafka.0.borrow_mut().tick();
        // Both hosts are one task each, so this reports every panic.
        self.sim.step().map_err(|error| match error.downcast::<tokio::task::JoinError>() {
            Ok(error) => error.try_into_panic().map_or_else(|error| error.to_string(), message),
            Err(error) => error.to_string(),
        })?;
        self.history.advance(TICK_MS);
        self.bury();
        Ok(())
    }

    /// Takes down a relay whose life has ended, and schedules the next.
    fn bury(&mut self) {
        let down_ms = match self.process.state.borrow().life.end {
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
        self.sim.crash(RELAY);
        (self.relay_up_ms, self.stop_down_ms) =
            (Some(self.history.now_ms().saturating_add(down_ms)), None);
    }
}

fn checkpoint() -> PathBuf {
    Path::new(disk::DIR).join(process::route().file_name("checkpoint"))
}
