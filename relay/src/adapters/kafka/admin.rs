//! Creates the state topic, and checks that its records cannot expire.

use rdkafka::admin::{AdminClient, AdminOptions, NewPartitions, NewTopic, TopicReplication};
use rdkafka::error::RDKafkaErrorCode as Code;
use tokio::runtime::Handle;
use tokio::task::spawn_blocking;

use super::context::Context;
use super::errors::cannot_start;
use super::{Brokers, DEADLINE, KafkaOptions, Remedies};
use crate::core::{Error, ErrorKind, Result};

const POLICY: &str = "cleanup.policy";
/// The state topic's settings. If a managed service forbids any but the first, the topic is created without it.
const STATE_SETTINGS: [(&str, &str); 3] = [
    (POLICY, "compact"),
    // Without this, Kafka could close and clean the open segment, and a reader would never see the
    // log's last offset.
    ("max.compaction.lag.ms", "9223372036854775807"),
    // The open segment is never compacted, so it is kept small.
    ("segment.bytes", "67108864"),
];

impl Brokers {
    pub(super) async fn state_partitions(&self, topic: &str) -> Result<Option<u32>> {
        let refuse =
            |why, remedy| Err(Error::halt(format!("the state topic {topic} {why}")).remedy(remedy));
        let count = match self.find_topic(topic).await? {
            Ok(found) => found.partitions,
            Err(Code::UnknownTopicOrPartition) => return Ok(None),
            Err(Code::TopicAuthorizationFailed) => {
                return refuse(
                    "is closed to the relay",
                    "allow it to describe, read and write that topic",
                );
            }
            Err(code) => return Err(self.remedies.explain(code, topic)),
        };
        match self.settings(topic).await? {
            Ok(settings) if settings.get(POLICY).is_some_and(|it| it.trim() == "compact") => {
                Ok(Some(count))
            }
            Ok(_) => refuse(
                "could expire, and the positions with it",
                "set its cleanup.policy to compact alone",
            ),
            Err(Code::TopicAuthorizationFailed) => refuse(
                "might expire, for all that the relay may know",
                "allow it DescribeConfigs on that topic",
            ),
            // One broker can list a new topic for a moment before another has its settings.
            Err(code) => Err(self.remedies.explain(code, topic)),
        }
    }
}

impl KafkaOptions {
    /// Creates the topic if `replicas` is given, and otherwise adds partitions to it.
    pub(super) async fn extend_state(
        &self,
        topic: &str,
        count: u32,
        replicas: Option<usize>,
    ) -> Result<()> {
        let (mut config, topic, remedies) =
            (self.config(), topic.to_owned(), self.remedies.clone());
        self.client.apply(&mut config).set("allow.auto.create.topics", "false");
        let (sender, receiver) = tokio::sync::oneshot::channel();
        // This runs on a thread because closing the client blocks. The answer is sent before the client closes.
        spawn_blocking(move || match config.create_with_context(Context::default()) {
            Ok(client) => {
                let extend = extend(&client, &remedies, &topic, count, replicas);
                sender.send(Handle::current().block_on(extend)).ok()
            }
            Err(error) => sender.send(Err(cannot_start(error))).ok(),
        });
        receiver.await.map_err(Error::retry)?
    }
}

async fn extend(
    client: &AdminClient<Context<()>>,
    remedies: &Remedies,
    topic: &str,
    count: u32,
    replicas: Option<usize>,
) -> Result<()> {
    let deadline =
        AdminOptions::new().request_timeout(Some(DEADLINE)).operation_timeout(Some(DEADLINE));
    let mut settings = &STATE_SETTINGS[..];
    let code = loop {
        let results = if let Some(replicas) = replicas {
            let replicas = TopicReplication::Fixed(replicas.try_into().unwrap_or(-1));
            let mut new = NewTopic::new(topic, count.cast_signed(), replicas);
            new.config.extend(settings);
            client.create_topics([&new], &deadline).await
        } else {
            client.create_partitions([&NewPartitions::new(topic, count as usize)], &deadline).await
        };
        match results
            .map_err(|error| remedies.explain_error(&error, topic))?
            .into_iter()
            .find_map(Result::err)
        {
            // Another replica may have been first.
            None | Some((_, Code::TopicAlreadyExists | Code::InvalidPartitions)) => return Ok(()),
            Some((_, Code::PolicyViolation | Code::InvalidConfig | Code::InvalidRequest))
                if replicas.is_some() && settings.len() > 1 =>
            {
                settings.split_off_last();
            }
            Some((_, code)) => break code,
        }
    };
    let remedy = match replicas {
        Some(_) => {
            "make it with cleanup.policy=compact and as many, or allow the relay to create it"
        }
        None => "add them, or allow the relay to alter it",
    };
    let kind = match code {
        Code::TopicAuthorizationFailed
        | Code::ClusterAuthorizationFailed
        | Code::PolicyViolation
        | Code::InvalidConfig
        | Code::InvalidTopic => ErrorKind::Halt,
        _ => ErrorKind::Retry,
    };
    let cause = format!("cannot give the state topic {topic} {count} partitions: {code}");
    Err(Error::new(kind, cause).remedy(remedy))
}
