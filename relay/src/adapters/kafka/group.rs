//! A member of the consumer group, which fetches nothing.
//!
//! Records come through [`KafkaReader`], which is outside the group. So the member can be polled all
//! the time, and stays in the group through an outage of booblik, while the reader stands still.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::future::pending;
use std::rc::Rc;
use std::sync::{Arc, Weak};
use std::thread;
use std::time::Duration;

use rdkafka::TopicPartitionList;
use rdkafka::config::ClientConfig;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::types::RDKafkaRespErr;
use tokio::sync::{RwLock, watch};
use tokio::task::spawn_blocking;

use super::errors::{cannot_start, is_about_a_connection};
use super::offsets::{self, Offsets};
use super::reader::{KafkaReader, ReaderConfig};
use super::{Brokers, KafkaOptions, Remedies};
use crate::core::{
    Error, Logs, Mode, Positions, Release, Result, Settings, TopicId, is_other_topic,
};
use crate::format::commit_metadata::{self, Stamp};
use crate::kafka::pool::ConnectionPool;
use crate::ports::{Group, Isolation, Membership, PartitionOffsets, Revocation, TopicDescription};

const POLL: Duration = Duration::from_millis(100);
const CLOSED: &str = "Kafka's client has closed";

#[derive(Clone, Debug, PartialEq, Eq)]
enum State {
    New,
    Joining,
    Assigned(Vec<u32>),
    /// librdkafka does not join again until the relay calls `unassign`.
    Revoked(Revocation),
    Failed(Error),
    Leaving,
}

type Context = super::context::Context<watch::Sender<State>>;

impl ConsumerContext for Context {
    fn rebalance(
        &self,
        consumer: &BaseConsumer<Self>,
        kind: RDKafkaRespErr,
        assigned: &mut TopicPartitionList,
    ) {
        let is_given = kind == RDKafkaRespErr::RD_KAFKA_RESP_ERR__ASSIGN_PARTITIONS;
        let next = if is_given {
            State::Assigned(
                assigned.elements().iter().map(|it| it.partition().cast_unsigned()).collect(),
            )
        } else if consumer.assignment_lost() {
            State::Revoked(Revocation::Lost)
        } else {
            State::Revoked(Revocation::Asked)
        };
        let is_wanted =
            self.change(|state| !matches!(state, State::Failed(_) | State::Leaving), next);
        if is_given {
            consumer.assign(&TopicPartitionList::new()).ok();
        } else if !is_wanted {
            consumer.unassign().ok();
        }
    }
}

impl Context {
    fn change(&self, from: impl FnOnce(&State) -> bool, to: State) -> bool {
        self.own.send_if_modified(|state| from(state).then(|| *state = to).is_some())
    }
}

type Client = BaseConsumer<Context>;

/// A handle to the client. Only threads own the client itself, because closing it blocks. The client
/// has left the group when `states` closes.
struct Member {
    client: Weak<Client>,
    states: watch::Receiver<State>,
    /// Held while a commit is on its way, even if nobody waits for it any more.
    committing: Arc<RwLock<()>>,
}

impl Member {
    fn start(config: &ClientConfig, topic: String, remedies: Remedies) -> Result<Self> {
        let (state, states) = watch::channel(State::New);
        let client = config.create_with_context(Context { own: state });
        let client = Arc::new(client.map_err(cannot_start)?);
        let member = Self { client: Arc::downgrade(&client), states, committing: Arc::default() };
        let thread = thread::Builder::new().spawn(move || serve_events(&client, &topic, &remedies));
        thread.map(|_| member).map_err(cannot_start)
    }

    async fn call<T: Send + 'static>(
        &self,
        call: impl FnOnce(&Client) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let client = self.client.clone();
        let call = move || call(&*client.upgrade().ok_or(Error::retry(CLOSED))?);
        spawn_blocking(call).await.map_err(Error::retry)?
    }

    async fn wait_for(&self, is_so: fn(&State) -> bool) -> State {
        let closed = |_| State::Failed(Error::retry(CLOSED));
        self.states.clone().wait_for(is_so).await.map_or_else(closed, |state| state.clone())
    }
}

/// Serves the client's events for as long as anybody listens.
fn serve_events(client: &Client, topic: &str, remedies: &Remedies) {
    let context = client.context();
    while !context.own.is_closed() && *context.own.borrow() != State::Leaving {
        if let Some(Err(error)) = client.poll(POLL)
            && !is_about_a_connection(&error)
        {
            let is_fatal = matches!(error, KafkaError::MessageConsumptionFatal(_));
            // A refusal of the group is told only once, and that can be before the first join.
            let matters = |state: &State| {
                matches!(state, State::New | State::Joining) || is_fatal && *state != State::Leaving
            };
            context.change(matters, State::Failed(remedies.explain_error(&error, topic)));
        }
    }
    context.change(|_| true, State::Leaving);
    client.unassign().ok();
}

pub struct KafkaGroup {
    pub(super) options: KafkaOptions,
    pub(super) reader: ReaderConfig,
    /// The strategies by which the group may assign partitions.
    assignors: &'static str,
    member: RefCell<Option<Rc<Member>>>,
}

impl KafkaGroup {
    pub fn new(options: KafkaOptions, settings: &Settings, pool: &Rc<ConnectionPool>) -> Self {
        let reader = ReaderConfig {
            brokers: options.brokers(pool),
            client: Rc::new(options.client.clone()),
            topic: settings.topics.kafka_topic.clone(),
            is_whole: settings.envelope,
            // In a destination, another producer's open transaction must not hide the relay's records.
            isolation: match settings.mode {
                Mode::ToKafka => Isolation::ReadUncommitted,
                _ => Isolation::ReadCommitted,
            },
            poll_bytes: settings.fetch_bytes(),
        };
        // Java's consumers offer `range` too, so the original relay can be in the same group.
        Self { options, reader, assignors: "range,roundrobin", member: RefCell::default() }
    }

    /// The group that assigns a state topic's partitions. It has the topic's name.
    pub(super) fn of_state(
        options: KafkaOptions,
        settings: &Settings,
        pool: &Rc<ConnectionPool>,
    ) -> Self {
        let name = &settings.group;
        let mut group = Self::new(KafkaOptions { group: name.clone(), ..options }, settings, pool);
        group.reader.topic.clone_from(name);
        // `range` would give one replica all the work if only the first partitions are in use.
        Self { assignors: "roundrobin", ..group }
    }

    fn member(&self) -> Result<Rc<Member>> {
        if let Some(member) = self.member.borrow().clone() {
            return Ok(member);
        }
        let mut config = self.options.config();
        config
            .set("group.id", &self.options.group)
            .set("partition.assignment.strategy", self.assignors)
            .set("enable.auto.commit", "false")
            .set("enable.auto.offset.store", "false")
            .set("session.timeout.ms", "10000")
            .set("heartbeat.interval.ms", "1000")
            .set("topic.metadata.refresh.interval.ms", "10000");
        let member = Rc::new(Member::start(
            self.options.client.apply(&mut config),
            self.reader.topic.clone(),
            self.options.remedies.clone(),
        )?);
        Ok(self.member.borrow_mut().insert(member).clone())
    }

    pub fn brokers(&self) -> &Brokers {
        &self.reader.brokers
    }

    /// The topic's id, each partition that has a leader, and how many there are in all. It needs no
    /// right to the group.
    pub async fn logs(&self) -> Result<(TopicId, Logs, u32)> {
        let topic = self.brokers().topic(&self.reader.topic).await?;
        Ok((topic.id, self.brokers().logs(&topic).await?, topic.partitions))
    }

    /// The group's offsets in the first `partitions` of any topic.
    pub(super) async fn committed(&self, topic: &str, partitions: u32) -> Result<Offsets> {
        let (topic, remedies) = (topic.to_owned(), self.options.remedies.clone());
        let ask = move |client: &Client| {
            offsets::committed(client, &topic, partitions).map_err(|error| {
                match error.rdkafka_error_code() {
                    // librdkafka waits for a coordinator that Kafka refuses to name, as for one that is away.
                    Some(RDKafkaErrorCode::OperationTimedOut) => {
                        Error::retry("the group's coordinator does not answer").remedy(format!(
                            "allow the relay to read the group {}, or check Kafka's brokers",
                            remedies.group()
                        ))
                    }
                    _ => remedies.explain_error(&error, &topic),
                }
            })
        };
        self.member()?.call(ask).await
    }

    pub(super) async fn store(&self, topic: &str, offsets: Offsets) -> Result<()> {
        let (member, topic, group) = (self.member()?, topic.to_owned(), self.options.group.clone());
        let remedies = self.options.remedies.clone();
        let committing = member.committing.clone().read_owned().await;
        let ask = move |client: &Client| {
            let _committing = committing;
            let Err(error) = offsets::commit(client, &topic, &offsets) else { return Ok(()) };
            let is_outsider = *client.context().own.borrow() == State::New
                && error.rdkafka_error_code() == Some(RDKafkaErrorCode::UnknownMemberId);
            Err(match is_outsider.then(|| offsets::members(client, &group)).flatten() {
                Some(members) => Error::retry(format!(
                    "another consumer owns the group's partitions, and Kafka takes no change while the group {group:?} has any member, whatever it reads: {members}"
                )).remedy("stop every member first, and after a kill wait 10 s"),
                None => remedies.explain_error(&error, &topic),
            })
        };
        member.call(ask).await
    }
}

impl Membership for KafkaGroup {
    async fn join(&self) -> Result<Vec<u32>> {
        let member = self.member()?;
        drop(member.committing.write().await);
        let error = loop {
            let (topic, remedies) = (self.reader.topic.clone(), self.options.remedies.clone());
            let ask = move |client: &Client| {
                let enters =
                    |from: fn(&State) -> bool| client.context().change(from, State::Joining);
                let asked = if enters(|state| *state == State::New) {
                    client.subscribe(&[&topic])
                } else if enters(|state| matches!(state, State::Revoked(_))) {
                    client.unassign()
                } else {
                    Ok(())
                };
                asked.map_err(|error| remedies.explain_error(&error, &topic))
            };
            if let Err(error) = member.call(ask).await {
                break error;
            }
            match member.wait_for(|state| *state != State::Joining).await {
                State::Assigned(assigned) => return Ok(assigned),
                State::Failed(error) => break error,
                _ => {}
            }
        };
        self.member.take();
        Err(error)
    }

    async fn revoked(&self) -> Revocation {
        let Some(member) = self.member.borrow().clone() else { return pending().await };
        match member.wait_for(|state| !matches!(state, State::Assigned(_))).await {
            State::Revoked(how) => how,
            _ => Revocation::Lost,
        }
    }

    async fn leave(&self) {
        let Some(member) = self.member.take() else { return };
        let leave = |client: &Client| Ok(client.context().change(|_| true, State::Leaving));
        member.call(leave).await.ok();
        member.wait_for(|_| false).await;
    }
}

impl Group for KafkaGroup {
    type Reader = KafkaReader;

    async fn describe(&self) -> Result<TopicDescription> {
        let (name, (topic_id, logs, count)) = (&self.reader.topic, self.logs().await?);
        let committed = self.committed(name, count).await?;
        // The three answers must be about one topic.
        if is_other_topic(topic_id, self.brokers().topic(name).await?.id) {
            return Err(Error::retry(Release::Forgotten));
        }
        let offsets = |at| {
            let stored =
                committed.get(&at).map(|(next, text)| commit_metadata::decode(*next, text));
            let (log, (committed, stamp)) = (logs.get(&at).copied(), stored.unzip());
            (at, PartitionOffsets { log, committed, stamp: stamp.flatten() })
        };
        Ok(TopicDescription { topic_id, partitions: (0..count).map(offsets).collect() })
    }

    async fn commit(&self, positions: &Positions, stamp: &Stamp) -> Result<()> {
        let offsets =
            positions.iter().map(|(&at, &it)| (at, (it.next, commit_metadata::encode(it, stamp))));
        self.store(&self.reader.topic, offsets.collect())
            .await
            .map_err(|error| error.context("cannot commit"))
    }

    fn read(&self, from: &BTreeMap<u32, u64>) -> KafkaReader {
        KafkaReader::start(self.reader.clone(), from)
    }
}
