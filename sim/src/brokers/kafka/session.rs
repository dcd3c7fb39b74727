//! Serves a broker's connections, each one request at a time as Kafka does. The faults that lose, delay
//! or cut a request or its reply strike here.

use std::cell::RefCell;
use std::io;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use booblik_relay::kafka::decode::decode;
use booblik_relay::ports::Socket;
use bytes::{Buf, Bytes};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::fetch_response::PartitionData;
use kafka_protocol::messages::{
    ApiKey, EndTxnRequest, EndTxnResponse, FetchRequest, FetchResponse, GroupId,
    InitProducerIdRequest, InitProducerIdResponse, JoinGroupRequest, JoinGroupResponse,
    ProduceRequest, RequestHeader, ResponseHeader, SyncGroupRequest, SyncGroupResponse,
};
use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{Instant, sleep};

use super::cluster::{Call, Cluster, Event};
use super::faults::take_fault;
use super::group::Group;
use super::produce::Produced;
use super::read::SERVED;
use crate::history::Fault;
use crate::plan::{KafkaFault, TransactionFault};

/// Kafka's `socket.request.max.bytes`. A longer request closes its connection.
const MAX_REQUEST_BYTES: u32 = 100 << 20;
/// How often a request that has to wait looks again.
const POLL: Duration = Duration::from_millis(10);

/// A handle to a cluster. All its clones are the same cluster.
#[derive(Clone)]
pub struct Kafka(pub Rc<RefCell<Cluster>>);

struct Session<'a, S> {
    cluster: &'a RefCell<Cluster>,
    stream: S,
    call: Call,
    correlation_id: i32,
}

impl Kafka {
    pub fn new(cluster: Cluster) -> Self {
        Self(Rc::new(RefCell::new(cluster)))
    }

    /// Serves one broker until accepting fails. Dropping the future closes that broker's connections.
    pub async fn serve<S: Socket>(
        &self,
        broker: usize,
        accept: impl AsyncFn() -> io::Result<S>,
    ) -> io::Error {
        let mut sessions = FuturesUnordered::new();
        loop {
            let mut accepting = pin!(accept());
            let accepted = loop {
                tokio::select! {
                    biased;
                    accepted = &mut accepting => break accepted,
                    Some(_) = sessions.next() => {}
                }
            };
            let call = Call { broker, version: 0, client: "".into() };
            match accepted {
                Ok(stream) => sessions
                    .push(Session { cluster: &self.0, stream, call, correlation_id: 0 }.run()),
                Err(error) => return error,
            }
        }
    }
}

impl<S: Socket> Session<'_, S> {
    /// Any error closes the connection, which is Kafka's only answer to a request that it cannot read.
    async fn run(mut self) -> Result<()> {
        loop {
            let length = self.stream.read_u32().await?;
            ensure!(length <= MAX_REQUEST_BYTES, "the request is too long");
            let mut frame = vec![0; length as usize];
            self.stream.read_exact(&mut frame).await?;
            while self.cluster.borrow_mut().blocks() {
                sleep(POLL).await;
            }
            self.answer(frame.into()).await?;
        }
    }

    async fn answer(&mut self, mut body: Bytes) -> Result<()> {
        let mut start = &body[..];
        let (key, version) = (start.try_get_i16()?, start.try_get_i16()?);
        let &(key, oldest, newest) =
            SERVED.iter().find(|it| it.0 as i16 == key).context("no such request")?;
        let header = RequestHeader::decode(&mut body, key.request_header_version(version))?;
        (self.call.version, self.correlation_id) = (version, header.correlation_id);
        self.call.client = header.client_id.unwrap_or_default().to_string().into();
        let (cluster, call) = (self.cluster, &self.call.clone());
        let frame = match key {
            ApiKey::ApiVersions if version > newest => {
                self.call.version = 0;
                self.frame(
                    &cluster
                        .borrow()
                        .api_versions()
                        .with_error_code(ResponseError::UnsupportedVersion.code()),
                )
            }
            _ if !(oldest..=newest).contains(&version) => bail!("no such version"),
            ApiKey::Produce => return self.produce(decode(body, version)?).await,
            ApiKey::InitProducerId => return self.init_producer(&decode(body, version)?).await,
            ApiKey::EndTxn => return self.end_transaction(decode(body, version)?).await,
            ApiKey::Fetch => self.frame(&self.fetch(&decode(body, version)?).await),
            ApiKey::AddPartitionsToTxn => {
                self.frame(&cluster.borrow_mut().add_partitions(call, &decode(body, version)?))
            }
            ApiKey::Metadata => self.frame(&cluster.borrow().metadata(decode(body, version)?)),
            ApiKey::ListOffsets => {
                self.frame(&cluster.borrow().list_offsets(call, &decode(body, version)?))
            }
            ApiKey::FindCoordinator => {
                self.frame(&cluster.borrow().find_coordinator(&decode(body, version)?))
            }
            ApiKey::DescribeConfigs => {
                self.frame(&cluster.borrow().describe_configs(decode(body, version)?))
            }
            ApiKey::CreateTopics => {
                self.frame(&cluster.borrow_mut().create_topics(decode(body, version)?))
            }
            ApiKey::JoinGroup => self.frame(&self.join(decode(body, version)?).await),
            ApiKey::SyncGroup => self.frame(&self.sync(&decode(body, version)?).await),
            ApiKey::Heartbeat => {
                self.frame(&cluster.borrow_mut().heartbeat(call, &decode(body, version)?))
            }
            ApiKey::LeaveGroup => {
                self.frame(&cluster.borrow_mut().leave(call, &decode(body, version)?))
            }
            ApiKey::DescribeGroups => {
                self.frame(&cluster.borrow_mut().describe_groups(call, decode(body, version)?))
            }
            ApiKey::OffsetCommit => {
                self.frame(&cluster.borrow_mut().commit_offsets(call, decode(body, version)?))
            }
            ApiKey::OffsetFetch => {
                self.frame(&cluster.borrow().fetch_offsets(call, decode(body, version)?))
            }
            _ => self.frame(&cluster.borrow().api_versions()),
        };
        Ok(self.stream.write_all(&frame?).await?)
    }

    fn frame<R: Encodable + HeaderVersion>(&self, reply: &R) -> Result<Vec<u8>> {
        let (mut frame, version) = (Vec::new(), self.call.version);
        let header = ResponseHeader::default().with_correlation_id(self.correlation_id);
        header.encode(&mut frame, R::header_version(version))?;
        reply.encode(&mut frame, version)?;
        Ok([&u32::try_from(frame.len())?.to_be_bytes(), &frame[..]].concat())
    }

    /// Sends a reply. With a fault, the connection breaks in the middle of it.
    async fn reply<R: Encodable + HeaderVersion>(
        &mut self,
        reply: &R,
        cut: Option<Fault>,
    ) -> Result<()> {
        let frame = self.frame(reply)?;
        let Some(fault) = cut else { return Ok(self.stream.write_all(&frame).await?) };
        self.cluster.borrow().fired(fault);
        let bytes = self.cluster.borrow_mut().rng.usize(..frame.len());
        self.stream.write_all(&frame[..bytes]).await?;
        bail!(fault)
    }

    /// Waits as a fault asks. The connection's later requests wait too.
    async fn hold(&self, ms: u64) {
        if ms > 0 {
            self.cluster.borrow_mut().stay_busy(ms);
            sleep(Duration::from_millis(ms)).await;
        }
    }

    fn lose(&self, fault: Fault) -> Result<()> {
        self.cluster.borrow().fired(fault);
        bail!(fault)
    }

    async fn produce(&mut self, mut request: ProduceRequest) -> Result<()> {
        let (fault, Produced { mut reply, acknowledged, is_silenced, .. }) = {
            let mut cluster = self.cluster.borrow_mut();
            cluster.tamper.iter_mut().for_each(|tamper| tamper.produce(&mut request));
            let fault = cluster.batch_fault(&self.call, &request);
            if let Some(KafkaFault::LateRequest { ms }) = fault {
                let due_ms = cluster.now_ms + u64::from(ms);
                cluster.stay_busy(ms.into());
                cluster.late_batches.push((due_ms, self.call.clone(), request.clone()));
            }
            match fault {
                Some(KafkaFault::LostRequest | KafkaFault::LateRequest { .. }) => {
                    (fault, Produced::default())
                }
                _ => (fault, cluster.produce(&self.call, &request, fault)),
            }
        };
        match fault {
            Some(KafkaFault::LostRequest) => return self.lose(Fault::LostRequest),
            Some(KafkaFault::LateRequest { .. }) => return self.lose(Fault::LateRequest),
            _ if is_silenced => {
                tokio::io::copy(&mut self.stream, &mut tokio::io::sink()).await?;
                bail!("the client has given up");
            }
            Some(KafkaFault::CutReply) => return self.reply(&reply, Some(Fault::CutReply)).await,
            Some(KafkaFault::SlowAck { ms: ms @ 1.. }) => {
                self.cluster.borrow().fired(Fault::SlowAck);
                self.hold(ms.into()).await;
            }
            _ => {}
        }
        if request.acks != 0 {
            {
                let mut cluster = self.cluster.borrow_mut();
                cluster.tamper.iter_mut().for_each(|tamper| tamper.produced(&mut reply));
                for (place, index) in acknowledged {
                    (cluster.observer)(Event::Acknowledged(place, cluster.stored(place, index)));
                }
            }
            self.reply(&reply, None).await?;
        }
        // A throttled client gets its answer at once, and its connection is not read for that long.
        self.hold(reply.throttle_time_ms.unsigned_abs().into()).await;
        Ok(())
    }

    fn transaction_fault(
        &self,
        fits: impl Fn(&TransactionFault) -> bool,
    ) -> Option<TransactionFault> {
        take_fault(&mut self.cluster.borrow_mut().faults.transactions, fits)
    }

    async fn init_producer(&mut self, request: &InitProducerIdRequest) -> Result<()> {
        let producer = self.cluster.borrow_mut().init_producer(&self.call, request);
        let (id, epoch) = producer.unwrap_or((-1, -1));
        let mut reply = InitProducerIdResponse::default()
            .with_producer_id(id.into())
            .with_producer_epoch(epoch);
        reply.error_code = producer.err().map_or(0, |error| error.code());
        self.cluster
            .borrow_mut()
            .tamper
            .iter_mut()
            .for_each(|tamper| tamper.initialised(&mut reply));
        let fences = request.transactional_id.is_some() && producer.is_ok();
        let fault = self.transaction_fault(|it| fences && *it == TransactionFault::FailedFence);
        self.reply(&reply, fault.map(|_| Fault::FailedFence)).await
    }

    async fn end_transaction(&mut self, request: EndTxnRequest) -> Result<()> {
        use TransactionFault::{
            DelayedAbort, DelayedCommit, LostCommit, LostReply, RepeatedCommit, SlowCommit, Timeout,
        };
        let id = request.transactional_id.as_str();
        let (is_here, known) = {
            let cluster = self.cluster.borrow();
            (
                cluster.coordinator(id) == self.call.broker,
                cluster.ids.get(id).map(|it| (it.opened, it.producer)),
            )
        };
        let fault = self.transaction_fault(|it| match it {
            LostCommit
            | LostReply
            | SlowCommit { .. }
            | DelayedCommit
            | RepeatedCommit
            | Timeout => is_here && request.committed,
            fault => is_here && !request.committed && *fault == DelayedAbort,
        });
        match fault.zip(known) {
            Some((LostCommit, _)) => return self.lose(Fault::LostCommit),
            Some((SlowCommit { ms }, _)) => {
                self.cluster.borrow().fired(Fault::SlowCommit);
                self.hold(ms.into()).await;
            }
            Some((fault @ (DelayedCommit | DelayedAbort | RepeatedCommit), (opened, _))) => {
                self.cluster.borrow_mut().late_ends.push((
                    opened,
                    fault,
                    self.call.clone(),
                    request.clone(),
                ));
                ensure!(fault == RepeatedCommit, "the request is delayed");
            }
            Some((Timeout, (_, producer)))
                if producer == (request.producer_id.0, request.producer_epoch) =>
            {
                self.cluster.borrow().fired(Fault::TransactionTimeout);
                self.cluster.borrow_mut().fence(id);
            }
            _ => {}
        }
        let reply = match self.cluster.borrow_mut().end_transaction(&self.call, &request, None) {
            Ok((id, epoch)) => {
                EndTxnResponse::default().with_producer_id(id.into()).with_producer_epoch(epoch)
            }
            Err(error) => EndTxnResponse::default().with_error_code(error.code()),
        };
        self.reply(&reply, (fault == Some(LostReply)).then_some(Fault::LostCommitReply)).await
    }

    /// Holds a request until its group has an answer or an error.
    async fn ask_group<T>(
        &self,
        id: &GroupId,
        ask: impl Fn(&mut Group, u64) -> Result<Option<T>, ResponseError>,
    ) -> Result<T, ResponseError> {
        loop {
            if let Some(answer) = self.cluster.borrow_mut().with_group(&self.call, id, &ask)? {
                return Ok(answer);
            }
            sleep(POLL).await;
        }
    }

    async fn join(&self, request: JoinGroupRequest) -> JoinGroupResponse {
        let id = request.group_id.clone();
        let member = self
            .cluster
            .borrow_mut()
            .with_group(&self.call, &id, |group, now_ms| group.join(request, now_ms));
        let joined = self.ask_group(&id, |group, _| group.joined(&member.clone()?)).await;
        joined.unwrap_or_else(|error| JoinGroupResponse::default().with_error_code(error.code()))
    }

    async fn sync(&self, request: &SyncGroupRequest) -> SyncGroupResponse {
        match self.ask_group(&request.group_id, |group, now_ms| group.sync(request, now_ms)).await {
            Ok(assignment) => SyncGroupResponse::default().with_assignment(assignment),
            Err(error) => SyncGroupResponse::default().with_error_code(error.code()),
        }
    }

    /// Holds a fetch until it has a record or an error, or its time is over.
    async fn fetch(&self, request: &FetchRequest) -> FetchResponse {
        let deadline =
            Instant::now() + Duration::from_millis(request.max_wait_ms.try_into().unwrap_or(0));
        loop {
            let reply = self.cluster.borrow().fetch(&self.call, request);
            let has_news = |it: &PartitionData| {
                it.error_code != 0 || it.records.iter().any(|it| !it.is_empty())
            };
            if reply.responses.iter().flat_map(|it| &it.partitions).any(has_news)
                || Instant::now() >= deadline
            {
                return reply;
            }
            sleep(POLL).await;
        }
    }
}
