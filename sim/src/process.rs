//! The relay's process under simulation: the production pipeline and file store on modelled ports,
//! with a gate that crashes it and a recorder that watches it.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::task::{Poll, Waker};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use booblik_relay::decide::checkpoint::Positions;
use booblik_relay::decide::codec::Ack;
use booblik_relay::decide::event::Event;
use booblik_relay::decide::placement::KeyHash;
use booblik_relay::decide::route::{Direction, Route};
use booblik_relay::decide::status::Status;
use booblik_relay::decide::throttle::Rate;
use booblik_relay::pipeline::file_store::FileOffsetStore;
use booblik_relay::pipeline::letter_store::FileLetters;
use booblik_relay::pipeline::ports::{MemberPorts, Observer, Ports, ReplicaPorts};
use booblik_relay::pipeline::settings::{OnBadRecord, OnGap, OnRewind, Settings, Start};
use booblik_relay::pipeline::start_mark::FileMark;
use booblik_relay::pipeline::writer::BooblikSink;
use booblik_relay::pipeline::{self, RunError, member, replica};
use tokio::sync::Notify;

use crate::bugs::{self, Bug, LyingGroup, LyingStore, LyingTopic};
use crate::edges::{Edge, Gate};
use crate::history::{Fact, Fault, Recorder};
use crate::model::booblik::TOPIC;
use crate::model::disk::{DIR, Failing, SimDisk};
use crate::model::group::SimGroup;
use crate::model::kafka::SimKafka;
use crate::model::network::Network;
use crate::model::state::SimState;
use crate::plan::{Crash, Mode, Plan, PowerCut};
use crate::witness::Witness;

pub(crate) const SHUTDOWN_MS: u64 = 8000;

/// An edge that the relay passed, and the power cuts that would each have left another disk there.
pub(crate) type Passage = (Edge, Vec<PowerCut>);

pub(crate) enum End {
    Crashed { down_ms: u16 },
    Exited { is_refusal: bool },
}

/// From a start to the next crash or exit.
#[derive(Default)]
pub(crate) struct Life {
    pub(crate) status: Status,
    /// The offset at which each halted partition stands.
    pub(crate) halts: BTreeMap<u32, u64>,
    pub(crate) has_started: bool,
    pub(crate) end: Option<End>,
    stop: Rc<Notify>,
    /// From when until when it is paused.
    pub(crate) paused_ms: Option<(u64, u64)>,
    sleeper: Option<Waker>,
}

#[derive(Default)]
pub(crate) struct State {
    pub(crate) life: Life,
    pub(crate) saved: Positions,
    pub(crate) saved_ms: u64,
    /// Chains of crashes. The first of each is armed.
    pub(crate) crashes: Vec<VecDeque<Crash>>,
    /// The edges since the last crash, as the next one counts them, while somebody wants them.
    pub(crate) passages: Option<Vec<Passage>>,
    lives: u32,
}

#[derive(Clone)]
pub(crate) struct Process {
    pub(crate) state: Rc<RefCell<State>>,
    pub(crate) history: Recorder,
    pub(crate) disk: SimDisk,
    /// The dead letters' directory, which shares the other's faults.
    pub(crate) letters: SimDisk,
    /// Where the start mark is kept. It has no faults, since the relay goes on without one.
    pub(crate) marks: SimDisk,
    pub(crate) kafka: SimKafka,
    pub(crate) network: Network,
    /// Its group, if it has one, and which of that one's relays it is.
    pub(crate) member: Option<(SimGroup, u8)>,
}

pub(crate) fn route() -> Route {
    Route { booblik_topic: TOPIC.to_owned(), kafka_topic: TOPIC.to_owned() }
}

fn settings(Plan { seed, setup, .. }: &Plan) -> Settings {
    Settings {
        direction: setup
            .to_booblik
            .map_or(Direction::BooblikToKafka, |_| Direction::KafkaToBooblik),
        exactly_once: setup.exactly_once,
        envelope: setup.to_booblik.map_or(setup.envelopes, |it| it.envelope),
        booblik_address: "booblik:9092".to_owned(),
        keeper: "group".to_owned(),
        route: route(),
        start: if setup.start_latest { Start::Latest } else { Start::Earliest },
        on_gap: if setup.skip_gaps { OnGap::Skip } else { OnGap::Halt },
        on_rewind: if setup.replay_rewinds { OnRewind::Replay } else { OnRewind::Halt },
        on_bad_record: match (setup.skip_bad_records, setup.dead_letters) {
            (false, _) => OnBadRecord::Halt,
            (true, false) => OnBadRecord::Skip,
            (true, true) => OnBadRecord::DeadLetter,
        },
        rate: Rate {
            records: setup.max_records_per_second.map(|rate| rate.get().into()),
            bytes: setup.max_bytes_per_second.map(|rate| rate.get().into()),
        },
        until_caught_up: setup.until_caught_up,
        window_bytes: setup.window_bytes.into(),
        window_records: setup.window_records.into(),
        shutdown_timeout: Duration::from_millis(SHUTDOWN_MS),
        seed: *seed,
    }
}

impl Process {
    pub(crate) fn new(
        plan: &Plan,
        network: Network,
        seeds: &mut fastrand::Rng,
        offset_files: Option<BTreeMap<String, Vec<u8>>>,
    ) -> Self {
        let history = network.history.clone();
        Self {
            state: Rc::default(),
            disk: SimDisk::new(history.clone(), seeds.u64(..), offset_files),
            letters: SimDisk::new(history.clone(), plan.seed, None),
            marks: SimDisk::new(history.clone(), plan.seed, None),
            kafka: SimKafka::new(history.clone(), seeds.u64(..), plan.setup.mirror),
            network,
            member: None,
            history,
        }
    }

    /// Begins a life, and returns its `main`.
    pub(crate) fn boot(&self, plan: &Plan) -> impl Future<Output = ()> + use<> {
        let mut state = self.state.borrow_mut();
        (state.life, state.lives) = (Life::default(), state.lives + 1);

        self.disks().for_each(|disk| disk.freeze(false));
        let (bug, mode, life) = (plan.bug, plan.setup.mode(), state.lives);
        let (this, stop, settings) = (self.clone(), state.life.stop.clone(), settings(plan));
        drop(state);
        self.record(Fact::Booted);
        let gate = Gate::new({
            let this = self.clone();
            move |edge| this.lives_past(edge)
        });
        let witness = Witness::new({
            let this = self.clone();
            move |fact| {
                if let Fact::SaveCompleted(positions) = &fact {
                    let mut state = this.state.borrow_mut();
                    (state.saved, state.saved_ms) = (positions.clone(), this.history.now_ms());
                }
                this.record(fact);
            }
        });
        let letters = || {
            FileLetters::new(
                bugs::letters_disk(bug, gate.wrap(self.letters.clone())),
                DIR.into(),
                &settings,
            )
        };
        let mark = || bugs::plant(bug, FileMark::new(self.marks.clone(), DIR.into(), &settings));
        self.kafka.0.borrow_mut().has_envelopes = plan.setup.envelopes;
        let ports = Ports {
            letters: letters(),
            mark: mark(),
            dial: gate.wrap(self.network.clone()),
            sink: gate.wrap(bugs::plant(plan.bug, self.kafka.clone())),
            store: witness.watch(LyingStore::new(
                plan.bug,
                gate.wrap(self.disk.clone()),
                DIR.into(),
                route(),
            )),
        };
        let member =
            self.member.as_ref().zip(plan.setup.to_booblik).map(|((group, relay), setup)| {
                let ack =
                    if plan.bug == Some(Bug::UnforcedWrites) { Ack::Written } else { Ack::Forced };
                let hash = if setup.java_hash { KeyHash::Java } else { KeyHash::Fnv1a };
                let sink = BooblikSink::new(gate.wrap(self.network.clone()), &settings, ack, hash);
                MemberPorts {
                    letters: letters(),
                    mark: mark(),
                    group: gate
                        .wrap(LyingGroup::new(plan.bug, group.client(*relay, setup.envelope))),
                    sink: gate.wrap(bugs::plant(plan.bug, sink)),
                }
            });
        let replica =
            self.member.as_ref().filter(|_| mode == Mode::ExactlyOnce).map(|(group, relay)| {
                let state = self.state.clone();
                let topic = SimState {
                    kafka: self.kafka.clone(),
                    member: group.client(*relay, false),
                    history: self.history.clone(),
                    may_read: !plan.setup.write_only,
                    is_alive: Rc::new(move || {
                        state.try_borrow().is_ok_and(|it| it.lives == life && it.life.end.is_none())
                    }),
                };
                let seed = u64::from(life) << 8 | u64::from(*relay);
                ReplicaPorts {
                    dial: gate.wrap(self.network.clone()),
                    // The gate is inside, so that a crash can come between the calls of a bug.
                    topic: LyingTopic::new(bug, gate.wrap(topic), seed),
                    files: FileOffsetStore::new(gate.wrap(self.disk.clone()), DIR.into(), route()),
                    letters: letters(),
                    mark: mark(),
                }
            });
        async move {
            let stop = stop.notified();
            let result = match (member, replica) {
                (Some(ports), _) => member::run(&settings, ports, &this, stop).await,
                (_, Some(ports)) => {
                    this.unless_paused(replica::run(&settings, ports, &this, stop)).await
                }
                _ => pipeline::run(&settings, ports, &this, stop).await,
            };
            let is_refusal = matches!(result, Err(RunError::Refused(_)));
            this.record(Fact::Exited(result));
            this.state.borrow_mut().life.end.get_or_insert(End::Exited { is_refusal });
        }
    }

    /// Its clock goes on meanwhile, so its deadlines have all passed when it wakes.
    async fn unless_paused<T>(&self, main: impl Future<Output = T>) -> T {
        let mut main = pin!(main);
        poll_fn(|cx| {
            if self.state.borrow().life.paused_ms.is_some() {
                self.state.borrow_mut().life.sleeper = Some(cx.waker().clone());
                return Poll::Pending;
            }

            main.as_mut().poll(cx)
        })
        .await
    }

    pub(crate) fn resume(&self) {
        let life = &mut self.state.borrow_mut().life;
        life.paused_ms = None;
        life.sleeper.take().inspect(Waker::wake_by_ref);
    }

    /// Why it is not ready, halts aside.
    pub(crate) fn unready(&self) -> Vec<String> {
        let life = &self.state.borrow().life;
        life.status.problems().split_off(life.halts.len())
    }

    fn disks(&self) -> impl Iterator<Item = &SimDisk> {
        [&self.disk, &self.letters].into_iter()
    }

    pub(crate) fn fail_disks(&self, failing: Option<Failing>) {
        self.disks().for_each(|disk| disk.fail(failing));
    }

    /// Read as the manual says, and not with the relay's code. A line that does not parse is no letter.
    pub(crate) fn durable_letters(&self) -> Vec<(u32, u64, Vec<u8>)> {
        let letter = |line: &[u8]| {
            let line: serde_json::Value = serde_json::from_slice(line).ok()?;
            let value = BASE64_STANDARD.decode(line["value"].as_str().unwrap_or_default()).ok()?;
            Some((line["partition"].as_u64()?.try_into().ok()?, line["offset"].as_u64()?, value))
        };
        let files = self.letters.durable_files();
        let whole = files.iter().filter(|(name, _)| name.rsplit('.').next() == Some("jsonl"));
        whole.flat_map(|(_, bytes)| bytes.split(|&byte| byte == b'\n')).filter_map(letter).collect()
    }

    pub(crate) fn stop(&self) {
        self.record(Fact::Stopping);
        self.state.borrow().life.stop.notify_one();
    }

    /// From here on the process has no effect, though its futures run until the tick ends.
    pub(crate) fn crash(&self, edge: Option<Edge>, crash: &Crash) {
        self.record(Fact::Crashed(edge));
        self.history.fired(if crash.power_cut.is_some() { Fault::PowerCut } else { Fault::Kill });
        let mut state = self.state.borrow_mut();
        if state.lives > 1 && !state.life.has_started {
            self.history.fired(Fault::CrashDuringRecovery);
        }
        state.passages.iter_mut().for_each(Vec::clear);
        state.life.end = Some(End::Crashed { down_ms: crash.down_ms });
        for disk in self.disks() {
            disk.freeze(true);
            crash.power_cut.inspect(|&cut| disk.cut_power(cut));
        }
    }

    fn lives_past(&self, edge: Edge) -> bool {
        let mut state = self.state.borrow_mut();
        if state.life.end.is_some() {
            return false;
        }
        if let Some(passages) = &mut state.passages {
            // One cut is the same as a kill.
            let mut cuts =
                Some(self.letters.distinct_cuts()).filter(|it| it.len() > 1).unwrap_or_default();
            let more = if self.member.is_some() { Vec::new() } else { self.disk.distinct_cuts() };
            cuts.retain(|cut| !more.contains(cut));
            passages.push((edge, [more, cuts].concat()));
        }
        let due = state.crashes.iter_mut().find_map(|chain| {
            let crash = chain.front_mut().filter(|crash| crash.at.is_none_or(|at| at == edge))?;
            let Some(skip) = crash.skip.checked_sub(1) else { return chain.pop_front() };
            crash.skip = skip;
            None
        });
        drop(state);
        due.inspect(|crash| self.crash(Some(edge), crash)).is_none()
    }

    fn record(&self, fact: Fact) {
        if self.state.borrow().life.end.is_none() {
            self.history.record(match self.member {
                Some((_, relay)) => Fact::Of(relay, Box::new(fact)),
                None => fact,
            });
        }
    }
}

impl Observer for Process {
    fn observe(&self, event: Event) {
        let mut state = self.state.borrow_mut();
        if !state.life.status.apply(&event) {
            return;
        }
        let fact = match event {
            Event::Started { positions, .. } => {
                state.life.has_started = true;
                state.life.halts.retain(|partition, _| !positions.contains_key(partition));
                if self.member.is_none() {
                    return;
                }
                Fact::Loaded(positions)
            }
            Event::Fetched { partition, batch } => {
                Fact::Fetched { partition, offsets: batch.first()..batch.end().next }
            }
            Event::Skipped { partition, loss } | Event::DeadLettered { partition, loss } => {
                Fact::Skipped { partition, loss }
            }
            Event::Replaying { partition, rewind } => {
                Fact::Replaying { partition, position: rewind.position }
            }
            Event::Unverified { partition, position } => {
                Fact::Unverified { partition, position: position.next }
            }
            Event::Halted { partition, halt } => {
                state.life.halts.insert(partition, halt.offset());
                Fact::Halted { partition, halt }
            }
            Event::Released(release) => {
                state.life.halts.clear();
                Fact::Released(release)
            }
            Event::Acknowledged { partition, batch } if self.member.is_some() => {
                Fact::Taken { partition, offsets: batch.first()..batch.end().next }
            }
            Event::Trouble { part, reason } => Fact::Said(format!("not ready, {part}: {reason}")),
            Event::Working { part } => Fact::Said(format!("recovered, {part}")),
            Event::SmallerBatches { bytes } => Fact::Said(format!("batches are now {bytes} bytes")),
            Event::Throttled { bytes } => {
                Fact::Said(format!("throttled, sends {bytes} bytes at a time"))
            }
            Event::Unproven { partition, offsets } => {
                Fact::Said(format!("p{partition} {offsets:?} is not committed whole"))
            }
            Event::Repeated { records, .. } => Fact::Repeated(records),
            Event::Warning(warning) => Fact::Said(warning.to_string()),
            Event::FlushTook(_)
            | Event::SaveTook(_)
            | Event::Unlisted { .. }
            | Event::EndSeen { .. }
            | Event::Acknowledged { .. }
            | Event::Checkpointed { .. } => return,
        };
        drop(state);
        self.record(fact);
    }
}
