//! A topic's own settings, and the making of the state topic.

use std::time::Duration;

use rdkafka::admin::{
    AdminClient, AdminOptions, NewPartitions, NewTopic, ResourceSpecifier, TopicReplication,
    TopicResult,
};
use rdkafka::error::{KafkaResult, RDKafkaErrorCode as Code};
use tokio::runtime::Handle;
use tokio::task::spawn_blocking;

use super::context::Context;
use super::errors::{explain, explain_error};
use super::{DEADLINE, KafkaOptions};
use crate::pipeline::ports::StoreError;

const POLICY: &str = "cleanup.policy";
const STATE_SETTINGS: [(&str, &str); 3] = [
    (POLICY, "compact"),
    // The open segment is never compacted, so it is kept small.
    ("segment.bytes", "67108864"),
    // Or that segment could be closed and cleaned, and a reader never see the log's last offset.
    ("max.compaction.lag.ms", "9223372036854775807"),
];

struct Admin {
    client: AdminClient<Context<()>>,
    options: KafkaOptions,
}

impl KafkaOptions {
    /// On a thread, since closing the client blocks. The answer does not wait for that.
    async fn admin<T: Send + 'static>(
        &self,
        call: impl FnOnce(&Admin) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, StoreError> {
        let (options, (sender, receiver)) = (self.clone(), tokio::sync::oneshot::channel());
        spawn_blocking(move || {
            // A state topic that a question about it had made would have the wrong settings.
            let mut config = options.config();
            options.client.apply(&mut config).set("allow.auto.create.topics", "false");
            let client = config.create_with_context(Context::default());
            let admin = client
                .map(|client| Admin { client, options })
                .map_err(|error| format!("cannot start Kafka's client: {error}"));
            sender.send(admin.as_ref().map_err(|reason| reason.clone().into()).and_then(call)).ok();
        });
        receiver.await.map_err(|error| error.to_string())?
    }

    /// `None` if Kafka does not say, as when the relay lacks the right to ask.
    pub async fn cleanup_policy(&self, topic: &str) -> Option<String> {
        let topic = topic.to_owned();
        self.admin(move |admin| Ok(admin.policy(&topic).ok().flatten())).await.ok()?
    }

    pub(super) async fn state_partitions(&self, topic: &str) -> Result<Option<u32>, StoreError> {
        let topic = topic.to_owned();
        self.admin(move |admin| admin.state_partitions(&topic)).await
    }

    /// A new one gets as many replicas as `like` has. The brokers' default is often one.
    pub(super) async fn extend_state(
        &self,
        topic: &str,
        count: u32,
        like: Option<&str>,
    ) -> Result<(), StoreError> {
        let (topic, like) = (topic.to_owned(), like.map(str::to_owned));
        self.admin(move |admin| admin.extend(&topic, count, like.as_deref())).await
    }
}

fn wait<T>(answer: impl Future<Output = T>) -> T {
    Handle::current().block_on(answer)
}

fn deadline() -> AdminOptions {
    AdminOptions::new().request_timeout(Some(DEADLINE)).operation_timeout(Some(DEADLINE))
}

impl Admin {
    /// rdkafka drops a resource's own error, so a refusal reads as no setting.
    fn policy(&self, topic: &str) -> KafkaResult<Option<String>> {
        let found =
            wait(self.client.describe_configs([&ResourceSpecifier::Topic(topic)], &deadline()))?;
        Ok(found.into_iter().flatten().find_map(|it| it.get(POLICY)?.value.clone()))
    }

    fn state_partitions(&self, topic: &str) -> Result<Option<u32>, StoreError> {
        let refuse = |why: &str| Err(StoreError::Refused(format!("the state topic {topic} {why}")));
        let count = match self.options.describe(self.client.inner(), topic)? {
            Ok(partitions) => partitions.count,
            Err(Code::UnknownTopicOrPartition | Code::UnknownTopic) => return Ok(None),
            Err(Code::TopicAuthorizationFailed) => {
                return refuse(
                    "is closed to the relay; allow it to describe, read and write that topic",
                );
            }
            Err(code) => return Err(explain(code, topic).into()),
        };
        // One broker can list a new topic for a while before another has its settings.
        let mut policy = None;
        for pause_ms in [0, 250, 750, 2000, 2000] {
            if policy.is_none() {
                std::thread::sleep(Duration::from_millis(pause_ms));
                policy = self.policy(topic).map_err(|error| explain_error(&error, topic))?;
            }
        }
        match policy.as_deref().map(str::trim) {
            Some("compact") => Ok(Some(count)),
            Some(_) => refuse(
                "could expire, and the positions with it; set its cleanup.policy to compact alone",
            ),
            None => refuse(
                "might expire, for all that the relay may know; allow it DescribeConfigs on that topic",
            ),
        }
    }

    fn extend(&self, topic: &str, count: u32, like: Option<&str>) -> Result<(), StoreError> {
        let (results, remedy): (KafkaResult<Vec<TopicResult>>, _) = if let Some(like) = like {
            let replicas = self.options.partitions(self.client.inner(), like)?.replicas;
            let replicas = TopicReplication::Fixed(replicas.try_into().unwrap_or(-1));
            let mut new = NewTopic::new(topic, count.cast_signed(), replicas);
            new.config.extend(STATE_SETTINGS);
            let results = wait(self.client.create_topics([&new], &deadline()));
            (
                results,
                "make it with cleanup.policy=compact and as many, or allow the relay to create it",
            )
        } else {
            let more = NewPartitions::new(topic, count as usize);
            let results = wait(self.client.create_partitions([&more], &deadline()));
            (results, "add them, or allow the relay to alter it")
        };
        let results = results.map_err(|error| explain_error(&error, topic))?;
        let Some((_, code)) = results.into_iter().find_map(Result::err) else { return Ok(()) };
        let reason =
            format!("cannot give the state topic {topic} {count} partitions: {code}; {remedy}");
        match code {
            // Another replica was first.
            Code::TopicAlreadyExists | Code::InvalidPartitions => Ok(()),
            Code::TopicAuthorizationFailed
            | Code::ClusterAuthorizationFailed
            | Code::PolicyViolation
            | Code::InvalidConfig
            | Code::InvalidTopic => Err(StoreError::Refused(reason)),
            _ => Err(reason.into()),
        }
    }
}
