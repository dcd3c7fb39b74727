//! Keeps the process in the group: it joins, sends heartbeats, and joins again whenever a seat has something new to say.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::time::Duration;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::sync_group_request::SyncGroupRequestAssignment;
use kafka_protocol::messages::{
    HeartbeatRequest, JoinGroupRequest, JoinGroupResponse, LeaveGroupRequest, SyncGroupRequest,
};
use kafka_protocol::protocol::StrBytes;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};

use super::coordinator::{Coordinator, GroupError, refusal};
use super::protocol::{self, ASSIGNOR};
use crate::core::assignor::{Claim, Claims, Partitions, assign};
use crate::core::{Error, MAX_PARTITIONS};
use crate::kafka::brokers::DEADLINE;

/// Changes that come within this time of each other share a rebalance.
const GATHER: Duration = Duration::from_millis(100);
const COUNT_INTERVAL: Duration = Duration::from_secs(5);

/// What one route wants, and what it works on.
#[derive(Default)]
pub(super) struct Interest {
    pub(super) partitions: u32,
    pub(super) held: BTreeSet<u32>,
}

#[derive(Default)]
pub(super) struct State {
    /// By topic.
    pub(super) seats: BTreeMap<String, Interest>,
    pub(super) owned: Partitions,
    /// It is empty while the group does not know the member.
    pub(super) member_id: StrBytes,
    pub(super) generation: i32,
    /// Counts the wishes for a rebalance. The present generation has met those up to `granted`.
    pub(super) requests: u64,
    pub(super) granted: u64,
    /// How often the group has dropped the member.
    pub(super) losses: u64,
    /// The request with which it has asked to come back.
    pub(super) comeback: u64,
    /// Why the latest attempt to stay in the group failed, if it did.
    pub(super) failure: Option<GroupError>,
}

impl State {
    pub(super) fn owned(&self, topic: &str) -> BTreeSet<u32> {
        self.owned.get(topic).cloned().unwrap_or_default()
    }

    /// What is not claimed may go to another member, so the member forgets that it owned it.
    fn claim(&mut self) -> Claims {
        self.owned.retain(|topic, _| self.seats.contains_key(topic));
        let claim = |(topic, Interest { partitions, held }): (&String, &Interest)| {
            let owned = self.owned(topic);
            (topic.clone(), Claim { partitions: *partitions, releasing: held - &owned, owned })
        };
        self.seats.iter().map(claim).collect()
    }

    /// Takes a new generation's assignment. What has left it, and is held by no seat, can go on at once.
    fn assigned(&mut self, generation: i32, request: u64, partitions: Partitions) {
        let before = std::mem::replace(&mut self.owned, partitions);
        let is_freed = before.iter().any(|(topic, owned)| {
            let held = self.seats.get(topic).map(|it| &it.held);
            owned.difference(&self.owned(topic)).any(|at| held.is_none_or(|it| !it.contains(at)))
        });
        (self.generation, self.granted) = (generation, request);
        self.requests += u64::from(is_freed);
    }

    fn lose(&mut self) {
        (self.member_id, self.owned) = Default::default();
        (self.losses, self.requests) = (self.losses + 1, self.requests + 1);
        self.comeback = self.requests;
    }
}

pub struct Member {
    pub coordinator: Coordinator,
    session_ms: i32,
    heartbeat: Duration,
    pub(super) state: RefCell<State>,
    changed: Notify,
}

impl Member {
    pub fn new(coordinator: Coordinator, session_ms: i32, heartbeat: Duration) -> Self {
        Self {
            coordinator,
            session_ms,
            heartbeat,
            state: RefCell::default(),
            changed: Notify::new(),
        }
    }

    pub(super) fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        self.changed.notify_waiters();
        change(&mut self.state.borrow_mut())
    }

    pub(super) async fn wait_for<T>(&self, look: impl Fn(&State) -> Option<T>) -> T {
        loop {
            let changed = self.changed.notified();
            if let Some(found) = look(&self.state.borrow()) {
                return found;
            }
            changed.await;
        }
    }

    /// Does the member's I/O. Its seats get on only while this is polled.
    pub async fn run(&self) -> Infallible {
        tokio::select! { biased; never = self.attend() => never, never = self.count_partitions() => never }
    }

    async fn attend(&self) -> Infallible {
        use ResponseError::{
            IllegalGeneration, MemberIdRequired, RebalanceInProgress, UnknownMemberId,
        };
        self.wait_for(|state| (state.requests > 0).then_some(())).await;
        let mut heard_at = Instant::now();
        loop {
            let is_wished = self.wait_for(|state| (state.requests > state.granted).then_some(()));
            let result = if timeout(self.heartbeat, is_wished).await.is_ok() {
                sleep(GATHER).await;
                self.state.borrow_mut().failure = None;
                self.join().await
            } else {
                self.send_heartbeat().await
            };
            if matches!(
                result,
                Ok(())
                    | Err(GroupError::Refused(
                        RebalanceInProgress | IllegalGeneration | MemberIdRequired
                    ))
            ) {
                heard_at = Instant::now();
            }
            if result.is_ok() && self.state.borrow().failure.is_none() {
                continue;
            }
            self.change(|state| {
                state.failure = None;
                match result {
                    Ok(()) | Err(GroupError::Refused(MemberIdRequired)) => {}
                    // While the group knows the member, each generation has counted its claims.
                    Err(GroupError::Refused(RebalanceInProgress | IllegalGeneration)) => {
                        state.requests += 1
                    }
                    Err(GroupError::Refused(UnknownMemberId)) => state.lose(),
                    Err(error) => {
                        let has_expired =
                            heard_at.elapsed() >= self.session() && !state.member_id.is_empty();
                        if has_expired
                            || matches!(error, GroupError::Refused(it) if !it.is_retriable())
                        {
                            state.lose();
                        }
                        state.failure = Some(error);
                    }
                }
            });
            if self.state.borrow().failure.is_some() {
                sleep(self.heartbeat / 2).await;
            }
        }
    }

    fn session(&self) -> Duration {
        Duration::from_millis(self.session_ms.unsigned_abs().into())
    }

    async fn send_heartbeat(&self) -> Result<(), GroupError> {
        let request = {
            let State { member_id, generation, .. } = &*self.state.borrow();
            HeartbeatRequest::default()
                .with_group_id(self.coordinator.group.clone())
                .with_member_id(member_id.clone())
                .with_generation_id(*generation)
        };
        self.coordinator.ask(&request, DEADLINE, |it| it.error_code).await.map(drop)
    }

    async fn join(&self) -> Result<(), GroupError> {
        let (claims, request, member_id) = {
            let state = &mut *self.state.borrow_mut();
            (state.claim(), state.requests, state.member_id.clone())
        };
        let own = JoinGroupRequestProtocol::default()
            .with_name(ASSIGNOR.into())
            .with_metadata(protocol::subscription(&claims, request));
        // No member waits for anything before it joins again, so one that takes a whole session is gone.
        let join = JoinGroupRequest::default()
            .with_group_id(self.coordinator.group.clone())
            .with_member_id(member_id)
            .with_session_timeout_ms(self.session_ms)
            .with_rebalance_timeout_ms(self.session_ms)
            .with_protocol_type("consumer".into())
            .with_protocols(vec![own]);
        let patience = self.session() + DEADLINE;
        let is_new = ResponseError::MemberIdRequired.code();
        let joined = self
            .coordinator
            .ask(&join, patience, |it| if it.error_code == is_new { 0 } else { it.error_code })
            .await?;
        self.state.borrow_mut().member_id = joined.member_id.clone();
        refusal(joined.error_code)?;
        // A group that has Kafka 4's protocol has no leader, and its broker does the assigning.
        if joined.leader.is_empty() {
            return Err(GroupError::Refused(ResponseError::InconsistentGroupProtocol));
        }

        let sync = SyncGroupRequest::default()
            .with_group_id(join.group_id)
            .with_member_id(joined.member_id.clone())
            .with_generation_id(joined.generation_id)
            .with_assignments(lead(&joined));
        let synced = self.coordinator.ask(&sync, patience, |it| it.error_code).await?;
        let garbled = || {
            GroupError::Unanswered(Error::retry(
                "the group's leader gives an assignment that does not parse",
            ))
        };
        let partitions = protocol::partitions(&synced.assignment).ok_or_else(garbled)?;
        self.change(|state| state.assigned(joined.generation_id, request, partitions));
        Ok(())
    }

    /// Asks for a rebalance when a topic has another number of partitions.
    async fn count_partitions(&self) -> Infallible {
        loop {
            sleep(COUNT_INTERVAL).await;
            let topics = self.state.borrow().seats.keys().cloned().collect();
            let counts =
                self.coordinator.brokers.partition_counts(topics).await.unwrap_or_default();
            for (topic, count) in counts {
                let count = count.min(MAX_PARTITIONS);
                if self.state.borrow().seats.get(&topic).is_some_and(|it| it.partitions != count) {
                    self.change(|state| {
                        state.seats.entry(topic).or_default().partitions = count;
                        state.requests += 1;
                    });
                }
            }
        }
    }

    /// Spares the other members the wait for a session to expire. Call it once [`run`](Self::run) has been dropped.
    pub async fn leave(&self) {
        let member_id = self.state.take().member_id;
        if !member_id.is_empty() {
            let request = LeaveGroupRequest::default()
                .with_group_id(self.coordinator.group.clone())
                .with_member_id(member_id);
            self.coordinator.ask(&request, DEADLINE, |it| it.error_code).await.ok();
        }
    }
}

/// Only the leader is told the members, and so only it assigns anything.
fn lead(joined: &JoinGroupResponse) -> Vec<SyncGroupRequestAssignment> {
    let claims: Vec<_> = joined
        .members
        .iter()
        .map(|it| protocol::claims(&it.metadata).unwrap_or_default())
        .collect();
    let assignment = |(member, partitions): (&_, _)| {
        SyncGroupRequestAssignment::default()
            .with_member_id(StrBytes::clone(member))
            .with_assignment(protocol::assignment(partitions))
    };
    joined.members.iter().map(|it| &it.member_id).zip(assign(&claims)).map(assignment).collect()
}
