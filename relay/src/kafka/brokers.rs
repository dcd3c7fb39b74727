//! Asks a cluster's brokers one question at a time, over connections that are kept for the next.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use futures_util::stream::{FuturesUnordered, StreamExt};
use tokio::time::{Instant, sleep, timeout_at};

use super::connection::{Call, Connection, WireError};
use super::errors::Remedies;
use super::pool::ConnectionPool;
use crate::core::address::Address;
use crate::core::{Error, Result};

/// How long Kafka may take to answer one request.
pub const DEADLINE: Duration = Duration::from_secs(4);
/// How long one broker has to itself before the next is asked too.
const STAGGER: Duration = Duration::from_millis(300);

/// The brokers of one cluster, as one route sees them.
pub struct Brokers {
    pub(super) pool: Rc<ConnectionPool>,
    pub remedies: Remedies,
    rng: RefCell<fastrand::Rng>,
    bootstrap: Vec<Address>,
    /// By node id, as of the latest metadata.
    pub(super) nodes: RefCell<BTreeMap<i32, Address>>,

    answering: RefCell<Option<Address>>,
}

impl Brokers {
    pub fn new(
        pool: Rc<ConnectionPool>,
        bootstrap: Vec<Address>,
        remedies: Remedies,
        seed: u64,
    ) -> Self {
        Self {
            pool,
            remedies,
            rng: RefCell::new(fastrand::Rng::with_seed(seed)),
            bootstrap,
            nodes: RefCell::default(),

            answering: RefCell::default(),
        }
    }

    /// A seed for a producer's own random choices.
    pub(super) fn draw(&self) -> u64 {
        self.rng.borrow_mut().u64(..)
    }

    /// Has the next question go to any broker. One that has lost touch with its cluster still answers,
    /// with leaders that have long moved on.
    pub(super) fn ask_another(&self) {
        self.answering.take();
    }

    /// A broker closes a connection that has been idle for long, so a failure on an old one is tried again.
    pub(super) async fn on<T>(
        &self,
        address: &Address,
        talk: impl AsyncFn(&mut Connection) -> Result<T, WireError>,
    ) -> Result<T, WireError> {
        let mut idle = self.pool.take(address);
        loop {
            let is_new = idle.is_none();
            let mut connection = match idle.take() {
                Some(connection) => connection,
                None => self.pool.connect(address).await?,
            };
            match talk(&mut connection).await {
                Ok(answer) => {
                    self.pool.put(address, connection);
                    return Ok(answer);
                }
                Err(WireError::Silent(_)) if !is_new => self.pool.forget(address),
                Err(error) => return Err(error),
            }
        }
    }

    pub(super) async fn ask<R: Call>(
        &self,
        address: &Address,
        request: &R,
    ) -> Result<R::Response, WireError> {
        self.on(address, async |it| it.call(request, it.version::<R>()).await).await
    }

    /// Asks the broker that answered last, and then the others, until one answers.
    pub async fn ask_any<R: Call>(&self, request: &R) -> Result<R::Response> {
        let mut addresses = Vec::from_iter(self.answering.borrow().clone());
        let mut others =
            [self.bootstrap.clone(), self.nodes.borrow().values().cloned().collect()].concat();
        self.rng.borrow_mut().shuffle(&mut others);
        for address in others {
            addresses.extend((!addresses.contains(&address)).then_some(address));
        }
        let ask = async |(turn, address): (u32, Address)| {
            if turn > 0 {
                sleep(STAGGER * turn).await;
            }
            (self.ask(&address, request).await, address)
        };
        let mut answers: FuturesUnordered<_> = (0..).zip(addresses).map(ask).collect();
        let (deadline, mut failures) = (Instant::now() + DEADLINE, Vec::new());
        while let Ok(Some((answer, address))) = timeout_at(deadline, answers.next()).await {
            match answer {
                Ok(answer) => {
                    self.answering.replace(Some(address));
                    return Ok(answer);
                }
                Err(error) => failures.push((error, address)),
            }
        }
        let silence = WireError::Silent("it was silent for 4 s".to_owned());
        let silence = self.bootstrap.first().map(|first| (silence, first.clone()));
        let (error, address) = (failures.into_iter().max().or(silence))
            .ok_or(Error::retry("KAFKA_BOOTSTRAP names no broker"))?;
        Err(Error::retry(format!("{address} {error}")))
    }
}
