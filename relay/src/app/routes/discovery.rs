//! Lists the topics of the brokers that patterns read from.

use crate::app::cli::Cli;
use crate::booblik::client::Client;
use crate::core::{Peer, Result};

/// What one broker has said about its topics.
pub(in crate::app) struct Listing {
    /// Some pattern that reads from the broker.
    pub(super) pattern: Cli,
    /// The latest list that came. A failure leaves it as it is.
    pub(super) topics: Vec<String>,
    /// How the latest request went, once there has been one.
    pub(super) outcome: Option<Result<()>>,
}

impl Listing {
    pub(super) fn new(pattern: &Cli) -> Self {
        Self { pattern: pattern.clone(), topics: Vec::new(), outcome: None }
    }

    pub(in crate::app) async fn ask(pattern: &Cli) -> Self {
        let mut listing = Self::new(pattern);
        listing.update(list(pattern).await);
        listing
    }

    /// Whether this is a pattern that sees the same topics.
    pub(in crate::app) fn serves(&self, other: &Cli) -> bool {
        let (own, peer) = (&self.pattern, self.pattern.mode().source());
        let is_same = match peer {
            Peer::Booblik => own.booblik() == other.booblik(),
            Peer::Kafka => own.bootstrap() == other.bootstrap() && own.client == other.client,
        };
        other.topics.is_some() && peer == other.mode().source() && is_same
    }

    /// Returns whether anything has changed.
    pub(super) fn update(&mut self, answer: Result<Vec<String>>) -> bool {
        let mut has_changed = false;
        let outcome = Some(answer.map(|mut topics| {
            topics.sort();
            has_changed = topics != self.topics;
            self.topics = topics;
        }));
        has_changed | (std::mem::replace(&mut self.outcome, outcome) != self.outcome)
    }
}

pub(super) async fn list(pattern: &Cli) -> Result<Vec<String>> {
    let topics = match pattern.mode().source() {
        Peer::Booblik => {
            async { Ok(Client::connect(&pattern.booblik(), "").await?.topic_names().await?) }.await
        }
        Peer::Kafka => pattern.kafka().brokers(&pattern.wiring().clients.pool).topic_names().await,
    };
    topics.map_err(|error| {
        error.context(format!("cannot list the topics of {}", pattern.mode().source()))
    })
}
