//! One relay's client of the simulated consumer group.

use std::collections::BTreeMap;
use std::future::pending;

use booblik_relay::core::error::{Error, Result};
use booblik_relay::core::position::Positions;
use booblik_relay::format::commit_metadata::{self, Stamp};
use booblik_relay::ports::{Group, Membership, PartitionOffsets, Revocation, TopicDescription};
use tokio::sync::oneshot;

use super::group::{Commit, Coordinator, Member, SESSION_MS, SimGroup};
use super::reader::SimReader;
use super::source::Log;
use super::take_fault;
use crate::history::Fault;
use crate::plan::GroupFault;

pub struct Client {
    pub(super) group: SimGroup,
    member: usize,
    with_headers: bool,
}

impl Client {
    /// Gives the group's topic this many partitions, and starts a rebalance.
    pub(super) fn grow(&self, partitions: u32) {
        self.group.change(|it| {
            it.source.logs.extend((0..partitions).map(|at| (at, Log::default())));
            it.is_rebalancing = true;
        });
    }

    /// Waits for an assignment that `is_new`, and holds its partitions from that moment on.
    async fn hold(&self, is_new: impl Fn(&[u32]) -> bool) -> Vec<u32> {
        self.group
            .until(|it| {
                let Member { assignment, held, .. } = &mut it.members[self.member];
                let (_, owned) = assignment.clone().filter(|(_, owned)| is_new(owned))?;
                held.extend(&owned);
                Some(owned)
            })
            .await
    }

    /// Gives up the member's assignment, and joins or leaves the group.
    fn reset_member(&self, is_in_group: bool) {
        self.group.change(|it| {
            let member = &mut it.members[self.member];
            it.is_rebalancing |= is_in_group || member.is_in_group;
            *member = Member { relay: member.relay, is_in_group, ..Member::default() };
        });
    }
}

impl Membership for Client {
    async fn join(&self) -> Result<Vec<u32>> {
        let is_free = |it: &mut Coordinator| it.commits.iter().all(|it| it.member != self.member);
        self.group.until(|it| is_free(it).then_some(())).await;
        self.group.travel().await;
        let fails = self.group.change(|it| {
            let fault = take_fault(&mut it.faults, |fault| *fault == GroupFault::FailedJoin);
            fault.inspect(|_| it.history.fired(Fault::FailedJoin)).is_some()
        });
        self.reset_member(!fails);
        if fails {
            return Err(Error::retry("not authorised"));
        }
        Ok(self.hold(|_| true).await)
    }

    async fn revoked(&self) -> Revocation {
        self.group.until(|it| it.members[self.member].revocation).await
    }

    async fn reassigned(&self, current: &[u32]) -> Vec<u32> {
        self.hold(|owned| owned != current).await
    }

    fn release(&self, partition: u32) {
        self.group.change(|it| it.members[self.member].held.remove(&partition));
    }

    async fn leave(&self) {
        self.group.until(|it| (!it.is_down()).then_some(())).await;
        self.reset_member(false);
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        // While a panic unwinds, the coordinator may be borrowed, and the run is over anyway.
        if let Ok(mut it) = self.group.0.0.try_borrow_mut() {
            it.members[self.member].expires_ms = Some(it.history.now_ms() + SESSION_MS);
        }
    }
}

impl Group for Client {
    type Reader = SimReader;

    async fn describe(&self) -> Result<TopicDescription> {
        self.group.travel().await;
        self.group.look(|it| {
            let offsets = |&at: &u32| {
                let (committed, stamp) = it
                    .committed
                    .get(&at)
                    .map(|(next, metadata)| commit_metadata::decode(*next, metadata))
                    .unzip();
                (at, PartitionOffsets { log: it.log(at), committed, stamp: stamp.flatten() })
            };
            let (topic_id, partitions) =
                (Some(it.source.topic_id), it.source.logs.keys().map(offsets).collect());
            (!it.is_down())
                .then_some(TopicDescription { topic_id, partitions })
                .ok_or(Error::retry("Kafka does not answer"))
        })
    }

    async fn commit(&self, positions: &Positions, stamp: &Stamp) -> Result<()> {
        let (reply, answer) = oneshot::channel();
        self.group.change(|it| {
            let fault = take_fault(&mut it.faults, |it| {
                !matches!(it, GroupFault::FailedJoin | GroupFault::FailedRead)
            });
            let mut due_ms = it.history.now_ms() + it.rng.u64(0..20);
            if let Some(GroupFault::SlowCommit { ms }) = fault {
                it.history.fired(Fault::SlowCommit);
                due_ms += u64::from(ms);
            }
            let generation =
                it.members[self.member].assignment.as_ref().map(|(generation, _)| *generation);
            let offsets = positions
                .iter()
                .map(|(&at, &it)| (at, (it.next, commit_metadata::encode(it, stamp))))
                .collect();
            it.commits.push(Commit {
                member: self.member,
                generation,
                offsets,
                fault,
                due_ms,
                reply,
            });
        });
        match answer.await {
            Ok(answer) => answer,
            Err(_) => pending().await,
        }
    }

    fn read(&self, from: &BTreeMap<u32, u64>) -> SimReader {
        SimReader::new(self.group.clone(), from, self.with_headers)
    }
}

impl SimGroup {
    /// Creates a client for one incarnation of a relay.
    pub fn client(&self, relay: u8, with_headers: bool) -> Client {
        let members = &mut self.0.0.borrow_mut().members;
        members.push(Member { relay, ..Member::default() });
        Client { group: self.clone(), member: members.len() - 1, with_headers }
    }
}
