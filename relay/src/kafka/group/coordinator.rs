//! Finds a consumer group's coordinator, and asks it.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::{DescribeGroupsRequest, FindCoordinatorRequest, GroupId};
use tokio::time::timeout;

use super::protocol;
use crate::core::address::Address;
use crate::core::{Error, Result};
use crate::kafka::brokers::{Brokers, DEADLINE};
use crate::kafka::connection::{Call, Connection, WireError};

#[derive(Clone, Debug)]
pub enum GroupError {
    /// Kafka has answered with this error.
    Refused(ResponseError),
    /// The request may or may not take effect.
    Unanswered(Error),
}

pub struct Coordinator {
    pub(super) brokers: Rc<Brokers>,
    pub(super) group: GroupId,
    address: RefCell<Option<Address>>,
}

impl Coordinator {
    pub fn new(brokers: Rc<Brokers>, group: &str) -> Self {
        Self { brokers, group: GroupId(group.to_owned().into()), address: RefCell::default() }
    }

    /// Each request has a connection to itself, so a commit never waits behind a rebalance. None is sent twice, since the
    /// caller must know whether a copy may still take effect.
    pub(super) async fn ask<R: Call>(
        &self,
        request: &R,
        patience: Duration,
        error_of: impl Fn(&R::Response) -> i16,
    ) -> Result<R::Response, GroupError> {
        let address = self.address().await?;
        let silent = || {
            Error::retry(format!("the coordinator of the group {} does not answer", *self.group))
                .remedy("check Kafka's brokers")
        };
        let is_sent = Cell::new(false);
        let talk = async |connection: &mut Connection| {
            if is_sent.replace(true) {
                return Err(WireError::closed());
            }
            connection.call_held(request, connection.version::<R>(), patience).await
        };
        let answer = timeout(patience, self.brokers.on(&address, talk)).await.map_err(|_| silent());
        let answer =
            answer.and_then(|it| it.map_err(|error| Error::retry(format!("{address} {error}"))));
        let answer = answer
            .map_err(GroupError::Unanswered)
            .and_then(|it| refusal(error_of(&it)).map(|()| it));
        if let Err(
            GroupError::Unanswered(_)
            | GroupError::Refused(
                ResponseError::NotCoordinator | ResponseError::CoordinatorNotAvailable,
            ),
        ) = answer
        {
            self.address.take();
            self.brokers.ask_another();
        }
        answer
    }

    async fn address(&self) -> Result<Address, GroupError> {
        if let Some(address) = self.address.borrow().clone() {
            return Ok(address);
        }
        let find = FindCoordinatorRequest::default().with_key(self.group.0.clone());
        let found = self.brokers.ask_any(&find).await.map_err(GroupError::Unanswered)?;
        refusal(found.error_code)?;
        let address =
            Address { host: found.host.to_string(), port: found.port.try_into().unwrap_or(0) };
        Ok(self.address.borrow_mut().insert(address).clone())
    }

    pub fn explain(&self, error: GroupError) -> Error {
        let error = match error {
            GroupError::Unanswered(error) => return error,
            GroupError::Refused(error) => error,
        };
        let remedy = match error {
            ResponseError::GroupAuthorizationFailed => "allow the relay to read that group",
            ResponseError::TopicAuthorizationFailed => "allow the relay to read the topic",
            ResponseError::InvalidSessionTimeout => {
                "set session.timeout.ms to a value that the brokers allow"
            }
            ResponseError::InconsistentGroupProtocol => "it has members of another kind",
            _ => "if that lasts, see the Kafka brokers' logs",
        };
        Error::retry(format!("group {}: {}", *self.group, crate::kafka::errors::code(error.code())))
            .remedy(remedy)
    }

    /// Whether some member may want the topic. During a rebalance Kafka does not say what they want. A login that
    /// may not look into the group cannot be one of its members either.
    pub async fn may_have_reader(&self, topic: &str) -> Result<bool> {
        let request = DescribeGroupsRequest::default().with_groups(vec![self.group.clone()]);
        match self
            .ask(&request, DEADLINE, |it| it.groups.first().map_or(-1, |it| it.error_code))
            .await
        {
            Ok(answer) => Ok(answer.groups.iter().flat_map(|it| &it.members).any(|it| {
                protocol::claims(&it.member_metadata).is_none_or(|it| it.contains_key(topic))
            })),
            Err(GroupError::Refused(
                ResponseError::GroupAuthorizationFailed | ResponseError::GroupIdNotFound,
            )) => Ok(false),
            Err(error) => Err(self.explain(error)),
        }
    }
}

pub(super) fn refusal(code: i16) -> Result<(), GroupError> {
    ResponseError::try_from_code(code).map_or(Ok(()), |error| Err(GroupError::Refused(error)))
}
