//! The two brokers and the stored positions, as the commands see them.

use tokio::net::TcpStream;

use crate::decide::audit::Logs;
use crate::decide::batch::Position;
use crate::decide::checkpoint::Positions;
use crate::decide::codec::Bounds;
use crate::decide::continuity::{Break, Look};
use crate::decide::event::{Cause, Halt, Loss, Origin, Rewind};
use crate::decide::route::Direction;
use crate::edge::app;
use crate::edge::cli::Cli;
use crate::edge::kafka::{KafkaGroup, KafkaState};
use crate::pipeline::client::Client;
use crate::pipeline::member::leaderless;
use crate::pipeline::ports::{Group, StoreError};
use crate::pipeline::settings::Settings;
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
        let logs = if broker == Broker::Booblik {
            self.booblik().await?.describe().await.map_err(|error| error.to_string())?
        } else {
            let (logs, count) = self.kafka.logs().await?;
            if let Some(partition) = (0..count).find(|partition| !logs.contains_key(partition)) {
                return Err(leaderless(partition));
            }
            logs
        };
        // Retention can move a start past an end that was read before it.
        Ok(logs
            .into_iter()
            .map(|(at, log)| (at, Bounds { end: log.end.max(log.start), ..log }))
            .collect())
    }

    /// Whether the destination is a compacted Kafka topic, as far as the relay may ask.
    pub(super) async fn is_compacted(&self) -> bool {
        let policy =
            async || self.cli.kafka().cleanup_policy(&self.settings.route.kafka_topic).await;
        self.destination == Broker::Kafka && policy().await.is_some_and(|it| it.contains("compact"))
    }

    /// It takes no lock and joins no group.
    pub(super) async fn positions(&self, reach: Reach) -> Result<(Positions, Origin), StoreError> {
        if let Some(store) = self.store()
            && let Some(positions) = store.peek(reach).await?
        {
            return Ok((positions, Origin::StateTopic));
        }
        if self.source == Broker::Booblik {
            return app::ports(self.cli).store.peek().await;
        }
        let found = self.kafka.describe().await.map_err(StoreError::Unavailable)?;
        let positions: Positions =
            found.into_iter().filter_map(|(at, it)| Some((at, it.committed?))).collect();
        let origin = if positions.is_empty() { Origin::FirstStart } else { Origin::Group };
        Ok((positions, origin))
    }

    /// The gap or the rewind that the relay would meet at each position. In Kafka only the log's ends are looked at.
    pub(super) async fn obstacles(
        &self,
        positions: &Positions,
        logs: &Logs,
    ) -> Result<Vec<(u32, Halt)>, String> {
        let is_kafkas = self.source == Broker::Kafka;
        let mut booblik = if is_kafkas { None } else { Some(self.booblik().await?) };
        let mut obstacles = Vec::new();
        for (&partition, &position @ Position { next, .. }) in positions {
            let Some(&log) = logs.get(&partition) else { continue };
            let before = match &mut booblik {
                Some(client) => {
                    client.fingerprint(partition, next).await.map_err(|it| it.to_string())?
                }
                None => position.before,
            };
            let look = Look { in_range: (log.start..=log.end).contains(&next), before };
            let cause = if is_kafkas { Cause::Expired } else { Cause::Trimmed };
            let halt = match look.diagnose(position, log) {
                Break::Rewound => {
                    Halt::Rewind(Rewind { position: next, log: log.start..log.end, is_kafkas })
                }
                Break::Trimmed => Halt::Loss(Loss { offsets: next..log.start, cause }),
                Break::Hole => continue,
            };
            obstacles.push((partition, halt));
        }
        Ok(obstacles)
    }
}
