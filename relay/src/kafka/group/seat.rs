//! One route's part in the process's member of a cooperative group.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::{OffsetCommitRequest, OffsetCommitResponse, TopicName};
use tokio::time::{Instant, sleep};

use super::coordinator::GroupError;
use super::member::{Interest, Member, State};
use crate::core::{Error, MAX_PARTITIONS, Result};
use crate::kafka::brokers::DEADLINE;
use crate::ports::Revocation;

/// Kafka refuses commits for a moment in each rebalance, so they are tried again this often.
const COMMIT_PAUSE: Duration = Duration::from_millis(20);

/// Each partition's offset, and the metadata beside it.
pub type Offsets = BTreeMap<u32, (u64, String)>;

pub struct Seat {
    pub member: Rc<Member>,
    topic: String,
    /// The member's count of losses when the seat last joined. There is none before its first join has ended.
    losses: Cell<Option<u64>>,
    /// How many commits have had no answer, and so may yet take effect.
    unanswered: Cell<u64>,
    /// The rebalance that must be over before the seat takes any partition. It is 0 before the first join.
    awaited: Cell<u64>,
}

impl Seat {
    /// Waits until no other route has a seat for the topic.
    pub async fn take(member: Rc<Member>, topic: &str) -> Result<Self> {
        let partitions =
            member.coordinator.brokers.topic(topic).await?.partitions.min(MAX_PARTITIONS);
        member.wait_for(|state| (!state.seats.contains_key(topic)).then_some(())).await;
        member.change(|state| {
            state.seats.insert(topic.to_owned(), Interest { partitions, ..Interest::default() })
        });
        Ok(Self {
            member,
            topic: topic.to_owned(),
            losses: Cell::new(None),
            unanswered: Cell::new(0),
            awaited: Cell::new(0),
        })
    }

    /// Lets go of all partitions, and takes those that the member owns. If an earlier commit could still take
    /// effect, this waits for a new generation.
    pub async fn join(&self) -> Result<Vec<u32>, GroupError> {
        let is_in_doubt = self.unanswered.take() > 0 || self.awaited.get() == 0;
        self.losses.take();
        self.member.change(|state| {
            let held = std::mem::take(&mut state.seats.entry(self.topic.clone()).or_default().held);
            state.requests += u64::from(is_in_doubt || !held.is_subset(&state.owned(&self.topic)));
            self.awaited.update(|earlier| if is_in_doubt { state.requests } else { earlier });
        });
        let outcome = |state: &State| {
            if state.granted >= self.awaited.get().max(state.comeback) {
                Some(Ok(state.losses))
            } else {
                state.failure.clone().map(Err)
            }
        };
        self.losses.set(Some(self.member.wait_for(outcome).await?));
        Ok(self.hold())
    }

    fn hold(&self) -> Vec<u32> {
        let state = &mut *self.member.state.borrow_mut();
        let owned = state.owned(&self.topic);
        state.seats.entry(self.topic.clone()).or_default().held.extend(&owned);
        owned.into_iter().collect()
    }

    fn is_lost(&self, state: &State) -> bool {
        self.losses.get() != Some(state.losses)
    }

    /// With `is_whole`, any change to the seat's partitions revokes them all.
    pub async fn revoked(&self, is_whole: bool) -> Revocation {
        let revocation = |state: &State| match state.seats.get(&self.topic) {
            Some(seat) if !self.is_lost(state) => {
                (is_whole && seat.held != state.owned(&self.topic)).then_some(Revocation::Asked)
            }
            _ => Some(Revocation::Lost),
        };
        self.member.wait_for(revocation).await
    }

    pub async fn reassigned(&self, current: &[u32]) -> Vec<u32> {
        self.member
            .wait_for(|state| {
                (!self.is_lost(state) && !state.owned(&self.topic).iter().eq(current)).then_some(())
            })
            .await;
        self.hold()
    }

    pub fn release(&self, partition: u32) {
        self.member.change(|state| {
            // The group may have given it back meanwhile, and then the work on it starts again.
            if !state.owned(&self.topic).contains(&partition) {
                state.seats.entry(self.topic.clone()).or_default().held.remove(&partition);
                state.requests += 1;
            }
        });
    }

    pub async fn commit(&self, offsets: &Offsets) -> Result<()> {
        use ResponseError::{
            CoordinatorLoadInProgress, IllegalGeneration, NotCoordinator, RebalanceInProgress,
        };
        let (coordinator, deadline) = (&self.member.coordinator, Instant::now() + DEADLINE);
        let error_of = |answer: &OffsetCommitResponse| {
            let codes: Vec<_> = answer
                .topics
                .iter()
                .flat_map(|it| &it.partitions)
                .map(|it| it.error_code)
                .collect();
            let unconfirmed = if codes.len() == offsets.len() {
                0
            } else {
                ResponseError::UnknownServerError.code()
            };
            codes.into_iter().find(|&code| code != 0).unwrap_or(unconfirmed)
        };
        while !offsets.is_empty() {
            let request = self.commit_request(offsets)?;
            self.unanswered.update(|count| count + 1);
            let answer = coordinator.ask(&request, DEADLINE, error_of).await;
            if !matches!(answer, Err(GroupError::Unanswered(_))) {
                self.unanswered.update(|count| count.saturating_sub(1));
            }
            match answer {
                Ok(_) => break,
                Err(GroupError::Refused(
                    RebalanceInProgress
                    | IllegalGeneration
                    | NotCoordinator
                    | CoordinatorLoadInProgress,
                )) if Instant::now() < deadline => sleep(COMMIT_PAUSE).await,
                Err(error) => return Err(coordinator.explain(error)),
            }
        }
        Ok(())
    }

    /// Kafka checks only the generation, so the seat sees to it that it commits only what it holds in that one.
    fn commit_request(&self, offsets: &Offsets) -> Result<OffsetCommitRequest> {
        let state = self.member.state.borrow();
        let holds_all = state
            .seats
            .get(&self.topic)
            .is_some_and(|it| offsets.keys().all(|at| it.held.contains(at)));
        if self.is_lost(&state) || !holds_all {
            return Err(Error::retry("the group has taken the partition away"));
        }
        let partitions = offsets.iter().map(|(at, (next, metadata))| {
            OffsetCommitRequestPartition::default()
                .with_partition_index(at.cast_signed())
                .with_committed_offset(next.cast_signed())
                .with_committed_metadata(Some(metadata.clone().into()))
        });
        let topic = OffsetCommitRequestTopic::default()
            .with_name(TopicName(self.topic.clone().into()))
            .with_partitions(partitions.collect());
        Ok(OffsetCommitRequest::default()
            .with_group_id(self.member.coordinator.group.clone())
            .with_member_id(state.member_id.clone())
            .with_generation_id_or_member_epoch(state.generation)
            .with_topics(vec![topic]))
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.member.change(|state| {
            state.seats.remove(&self.topic);
            state.requests += 1;
        });
    }
}
