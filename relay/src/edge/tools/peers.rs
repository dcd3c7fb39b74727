//! The two brokers and the stored positions, as the commands see them.

use tokio::net::TcpStream;

use crate::decide::audit::Logs;
use crate::decide::bookmark::{TopicId, is_other_topic};
use crate::decide::checkpoint::Positions;
use crate::decide::event::{Origin, Warning};
use crate::decide::route::Direction;
use crate::decide::topic_rules::TopicRules;
use crate::edge::app;
use crate::edge::cli::Cli;
use crate::edge::kafka::{KafkaGroup, KafkaState};
use crate::pipeline::client::Client;
use crate::pipeline::group_offsets::leaderless;
use crate::pipeline::ports::{Group, StartMark, StateTopic, StoreError};
use crate::pipeline::settings::Settings;
use crate::pipeline::start_mark::judge_lost_position;
use crate::pipeline::topic_store::{Reach, TopicStore};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Broker {
    Booblik,
    Kafka,
}

pub(super) struct Peers<'a> {
    pub(super) cli: &'a Cli,
    pub(super) settings: Settings,
    pub(super) source: Broker,
    pub(super) destination: Broker,
    /// It never joins its group, and its readers keep headers.
    pub(super) kafka: KafkaGroup,
    state: KafkaState,
}

impl<'a> Peers<'a> {
    pub(super) fn new(cli: &'a Cli) -> Self {
        let settings = cli.settings();
        let (source, destination) = settings.direction.order(Broker::Booblik, Broker::Kafka);
        let keeps_headers = settings.envelope || settings.direction == Direction::BooblikToKafka;
        let kafka =
            KafkaGroup::new(cli.kafka(), &Settings { envelope: keeps_headers, ..settings.clone() });
        let state = app::replica_ports(cli).topic;
        Self { cli, settings, source, destination, kafka, state }
    }

    /// Under `RELAY_STATE=kafka`.
    pub(super) fn store(&self) -> Option<TopicStore<'_, KafkaState>> {
        self.settings
            .exactly_once
            .then_some(TopicStore { topic: &self.state, route: &self.settings.route })
    }

    pub(super) async fn booblik(&self) -> Result<Client<TcpStream>, String> {
        let client = Client::connect(&self.cli.dial(), &self.settings.route.booblik_topic).await;
        client.map_err(|error| error.to_string())
    }

    pub(super) async fn logs(&self, broker: Broker) -> Result<Logs, String> {
        if broker == Broker::Booblik {
            return self.booblik().await?.describe().await.map_err(|error| error.to_string());
        }
        let (_, logs, count) = self.kafka.logs().await?;
        let unled = (0..count).find(|partition| !logs.contains_key(partition));
        unled.map_or(Ok(logs), |partition| Err(leaderless(partition)))
    }

    /// Those of the destination, if it is Kafka and as far as the relay may ask.
    pub(super) async fn rules(&self) -> TopicRules {
        if self.destination == Broker::Booblik {
            return TopicRules::default();
        }
        self.kafka.brokers().rules(&self.settings.route.kafka_topic).await
    }

    /// It takes no lock and joins no group. Positions that are lost, or another route's, count as damaged.
    pub(super) async fn positions(&self, reach: Reach) -> Result<(Positions, Origin), StoreError> {
        if let Some(store) = self.store()
            && let Some(positions) = store.peek(reach).await?
        {
            return Ok((positions, Origin::StateTopic));
        }
        let found = if self.source == Broker::Booblik {
            app::ports(self.cli).store.peek().await?
        } else {
            let found = self.kafka.describe().await?;
            found.check_route(&self.settings)?;
            let own = found
                .partitions
                .keys()
                .filter_map(|&at| Some((at, found.position(&self.settings, at)?)));
            let positions: Positions = own.collect();
            let origin = if positions.is_empty() { Origin::FirstStart } else { Origin::Group };
            (positions, origin)
        };
        if found.1 == Origin::FirstStart || self.settings.exactly_once {
            self.earlier_start().await?;
        }
        Ok(found)
    }

    /// For a route without positions: what the relay would say if it has started before, or its refusal.
    pub(super) async fn earlier_start(&self) -> Result<Option<Warning>, StoreError> {
        let marked = app::ports(self.cli).mark.read().await;
        if is_other_topic(marked.flatten(), self.topic_id().await?) {
            return Ok(Some(Warning::Replaced));
        }
        let is_marked =
            marked.is_some() || self.settings.exactly_once && self.state.is_marked().await?;
        is_marked.then(|| judge_lost_position(&self.settings)).transpose()
    }

    /// That of the source, if it is Kafka.
    pub(super) async fn topic_id(&self) -> Result<TopicId, String> {
        Ok(if self.source == Broker::Kafka { self.kafka.logs().await?.0 } else { None })
    }
}
