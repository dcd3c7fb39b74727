//! One scenario while it plays: the program's starts and ends, the waits, and the closing sequence.
//!
//! Everything that waits does so through [`Scene::tick`], which keeps the history current. A wait for records ends
//! when none has arrived for `--patience`, so a slow program is not hurried and a stuck one is not waited for.

use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Result, bail};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::{Instant, sleep_until};

use super::disk::Disk;
use super::journal::Journal;
use super::link::Mode;
use super::program::{Launch, Output, Program};
use super::stage::{PARTITIONS, Side, Stage};
use super::state::{self, Listing};
use crate::history::{Fact, Fault};

const TICK: Duration = Duration::from_millis(10);
/// The brokers and the history keep all that the program writes, so it may write only this much.
const MAX_WRITTEN_BYTES: usize = 256 << 20;
/// How often a program that has exited is started again, if no new record arrives in between.
const MAX_RESTARTS: u32 = 3;
/// A wait ends after this many times the patience, even if records still trickle in.
const MAX_PATIENCES: u64 = 30;
/// A real Kafka keeps the place of a killed member for its session timeout, which is 45 s by default.
const SESSION_MS: u64 = 60_000;
/// A program has saved once its state has not changed for this long, or after ten times as long.
const SAVED_MS: u64 = 300;
/// A program counts as halted only once nothing has arrived for this long. A loop that retries shows meanwhile.
const QUIET_MS: u64 = 2500;

/// The error with which a scenario leaves out its other steps, because the program has stopped relaying.
#[derive(Debug, thiserror::Error)]
#[error("the program has stopped relaying")]
pub(super) struct Stuck;

/// All that shows where the program has got to: its files, and its group's offsets.
type Saved = (Listing, Vec<u64>);

pub(super) struct Scene<'a> {
    pub(super) stage: &'a Stage,
    pub(super) facts: UnboundedReceiver<Fact>,
    pub(super) journal: Journal,
    pub(super) launch: Launch,
    pub(super) state_dir: PathBuf,
    /// Only a scenario with a power cut has this, and has its program traced.
    pub(super) disk: Option<Arc<Mutex<Disk>>>,
    pub(super) patience_ms: u64,
    /// This is added to the patience for as long as the program may have a silent connection, or wait for its group.
    pub(super) grace_ms: u64,
    pub(super) outage_ms: u64,
    pub(super) program: Option<Program>,
    /// The harness has sent SIGKILL, or has arranged for it to be sent.
    pub(super) is_doomed: bool,
    /// How many records had arrived at the last restart after an exit, and how many restarts have found that many.
    pub(super) restarts: (u64, u32),
    /// What the program had saved when the newest records were appended.
    pub(super) saved_before: Saved,
}

impl Scene<'_> {
    /// Records what the brokers have reported so far.
    pub(super) fn drain(&mut self) {
        while let Ok(fact) = self.facts.try_recv() {
            self.journal.observe(fact);
        }
    }

    pub(super) fn record(&mut self, fact: Fact) {
        self.drain();
        self.journal.record(fact);
    }

    pub(super) fn is_flooded(&self) -> bool {
        self.journal.written_bytes.max(self.stage.kafka_bytes.get()) > MAX_WRITTEN_BYTES
    }

    /// Lets the brokers and the program work for a moment.
    pub(super) async fn tick(&mut self) {
        let end = Instant::now() + TICK;
        while Instant::now() < end {
            let output = tokio::select! {
                biased;
                Some(output) = async { Some(self.program.as_mut()?.next().await) } => output,
                () = sleep_until(end) => break,
            };
            match output {
                Output::Line(line) => self.record(Fact::Logged(line)),
                Output::End(status) => {
                    let quit =
                        status.filter(|it| !(self.is_doomed && it.signal() == Some(libc::SIGKILL)));
                    let quit = quit
                        .map(|it| Fact::Quit { status: it.to_string(), is_success: it.success() });
                    self.record(quit.unwrap_or(Fact::Crashed(None)));
                    self.program = None;
                    self.stage.destination().on_ack.take();
                }
            }
        }
        self.drain();
    }

    /// Waits for a condition for at most `ms`, and returns whether it holds.
    pub(super) async fn within(
        &mut self,
        ms: u64,
        mut holds: impl FnMut(&mut Self) -> bool,
    ) -> bool {
        let end_ms = self.journal.now_ms() + ms;
        self.drain();
        while !holds(self) {
            if self.journal.now_ms() >= end_ms || self.is_flooded() {
                return false;
            }
            self.tick().await;
        }
        true
    }

    /// Waits for a condition for as long as new records arrive. A program that exits without cause is started
    /// again, as in production, to learn whether it has also lost records.
    pub(super) async fn until(&mut self, mut holds: impl FnMut(&mut Self) -> bool) -> Result<()> {
        let began_ms = self.journal.now_ms();
        self.drain();
        while !holds(self) {
            let checker = &self.journal.checker;
            let (now_ms, limit_ms) = (self.journal.now_ms(), self.patience_ms + self.grace_ms);
            let is_overlong = now_ms - began_ms > MAX_PATIENCES * limit_ms;
            let waited_ms =
                now_ms - began_ms.max(if is_overlong { 0 } else { checker.advanced_ms });
            if self.program.is_none() {
                let tries =
                    if self.restarts.0 == checker.arrived { self.restarts.1 + 1 } else { 1 };
                self.restarts = (checker.arrived, tries);
                if tries > MAX_RESTARTS
                    || is_overlong
                    || checker.has_cause_to_stop()
                    || self.is_doomed
                {
                    bail!(Stuck);
                }
                self.start().await?;
            } else if waited_ms > limit_ms || self.is_flooded() {
                self.record(Fact::Stalled { ms: waited_ms });
                bail!(Stuck);
            }
            self.tick().await;
        }
        Ok(())
    }

    pub(super) async fn catch_up(&mut self) -> Result<()> {
        self.until(|it| it.journal.checker.is_caught_up()).await
    }

    pub(super) fn append(&mut self, counts: [u64; 3]) -> Result<()> {
        self.drain();
        self.saved_before = self.saved();
        (0..)
            .zip(counts)
            .filter(|it| it.1 > 0)
            .try_for_each(|(partition, count)| self.stage.append(partition, count))
    }

    pub(super) fn saved(&self) -> Saved {
        (state::list(&self.state_dir), self.journal.committed.values().map(|it| it.next).collect())
    }

    /// A program may save on a timer. One that has a topic of its own may save there, which does not show.
    pub(super) async fn let_save(&mut self) {
        let is_hidden = self.stage.cluster().topics.len() > 1;
        self.within(self.outage_ms, |it| {
            is_hidden || it.program.is_none() || it.saved() != it.saved_before
        })
        .await;
        let mut last = (self.saved(), self.journal.now_ms());
        let is_still = |it: &mut Self| {
            if it.saved() != last.0 {
                last = (it.saved(), it.journal.now_ms());
            }
            it.journal.now_ms() >= last.1 + SAVED_MS
        };
        self.within(10 * SAVED_MS, is_still).await;
    }

    /// What the last run had in flight is gone by now, and its place in a simulated group has timed out.
    pub(super) async fn start(&mut self) -> Result<()> {
        for side in [Side::Booblik, Side::Kafka] {
            self.stage.link(side).close_connections();
        }
        self.stage.cluster().expire_members();
        self.record(Fact::Booted);
        self.grace_ms = if self.stage.proxy.is_some() && self.journal.written_bytes > 0 {
            SESSION_MS
        } else {
            0
        };
        (self.program, self.is_doomed) =
            (Some(Program::start(&self.launch, self.disk.clone()).await?), false);
        Ok(())
    }

    pub(super) async fn kill(&mut self) {
        self.is_doomed = true;
        while let Some(program) = &mut self.program {
            program.kill();
            self.tick().await;
        }
    }

    pub(super) async fn terminate(&mut self) {
        if let Some(program) = &mut self.program {
            program.terminate();
            self.record(Fact::Stopping);
            self.record(Fact::Fault(Fault::CleanStop));
            self.within(self.patience_ms + self.grace_ms, |it| it.program.is_none()).await;
            self.kill().await;
        }
    }

    pub(super) fn heal(&mut self) {
        for link in [Side::Booblik, Side::Kafka].map(|side| self.stage.link(side)) {
            link.mode.set(Mode::Open);
            link.has_held.set(false);
            link.on_ack.take();
        }
        self.stage.cluster().heal();
        self.stage.booblik.set_recurring(None);
    }

    /// Finds out what became of each record. If some are missing, a restart gives the program a chance to send
    /// them, and new records then show which partitions have gone on without them.
    pub(super) async fn finish(&mut self, is_stuck: bool) -> Result<()> {
        self.heal();
        self.record(Fact::Healed);
        if is_stuck || !(self.probe(false).await? && self.journal.checker.is_caught_up()) {
            // A program that has dropped its newest records passes them only when a later one comes.
            if self.program.is_some() && !self.journal.checker.has_settled(true) {
                self.append([1; PARTITIONS as usize])?;
                self.within(2 * QUIET_MS, |it| it.journal.checker.has_settled(true)).await;
                self.let_save().await;
            }
            self.terminate().await;
            self.start().await?;
            // The first new records may still have left together with one that cannot be carried.
            if self.probe(true).await? {
                self.probe(true).await?;
            }
        }
        self.record(Fact::Ended { unready: Vec::new() });
        self.terminate().await;
        Ok(())
    }

    /// Appends a record to each partition, and returns whether the program has come to rest.
    ///
    /// A program that names a record may only be retrying it, and drop it later. So before the restart, a halt has to last for `--outage`.
    async fn probe(&mut self, is_restarted: bool) -> Result<bool> {
        let quiet_ms = if is_restarted { QUIET_MS } else { QUIET_MS.max(self.outage_ms) };
        self.append([1; PARTITIONS as usize])?;
        let began_ms = self.journal.now_ms();
        let is_at_rest = |it: &mut Self| {
            let checker = &it.journal.checker;
            let is_quiet = it.journal.now_ms() >= began_ms.max(checker.arrived_ms) + quiet_ms;
            checker.is_caught_up() || (is_quiet && checker.has_settled(is_restarted))
        };
        is_unstuck(self.until(is_at_rest).await)
    }
}

/// Turns [`Stuck`] into `false`.
pub(super) fn is_unstuck(result: Result<()>) -> Result<bool> {
    result.map(|()| true).or_else(|error| error.downcast::<Stuck>().map(|Stuck| false))
}
