//! Wrappers that record what the relay asks of its ports, and what they answer.

use std::io::Write;
use std::rc::Rc;

use booblik_relay::decide::batch::Batch;
use booblik_relay::decide::checkpoint::Positions;
use booblik_relay::decide::delivery::{Failure, Report};
use booblik_relay::decide::event::{Event, Origin};
use booblik_relay::pipeline::ports::{Observer, OffsetStore, Producer, Sink, StoreError};

use crate::history::{Entry, Fact, Records};

#[derive(Clone)]
pub struct Witness(Rc<dyn Fn(Fact)>);

impl Witness {
    pub fn new(record: impl Fn(Fact) + 'static) -> Self {
        Self(Rc::new(record))
    }

    pub fn watch<P>(&self, port: P) -> Watched<P> {
        Watched { port, witness: self.clone() }
    }
}

/// The clock that real processes share, and that Kafka's clients stamp records with.
#[allow(clippy::disallowed_types)]
pub fn wall_clock_ms() -> u64 {
    let since = std::time::SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    u64::try_from(since.as_millis()).unwrap_or(u64::MAX)
}

/// Writes a fact as a line of JSON, in one call: processes that append to one file thus keep one
/// history, and SIGKILL takes nothing from it but the end of the line being written.
pub fn testify(mut journal: impl Write, fact: Fact) -> std::io::Result<()> {
    let line = serde_json::to_string(&Entry { at_ms: wall_clock_ms(), fact })?;
    journal.write_all(format!("\n{line}\n").as_bytes())
}

pub struct Watched<P> {
    port: P,
    witness: Witness,
}

/// What a policy did shows at no port, so it is taken from the relay's events.
impl Observer for Watched<&dyn Observer> {
    fn observe(&self, event: Event) {
        match event.clone() {
            Event::Skipped { partition, loss } | Event::DeadLettered { partition, loss } => {
                self.witness.0(Fact::Skipped { partition, loss })
            }
            Event::Halted { partition, halt } => self.witness.0(Fact::Halted { partition, halt }),
            _ => {}
        }
        self.port.observe(event);
    }
}

impl<S: OffsetStore> OffsetStore for Watched<S> {
    async fn load(&mut self) -> Result<(Positions, Origin), StoreError> {
        let loaded = self.port.load().await?;
        self.witness.0(Fact::Loaded(loaded.0.clone()));
        Ok(loaded)
    }

    async fn save(&mut self, positions: &Positions) -> Result<(), StoreError> {
        self.witness.0(Fact::SaveBegan(positions.clone()));
        self.port.save(positions).await?;
        self.witness.0(Fact::SaveCompleted(positions.clone()));
        Ok(())
    }
}

impl<K: Sink> Sink for Watched<K> {
    type Producer = Watched<K::Producer>;

    async fn connect(&self, batch_bytes: usize) -> Result<Self::Producer, String> {
        Ok(self.witness.watch(self.port.connect(batch_bytes).await?))
    }
}

impl<P: Producer> Producer for Watched<P> {
    fn send(&self, partition: u32, batch: Batch) -> impl Future<Output = Report> {
        let records = Records::of(partition, &batch);
        self.witness.0(Fact::Sent(records.clone()));
        let mut awaited = Awaited { records, witness: &self.witness, report: None };
        let flush = self.port.send(partition, batch);
        async move { awaited.report(flush.await) }
    }

    async fn check(&self) -> Result<(), String> {
        self.port.check().await
    }

    async fn work(&self) -> String {
        self.port.work().await
    }
}

/// Records its outcome when it is dropped, so that a flush that nobody waits for is in doubt.
struct Awaited<'a> {
    records: Records,
    witness: &'a Witness,
    report: Option<Report>,
}

impl Awaited<'_> {
    fn report(&mut self, report: Report) -> Report {
        self.report.insert(report).clone()
    }
}

impl Drop for Awaited<'_> {
    fn drop(&mut self) {
        let outcome = |index| self.report.as_ref().map(|report| report.get(&index));
        let is_good = |index| outcome(index) == Some(None);
        // A record that was refused for what it is, or with one that was, is surely not written.
        let is_doubted = |index| {
            !matches!(
                outcome(index),
                Some(None | Some(Failure::TooLarge | Failure::Bad(_) | Failure::Bystander))
            )
        };
        let acknowledged = self.records.runs((0..).map(is_good)).map(Fact::Acknowledged);
        let doubted = self.records.runs((0..).map(is_doubted)).map(Fact::Doubted);
        acknowledged.chain(doubted).for_each(&*self.witness.0);
    }
}
