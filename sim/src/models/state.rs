//! Models a replica's client of the state topic, of the consumer group and of Kafka's transactions.

use std::rc::Rc;
use std::time::Duration;

use booblik_relay::core::batch::Batch;
use booblik_relay::core::delivery::Report;
use booblik_relay::core::error::{Error, Result};
use booblik_relay::core::position::{Bounds, Positions};
use booblik_relay::core::transaction::Spans;
use booblik_relay::format::commit_metadata::Stamp;
use booblik_relay::modes::exactly_once::state_store::POSITION;
use booblik_relay::ports::{
    Group, Isolation, LastValue, Membership, OpenTransaction, Page, Producer, ReadBackError,
    Revocation, StateTopic, Transactor,
};
use tokio::time::sleep;

use super::group_client::Client;
use super::kafka::{SimKafka, SimProducer};
use super::marked_log::MarkedLog;
use super::take_fault;
use super::transactions::{Place, StateDamage, Transactions, Writer};
use crate::history::Fault;
use crate::plan::TransactionFault;

const TRAVEL: Duration = Duration::from_millis(10);

pub struct SimState {
    pub kafka: SimKafka,
    pub member: Client,
    pub may_read: bool,
    /// Whether the process still lives. A killed process must not ask for an abort, although the
    /// simulator runs its destructors.
    pub is_alive: Rc<dyn Fn() -> bool>,
}

impl SimKafka {
    async fn coordinator<T>(&self, call: impl FnOnce(&mut Transactions) -> T) -> Result<T> {
        self.ask().await.map(|()| call(&mut self.0.borrow_mut().transactions))
    }
}

impl SimState {
    async fn read<T>(&self, read: impl FnOnce(&mut Transactions) -> T) -> Result<T> {
        sleep(TRAVEL).await;
        self.fails(|it| *it == TransactionFault::FailedRead, Fault::FailedRead)?;
        let cluster = &mut self.kafka.0.borrow_mut();
        if cluster.blocks() {
            return Err(Error::retry("Kafka does not answer"));
        }
        Ok(read(&mut cluster.transactions))
    }

    fn fails(&self, fits: fn(&TransactionFault) -> bool, fault: Fault) -> Result<()> {
        let found = take_fault(&mut self.kafka.0.borrow_mut().transactions.faults, fits);
        found.map_or(Ok(()), |_| {
            self.kafka.0.borrow().history.fired(fault);
            Err(Error::retry(fault))
        })
    }
}

impl Membership for SimState {
    async fn join(&self) -> Result<Vec<u32>> {
        self.member.join().await
    }

    async fn revoked(&self) -> Revocation {
        self.member.revoked().await
    }

    async fn leave(&self) {
        self.member.leave().await;
    }
}

impl StateTopic for SimState {
    type Producer = SimTransactor;

    fn name(&self) -> &'static str {
        "state"
    }

    async fn partitions(&self) -> Result<Option<u32>> {
        self.kafka.coordinator(|it| Some(it.state_partitions).filter(|&count| count > 0)).await
    }

    async fn extend(&self, partitions: u32, _: bool) -> Result<()> {
        self.kafka
            .coordinator(|it| it.state_partitions = it.state_partitions.max(partitions))
            .await?;
        self.member.grow(partitions);
        Ok(())
    }

    async fn confirm(&self, _: u32) -> Result<()> {
        self.member.commit(&Positions::new(), &Stamp::default()).await
    }

    async fn fence(&self, id: u32, batch_bytes: usize) -> Result<SimTransactor> {
        let epoch = loop {
            if let Some(epoch) = self.kafka.coordinator(|it| it.try_fence(id)).await? {
                break epoch;
            }
            sleep(TRAVEL).await;
        };
        self.fails(|it| *it == TransactionFault::FailedFence, Fault::FailedFence)?;
        let writer = Writer { relay: self.member.relay(), id, epoch };
        let producer = self.kafka.producer(batch_bytes, Some(writer));
        Ok(SimTransactor { producer, writer, is_alive: self.is_alive.clone() })
    }

    async fn bounds(&self, partition: u32) -> Result<Bounds> {
        let end = |it: &mut Transactions| match it.damage {
            Some(StateDamage::Emptied) => 0,
            Some(StateDamage::Garbled(at)) if at == partition => u64::MAX,
            _ => it.log(Place::State(partition)).end,
        };
        Ok(Bounds { start: 0, end: self.kafka.coordinator(end).await? })
    }

    async fn last(
        &self,
        partition: u32,
        key: &str,
        from: u64,
        isolation: Isolation,
    ) -> Result<LastValue> {
        self.read(|it| match it.damage {
            Some(StateDamage::Garbled(at)) if at == partition && key == POSITION => {
                LastValue { value: Some(b"garbage".into()), reached: u64::MAX }
            }
            Some(StateDamage::Garbled(at)) if at == partition => LastValue {
                reached: u64::MAX,
                ..it.log(Place::State(at)).last(key, from, isolation)
            },
            _ => it.log(Place::State(partition)).last(key, from, isolation),
        })
        .await
    }

    async fn mark(&self) -> Result<()> {
        self.may_read.then_some(()).ok_or(Error::retry("not authorised"))?;
        self.confirm(0).await.map(|()| self.member.group.change(|it| it.is_marked = true))
    }

    async fn is_marked(&self) -> Result<bool> {
        self.kafka.ask().await.map(|()| self.member.group.look(|it| it.is_marked))
    }

    async fn read_back(
        &self,
        partition: u32,
        from: u64,
        records: u64,
        isolation: Isolation,
    ) -> Result<Page, ReadBackError> {
        // A page holds few batches, so that reading one transaction back takes several pages.
        let most = 1 + usize::try_from(records / 4).unwrap_or(0);
        let page =
            self.read(|it| it.log(Place::Destination(partition)).page(from, most, isolation));
        let page = page.await.map_err(ReadBackError::Failed)?;
        self.may_read.then_some(page).ok_or(ReadBackError::Forbidden)
    }

    async fn open_transactions(&self) -> Result<Vec<OpenTransaction>> {
        let open = |(place, log): (&Place, &MarkedLog)| {
            let (topic, partition) = match *place {
                Place::Destination(partition) => ("destination", partition),
                Place::State(partition) => ("state", partition),
            };
            Some(OpenTransaction { topic: topic.to_owned(), partition, offset: log.open()?.0 })
        };
        self.kafka.coordinator(|it| it.logs.iter().filter_map(open).collect()).await
    }
}

pub struct SimTransactor {
    producer: SimProducer,
    writer: Writer,
    is_alive: Rc<dyn Fn() -> bool>,
}

impl Producer for SimTransactor {
    fn send(&self, partition: u32, batch: Batch) -> impl Future<Output = Report> {
        self.producer.send(partition, batch)
    }

    async fn check(&self) -> Result<()> {
        self.producer.check().await
    }
}

impl Transactor for SimTransactor {
    async fn write(&self, partition: u32, key: &str, value: &str) -> Result<()> {
        self.producer
            .kafka
            .coordinator(|it| it.write(self.writer, partition, key, value))
            .await??;
        sleep(TRAVEL).await;
        Ok(())
    }

    fn take_spans(&self) -> Spans {
        self.producer.take_spans()
    }

    async fn commit(&self) -> Result<()> {
        if self.producer.has_failed() {
            return Err(Error::retry("a record of the transaction has failed"));
        }
        let answer = self.producer.kafka.0.borrow_mut().transactions.commit(self.writer);
        answer.await.unwrap_or_else(|_| Err(Error::retry("the commit was not answered")))
    }
}

impl Drop for SimTransactor {
    fn drop(&mut self) {
        if !std::thread::panicking() && (self.is_alive)() {
            self.producer.kafka.0.borrow_mut().transactions.abort(self.writer);
        }
    }
}
