//! The program under test, and how it learns where the brokers are. The doc comments are help text.

use std::path::Path;

use booblik_relay::core::address::Address;

use super::program::Launch;
use super::stage::{BOOBLIK_TOPIC, Direction, KAFKA_TOPIC, Stage};
use crate::checker::outside::Rules;
use crate::plan::bug::Bug;
use crate::plan::guarantee::Guarantee::{
    self, ExactlyOnce, NoEarlyCheckpoint, NoInvention, NoLoss, NoSilentSkip, NoTruncatedReplay,
    Order, Progress,
};

const GROUP: &str = "crash-test";

#[derive(Clone, Debug, clap::Args)]
pub struct Options {
    /// Which way the program carries records
    #[arg(long, value_enum, ignore_case = true, default_value_t = Direction::BooblikToKafka)]
    pub direction: Direction,
    /// Toward booblik, read from this real Kafka through a fault proxy; each scenario makes and deletes its own topic
    #[arg(long, value_name = "HOST:PORT", value_parser = address)]
    pub kafka: Option<String>,
    /// Set a variable for the program; the value may have placeholders
    #[arg(long = "env", value_name = "NAME=VALUE", value_parser = variable)]
    pub variables: Vec<(String, String)>,
    #[command(flatten)]
    pub rules: Rules,
    /// How long to wait for the next record, or for the program to end after SIGTERM
    #[arg(long, value_name = "SECONDS", default_value_t = Self::PATIENCE, value_parser = clap::value_parser!(u16).range(3..=3600))]
    pub patience: u16,
    /// How long a broker stays away, refusing, slow or stalled
    #[arg(long, value_name = "SECONDS", default_value_t = Self::OUTAGE, value_parser = clap::value_parser!(u16).range(1..=600))]
    pub outage: u16,
    /// A bug that the simulated Kafka plants in the program's requests.
    #[arg(skip)]
    pub wire_bug: Option<Bug>,
    /// The program and its arguments. These placeholders are filled in: {booblik}, {booblik-host}, {booblik-port},
    /// {booblik-topic}, {kafka}, {kafka-topic}, {kafka-group}, {state} and {direction}
    #[arg(last = true, value_name = "COMMAND")]
    pub command: Vec<String>,
}

fn address(text: &str) -> Result<String, &'static str> {
    let found = Address::parse(text.trim())
        .filter(|it| !it.host.is_empty() && !it.host.contains([',', '/']));
    found.map(|_| text.trim().to_owned()).ok_or("write one broker's address, as in 127.0.0.1:9092")
}

fn variable(text: &str) -> Result<(String, String), &'static str> {
    let found = text.split_once('=').filter(|(name, _)| !name.trim().is_empty());
    found.map(|(name, value)| (name.trim().to_owned(), value.to_owned())).ok_or("write NAME=VALUE")
}

impl Options {
    pub const PATIENCE: u16 = 20;
    /// This is longer than the five seconds after which Kafka's consumers commit by themselves.
    pub const OUTAGE: u16 = 6;

    /// The guarantees that can be judged. Only a group's offsets show a checkpoint to an outsider.
    pub fn guarantees(&self) -> Vec<Guarantee> {
        let mut guarantees = vec![NoLoss, NoTruncatedReplay, NoInvention, NoSilentSkip, Progress];
        guarantees
            .extend((self.direction == Direction::KafkaToBooblik).then_some(NoEarlyCheckpoint));
        guarantees.extend(self.rules.ordered.then_some(Order));
        guarantees.extend(self.rules.exactly_once.then_some(ExactlyOnce));
        guarantees
    }

    /// Gives the program the variables of booblik's own relay, and then the user's.
    pub(super) fn launch(&self, stage: &Stage, state_dir: &Path) -> Launch {
        let (booblik, kafka) = (stage.booblik_port.address, stage.kafka_ports[0].address);
        let real = stage.proxy.as_ref().map(|it| it.topic.name.as_str());
        let settings = [
            ("{booblik}", None, booblik.to_string()),
            ("{booblik-host}", Some("BOOBLIK_HOST"), booblik.ip().to_string()),
            ("{booblik-port}", Some("BOOBLIK_PORT"), booblik.port().to_string()),
            ("{booblik-topic}", Some("BOOBLIK_TOPIC"), BOOBLIK_TOPIC.to_owned()),
            ("{kafka}", Some("KAFKA_BOOTSTRAP"), kafka.to_string()),
            ("{kafka-topic}", Some("KAFKA_TOPIC"), real.unwrap_or(KAFKA_TOPIC).to_owned()),
            ("{kafka-group}", Some("KAFKA_GROUP"), real.unwrap_or(GROUP).to_owned()),
            ("{state}", Some("STATE_DIR"), state_dir.display().to_string()),
            ("{direction}", Some("RELAY_DIRECTION"), self.direction.to_string()),
        ];
        let fill = |text: &String| {
            settings.iter().fold(text.clone(), |text, (name, _, value)| text.replace(name, value))
        };
        let own = settings.iter().filter_map(|(_, name, value)| Some(((*name)?, value.as_str())));
        let own = own.chain([
            ("RELAY_NAME", real.unwrap_or(GROUP)),
            ("HTTP_PORT", "0"),
            ("PYTHONUNBUFFERED", "1"),
        ]);
        let users = self.variables.iter().map(|(name, value)| (name.clone(), fill(value)));
        let variables =
            own.map(|(name, value)| (name.to_owned(), value.to_owned())).chain(users).collect();
        Launch { words: self.command.iter().map(fill).collect(), variables }
    }
}
