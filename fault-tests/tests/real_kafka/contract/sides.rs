//! The simulated Kafka and the real one, both on TCP, and worked in the same way.

use std::sync::Arc;

use booblik_sim::brokers::kafka::{Server, Topic};
use booblik_sim::real::cluster::{Cluster, Configs};
use booblik_sim::real::read_back::read_topic;

use super::number;
use crate::new_topic_name;

/// Each side has one broker.
pub(super) enum Side {
    Simulated(Server),
    Real(Arc<Cluster>),
}

impl Side {
    pub(super) fn simulated() -> Self {
        Self::Simulated(Server::start(Vec::new(), 1, "127.0.0.1:0").unwrap())
    }

    pub(super) fn bootstrap(&self) -> String {
        match self {
            Self::Simulated(server) => server.bootstrap(),
            Self::Real(cluster) => cluster.bootstrap.clone(),
        }
    }

    /// Makes a topic of two partitions, and returns its name.
    pub(super) fn new_topic(&self, configs: Configs) -> String {
        let name = new_topic_name();
        let mut topic = Topic::new(&name, 2);
        for setting in configs {
            match setting {
                ("max.message.bytes", bytes) => topic.max_message_bytes = bytes.parse().unwrap(),
                other => topic.is_compacted = *other == ("cleanup.policy", "compact"),
            }
        }
        match self {
            Self::Simulated(server) => server.change(|cluster| cluster.topics.push(topic)),
            Self::Real(cluster) => cluster.create_topic(&name, 2, configs).unwrap(),
        }
        name
    }

    pub(super) fn freeze(&self, is_frozen: bool) {
        match self {
            Self::Simulated(server) => {
                server.change(move |it| it.go_down(if is_frozen { u16::MAX } else { 0 }))
            }
            // The container engine's client cannot be called from a thread that runs futures.
            Self::Real(cluster) => std::thread::scope(|scope| {
                let node = &cluster.nodes[0];
                scope
                    .spawn(move || if is_frozen { node.freeze() } else { node.thaw() })
                    .join()
                    .unwrap()
                    .unwrap()
            }),
        }
    }

    /// The numbers of the records that librdkafka's `read_committed` consumer gets, partition by partition.
    pub(super) fn landed(&self, topic: &str) -> Vec<usize> {
        let mut arrivals = read_topic(&self.bootstrap(), topic).unwrap();
        arrivals.sort_by_key(|it| it.partition);
        arrivals.iter().map(|it| number(&it.payload)).collect()
    }
}
