//! How a route reports on itself: events for its observer, and retries that say what is failing.

use std::cell::RefCell;
use std::fmt::Display;
use std::pin::pin;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use crate::core::backoff::Backoff;
use crate::core::{Component, Error, Event, Peer, Result, Warning};
use crate::ports::Observer;

/// Work that takes this long makes the relay not ready.
pub(crate) const STALL: Duration = Duration::from_secs(5);
/// How long a broker may take over one request.
pub(crate) const ANSWER_DEADLINE: Duration = Duration::from_secs(10);

pub(crate) struct Health<'a> {
    observer: &'a dyn Observer,
    seeds: RefCell<fastrand::Rng>,
}

impl<'a> Health<'a> {
    pub(crate) fn new(observer: &'a dyn Observer, seed: u64) -> Self {
        Self { observer, seeds: RefCell::new(fastrand::Rng::with_seed(seed)) }
    }

    pub(crate) fn emit(&self, event: Event) {
        self.observer.observe(event);
    }

    pub(crate) fn warn(&self, warning: Warning) {
        self.emit(Event::Warning(warning));
    }

    pub(crate) fn working(&self, component: Component) {
        self.emit(Event::Working { component });
    }

    pub(crate) fn degraded(&self, component: Component, reason: impl Display) {
        self.emit(Event::Degraded { component, reason: reason.to_string() });
    }

    /// Reports how an attempt went, and returns its value.
    pub(crate) fn report<T>(
        &self,
        component: Component,
        result: Result<T, impl Display>,
    ) -> Option<T> {
        match &result {
            Ok(_) => self.working(component),
            Err(error) => self.degraded(component, error),
        }
        result.ok()
    }

    pub(crate) fn backoff(&self) -> Backoff {
        Backoff::new(self.seeds.borrow_mut().u64(..))
    }

    /// Tries until `attempt` succeeds, whatever its errors are.
    pub(crate) async fn retry<T, E: Display>(
        &self,
        component: Component,
        mut attempt: impl AsyncFnMut() -> Result<T, E>,
    ) -> T {
        let mut backoff = self.backoff();
        loop {
            if let Some(value) = self.report(component, attempt().await) {
                return value;
            }
            sleep(backoff.delay()).await;
        }
    }

    /// Tries until `attempt` succeeds, or fails in a way that trying again cannot help.
    pub(crate) async fn retry_or_halt<T>(
        &self,
        component: Component,
        mut attempt: impl AsyncFnMut() -> Result<T>,
    ) -> Result<T> {
        let attempt = async || match attempt().await {
            Err(error) if error.is_retry() => Err(error),
            result => Ok(result),
        };
        self.retry(component, attempt).await
    }

    /// Waits for `work` however long it takes, and reports `reason` once it is late.
    pub(crate) async fn degraded_if_slow<T>(
        &self,
        component: Component,
        reason: &str,
        work: impl Future<Output = T>,
    ) -> T {
        let mut work = pin!(work);
        if let Ok(result) = timeout(STALL, &mut work).await {
            return result;
        }
        self.degraded(component, reason);
        work.await
    }
}

/// Gives a request to a broker [`ANSWER_DEADLINE`] to finish.
pub(crate) async fn with_deadline<T>(
    peer: Peer,
    request: impl Future<Output = Result<T>>,
) -> Result<T> {
    let remedy = match peer {
        Peer::Booblik => "check BOOBLIK_HOST and BOOBLIK_PORT",
        Peer::Kafka => "check KAFKA_BOOTSTRAP",
    };
    timeout(ANSWER_DEADLINE, request)
        .await
        .map_err(|_| Error::retry("no answer in 10 s").remedy(remedy))?
}
