//! The members of one consumer group, under Kafka's classic protocol.
//!
//! A change of members starts a rebalance. Once every member has joined again, a new generation begins. The
//! first member leads it, and the assignments that it sends reach the others unread. A group's first
//! rebalance does not wait for more members, as with `group.initial.rebalance.delay.ms=0`.

use std::collections::BTreeMap;

use bytes::Bytes;
use kafka_protocol::ResponseError::{
    self, IllegalGeneration, InconsistentGroupProtocol, RebalanceInProgress, UnknownMemberId,
};
use kafka_protocol::messages::describe_groups_response::{DescribedGroup, DescribedGroupMember};
use kafka_protocol::messages::join_group_response::JoinGroupResponseMember;
use kafka_protocol::messages::{JoinGroupRequest, JoinGroupResponse, SyncGroupRequest};
use kafka_protocol::protocol::StrBytes;

/// The states have Kafka's names.
#[derive(Clone, Copy, Default, PartialEq, Eq, strum::IntoStaticStr)]
enum State {
    #[default]
    Empty,
    PreparingRebalance {
        since_ms: u64,
    },
    CompletingRebalance,
    Stable,
}

struct Member {
    /// Its latest request to join, which has its timeouts and the protocols that it offers.
    join: JoinGroupRequest,
    /// It waits for the next generation.
    has_joined: bool,
    heard_ms: u64,
    assignment: Bytes,
}

impl Member {
    fn metadata(&self, protocol: &StrBytes) -> Option<Bytes> {
        self.join.protocols.iter().find(|it| it.name == *protocol).map(|it| it.metadata.clone())
    }
}

#[derive(Default)]
pub(super) struct Group {
    state: State,
    generation: i32,
    protocol: StrBytes,
    members: BTreeMap<StrBytes, Member>,
    /// How many members the group has ever had.
    admitted: u64,
}

impl Group {
    /// Takes a request to join, and returns the member's id. [`Self::joined`] has the answer.
    pub(super) fn join(
        &mut self,
        join: JoinGroupRequest,
        now_ms: u64,
    ) -> Result<StrBytes, ResponseError> {
        let mut id = join.member_id.clone();
        let is_other = |(other, _): &(&StrBytes, &Member)| **other != id;
        let others = self.members.iter().filter(is_other).map(|(_, member)| member);
        let is_shared = |name| others.clone().all(|it| it.metadata(name).is_some());
        if !join.protocols.iter().any(|it| is_shared(&it.name)) {
            return Err(InconsistentGroupProtocol);
        }
        if id.is_empty() {
            self.admitted += 1;
            id = format!("member-{:09}", self.admitted).into();
            // A static member takes the place of its earlier self.
            let instance = &join.group_instance_id;
            self.members
                .retain(|_, it| instance.is_none() || it.join.group_instance_id != *instance);
        } else if !self.members.contains_key(&id) {
            return Err(UnknownMemberId);
        }
        let member = Member { join, has_joined: true, heard_ms: now_ms, assignment: Bytes::new() };
        self.members.insert(id.clone(), member);
        self.rebalance(now_ms);
        Ok(id)
    }

    /// The answer to a member's request to join, or `None` while the group waits for others.
    pub(super) fn joined(&self, id: &StrBytes) -> Result<Option<JoinGroupResponse>, ResponseError> {
        let is_waiting = self.members.get(id).ok_or(UnknownMemberId)?.has_joined;
        let leader = self.members.keys().next().unwrap_or(id);
        let members = self.members.iter().filter(|_| id == leader).map(|(id, it)| {
            JoinGroupResponseMember::default()
                .with_member_id(id.clone())
                .with_group_instance_id(it.join.group_instance_id.clone())
                .with_metadata(it.metadata(&self.protocol).unwrap_or_default())
        });
        let answer = JoinGroupResponse::default()
            .with_generation_id(self.generation)
            .with_protocol_name(Some(self.protocol.clone()))
            .with_leader(leader.clone())
            .with_member_id(id.clone());
        Ok((!is_waiting).then(|| answer.with_members(members.collect())))
    }

    /// The member's assignment, or `None` until the leader has sent the assignments.
    pub(super) fn sync(
        &mut self,
        request: &SyncGroupRequest,
        now_ms: u64,
    ) -> Result<Option<Bytes>, ResponseError> {
        self.heartbeat(&request.member_id, request.generation_id, now_ms)?;
        let is_leader = self.members.keys().next() == Some(&request.member_id);
        if is_leader && self.state == State::CompletingRebalance {
            for it in &request.assignments {
                let member = self.members.entry(it.member_id.clone());
                member.and_modify(|member| member.assignment = it.assignment.clone());
            }
            self.state = State::Stable;
        }
        let member = self.members.get(&request.member_id).filter(|_| self.state == State::Stable);
        Ok(member.map(|it| it.assignment.clone()))
    }

    fn hear(&mut self, id: &StrBytes, generation: i32, now_ms: u64) -> Result<(), ResponseError> {
        self.members.get_mut(id).ok_or(UnknownMemberId)?.heard_ms = now_ms;
        (generation == self.generation).then_some(()).ok_or(IllegalGeneration)
    }

    pub(super) fn heartbeat(
        &mut self,
        id: &StrBytes,
        generation: i32,
        now_ms: u64,
    ) -> Result<(), ResponseError> {
        self.hear(id, generation, now_ms)?;
        if matches!(self.state, State::PreparingRebalance { .. }) {
            Err(RebalanceInProgress)
        } else {
            Ok(())
        }
    }

    /// A member may commit until the next generation begins, and anybody may while the group is empty.
    pub(super) fn may_commit(
        &mut self,
        id: &StrBytes,
        generation: i32,
        now_ms: u64,
    ) -> Result<(), ResponseError> {
        if generation < 0 && self.state == State::Empty {
            return Ok(());
        }
        self.hear(id, generation, now_ms)?;
        (self.state != State::CompletingRebalance).then_some(()).ok_or(RebalanceInProgress)
    }

    pub(super) fn leave(&mut self, id: &StrBytes, now_ms: u64) -> Result<(), ResponseError> {
        self.members.remove(id).ok_or(UnknownMemberId)?;
        self.rebalance(now_ms);
        Ok(())
    }

    /// Drops every member, as if their sessions had timed out.
    pub(super) fn expire(&mut self, now_ms: u64) {
        self.members.clear();
        self.rebalance(now_ms);
    }

    /// Asks the members to join again, and begins the next generation once all have.
    pub(super) fn rebalance(&mut self, now_ms: u64) {
        if !matches!(self.state, State::PreparingRebalance { .. }) {
            self.state = State::PreparingRebalance { since_ms: now_ms };
        }
        if self.members.values().all(|it| it.has_joined) {
            let offers = self.members.values().take(1).flat_map(|it| &it.join.protocols);
            let is_shared =
                |name: &&StrBytes| self.members.values().all(|it| it.metadata(name).is_some());
            self.protocol = offers.map(|it| &it.name).find(is_shared).cloned().unwrap_or_default();
            self.members.values_mut().for_each(|it| (it.has_joined, it.heard_ms) = (false, now_ms));
            self.generation += 1;
            self.state =
                if self.members.is_empty() { State::Empty } else { State::CompletingRebalance };
        }
    }

    /// Drops the members that have been silent for their session, or have not joined a rebalance in time.
    pub(super) fn tick(&mut self, now_ms: u64) {
        let is_over =
            |since_ms: u64, ms: i32| u64::try_from(ms).is_ok_and(|ms| since_ms + ms < now_ms);
        let is_late = |it: &Member| {
            is_over(it.heard_ms, it.join.session_timeout_ms)
                || matches!(self.state, State::PreparingRebalance { since_ms } if is_over(since_ms, it.join.rebalance_timeout_ms))
        };
        let count = self.members.len();
        self.members.retain(|_, it| it.has_joined || !is_late(it));
        if self.members.len() < count {
            self.rebalance(now_ms);
        }
    }

    /// Only a stable group says what its members want and have.
    pub(super) fn describe(&self) -> DescribedGroup {
        let shown = |bytes: Option<Bytes>| {
            bytes.filter(|_| self.state == State::Stable).unwrap_or_default()
        };
        let members = self.members.iter().map(|(id, it)| {
            DescribedGroupMember::default()
                .with_member_id(id.clone())
                .with_member_metadata(shown(it.metadata(&self.protocol)))
                .with_member_assignment(shown(Some(it.assignment.clone())))
        });
        DescribedGroup::default()
            .with_group_state(<&str>::from(self.state).into())
            .with_protocol_type("consumer".into())
            .with_protocol_data(self.protocol.clone())
            .with_members(members.collect())
    }
}
