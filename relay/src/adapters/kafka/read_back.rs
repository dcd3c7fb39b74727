//! Reads the headers of the destination's batches, for the proof that a transaction is committed.

use std::cell::RefCell;
use std::rc::Rc;

use rdkafka::error::RDKafkaErrorCode as Code;
use tokio::sync::Semaphore;

use crate::core::Error;
use crate::kafka::brokers::Brokers;
use crate::kafka::errors::code;
use crate::kafka::fetch::{self, Fetch, FetchOffset};
use crate::kafka::topic::Topic;
use crate::ports::{Isolation, Page, ReadBackError, leaderless};

/// The most fetches at once. Each takes a connection and the memory of a reply.
const MAX_FETCHES: usize = 8;
/// A guess at a record's size, so that a fetch asks for not much more than a transaction's own records.
const RECORD_BYTES: u64 = 128;

pub(super) struct ReadBack {
    brokers: Rc<Brokers>,
    name: String,
    /// The topic's metadata, which is fetched again after any failure.
    topic: RefCell<Option<Rc<Topic>>>,
    fetches: Semaphore,
}

impl ReadBack {
    pub(super) fn new(brokers: Rc<Brokers>, name: String) -> Self {
        Self { brokers, name, topic: RefCell::default(), fetches: Semaphore::new(MAX_FETCHES) }
    }

    pub(super) async fn page(
        &self,
        partition: u32,
        from: u64,
        records: u64,
        isolation: Isolation,
    ) -> Result<Page, ReadBackError> {
        let _permit = self.fetches.acquire().await;
        let known = self.topic.borrow().clone().filter(|it| it.leaders.contains_key(&partition));
        let topic = match known {
            Some(topic) => topic,
            None => Rc::new(self.brokers.topic(&self.name).await?),
        };
        let wanted = FetchOffset { partition, offset: from, last_epoch: -1 };
        let page = self.fetch(&topic, wanted, records, isolation).await;
        self.topic.replace(page.is_ok().then_some(topic));
        page
    }

    async fn fetch(
        &self,
        topic: &Topic,
        wanted: FetchOffset,
        records: u64,
        isolation: Isolation,
    ) -> Result<Page, ReadBackError> {
        let FetchOffset { partition, offset, .. } = wanted;
        let no_leader = || leaderless(partition).context(format!("topic {}", self.name));
        let leader = match topic.leaders.get(&partition) {
            None if partition >= topic.partitions => return Err(ReadBackError::Gone),
            leader => leader.ok_or_else(no_leader)?,
        };
        // A new leader can show less than the old one did, and that must not pass for a missing marker.
        // It names its end only once it has caught up.
        if isolation == Isolation::ReadUncommitted {
            let ends = self.brokers.ends(&topic.only(partition), isolation).await;
            ends.get(&partition).ok_or_else(no_leader)?;
        }
        let max_bytes = records.saturating_mul(RECORD_BYTES).clamp(16 << 10, 2 << 20);
        let max_bytes = max_bytes.try_into().unwrap_or(i32::MAX);
        let (wanted, partition_bytes) = (vec![wanted], max_bytes);
        let fetch = Fetch { wanted, isolation, max_bytes, partition_bytes, ..Fetch::default() };
        let data = loop {
            let answer = self.brokers.fetch(leader, topic, &fetch).await;
            // A throttled reply has no partitions.
            if let Some(data) = answer.map_err(|it| Error::retry(format!("{leader} {it}")))?.pop() {
                break data;
            }
        };
        match code(data.error_code) {
            Code::NoError => {}
            Code::TopicAuthorizationFailed => return Err(ReadBackError::Forbidden),
            Code::OffsetOutOfRange | Code::InvalidMessage => return Err(ReadBackError::Gone),
            code => return Err(self.brokers.remedies.explain(code, &self.name).into()),
        }
        let [stable, end] =
            [data.last_stable_offset, data.high_watermark].map(|it| it.max(0).cast_unsigned());
        let mut batches = fetch::batches(data, offset, isolation).peekable();
        if let Some(Err(_)) = batches.peek() {
            return Err(ReadBackError::Gone);
        }
        Ok(Page { batches: batches.map_while(|it| Some(it.ok()?.head)).collect(), stable, end })
    }
}
