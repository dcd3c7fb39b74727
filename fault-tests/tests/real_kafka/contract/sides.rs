//! The model and real Kafka, each set up for a case and worked in the same way.

use std::sync::mpsc::{Receiver, Sender};
use std::time::Duration;

use booblik_relay::adapters::kafka::KafkaSink;
use booblik_relay::app::command_line;
use booblik_relay::ports::{Adapters, Sink};
use booblik_sim::history::{Fact, Recorder};
use booblik_sim::models::kafka::SimKafka;
use booblik_sim::plan::KafkaFault;
use booblik_sim::real::cluster::{Cluster, Configs};
use booblik_sim::real::read_back::read_topic;
use tokio::runtime::{Builder, Runtime};

use super::cases::{Case, Disruption, LIMIT};
use crate::{new_topic_name, proxy};

pub(super) trait Side {
    fn sink(&self) -> &impl Sink;
    fn run<T>(&self, work: impl Future<Output = T>) -> T;
    fn begin_upset(&self);
    fn end_upset(&self);
    /// Each record's partition and payload.
    fn landed(&self) -> Vec<(u32, Vec<u8>)>;
}

pub(super) struct Model {
    case: Case,
    seed: u64,
    kafka: SimKafka,
    history: Recorder,
    runtime: Runtime,
}

impl Model {
    pub(super) fn new(case: &Case, seed: u64) -> Self {
        let history = Recorder::default();
        let kafka = SimKafka::new(history.clone(), seed, case.mirror);
        match case.disruption {
            Disruption::SizeLimit => kafka.0.borrow_mut().size_limit = LIMIT,
            Disruption::MissingTopic => kafka.0.borrow_mut().go_down(u16::MAX),
            _ => {}
        }
        let runtime =
            Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
        Self { case: *case, seed, kafka, history, runtime }
    }
}

impl Side for Model {
    fn sink(&self) -> &impl Sink {
        &self.kafka
    }

    fn run<T>(&self, work: impl Future<Output = T>) -> T {
        let clock = async {
            loop {
                tokio::time::sleep(Duration::from_millis(10)).await;
                self.history.advance(10);
                self.kafka.0.borrow_mut().tick();
            }
        };
        self.runtime.block_on(async {
            tokio::select! { biased; result = work => result, never = clock => never }
        })
    }

    fn begin_upset(&self) {
        let (mut kafka, mut rng) =
            (self.kafka.0.borrow_mut(), fastrand::Rng::with_seed(!self.seed));
        if matches!(self.case.disruption, Disruption::Frozen | Disruption::Restarted) {
            kafka.go_down(u16::MAX);
        }
        for _ in self.case.chunks {
            let fault = rng.choice(self.case.faults).copied().filter(|_| rng.bool());
            kafka.faults.push_back(fault.unwrap_or(KafkaFault::SlowAck { ms: 0 }));
        }
    }

    fn end_upset(&self) {
        self.kafka.0.borrow_mut().go_down(0);
    }

    fn landed(&self) -> Vec<(u32, Vec<u8>)> {
        let mut landed = Vec::new();
        for entry in self.history.take() {
            if let Fact::Landed(records) = entry.fact {
                landed.extend(
                    records.payloads.into_iter().map(|payload| (records.partition, payload)),
                );
            }
        }
        landed
    }
}

pub(super) struct Real<'a> {
    disruption: Disruption,
    kafka: &'a Cluster,
    topic: String,
    sink: KafkaSink,
    held: Option<Receiver<Sender<()>>>,
    runtime: Runtime,
}

impl<'a> Real<'a> {
    pub(super) fn new(case: &Case, kafka: &'a Cluster) -> Self {
        let (topic, limit) = (new_topic_name(), LIMIT.to_string());
        let configs: Configs = match case.disruption {
            Disruption::SizeLimit => &[("max.message.bytes", &limit)],
            Disruption::Compacted => &[("cleanup.policy", "compact")],
            Disruption::ReplicasReturn => &[("min.insync.replicas", "3")],
            _ => &[],
        };
        if case.disruption != Disruption::MissingTopic {
            kafka.create_topic(&topic, 2, configs).unwrap();
        }
        let (mut bootstrap, mut held) = (kafka.bootstrap.clone(), None);
        if case.disruption == Disruption::ReplicasReturn {
            kafka.nodes[2].kill().unwrap();
            kafka.wait_in_sync(&topic, 2..=2).unwrap();
            let leader = kafka.leader(&topic, 0).unwrap();
            held = Some(proxy::hold_second_produce(leader));
            bootstrap = format!("127.0.0.1:{}", leader.proxy_port);
        }
        let flags = format!(
            "--direction booblik-to-kafka --booblik-topic in --kafka-topic {topic} --kafka-bootstrap {bootstrap} --partitioning {}",
            if case.mirror { "mirror" } else { "kafka" }
        );
        let sink = command_line::read(flags.split(' ').map(Into::into)).1.kafka_sink();
        let runtime = Builder::new_current_thread().enable_all().build().unwrap();
        Self { disruption: case.disruption, kafka, topic, sink, held, runtime }
    }
}

impl Side for Real<'_> {
    fn sink(&self) -> &impl Sink {
        &self.sink
    }

    fn run<T>(&self, work: impl Future<Output = T>) -> T {
        self.runtime.block_on(work)
    }

    fn begin_upset(&self) {
        match self.disruption {
            Disruption::Frozen => self.kafka.nodes[0].freeze().unwrap(),
            Disruption::Restarted => self.kafka.nodes[0].kill().unwrap(),
            _ => {}
        }
    }

    fn end_upset(&self) {
        match self.disruption {
            Disruption::Frozen => self.kafka.nodes[0].thaw().unwrap(),
            Disruption::Restarted => self.kafka.nodes[0].revive().unwrap(),
            _ => {}
        }
        if let Some(held) = &self.held {
            let _second = held.recv_timeout(Duration::from_secs(60)).unwrap();
            self.kafka.configure_topic(&self.topic, &[("min.insync.replicas", "2")]).unwrap();
        }
        self.kafka.wait_for_leaders(&self.topic).unwrap();
    }

    fn landed(&self) -> Vec<(u32, Vec<u8>)> {
        let arrivals = read_topic(&self.kafka.bootstrap, &self.topic).unwrap().into_iter();
        arrivals.map(|arrival| (arrival.partition.cast_unsigned(), arrival.payload)).collect()
    }
}
