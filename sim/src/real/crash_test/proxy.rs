//! Stands where the simulated Kafka would, and hands each request to a real broker.
//!
//! It puts the harness's ports into every address that Kafka gives out, so that the program stays behind the
//! link and its faults. It reports fetches and commits, as the simulated Kafka does.

use std::cell::Cell;
use std::io;
use std::net::SocketAddr;

use anyhow::{Context, Result};
use booblik_relay::core::address::Address;
use booblik_relay::kafka::decode::decode;
use booblik_relay::kafka::record_batch::Batches;
use booblik_relay::ports::Dial;
use bytes::{Buf, Bytes};
use futures_util::stream::{self, StreamExt, TryStreamExt};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{
    ApiKey, ApiVersionsResponse, BrokerId, FetchRequest, FetchResponse, FindCoordinatorResponse,
    HeartbeatResponse, MetadataResponse, OffsetCommitRequest, OffsetCommitResponse, ProduceRequest,
    RequestHeader, ResponseHeader,
};
use kafka_protocol::protocol::{Decodable, Encodable, StrBytes};
use tokio::io::{AsyncWriteExt, DuplexStream};
use tokio::sync::mpsc::UnboundedSender;
use uuid::Uuid;

use super::link::{Port, read_frame};
use super::real_topic::RealTopic;
use crate::history::Fact;

/// The newest version that the program is offered of each request that is read here. A later Produce or Fetch, and
/// any `DescribeCluster`, would give away a broker's own address.
const NEWEST: [(ApiKey, i16); 8] = [
    (ApiKey::ApiVersions, NEWEST_GREETING),
    (ApiKey::Metadata, 12),
    (ApiKey::FindCoordinator, 4),
    (ApiKey::Fetch, 15),
    (ApiKey::Produce, 9),
    (ApiKey::OffsetCommit, 9),
    (ApiKey::Heartbeat, 4),
    (ApiKey::DescribeCluster, -1),
];
const NEWEST_GREETING: i16 = 3;

pub(super) struct Proxy {
    pub(super) topic: RealTopic,
    /// The next heartbeat is told that the group rebalances. The member then joins again, which makes it so.
    pub(super) rebalances: Cell<bool>,
    /// The harness's address for each of the topic's brokers.
    stand_ins: Vec<SocketAddr>,
    /// What the program was last told that the topic's id is.
    topic_id: Cell<Uuid>,
    facts: UnboundedSender<Fact>,
}

/// A request or a reply, without its length.
struct Frame {
    header: Bytes,
    body: Bytes,
    version: i16,
}

impl Frame {
    fn split<H: Decodable>(frame: Vec<u8>, header_version: i16, version: i16) -> Result<Self> {
        let frame = Bytes::from(frame).split_off(4);
        let mut body = frame.clone();
        H::decode(&mut body, header_version)?;
        Ok(Self { header: frame.slice(..frame.len() - body.len()), body, version })
    }

    fn read<T: Decodable>(&self) -> Result<T> {
        Ok(decode(self.body.clone(), self.version)?)
    }

    fn edit<T: Decodable + Encodable>(&mut self, change: impl FnOnce(&mut T)) -> Result<()> {
        let (mut message, mut body) = (self.read()?, Vec::new());
        change(&mut message);
        message.encode(&mut body, self.version)?;
        self.body = body.into();
        Ok(())
    }

    fn bytes(&self) -> Result<Vec<u8>> {
        let length = u32::try_from(self.header.len() + self.body.len())?;
        Ok([&length.to_be_bytes(), &self.header[..], &self.body].concat())
    }
}

impl Proxy {
    pub(super) fn new(topic: RealTopic, ports: &[Port], facts: UnboundedSender<Fact>) -> Self {
        let stand_ins = ports.iter().map(|it| it.address).collect();
        Self { topic, rebalances: Cell::default(), stand_ins, topic_id: Cell::default(), facts }
    }

    /// Serves the port of one broker until accepting fails. However a connection ends, the others go on.
    pub(super) async fn serve(&self, broker: usize, port: &Port) -> io::Error {
        let (address, accepted) =
            (&self.topic.brokers[broker].1, stream::repeat(()).then(|()| port.accept()));
        let carry = async |client| self.carry(client, address).await.or(Ok(()));
        let ended = accepted.try_for_each_concurrent(None, carry).await;
        ended.err().unwrap_or(io::ErrorKind::NotConnected.into())
    }

    /// Kafka, too, serves a connection's requests one at a time. So a commit is reported even if its sender dies.
    async fn carry(&self, mut client: DuplexStream, address: &Address) -> Result<()> {
        let mut broker = address.dial().await?;
        loop {
            let mut frame = read_frame(&mut client).await?;
            let mut head = &frame[4..];
            let (key, mut version) = (head.try_get_i16()?, head.try_get_i16()?);
            let key = ApiKey::try_from(key).ok().context("no such request")?;
            let header_version = key.request_header_version(version);
            // Kafka answers a version that it does not know in version 0, and the client then asks again.
            if key == ApiKey::ApiVersions && version > NEWEST_GREETING {
                frame[6..8].copy_from_slice(&i16::MAX.to_be_bytes());
                version = 0;
            }
            let mut request = Frame::split::<RequestHeader>(frame, header_version, version)?;
            if key == ApiKey::Fetch {
                // Without a fetch session, every request names all its partitions.
                request.edit(|it: &mut FetchRequest| it.session_epoch = -1)?;
            }
            broker.write_all(&request.bytes()?).await?;
            if key == ApiKey::Produce && request.read::<ProduceRequest>()?.acks == 0 {
                continue;
            }
            let frame = read_frame(&mut broker).await?;
            let header_version = key.response_header_version(version);
            let mut reply = Frame::split::<ResponseHeader>(frame, header_version, version)?;
            self.pass_on(key, &request, &mut reply)?;
            client.write_all(&reply.bytes()?).await?;
        }
    }

    fn pass_on(&self, key: ApiKey, request: &Frame, reply: &mut Frame) -> Result<()> {
        match key {
            ApiKey::ApiVersions => reply.edit(|it: &mut ApiVersionsResponse| {
                it.api_keys.retain_mut(|offer| {
                    let newest = NEWEST.iter().find(|it| it.0 as i16 == offer.api_key);
                    offer.max_version = offer.max_version.min(newest.map_or(i16::MAX, |it| it.1));
                    offer.max_version >= offer.min_version
                });
            })?,
            ApiKey::Metadata => reply.edit(|it: &mut MetadataResponse| {
                for broker in &mut it.brokers {
                    self.redirect(broker.node_id, &mut broker.host, &mut broker.port);
                }
                let own = it.topics.iter().find(|it| it.name.iter().any(|it| self.is_own(it)));
                let known = own.map(|it| it.topic_id).filter(|id| !id.is_nil());
                self.topic_id.set(known.unwrap_or(self.topic_id.get()));
            })?,
            ApiKey::FindCoordinator => reply.edit(|it: &mut FindCoordinatorResponse| {
                // Version 4 has a list in place of the one coordinator.
                if it.coordinators.is_empty() {
                    self.redirect(it.node_id, &mut it.host, &mut it.port);
                }
                for it in &mut it.coordinators {
                    self.redirect(it.node_id, &mut it.host, &mut it.port);
                }
            })?,
            ApiKey::Heartbeat if self.rebalances.take() => {
                reply.edit(|it: &mut HeartbeatResponse| {
                    it.error_code = ResponseError::RebalanceInProgress.code();
                })?;
            }
            ApiKey::Fetch => self.report_fetch(&request.read()?, reply.read()?),
            ApiKey::OffsetCommit => self.report_commit(&request.read()?, &reply.read()?),
            _ => {}
        }
        Ok(())
    }

    fn is_own(&self, topic: &str) -> bool {
        topic == self.topic.name
    }

    fn redirect(&self, node: BrokerId, host: &mut StrBytes, port: &mut i32) {
        let mut known = self.topic.brokers.iter().zip(&self.stand_ins);
        if let Some((_, stand_in)) = known.find(|((id, _), _)| *id == node.0) {
            (*host, *port) = (stand_in.ip().to_string().into(), stand_in.port().into());
        }
    }

    /// From version 13 on, a fetch has a topic's id in place of its name.
    fn report_fetch(&self, request: &FetchRequest, reply: FetchResponse) {
        let is_own =
            |name: &str, id: Uuid| self.is_own(name) || (!id.is_nil() && id == self.topic_id.get());
        let asked = request.topics.iter().filter(|it| is_own(&it.topic, it.topic_id));
        let asked = asked.flat_map(|it| &it.partitions);
        let answers = reply.responses.into_iter().filter(|it| is_own(&it.topic, it.topic_id));
        for answer in answers.flat_map(|it| it.partitions).filter(|it| it.error_code == 0) {
            let Some(asked) = asked.clone().find(|it| it.partition == answer.partition_index)
            else {
                continue;
            };
            let (partition, from) =
                (asked.partition.cast_unsigned(), asked.fetch_offset.cast_unsigned());
            let batches = Batches::new(answer.records.unwrap_or_default(), from, u64::MAX, None);
            let end = batches.flatten().last().map_or(from, |it| it.head.offsets.end);
            self.facts.send(Fact::Fetched { partition, offsets: from..end }).ok();
        }
    }

    fn report_commit(&self, request: &OffsetCommitRequest, reply: &OffsetCommitResponse) {
        let answers = reply.topics.iter().filter(|it| self.is_own(&it.name));
        let stored = answers.flat_map(|it| &it.partitions).filter(|it| it.error_code == 0);
        let asked = request.topics.iter().filter(|it| self.is_own(&it.name));
        let offsets = asked
            .flat_map(|it| &it.partitions)
            .filter(|asked| stored.clone().any(|it| it.partition_index == asked.partition_index))
            .map(|it| {
                (it.partition_index.cast_unsigned(), it.committed_offset.max(0).cast_unsigned())
            });
        self.facts.send(Fact::Committed { relay: None, offsets: offsets.collect() }).ok();
    }
}
