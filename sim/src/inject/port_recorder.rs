//! Wrappers that record what the relay asks of its ports, and what they answer.

use std::io::Write;
use std::rc::Rc;

use booblik_relay::core::batch::Batch;
use booblik_relay::core::delivery::{Failure, Report};
use booblik_relay::core::error::{Error, Result};
use booblik_relay::core::event::{Event, Origin};
use booblik_relay::core::position::Positions;
use booblik_relay::core::transaction::Spans;
use booblik_relay::ports::{Observer, OffsetStore, Producer, Sink, Transactor};

use crate::history::{Entry, Fact, Records};

#[derive(Clone)]
pub struct PortRecorder(Rc<dyn Fn(Fact)>);

impl PortRecorder {
    pub fn new(record: impl Fn(Fact) + 'static) -> Self {
        Self(Rc::new(record))
    }

    pub fn watch<P>(&self, port: P) -> Recorded<P> {
        Recorded { port, recorder: self.clone() }
    }
}

/// Reads the clock that real processes share, and that Kafka's clients stamp records with.
#[allow(clippy::disallowed_types)]
pub fn wall_clock_ms() -> u64 {
    let since = std::time::SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    u64::try_from(since.as_millis()).unwrap_or(u64::MAX)
}

/// Appends a fact as a line of JSON, in a single write. Several processes can thus append to one
/// journal, and SIGKILL can cut off only the line that is being written.
pub fn append_fact(mut journal: impl Write, fact: Fact) -> std::io::Result<()> {
    let line = serde_json::to_string(&Entry { at_ms: wall_clock_ms(), fact })?;
    journal.write_all(format!("\n{line}\n").as_bytes())
}

pub struct Recorded<P> {
    port: P,
    recorder: PortRecorder,
}

/// No port shows a skip or a halt, so the recorder takes those from the relay's events.
impl Observer for Recorded<&dyn Observer> {
    fn observe(&self, event: Event) {
        match event.clone() {
            Event::Skipped { partition, loss } | Event::DeadLettered { partition, loss } => {
                self.recorder.0(Fact::Skipped { partition, loss })
            }
            Event::Halted { partition, halt } => self.recorder.0(Fact::Halted { partition, halt }),
            _ => {}
        }
        self.port.observe(event);
    }
}

impl<S: OffsetStore> OffsetStore for Recorded<S> {
    async fn load(&mut self) -> Result<(Positions, Origin)> {
        let loaded = self.port.load().await?;
        self.recorder.0(Fact::Loaded(loaded.0.clone()));
        Ok(loaded)
    }

    async fn save(&mut self, positions: &Positions) -> Result<()> {
        self.recorder.0(Fact::SaveBegan(positions.clone()));
        self.port.save(positions).await?;
        self.recorder.0(Fact::SaveCompleted(positions.clone()));
        Ok(())
    }
}

impl<K: Sink> Sink for Recorded<K> {
    type Producer = Recorded<K::Producer>;

    async fn connect(&self, batch_bytes: usize) -> Result<Self::Producer> {
        Ok(self.recorder.watch(self.port.connect(batch_bytes).await?))
    }
}

impl<P: Producer> Producer for Recorded<P> {
    fn send(&self, partition: u32, batch: Batch) -> impl Future<Output = Report> {
        let records = Records::of(partition, &batch);
        self.recorder.0(Fact::Sent(records.clone()));
        let mut awaited = Awaited { records, recorder: &self.recorder, report: None };
        let flush = self.port.send(partition, batch);
        async move { awaited.report(flush.await) }
    }

    async fn check(&self) -> Result<()> {
        self.port.check().await
    }

    async fn work(&self) -> Error {
        self.port.work().await
    }
}

impl<P: Transactor> Transactor for Recorded<P> {
    async fn write(&self, partition: u32, key: &str, value: &str) -> Result<()> {
        self.port.write(partition, key, value).await
    }

    fn take_spans(&self) -> Spans {
        self.port.take_spans()
    }

    async fn commit(&self) -> Result<()> {
        self.port.commit().await
    }
}

/// A send that awaits its report. It records the outcome when it is dropped, so that an abandoned
/// send counts as doubted.
struct Awaited<'a> {
    records: Records,
    recorder: &'a PortRecorder,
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
        // Kafka has certainly not written a record that it refused as bad or too large, or one in
        // the same batch.
        let is_doubted = |index| {
            !matches!(
                outcome(index),
                Some(None | Some(Failure::TooLarge | Failure::Bad(_) | Failure::Bystander))
            )
        };
        let acknowledged = self.records.runs((0..).map(is_good)).map(Fact::Acknowledged);
        let doubted = self.records.runs((0..).map(is_doubted)).map(Fact::Doubted);
        acknowledged.chain(doubted).for_each(&*self.recorder.0);
    }
}
