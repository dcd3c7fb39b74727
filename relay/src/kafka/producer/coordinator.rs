//! The requests that give a producer its identity, and that begin and end its transactions.
//!
//! A request is sent again only after the broker has answered that it cannot take it yet. One that
//! got no answer is never repeated, because its first copy could arrive late, and under version 1 of
//! the transaction protocol a late commit ends whichever transaction is open.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::add_partitions_to_txn_request::AddPartitionsToTxnTopic;
use kafka_protocol::messages::{
    AddPartitionsToTxnRequest, AddPartitionsToTxnResponse, EndTxnRequest, FindCoordinatorRequest,
    InitProducerIdRequest, ProduceRequest, TopicName, TransactionalId,
};
use tokio::time::{Instant, sleep, timeout_at};

use super::client::{Client, LINKS_PER_BROKER, Lane};
use super::encoder::Identity;
use crate::core::address::Address;
use crate::core::{Error, Result};
use crate::kafka::connection::{Call, api_versions, newest};
use crate::kafka::errors::code;

/// These end before the pipeline's own deadlines, so that the broker's last answer is what is reported.
pub const FENCE_DEADLINE: Duration = Duration::from_secs(8);
pub const COMMIT_DEADLINE: Duration = Duration::from_secs(30);
/// How long after a commit its markers are likely to be still on their way.
const MARKERS_TAKE: Duration = Duration::from_millis(10);
const FIRST_PAUSE: Duration = Duration::from_millis(1);
const MAX_PAUSE: Duration = Duration::from_millis(250);
const TRANSACTION_KEY: i8 = 1;

pub(super) struct Coordinator {
    client: Rc<Client>,
    /// The booblik partition that a transactional producer writes for. Any other producer has 0.
    pub(super) number: u32,
    pub(super) transactional_id: Option<TransactionalId>,
    address: RefCell<Option<Address>>,
    /// Under version 2 (KIP-890), a write adds its partition to the transaction, and each commit raises
    /// the epoch. A late request can then never reach the next transaction.
    is_version_2: bool,
    /// Under version 2: who has committed last, and when.
    committed: Cell<Option<(Identity, Instant)>>,
}

impl Coordinator {
    /// Gets a new identity. With a partition, that fences every earlier producer of its transactional id.
    pub(super) async fn init(
        client: Rc<Client>,
        partition: Option<u32>,
    ) -> Result<(Self, Identity)> {
        let deadline = Instant::now() + FENCE_DEADLINE;
        let config = client.config.clone();
        let id = |partition| TransactionalId(format!("{}.{partition}", config.state_topic).into());
        let this = Self {
            is_version_2: partition.is_some() && has_version_2(&client).await?,
            client,
            number: partition.unwrap_or(0),
            transactional_id: partition.map(id),
            address: RefCell::default(),
            committed: Cell::default(),
        };
        let request = InitProducerIdRequest::default()
            .with_transactional_id(this.transactional_id.clone())
            .with_transaction_timeout_ms(config.transaction_timeout_ms);
        let topic = if partition.is_some() { &config.state_topic } else { &config.destination };
        let answer = this.ask(&request, topic, deadline, |it| it.error_code).await?;
        let identity = identity(answer.producer_id.0, answer.producer_epoch)?;
        Ok((this, identity))
    }

    /// Kafka tells the two protocols apart by the versions of the requests.
    pub(super) fn version<R: Call>(&self) -> i16 {
        let is_marked = [ProduceRequest::KEY, EndTxnRequest::KEY].contains(&R::KEY);
        R::NEWEST - i16::from(is_marked && !self.is_version_2)
    }

    /// Prepares for the transaction's first write to these partitions. Version 1 has to add them.
    ///
    /// Under version 2, a write that comes before the last transaction's markers makes the broker pause
    /// for 20 ms. Repeating the commit is safe there, and shows far sooner that the markers are written.
    pub(super) async fn add(&self, who: Identity, topic: &str, partitions: Vec<u32>) -> Result<()> {
        if let Some((last, _)) = self.committed.take().filter(|(_, at)| at.elapsed() < MARKERS_TAKE)
        {
            self.end(last, true).await?;
            self.committed.take();
        }
        let Some(id) = self.transactional_id.clone().filter(|_| !self.is_version_2) else {
            return Ok(());
        };
        let added = AddPartitionsToTxnTopic::default()
            .with_name(TopicName(topic.to_owned().into()))
            .with_partitions(partitions.into_iter().map(u32::cast_signed).collect());
        let request = AddPartitionsToTxnRequest::default()
            .with_v3_and_below_transactional_id(id)
            .with_v3_and_below_producer_id(who.id.into())
            .with_v3_and_below_producer_epoch(who.epoch)
            .with_v3_and_below_topics(vec![added]);
        let error_of = |answer: &AddPartitionsToTxnResponse| {
            let topics = answer.results_by_topic_v3_and_below.iter();
            let codes =
                topics.flat_map(|it| &it.results_by_partition).map(|it| it.partition_error_code);
            // Partitions that are not at fault themselves are reported as not attempted.
            let worst = codes
                .max_by_key(|&it| (it != 0, it != ResponseError::OperationNotAttempted.code()));
            worst.unwrap_or(ResponseError::UnknownServerError.code())
        };
        self.ask(&request, topic, Instant::now() + COMMIT_DEADLINE, error_of).await.map(drop)
    }

    /// Commits or aborts the open transaction, and returns the identity for the next.
    pub(super) async fn end(&self, who: Identity, commits: bool) -> Result<Identity> {
        let request = EndTxnRequest::default()
            .with_transactional_id(self.transactional_id.clone().unwrap_or_default())
            .with_producer_id(who.id.into())
            .with_producer_epoch(who.epoch)
            .with_committed(commits);
        let (topic, deadline) = (&self.client.config.state_topic, Instant::now() + COMMIT_DEADLINE);
        let answer = self.ask(&request, topic, deadline, |it| it.error_code).await?;
        if self.is_version_2 {
            self.committed.set(commits.then(|| (who, Instant::now())));
            identity(answer.producer_id.0, answer.producer_epoch)
        } else {
            Ok(who)
        }
    }

    async fn ask<R: Call + Clone + 'static>(
        &self,
        request: &R,
        topic: &str,
        deadline: Instant,
        error_of: impl Fn(&R::Response) -> i16,
    ) -> Result<R::Response> {
        use ResponseError::{
            ConcurrentTransactions, CoordinatorLoadInProgress, CoordinatorNotAvailable,
            NotCoordinator, UnknownTopicOrPartition,
        };
        let mut reason = Error::retry("the transaction coordinator does not answer")
            .remedy("check Kafka's brokers");
        let mut pause = FIRST_PAUSE;
        while let Ok(answer) = timeout_at(deadline, self.ask_once(request)).await {
            let number = match answer? {
                Ok(answer) if error_of(&answer) == 0 => return Ok(answer),
                Ok(answer) => error_of(&answer),
                Err(number) => number,
            };
            reason = self.client.brokers.remedies.explain(code(number), topic);
            match ResponseError::try_from_code(number) {
                Some(NotCoordinator | CoordinatorNotAvailable) => {
                    self.address.take();
                    self.client.brokers.ask_another();
                }
                Some(
                    ConcurrentTransactions | CoordinatorLoadInProgress | UnknownTopicOrPartition,
                ) => {}
                _ => break,
            }
            if Instant::now() + pause >= deadline {
                break;
            }
            sleep(pause).await;
            pause = (pause * 3 / 2).min(MAX_PAUSE);
        }
        Err(reason)
    }

    /// The inner error is the code with which Kafka has declined to name the coordinator.
    async fn ask_once<R: Call + Clone + 'static>(
        &self,
        request: &R,
    ) -> Result<Result<R::Response, i16>> {
        let Some(id) = &self.transactional_id else {
            return self.client.brokers.ask_any(request).await.map(Ok);
        };
        let known = self.address.borrow().clone();
        let address = if let Some(address) = known {
            address
        } else {
            let find = FindCoordinatorRequest::default().with_key(id.0.clone());
            let found = self.client.brokers.ask_any(&find.with_key_type(TRANSACTION_KEY)).await?;
            if found.error_code != 0 {
                return Ok(Err(found.error_code));
            }
            let (host, port) =
                (found.host.to_string(), found.port.try_into().map_err(Error::retry)?);
            self.address.borrow_mut().insert(Address { host, port }).clone()
        };
        let (request, link) = (
            request.clone(),
            self.client.link(&address, Lane::Coordinator(self.number % LINKS_PER_BROKER)),
        );
        let answer = link.call(self.version::<R>(), || request).await;
        answer.map(Ok).map_err(|error| {
            self.client.brokers.ask_another();
            Error::retry(format!("{address} {error}"))
        })
    }
}

fn identity(id: i64, epoch: i16) -> Result<Identity> {
    // Kafka checks no sequence number of a batch without a producer id.
    (id >= 0 && epoch >= 0).then_some(Identity { id, epoch }).ok_or_else(|| {
        Error::retry("Kafka gives the producer no id").remedy("see the Kafka brokers' logs")
    })
}

async fn has_version_2(client: &Client) -> Result<bool> {
    let offer = client.brokers.ask_any(&api_versions()).await?;
    let mut features = offer.finalized_features.iter();
    Ok(features.any(|it| it.name.as_str() == "transaction.version" && it.max_version_level >= 2)
        && newest::<ProduceRequest>(&offer) >= ProduceRequest::NEWEST
        && newest::<EndTxnRequest>(&offer) >= EndTxnRequest::NEWEST)
}
