//! What the owners of a replica's partitions have in common, and what the replica looks after for them.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::convert::Infallible;
use std::time::Duration;

use tokio::sync::{Mutex, OnceCell, Semaphore};
use tokio::time::{Instant, sleep};

use super::hanging::OpenSince;
use super::read_back::page;
use super::state_store::{ReadDepth, StateStore, disagreement, lost, partition_count};
use crate::core::transaction::Spans;
use crate::core::{Component, ErrorKind, Logs, Peer, Position, Result, Warning};
use crate::format::state_record::StateRecord;
use crate::pipeline::partition_discovery::{INTERVAL, PartitionDiscovery};
use crate::pipeline::{Context, Health, with_deadline};
use crate::ports::{Adapters, Handover, Isolation, ReadBackError, StartMark, StateTopic};

/// How often the state topic's settings and the login's rights are checked again.
const RECHECK: Duration = Duration::from_secs(30);
/// Each takeover needs a connection of its own for a while, and must not wait out its deadlines behind the others.
const TAKEOVERS_AT_ONCE: usize = 16;

pub(super) struct Replica<'a, A, T> {
    pub(super) context: &'a Context<'a>,
    pub(super) health: &'a Health<'a>,
    pub(super) adapters: &'a A,
    pub(super) store: StateStore<'a, T>,
    /// booblik's logs when the replica started.
    pub(super) logs: Logs,
    /// How many partitions the state topic was seen to have, and when.
    checked: Cell<(u32, Instant)>,
    /// How many partitions are assigned.
    pub(super) owned: Cell<usize>,
    /// The assigned partitions whose position is known.
    pub(super) started: RefCell<BTreeSet<u32>>,
    /// Once any partition has started, an empty state topic means lost positions and not a first start.
    pub(super) has_started: Cell<bool>,
    /// Has a permit for each record that may be sent and not yet reported on, over all partitions.
    pub(super) send_permits: Semaphore,
    /// Has a permit for each partition that may be fenced and read at the same time.
    pub(super) takeovers: Semaphore,
    /// Held by the one partition that looks for the start, so that the others do not crowd out its writer.
    pub(super) start_watch: Mutex<()>,
    /// Whether the login may read the destination, as far as is known.
    pub(super) reads_back: Cell<bool>,
    open_since: RefCell<OpenSince>,
    marked: OnceCell<()>,
}

impl<'a, A: Adapters, T: StateTopic> Replica<'a, A, T> {
    /// Makes the state topic if it is missing, and warns of what limits this replica.
    pub(super) async fn new(
        context: &'a Context<'a>,
        adapters: &'a A,
        topic: &'a T,
    ) -> Result<Self> {
        let Context { settings, health, .. } = context;
        let store = StateStore { topic, topics: &settings.topics };
        let logs = PartitionDiscovery::new(context, &adapters.booblik()).describe(|_| false).await;
        let count = partition_count(&logs);
        health.retry_or_halt(Component::Kafka, async || store.prepare(count, true).await).await?;
        let replica = Self {
            context,
            health,
            adapters,
            store,
            logs,
            checked: Cell::new((count, Instant::now())),
            owned: Cell::new(0),
            started: RefCell::default(),
            has_started: Cell::new(false),
            send_permits: Semaphore::new(settings.window_records as usize),
            takeovers: Semaphore::new(TAKEOVERS_AT_ONCE),
            start_watch: Mutex::default(),
            reads_back: Cell::new(true),
            open_since: RefCell::default(),
            marked: OnceCell::new(),
        };
        replica.check_read_right().await;
        replica.warn_of_unused_files().await;
        Ok(replica)
    }

    /// The record to store with a transaction. `proven` is the position before the transaction, and
    /// `newest` is the position after it, with the places of its records.
    pub(super) fn state_record(
        &self,
        proven: Position,
        newest: Option<(Position, Spans)>,
    ) -> StateRecord {
        let trusts_commit = !self.reads_back.get();
        match newest {
            Some((position, spans)) if spans.is_empty() || trusts_commit => {
                StateRecord { trusts_commit, ..StateRecord::at(position) }
            }
            unproven => StateRecord { proven, unproven, trusts_commit },
        }
    }

    /// Notes that a partition's position is stored, and leaves the start mark.
    pub(super) async fn mark_started(&self, partition: u32) {
        self.started.borrow_mut().insert(partition);
        self.has_started.set(true);
        // No record is sent before a mark has been tried, so every owner waits for the first one's try.
        let mark = async || {
            let in_group = with_deadline(Peer::Kafka, self.store.topic.mark()).await;
            if let (Err(error), Err(_)) = (in_group, self.adapters.start_mark().write(None).await) {
                self.health.warn(Warning::Unmarked(error.to_string()));
            }
        };
        self.marked.get_or_init(mark).await;
    }

    pub(super) fn set_reads_back(&self, is_allowed: bool) {
        if self.reads_back.replace(is_allowed) && !is_allowed {
            self.health.warn(Warning::WriteOnly);
        }
    }

    async fn check_read_right(&self) {
        match page(self.store.topic, 0, 0, 1, Isolation::ReadCommitted).await {
            Err(ReadBackError::Failed(_)) => {}
            read => self.set_reads_back(read != Err(ReadBackError::Forbidden)),
        }
    }

    /// Files that disagree with the stored start stop only the replica that is a partition's first
    /// owner. Every other replica that has such files warns of them here.
    async fn warn_of_unused_files(&self) {
        let problem = match self.adapters.handover().peek().await {
            Ok((files, _)) if files.is_empty() => return,
            Err(error) if error.kind != ErrorKind::Damaged => return,
            files => match (files, self.store.start(ReadDepth::Visible).await) {
                (Ok((files, _)), Ok(Some(start))) => disagreement(&files, &start, |_| true),
                (Err(_), Ok(Some(_))) => {
                    Some("STATE_DIR has positions that are damaged".to_owned())
                }
                _ => None,
            },
        };
        if let Some(problem) = problem {
            self.health.warn(Warning::UnusedFiles(problem));
        }
    }

    pub(super) async fn watch_transactions(&self) -> Infallible {
        loop {
            sleep(INTERVAL).await;
            // Other components report an outage.
            if let Ok(open) = with_deadline(Peer::Kafka, self.store.topic.open_transactions()).await
            {
                let checked = self.open_since.borrow_mut().check(open, self.reads_back.get());
                self.health.report(Component::Hanging, checked);
            }
        }
    }

    /// Gives the state topic a partition for each new one of booblik. That makes the group rebalance.
    pub(super) async fn watch_state_topic(&self) -> Infallible {
        let booblik = self.adapters.booblik();
        let mut discovery = PartitionDiscovery::new(self.context, &booblik);
        loop {
            let wanted = partition_count(
                &discovery.describe(|at| self.started.borrow().contains(&at)).await,
            );
            let (known, at) = self.checked.get();
            if (wanted > known || at.elapsed() >= RECHECK)
                && self.health.report(Component::Checkpoint, self.recheck(wanted).await).is_some()
            {
                self.checked.set((wanted, Instant::now()));
                self.health.working(Component::Kafka);
            }
            sleep(INTERVAL).await;
        }
    }

    async fn recheck(&self, wanted: u32) -> Result<()> {
        let topic = self.store.topic;
        self.store.prepare(wanted, false).await?;
        // Otherwise a state topic that was made again would show only at the next takeover.
        if self.has_started.get() && with_deadline(Peer::Kafka, topic.bounds(0)).await?.end == 0 {
            return Err(lost(topic.name()));
        }
        self.check_read_right().await;
        if self.has_started.get() && self.reads_back.get() {
            // Kafka forgets the mark a week after it was last written.
            with_deadline(Peer::Kafka, topic.mark()).await.ok();
        }
        Ok(())
    }
}
