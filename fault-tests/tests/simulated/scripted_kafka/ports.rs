//! The relay's ports, answered from a [`Script`].

use std::collections::BTreeMap;
use std::future::pending;
use std::io;

use booblik_relay::core::transaction::{BatchHead, Outcome, Spans, extend};
use booblik_relay::core::{Batch, Bounds, Error, Origin, Positions, Report, Result, TopicId};
use booblik_relay::format::commit_metadata::Stamp;
use booblik_relay::format::dead_letter::DeadLetter;
use booblik_relay::ports::*;
use tokio::io::DuplexStream;

use super::{Script, Stored, pass};

macro_rules! each_port_is_the_script {
    ($($port:ident)+) => {$(fn $port(&self) -> &Self { self })+};
}

#[allow(refining_impl_trait)]
impl Adapters for Script {
    each_port_is_the_script! {
        booblik kafka_sink booblik_sink group state_topic checkpoint handover dead_letters start_mark
    }
}

impl Dial for &Script {
    type Stream = DuplexStream;

    async fn dial(&self) -> io::Result<DuplexStream> {
        let (near, far) = tokio::io::duplex(1 << 16);
        self.dialled.borrow().as_ref().unwrap().send(far).unwrap();
        Ok(near)
    }
}

impl Sink for &Script {
    type Producer = Self;

    async fn connect(&self, _: usize) -> Result<Self> {
        Ok(self)
    }
}

impl Producer for &Script {
    fn send(&self, partition: u32, batch: Batch) -> impl Future<Output = Report> {
        self.note(format!("send {:?}", batch.offsets()));
        let state = &mut *self.state.borrow_mut();
        let log = state.destination.entry(partition).or_default();
        for _ in batch.offsets() {
            extend(&mut state.spans, partition, log.len() as u64..log.len() as u64 + 1);
            append(log, false, None);
        }
        let ack_ms = state.ack_ms.pop_front();
        async move {
            if let Some(ms) = ack_ms {
                pass(ms).await;
            }
            Report::new()
        }
    }

    async fn check(&self) -> Result<()> {
        Ok(())
    }
}

/// Appends one record or marker of the relay's producer.
pub(super) fn append(log: &mut Vec<BatchHead>, is_marker: bool, outcome: Option<Outcome>) {
    let offsets = log.len() as u64..log.len() as u64 + 1;
    log.push(BatchHead { offsets, records: 1, producer: Some(1), is_marker, outcome });
}

impl Transactor for &Script {
    async fn write(&self, partition: u32, key: &str, value: &str) -> Result<()> {
        self.note(format!("write {value}"));
        let stored = Stored { key: key.into(), value: value.into(), is_committed: true };
        self.state.borrow_mut().state_topic.as_mut().unwrap()[partition as usize].push(stored);
        Ok(())
    }

    fn take_spans(&self) -> Spans {
        std::mem::take(&mut self.state.borrow_mut().spans)
    }

    async fn commit(&self) -> Result<()> {
        self.note("end transaction");
        for log in self.state.borrow_mut().destination.values_mut() {
            if log.iter().any(|it| it.outcome.is_none()) {
                for batch in log.iter_mut() {
                    batch.outcome.get_or_insert(Outcome::Commit);
                }
                append(log, true, Some(Outcome::Commit));
            }
        }
        Ok(())
    }
}

impl Membership for &Script {
    async fn join(&self) -> Result<Vec<u32>> {
        Ok(self.state.borrow().assigned.clone())
    }

    async fn revoked(&self) -> Revocation {
        self.revoke.notified().await;
        let Some(polls) = self.state.borrow().lost_after_polls else { return Revocation::Asked };
        for _ in 0..polls {
            tokio::task::yield_now().await;
        }
        Revocation::Lost
    }

    async fn leave(&self) {
        pass(500).await;
        self.note("left the group");
    }
}

impl StateTopic for &Script {
    type Producer = Self;

    fn name(&self) -> &'static str {
        "state"
    }

    async fn partitions(&self) -> Result<Option<u32>> {
        self.note("count partitions");
        Ok(self.state.borrow().state_topic.as_ref().map(|it| it.len().try_into().unwrap()))
    }

    async fn extend(&self, partitions: u32, _: bool) -> Result<()> {
        self.note(format!("extend to {partitions}"));
        let topic = &mut self.state.borrow_mut().state_topic;
        topic.get_or_insert_default().resize_with(partitions as usize, Vec::new);
        Ok(())
    }

    async fn confirm(&self, _: u32) -> Result<()> {
        Ok(())
    }

    async fn fence(&self, _: u32, _: usize) -> Result<Self> {
        self.note("fence");
        if self.state.borrow().fails_fences { Err(Error::retry("refused")) } else { Ok(self) }
    }

    async fn bounds(&self, partition: u32) -> Result<Bounds> {
        let state = self.state.borrow();
        let count = state.state_topic.as_ref().unwrap()[partition as usize].len();
        Ok(Bounds { start: state.trimmed, end: state.trimmed + count as u64 })
    }

    async fn last(&self, at: u32, key: &str, _: u64, isolation: Isolation) -> Result<LastValue> {
        let end = self.bounds(at).await?.end;
        let (state, sees_all) =
            (&mut *self.state.borrow_mut(), isolation == Isolation::ReadUncommitted);
        if let Some(left) = state.failed_state_reads.checked_sub(1) {
            state.failed_state_reads = left;
            return Err(Error::retry("refused"));
        }
        let log = &state.state_topic.as_ref().unwrap()[at as usize];
        let last = log.iter().rfind(|it| it.key == key && (it.is_committed || sees_all));
        let reached = if state.hides_state && !sees_all { 0 } else { end };
        Ok(LastValue { value: last.map(|it| it.value.clone().into()), reached })
    }

    async fn mark(&self) -> Result<()> {
        self.note("mark the group");
        self.state.borrow_mut().is_group_marked = true;
        Ok(())
    }

    async fn is_marked(&self) -> Result<bool> {
        Ok(self.state.borrow().is_group_marked)
    }

    /// A page has one batch at most.
    async fn read_back(
        &self,
        partition: u32,
        from: u64,
        _: u64,
        isolation: Isolation,
    ) -> Result<Page, ReadBackError> {
        self.note("read back");
        let state = self.state.borrow();
        state.read_back_error.clone().map_or(Ok(()), Err)?;
        let log = state.destination.get(&partition).map_or(&[][..], Vec::as_slice);
        let show = |batch: &BatchHead| match isolation {
            Isolation::ReadCommitted if state.hides_records || state.hides_markers => None,
            Isolation::ReadCommitted => batch.outcome.map(|_| batch.clone()),
            _ if batch.is_marker => (!state.hides_markers).then(|| batch.clone()),
            Isolation::ReadUncommitted => Some(BatchHead { outcome: None, ..batch.clone() }),
        };
        let batches = log.iter().find(|it| it.offsets.start == from).and_then(show);
        let stable = log.iter().take_while(|it| it.outcome.is_some()).count() as u64;
        Ok(Page { batches: batches.into_iter().collect(), stable, end: log.len() as u64 })
    }

    async fn open_transactions(&self) -> Result<Vec<OpenTransaction>> {
        Ok(Vec::new())
    }
}

impl Group for &Script {
    type Reader = Self;

    async fn describe(&self) -> Result<TopicDescription> {
        let state = self.state.borrow();
        Ok(TopicDescription { topic_id: state.topic_id, partitions: state.source.clone() })
    }

    async fn commit(&self, positions: &Positions, stamp: &Stamp) -> Result<()> {
        for (at, &position) in positions {
            self.note(format!("commit {at}={}", position.next));
            let mut state = self.state.borrow_mut();
            let offsets = state.source.get_mut(at).unwrap();
            (offsets.committed, offsets.stamp) = (Some(position), Some(stamp.clone()));
        }
        Ok(())
    }

    fn read(&self, from: &BTreeMap<u32, u64>) -> Self {
        self.note(format!("read from {from:?}"));
        self
    }
}

impl Reader for &Script {
    async fn poll(&mut self) -> Result<Polled, ReadError> {
        let next = self.state.borrow_mut().polls.pop_front();
        match next {
            Some(polled) => polled,
            None => pending().await,
        }
    }
}

impl Handover for &Script {
    async fn peek(&self) -> Result<(Positions, Origin)> {
        let state = self.state.borrow();
        let origin = if state.files.is_empty() { Origin::FirstStart } else { Origin::Checkpoint };
        state.files_error.clone().map_or(Ok((state.files.clone(), origin)), Err)
    }

    async fn hand_over(&self) -> Result<(Positions, Origin)> {
        self.peek().await
    }
}

impl OffsetStore for &Script {
    async fn load(&mut self) -> Result<(Positions, Origin)> {
        self.peek().await
    }

    async fn save(&mut self, positions: &Positions) -> Result<()> {
        self.state.borrow_mut().files.clone_from(positions);
        Ok(())
    }
}

impl DeadLetters for &Script {
    async fn store(&self, _: &[DeadLetter]) -> Result<()> {
        unreachable!("no script has a bad record")
    }
}

impl StartMark for &Script {
    async fn read(&self) -> Option<TopicId> {
        self.state.borrow().file_mark
    }

    async fn write(&self, topic_id: TopicId) -> Result<()> {
        self.state.borrow_mut().file_mark = Some(topic_id);
        Ok(())
    }
}
