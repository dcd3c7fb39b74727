//! Runs the hosts of booblik, of Kafka and of the relays, and the network between them.
//! Only `step` advances the history's clock.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use futures_util::future::try_join_all;
use tokio::task::JoinError;
use turmoil::net::TcpListener;

use super::panic_error;
use super::process::Process;
use crate::history::{Fact, Fault, Recorder};
use crate::inject::bugs::BuggyWire;
use crate::models::booblik::{TOPIC, Topic};
use crate::models::kafka::{self, SimKafka};
use crate::models::network::{BOOBLIK, Faults, Network, PORT};
use crate::plan::{Action, Plan};

const TICK_MS: u64 = 10;

pub(super) struct Hosts<'a> {
    pub(super) sim: turmoil::Sim<'a>,
    pub(super) topic: Topic,
    pub(super) history: Recorder,
    faults: Rc<RefCell<Faults>>,
    relays: Vec<&'static str>,
    /// The longest that a message to or from Kafka takes, if there is a Kafka.
    kafka_latency: Option<Duration>,
    /// When booblik starts again, if it is down.
    restart_ms: Option<u64>,
    /// When the delayed messages are released, if a delay is in force.
    release_ms: Option<u64>,
}

/// Whether a timer is due. A due timer is cleared, so that it fires once.
pub(super) fn is_due(due_ms: &mut Option<u64>, now_ms: u64) -> bool {
    due_ms.take_if(|due_ms| *due_ms <= now_ms).is_some()
}

impl<'a> Hosts<'a> {
    pub(super) fn new(topic: Topic, network: Network, seed: u64) -> Self {
        let mut sim = turmoil::Builder::new()
            .rng_seed(seed)
            .tick_duration(Duration::from_millis(TICK_MS))
            .max_message_latency(Duration::from_millis(2 * TICK_MS))
            .tcp_capacity(4096)
            .build();
        let broker = topic.broker.clone();
        sim.host(BOOBLIK, move || {
            let broker = broker.clone();
            async move {
                let listener = TcpListener::bind(("0.0.0.0", PORT)).await?;
                Err(broker.serve(async || Ok(listener.accept().await?.0)).await.into())
            }
        });
        let Network { faults, history } = network;
        Self {
            sim,
            topic,
            history,
            faults,
            relays: Vec::new(),
            kafka_latency: None,
            restart_ms: None,
            release_ms: None,
        }
    }

    /// Adds Kafka's brokers. They share one host, since each host makes every tick slower.
    pub(super) fn host_kafka(&mut self, kafka: &SimKafka, plan: &Plan) {
        kafka.cluster().tamper = BuggyWire::plant(plan.bug);
        // A producer needs many round trips to start, so most runs have a quick link and get further.
        self.kafka_latency =
            Some(Duration::from_millis(if plan.seed % 5 == 4 { 3 * TICK_MS } else { 0 }));
        let brokers = kafka.brokers.clone();
        self.sim.host(kafka::HOST, move || {
            let brokers = brokers.clone();
            async move {
                let serve = async |(broker, port)| {
                    let listener = TcpListener::bind(("0.0.0.0", port)).await?;
                    Err::<(), _>(
                        brokers.serve(broker, async || Ok(listener.accept().await?.0)).await,
                    )
                };
                Ok(try_join_all(kafka::PORTS.into_iter().enumerate().map(serve)).await.map(drop)?)
            }
        });
    }

    /// Adds a host that starts the relay now, and again each time turmoil bounces the host.
    pub(super) fn host(&mut self, name: &'static str, relay: Process, plan: &'a Plan) {
        self.relays.push(name);
        self.sim.host(name, move || {
            let main = Box::pin(relay.boot(plan));
            async move {
                main.await;
                Ok(())
            }
        });
        if let Some(latency) = self.kafka_latency {
            self.sim.set_link_max_message_latency(name, kafka::HOST, latency);
        }
    }

    /// Applies a step that strikes the network or booblik's server. Any other step does nothing
    /// here.
    pub(super) fn apply(&mut self, action: &Action) {
        let network = || self.faults.borrow_mut();
        match *action {
            Action::Delay { ms } => {
                self.relays.iter().for_each(|&relay| self.sim.hold(relay, BOOBLIK));
                self.release_ms = Some(self.history.now_ms() + u64::from(ms));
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
            Action::Quirk { partition, quirk } => {
                self.topic.broker.set_quirk(TOPIC, self.topic.pick(partition), Some(quirk))
            }
            _ => {}
        }
    }

    pub(super) fn restart_booblik(&mut self, down_ms: u16) {
        self.history.fired(Fault::BooblikRestart);
        self.sim.crash(BOOBLIK);
        self.restart_ms = Some(self.history.now_ms() + u64::from(down_ms));
    }

    /// Ends every fault. What a fault has broken for good, such as a connection, stays broken.
    pub(super) fn heal(&mut self) {
        self.faults.replace(Faults::default());
        for due_ms in [&mut self.restart_ms, &mut self.release_ms] {
            *due_ms = due_ms.and(Some(0));
        }
        self.history.record(Fact::Healed);
        self.topic.heal();
    }

    /// Releases delayed messages and restarts booblik, if either is due.
    pub(super) fn restore(&mut self) {
        if is_due(&mut self.release_ms, self.history.now_ms()) {
            self.sim.links(|mut links| {
                if links.any(|mut link| link.next().is_some()) {
                    self.history.fired(Fault::Delay);
                }
            });
            self.relays.iter().for_each(|&relay| self.sim.release(relay, BOOBLIK));
        }
        if is_due(&mut self.restart_ms, self.history.now_ms()) {
            self.sim.bounce(BOOBLIK);
        }
    }

    /// Advances every host by one tick. Each host is a single task, so the result reports every
    /// panic.
    pub(super) fn step(&mut self) -> Result<()> {
        self.sim.step().map_err(|error| match error.downcast::<JoinError>() {
            Ok(error) => error.try_into_panic().map_or_else(anyhow::Error::new, panic_error),
            Err(error) => anyhow!("{error}"),
        })?;
        self.history.advance(TICK_MS);
        Ok(())
    }
}
