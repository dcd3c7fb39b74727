//! Performs the steps of a scenario.

use std::num::NonZero;
use std::sync::{MutexGuard, PoisonError};

use anyhow::{Context, Result, ensure};

use rustix::process::Signal;

use super::NotRun;
use super::disk::{Disk, Survivors};
use super::link::Mode;
use super::scene::Scene;
use super::stage::{PARTITIONS, Side};
use super::state;
use super::step::{Moment, Odd, Step, Trouble};
use crate::brokers::booblik::RequestFault;
use crate::brokers::recurring::Recurring;
use crate::history::{Fact, Fault, Records};
use crate::plan::{KafkaFault, TransactionFault};

/// The load is a small batch for each partition, this often.
const LOAD_MS: u64 = 20;
const LOAD: [u64; 3] = [5; 3];
/// A producer has written to every partition after this much load.
const SPREAD_MS: u64 = 1000;
/// How many of those a step appends at most, while it waits for its moment.
const MAX_LOAD: u64 = 500;
/// Kafka's clients take up to a minute, by default, to give up on a connection.
const SILENCE_MS: u64 = 60_000;
/// One of these for each partition makes more records than librdkafka queues by default.
const BACKLOG: (usize, u64) = (200, 200);

impl Scene<'_> {
    pub(super) async fn perform(&mut self, step: Step) -> Result<()> {
        let stage = self.stage;
        match step {
            Step::Append(counts) => self.append(counts)?,
            Step::CatchUp => self.catch_up().await?,
            Step::Stop => self.stop().await?,
            Step::Start => self.start().await?,
            Step::Resume => {
                self.stop().await?;
                self.append([1; 3])?;
                self.start().await?;
                self.catch_up().await?;
                self.record(Fact::Loaded(self.journal.checker.landed_from()));
            }
            Step::Interrupt(moment) => self.interrupt(moment).await?,
            Step::PowerCut(survivors, at_sync) => self.cut_power(survivors, at_sync).await?,
            Step::Endure(trouble) => self.endure(trouble).await?,
            Step::StrikeKafka(faults) => {
                // Several requests are in flight at the first fault, so that later ones can overtake it.
                stage.destination().mode.set(Mode::Stalled);
                self.load_until(|_| stage.destination().has_held.get()).await?;
                self.load(10 * LOAD_MS).await?;
                self.heal();
                stage.cluster().faults.batches.extend(faults);
                self.load_until(|_| stage.cluster().faults.batches.is_empty()).await?;
            }
            Step::StrikeBooblik(faults) => {
                let (struck, every) =
                    (self.journal.struck, NonZero::<usize>::MIN.saturating_add(2));
                stage.booblik.set_recurring(Some(Recurring::new(faults.to_vec(), every).once()));
                self.load_until(|it| it.journal.struck >= struck + faults.len()).await?;
            }
            Step::StrikeCommits(faults) => {
                self.arm(faults)?;
                self.load_until(|_| stage.cluster().faults.transactions.is_empty()).await?;
            }
            Step::StrikeMarker(fault) => {
                self.arm(&[])?;
                stage.cluster().faults.markers.push(fault);
                self.load_until(|_| stage.cluster().faults.markers.is_empty()).await?;
            }
            Step::OldTransactions => stage.cluster().has_transactions_v2 = false,
            Step::MoveLeaders => {
                ensure!(
                    stage.proxy.is_none(),
                    NotRun("the harness moves no leader of a real Kafka")
                );
                stage.cluster().move_leaders();
                self.record(Fact::Fault(Fault::MovedLeader));
            }
            Step::Silence(side) => {
                // The load before opens a connection to each broker, and the load after needs each of them.
                self.load(SPREAD_MS).await?;
                stage.link(side).silence_connections();
                self.record(Fact::Fault(Fault::Silence));
                self.load(SPREAD_MS).await?;
                self.grace_ms = SILENCE_MS;
            }
            Step::CutBooblikPower => {
                self.record(Fact::Fault(Fault::BooblikPowerCut));
                stage.cut_booblik_power();
            }
            Step::Odd(odd) => self.append_odd(odd)?,
            Step::DamageState(damage) => {
                let has_files = state::damage(&self.state_dir, damage, stage.end(0))?;
                ensure!(has_files, NotRun("the program keeps nothing in STATE_DIR"));
                self.expect_position()?;
                self.record(Fact::Fault(Fault::DamageAtRest));
                self.record(Fact::Damaged(true));
            }
            Step::EmptyOwnTopics => {
                let topics = stage.cluster().topics.len();
                ensure!(topics > 1, NotRun("the program has made no topic of its own"));
                (1..topics).for_each(|topic| stage.cluster().remake(topic));
                self.record(Fact::Fault(Fault::DamagedState));
                self.record(Fact::Damaged(true));
            }
            Step::Expire => {
                self.record(Fact::Fault(Fault::Retention));
                stage.expire(0)?;
            }
            Step::LoseTail => {
                self.record(Fact::Fault(Fault::LostTail));
                stage.link(Side::Booblik).close_connections();
                stage.lose_tail(0, 300);
                self.append([500, 0, 0])?;
            }
            Step::RemakeTopic => {
                self.record(Fact::Fault(Fault::RemadeTopic));
                stage.remake()?;
            }
        }
        Ok(())
    }

    fn expect_position(&self) -> Result<()> {
        ensure!(
            self.journal.checker.has_position(),
            NotRun(
                "the program had saved no position after a clean stop; if it saves on a timer, raise --outage"
            )
        );
        Ok(())
    }

    fn arm(&self, faults: &[TransactionFault]) -> Result<()> {
        ensure!(
            self.stage.destination().has_transactions.get(),
            NotRun("the program uses no transactions")
        );
        self.stage.cluster().faults.transactions.extend(faults);
        Ok(())
    }

    async fn stop(&mut self) -> Result<()> {
        self.catch_up().await?;
        self.let_save().await;
        self.terminate().await;
        Ok(())
    }

    /// Keeps records coming for this long.
    async fn load(&mut self, ms: u64) -> Result<()> {
        let end_ms = self.journal.now_ms() + ms;
        while self.journal.now_ms() < end_ms && !self.is_flooded() {
            self.append(LOAD)?;
            self.within(LOAD_MS, |_| false).await;
        }
        Ok(())
    }

    /// Keeps records coming until the moment that a step waits for.
    async fn load_until(&mut self, has_come: impl Fn(&Self) -> bool) -> Result<()> {
        for _ in 0..MAX_LOAD {
            self.append(LOAD)?;
            self.until(|it| it.program.is_some() || has_come(it)).await?;
            if self.within(LOAD_MS, |it| has_come(it)).await {
                break;
            }
        }
        self.until(|it| has_come(it) || it.journal.checker.is_caught_up()).await?;
        ensure!(has_come(self), NotRun("the brokers never saw the moment for the fault"));
        Ok(())
    }

    async fn endure(&mut self, trouble: Trouble) -> Result<()> {
        let stage = self.stage;
        self.record(Fact::Fault(match trouble {
            Trouble::Away(side) => {
                stage.link(side).mode.set(Mode::Away);
                stage.link(side).close_connections();
                Fault::Outage
            }
            Trouble::Refusing => {
                // Only the destination is written to, but booblik's fault would strike its fetches too.
                let every = NonZero::<usize>::MIN;
                stage.cluster().faults.recurring =
                    Some(Recurring::new(vec![KafkaFault::Partial { at: 0 }], every));
                let refusal = Recurring::new(vec![RequestFault::Unavailable], every);
                stage.booblik.set_recurring((stage.source == Side::Kafka).then_some(refusal));
                Fault::Outage
            }
            Trouble::Slow => {
                stage.destination().mode.set(Mode::Slow);
                Fault::SlowAck
            }
            Trouble::Backlog => {
                stage.destination().mode.set(Mode::Stalled);
                Fault::Outage
            }
            Trouble::Unreadable => {
                stage.link(Side::Kafka).mode.set(Mode::Unreadable);
                Fault::Outage
            }
            Trouble::Rebalance => {
                stage.destination().mode.set(Mode::Slow);
                stage.cluster().rebalance();
                stage.proxy.iter().for_each(|it| it.rebalances.set(true));
                Fault::Rebalance
            }
        }));
        for _ in (0..BACKLOG.0).filter(|_| trouble == Trouble::Backlog) {
            self.append([BACKLOG.1; PARTITIONS as usize])?;
            tokio::task::yield_now().await;
        }
        if trouble == Trouble::Unreadable {
            self.load_until(|_| stage.link(Side::Kafka).has_held.get()).await?;
        }
        if let Some(proxy) = stage.proxy.as_ref().filter(|it| it.rebalances.get()) {
            let needs_classic = NotRun("on a real Kafka, this needs the classic group protocol");
            let told = self.load_until(|_| !proxy.rebalances.get()).await;
            told.map_err(|error| if error.is::<NotRun>() { needs_classic.into() } else { error })?;
        }
        self.load(self.outage_ms).await?;
        self.heal();
        Ok(())
    }

    async fn interrupt(&mut self, moment: Moment) -> Result<()> {
        let link = self.stage.destination();
        match moment {
            Moment::KillAfterAck | Moment::KillAfterSlowCommit => {
                self.until(|it| it.program.is_some()).await?;
                if moment == Moment::KillAfterSlowCommit {
                    // The answer to an earlier commit must not bring the kill.
                    self.let_save().await;
                    self.arm(&[TransactionFault::SlowMarkers { ms: 5000 }])?;
                }
                let kill =
                    self.program.as_ref().context("the program is gone")?.signaller(Signal::KILL);
                link.on_ack.replace(Some(Box::new(kill)));
                self.is_doomed = true;
                self.load_until(|_| link.on_ack.borrow().is_none()).await?;
            }
            Moment::KillUnanswered | Moment::KillUnwritten => {
                self.let_save().await;
                let before = self.saved();
                link.mode.set(if moment == Moment::KillUnwritten {
                    Mode::Stalled
                } else {
                    Mode::Mute
                });
                self.append([100; 3])?;
                self.load_until(|_| link.has_held.get()).await?;
                // A program that saves too early shows it now, or when its timer fires.
                if self.within(self.outage_ms, |it| it.saved() != before).await {
                    self.let_save().await;
                }
            }
            Moment::KillAfterLateCommit => {
                // Slow answers keep the next transaction open until the kill.
                link.mode.set(Mode::Slow);
                self.load(SPREAD_MS).await?;
                let struck = self.journal.struck;
                self.arm(&[TransactionFault::DelayedCommit])?;
                self.load_until(|it| it.journal.struck > struck).await?;
            }
            Moment::KillAfterRemake => {
                self.catch_up().await?;
                self.let_save().await;
                let (source, before) = (self.stage.link(Side::Kafka), self.saved());
                source.mode.set(Mode::Stalled);
                self.append([1, 0, 0])?;
                self.catch_up().await?;
                self.within(self.outage_ms, |it| source.has_held.get() || it.saved() != before)
                    .await;
                self.record(Fact::Fault(Fault::RemadeTopic));
                self.stage.remake()?;
                self.append([1000; 3])?;
                self.heal();
                self.within(self.outage_ms, |it| it.saved() != before).await;
            }
            Moment::Terminate => {
                link.mode.set(Mode::Mute);
                self.append([2000; 3])?;
                self.load_until(|_| link.has_held.get()).await?;
                // The answers are let go only after the signal, since they need a tick to leave.
                self.heal();
                self.terminate().await;
                return self.start().await;
            }
        }
        self.record(Fact::Fault(Fault::Kill));
        self.kill().await;
        // This closes the connections, so that a request that waits is never written.
        let started = self.start().await;
        self.heal();
        started
    }

    fn disk(&self) -> Result<MutexGuard<'_, Disk>> {
        Ok(self
            .disk
            .as_ref()
            .context("the program is not traced")?
            .lock()
            .unwrap_or_else(PoisonError::into_inner))
    }

    async fn cut_power(&mut self, survivors: Survivors, at_sync: Option<u32>) -> Result<()> {
        self.expect_position()?;
        self.catch_up().await?;
        self.let_save().await;
        (self.disk()?.fails_in, self.is_doomed) = (at_sync, true);
        self.append([20; 3])?;
        self.until(|it| it.program.is_none() || it.journal.checker.is_caught_up()).await?;
        self.let_save().await;
        self.kill().await;
        self.record(Fact::Fault(Fault::PowerCut));
        self.disk()?
            .cut_power(survivors)
            .context(NotRun("cannot tell what the program has synced"))?;
        self.append([1; 3])?;
        self.start().await
    }

    fn append_odd(&mut self, odd: Odd) -> Result<()> {
        const NEIGHBOURS: u64 = 20;
        let (stage, first) = (self.stage, self.stage.end(0) + NEIGHBOURS);
        let value = match odd {
            Odd::Bytes(bytes) => Some(stage.payload(0, first, bytes)),
            Odd::AllowedBytes(bytes) => {
                stage.cluster().topics[0].max_message_bytes = 2 * bytes;
                Some(stage.payload(0, first, bytes))
            }
            Odd::Tombstone => None,
            Odd::Empty => Some(Vec::new()),
        };
        let payloads = vec![value.clone().unwrap_or_default()];
        let offsets = first - NEIGHBOURS..=first + NEIGHBOURS;
        stage.write(
            0,
            offsets
                .map(|at| if at == first { value.clone() } else { Some(stage.payload(0, at, 0)) })
                .collect(),
        )?;
        self.record(Fact::Oversize(Records { partition: 0, first, payloads }));
        self.record(Fact::Fault(Fault::InvalidRecord));
        self.append([0, NEIGHBOURS, NEIGHBOURS])
    }
}
