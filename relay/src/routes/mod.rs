//! A route carries one topic one way.
//!
//! It owns no global. Its settings, observer, memory, adapters and shutdown signal are all handed to it,
//! so the [`supervisor`] can run several side by side in one process.

pub mod supervisor;

use tokio_util::sync::CancellationToken;

use crate::core::{Mode, RunError, Settings};
use crate::modes::{exactly_once, to_booblik, to_kafka};
use crate::pipeline::Context;
use crate::pipeline::memory::MemoryBudget;
use crate::ports::{Adapters, Observer};

pub struct Route<'a> {
    pub settings: &'a Settings,
    /// Gets the events from which logs and metrics are made.
    pub observer: &'a dyn Observer,
    pub memory: &'a MemoryBudget,
    /// Cancelling it makes the route finish what it has sent, checkpoint that, and return.
    pub shutdown: CancellationToken,
}

impl Route<'_> {
    /// Relays until the shutdown or, if the settings say so, until the route has caught up.
    pub async fn run(self, adapters: &impl Adapters) -> Result<(), RunError> {
        let context = &Context::new(self.settings, self.observer, self.memory, self.shutdown);
        match self.settings.mode {
            Mode::ToKafka => Box::pin(to_kafka::run(context, adapters)).await,
            Mode::ExactlyOnce => Box::pin(exactly_once::run(context, adapters)).await,
            Mode::ToBooblik => Box::pin(to_booblik::run(context, adapters)).await,
        }
    }
}
