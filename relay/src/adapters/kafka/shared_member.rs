//! One member of a cooperative consumer group, for all the routes of a process that use that group.
//!
//! Each route has a **seat**, which subscribes the member to the route's topic. The group spreads the partitions of
//! all those topics evenly, and a rebalance takes away only those that move. The member lets go of such a partition,
//! and so lets its next owner start, only when no seat holds it any more.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::Duration;

use rdkafka::TopicPartitionList;
use rdkafka::config::ClientConfig;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::types::RDKafkaRespErr;
use tokio::sync::{RwLock, watch};
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use super::errors::{cannot_start, is_about_a_connection};
use super::offsets::{self, Offsets};
use crate::core::Result;
use crate::ports::Revocation;

const POLL: Duration = Duration::from_millis(50);
/// Kafka refuses commits for a moment in each rebalance, so a commit is tried this many times.
const COMMIT_ATTEMPTS: u32 = 40;
const CLOSED: KafkaError = KafkaError::Canceled;

type Partitions = BTreeMap<String, BTreeSet<u32>>;

#[derive(Default)]
struct State {
    /// What the group has given to the member, and has not asked back.
    owned: Partitions,
    /// What each seat works on.
    held: Partitions,
    /// librdkafka waits to hear that the member has let go of what the group asked back.
    is_revoking: bool,
    /// Whether the group has given an assignment since the start, or since it last dropped the member.
    has_joined: bool,
    /// How often the group has dropped the member.
    losses: u64,
    failure: Option<KafkaError>,
    is_closing: bool,
}

impl State {
    fn owned(&self, topic: &str) -> BTreeSet<u32> {
        self.owned.get(topic).cloned().unwrap_or_default()
    }
}

type Context = super::context::Context<watch::Sender<State>>;
type Client = BaseConsumer<Context>;

impl ConsumerContext for Context {
    /// The member fetches nothing, so librdkafka is given no partition to read.
    fn rebalance(&self, client: &Client, kind: RDKafkaRespErr, moved: &mut TopicPartitionList) {
        let (is_given, is_lost) = (
            kind == RDKafkaRespErr::RD_KAFKA_RESP_ERR__ASSIGN_PARTITIONS,
            client.assignment_lost(),
        );
        self.own.send_modify(|state| {
            for it in moved.elements() {
                let (owned, partition) = (
                    state.owned.entry(it.topic().to_owned()).or_default(),
                    it.partition().cast_unsigned(),
                );
                if is_given {
                    owned.insert(partition)
                } else {
                    owned.remove(&partition)
                };
            }
            (state.is_revoking, state.has_joined) =
                (!is_given, is_given || state.has_joined && !is_lost);
            state.losses += u64::from(is_lost && !is_given);
        });
        if is_given {
            client.incremental_assign(&TopicPartitionList::new()).ok();
        } else {
            let_go(client);
        }
    }
}

fn let_go(client: &Client) {
    let is_free = |state: &State| {
        state.is_closing
            || state.held.iter().all(|(topic, held)| held.is_subset(&state.owned(topic)))
    };
    let may_let_go = |state: &mut State| {
        state.is_revoking && is_free(state) && std::mem::take(&mut state.is_revoking)
    };
    if client.context().own.send_if_modified(may_let_go) {
        client.incremental_unassign(&TopicPartitionList::new()).ok();
    }
}

/// Serves the client's events, and keeps its subscription in step with the seats.
fn serve_events(client: &Client) {
    let (states, mut subscribed) = (&client.context().own, Vec::new());
    while !states.borrow().is_closing {
        let topics: Vec<_> = states.borrow().held.keys().cloned().collect();
        let mut error = None;
        if topics != subscribed && !topics.is_empty() {
            error = client.subscribe(&topics.iter().map(String::as_str).collect::<Vec<_>>()).err();
            subscribed = topics;
        }
        let_go(client);
        let matters = |error: &KafkaError| match error {
            KafkaError::MessageConsumptionFatal(_) => true,
            // Each route reports the trouble of its own topic.
            KafkaError::MessageConsumption(
                Code::UnknownTopicOrPartition | Code::TopicAuthorizationFailed,
            ) => false,
            error => !is_about_a_connection(error) && !states.borrow().has_joined,
        };
        if let Some(error) = error.or_else(|| client.poll(POLL)?.err().filter(matters)) {
            states.send_modify(|state| (state.failure, state.is_closing) = (Some(error), true));
        }
    }
    let_go(client);
}

/// Only threads own the client, because closing it blocks. It leaves the group when this is dropped.
pub(super) struct SharedMember {
    client: Weak<Client>,
    states: watch::Sender<State>,
}

impl SharedMember {
    pub(super) fn start(config: &ClientConfig) -> Result<Arc<Self>> {
        let states = watch::Sender::new(State::default());
        let client: Arc<Client> = Arc::new(
            config.create_with_context(Context { own: states.clone() }).map_err(cannot_start)?,
        );
        let member = Arc::new(Self { client: Arc::downgrade(&client), states });
        thread::Builder::new()
            .spawn(move || serve_events(&client))
            .map(|_| member)
            .map_err(cannot_start)
    }

    pub(super) fn has_failed(&self) -> bool {
        self.states.borrow().is_closing
    }

    async fn wait_for<T>(&self, look: impl Fn(&State) -> Option<T>) -> T {
        let mut states = self.states.subscribe();
        loop {
            if let Some(found) = look(&states.borrow_and_update()) {
                return found;
            }
            // This fails only without a sender, and the member is one.
            states.changed().await.ok();
        }
    }

    /// Waits until the topic's earlier seat is gone, and with it that seat's last commit.
    pub(super) async fn seat(self: Arc<Self>, topic: &str) -> Arc<Seat> {
        let take = |state: &mut State| {
            !state.held.contains_key(topic)
                && state.held.insert(topic.to_owned(), BTreeSet::new()).is_none()
        };
        while !self.states.send_if_modified(take) {
            self.wait_for(|state| (!state.held.contains_key(topic)).then_some(())).await;
        }
        Arc::new(Seat {
            member: self,
            topic: topic.to_owned(),
            losses: 0.into(),
            committing: Arc::default(),
        })
    }
}

impl Drop for SharedMember {
    fn drop(&mut self) {
        self.states.send_modify(|state| state.is_closing = true);
    }
}

pub(super) struct Seat {
    member: Arc<SharedMember>,
    topic: String,
    /// The member's count of them when the seat last joined.
    losses: AtomicU64,
    /// Held while a commit is on its way, even if nobody waits for it any more.
    committing: Arc<RwLock<()>>,
}

impl Seat {
    fn hold(&self, change: impl FnOnce(&mut BTreeSet<u32>)) {
        self.member
            .states
            .send_modify(|state| change(state.held.entry(self.topic.clone()).or_default()));
    }

    /// Waits until `is_due`, and holds what is owned at that very moment.
    async fn hold_owned(&self, is_due: impl Fn(&State) -> bool) -> Vec<u32> {
        let mut found = None;
        loop {
            self.member.wait_for(|state| is_due(state).then_some(())).await;
            self.member.states.send_if_modified(|state| {
                if is_due(state) {
                    let owned = found.insert(state.owned(&self.topic));
                    state.held.entry(self.topic.clone()).or_default().extend(owned.iter());
                }
                false
            });
            if let Some(owned) = found {
                return owned.into_iter().collect();
            }
        }
    }

    /// A seat that is new to a running member starts with no partition, and gets some in the next rebalance.
    pub(super) async fn join(&self) -> Result<Vec<u32>, KafkaError> {
        drop(self.committing.write().await);
        self.hold(BTreeSet::clear);
        let is_due = |state: &State| {
            self.losses.store(state.losses, Ordering::Relaxed);
            state.has_joined || state.is_closing
        };
        let owned = self.hold_owned(is_due).await;
        self.member.states.borrow().failure.clone().map_or(Ok(owned), Err)
    }

    fn is_lost(&self, state: &State) -> bool {
        state.is_closing || state.losses != self.losses.load(Ordering::Relaxed)
    }

    /// With `is_whole`, any change to the seat's partitions revokes them all.
    pub(super) async fn revoked(&self, is_whole: bool) -> Revocation {
        let revocation = |state: &State| match state.held.get(&self.topic) {
            _ if self.is_lost(state) => Some(Revocation::Lost),
            held => {
                (is_whole && held != Some(&state.owned(&self.topic))).then_some(Revocation::Asked)
            }
        };
        self.member.wait_for(revocation).await
    }

    pub(super) async fn reassigned(&self, current: &[u32]) -> Vec<u32> {
        self.hold_owned(|state| {
            !self.is_lost(state) && !state.owned(&self.topic).iter().eq(current)
        })
        .await
    }

    pub(super) fn release(&self, partition: u32) {
        self.hold(|held| _ = held.remove(&partition));
    }

    pub(super) async fn commit(self: &Arc<Self>, offsets: &Offsets) -> Result<(), KafkaError> {
        let mut attempts = 1..COMMIT_ATTEMPTS;
        loop {
            let (seat, offsets, committing) =
                (self.clone(), offsets.clone(), self.committing.clone().read_owned().await);
            let commit = move || {
                let _committing = committing;
                let is_lost = seat.is_lost(&seat.member.states.borrow());
                let client = seat
                    .member
                    .client
                    .upgrade()
                    .filter(|_| !is_lost)
                    .ok_or(KafkaError::ConsumerCommit(Code::AssignmentLost))?;
                offsets::commit(&client, &seat.topic, &offsets)
            };
            match spawn_blocking(commit).await.unwrap_or(Err(CLOSED)) {
                Err(KafkaError::ConsumerCommit(
                    Code::RebalanceInProgress | Code::IllegalGeneration,
                )) if attempts.next().is_some() => sleep(POLL).await,
                result => return result,
            }
        }
    }

    /// Gives the seat up. After the last one, this waits until the member has left the group.
    pub(super) async fn leave(self: Arc<Self>) {
        let (member, mut states) = (Arc::downgrade(&self.member), self.member.states.subscribe());
        drop(self);
        while member.strong_count() == 0 && states.changed().await.is_ok() {}
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.member.states.send_modify(|state| drop(state.held.remove(&self.topic)));
    }
}
