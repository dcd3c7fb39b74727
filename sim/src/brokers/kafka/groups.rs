//! The group coordinator: it hands each request to its group, and keeps the committed offsets.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::offset_commit_response::{
    OffsetCommitResponsePartition, OffsetCommitResponseTopic,
};
use kafka_protocol::messages::offset_fetch_response::{
    OffsetFetchResponsePartition, OffsetFetchResponseTopic,
};
use kafka_protocol::messages::{
    DescribeGroupsRequest, DescribeGroupsResponse, GroupId, HeartbeatRequest, HeartbeatResponse,
    LeaveGroupRequest, LeaveGroupResponse, OffsetCommitRequest, OffsetCommitResponse,
    OffsetFetchRequest, OffsetFetchResponse, TopicName,
};

use super::cluster::{Call, Cluster, Event};
use super::group::Group;

fn code<T>(result: Result<T, ResponseError>) -> i16 {
    result.err().map_or(0, |error| error.code())
}

impl Cluster {
    /// Acts on a group that the called broker coordinates. `act` is also told the time.
    pub(super) fn with_group<T>(
        &mut self,
        call: &Call,
        id: &GroupId,
        act: impl FnOnce(&mut Group, u64) -> Result<T, ResponseError>,
    ) -> Result<T, ResponseError> {
        self.coordinates(call, id)?;
        act(self.groups.entry(id.clone()).or_default(), self.now_ms)
    }

    /// Drops the members of every group, as if their sessions had timed out.
    pub fn expire_members(&mut self) {
        self.groups.values_mut().for_each(|group| group.expire(self.now_ms));
    }

    /// Has the members of every group join again, as when another member comes or goes.
    pub fn rebalance(&mut self) {
        self.groups.values_mut().for_each(|group| group.rebalance(self.now_ms));
    }

    pub(super) fn heartbeat(
        &mut self,
        call: &Call,
        request: &HeartbeatRequest,
    ) -> HeartbeatResponse {
        let beat = |group: &mut Group, now_ms| {
            group.heartbeat(&request.member_id, request.generation_id, now_ms)
        };
        HeartbeatResponse::default().with_error_code(code(self.with_group(
            call,
            &request.group_id,
            beat,
        )))
    }

    pub(super) fn leave(&mut self, call: &Call, request: &LeaveGroupRequest) -> LeaveGroupResponse {
        let leave = |group: &mut Group, now_ms| group.leave(&request.member_id, now_ms);
        LeaveGroupResponse::default().with_error_code(code(self.with_group(
            call,
            &request.group_id,
            leave,
        )))
    }

    pub(super) fn describe_groups(
        &mut self,
        call: &Call,
        request: DescribeGroupsRequest,
    ) -> DescribeGroupsResponse {
        let groups = request.groups.into_iter().map(|id| {
            let found = self.with_group(call, &id, |group, _| Ok(group.describe()));
            found.clone().unwrap_or_default().with_error_code(code(found)).with_group_id(id)
        });
        DescribeGroupsResponse::default().with_groups(groups.collect())
    }

    pub(super) fn commit_offsets(
        &mut self,
        call: &Call,
        request: OffsetCommitRequest,
    ) -> OffsetCommitResponse {
        let allowed = self.with_group(call, &request.group_id, |group, now_ms| {
            group.may_commit(&request.member_id, request.generation_id_or_member_epoch, now_ms)
        });
        let topics = request.topics.into_iter().map(|topic| {
            let partitions = topic.partitions.into_iter().map(|it| {
                let answer = OffsetCommitResponsePartition::default()
                    .with_partition_index(it.partition_index);
                let stored =
                    allowed.and(self.place(&topic.name, it.partition_index)).map(|place| {
                        (self.observer)(Event::Committed(place, it.committed_offset));
                        self.offsets.insert((request.group_id.clone(), place), it)
                    });
                answer.with_error_code(code(stored))
            });
            OffsetCommitResponseTopic::default()
                .with_partitions(partitions.collect())
                .with_name(topic.name)
        });
        OffsetCommitResponse::default().with_topics(topics.collect())
    }

    /// A request without topics asks for all of the group's offsets.
    pub(super) fn fetch_offsets(
        &self,
        call: &Call,
        request: OffsetFetchRequest,
    ) -> OffsetFetchResponse {
        let (group, error) = (&request.group_id, code(self.coordinates(call, &request.group_id)));
        let all = (0..).zip(&self.topics).map(|(topic, it)| {
            let stored = self.offsets.keys().filter(|(of, place)| of == group && place.0 == topic);
            (
                TopicName(it.name.clone().into()),
                stored.map(|(_, place)| place.1.cast_signed()).collect(),
            )
        });
        let asked: Vec<(_, Vec<_>)> = match request.topics {
            Some(topics) => topics.into_iter().map(|it| (it.name, it.partition_indexes)).collect(),
            None => all.collect(),
        };
        let topics = asked.into_iter().filter(|it| !it.1.is_empty()).map(|(name, partitions)| {
            let partitions = partitions.into_iter().map(|at| {
                let place = self.place(&name, at).ok().filter(|_| error == 0);
                let found = place.and_then(|place| self.offsets.get(&(group.clone(), place)));
                OffsetFetchResponsePartition::default()
                    .with_partition_index(at)
                    .with_error_code(error)
                    .with_committed_offset(found.map_or(-1, |it| it.committed_offset))
                    .with_metadata(Some(
                        found.and_then(|it| it.committed_metadata.clone()).unwrap_or_default(),
                    ))
            });
            OffsetFetchResponseTopic::default()
                .with_partitions(partitions.collect())
                .with_name(name)
        });
        OffsetFetchResponse::default().with_error_code(error).with_topics(topics.collect())
    }
}
