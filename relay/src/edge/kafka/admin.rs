//! Asks for a topic's own settings.

use rdkafka::admin::{AdminClient, AdminOptions, ResourceSpecifier};

use super::context::Context;
use super::{DEADLINE, KafkaOptions};

impl KafkaOptions {
    /// `None` if Kafka does not say, as when the relay lacks the right to ask.
    pub async fn topic_setting(&self, topic: &str, name: &str) -> Option<String> {
        let admin: AdminClient<Context<()>> =
            self.client.apply(&mut self.config()).create_with_context(Context::default()).ok()?;
        let options = AdminOptions::new().request_timeout(Some(DEADLINE));
        let found =
            admin.describe_configs([&ResourceSpecifier::Topic(topic)], &options).await.ok()?;
        found.into_iter().next()?.ok()?.get(name)?.value.clone()
    }
}
