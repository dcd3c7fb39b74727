//! The relay as one of several replicas, from booblik to Kafka exactly once.
//!
//! The consumer group says which partitions are this replica's, and each of those has an `owner`.
//! The group only divides the work. What keeps two replicas from both writing is Kafka's fencing.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::convert::Infallible;
use std::time::Duration;

use futures_util::future::try_join_all;
use tokio::sync::{OnceCell, Semaphore};
use tokio::time::{Instant, sleep};

use super::file_store::FileOffsetStore;
use super::hanging::OpenSince;
use super::owner::Owner;
use super::ports::{
    DeadLetters, Dial, Disk, Isolation, Observer, ReadBackError, ReplicaPorts, StartMark,
    StateTopic, StoreError,
};
use super::read_back::page;
use super::settings::Settings;
use super::shared::{Shared, answer};
use super::survey::{INTERVAL, Survey};
use super::takeover::disagreement;
use super::tenure::{self, Share, Tenure};
use super::topic_store::{Reach, TopicStore, partition_count};
use super::{FIRST_BATCH_BYTES, RunError};
use crate::decide::audit::Logs;
use crate::decide::batch::Position;
use crate::decide::event::{Event, Part, Release, Warning};
use crate::decide::progress::Progress;
use crate::decide::proof::Spans;

/// How often the state topic's settings and the login's rights are looked at again.
const RECHECK: Duration = Duration::from_secs(30);

/// Relays until `stop` ends or, if the settings say so, until its share has caught up.
pub async fn run<D: Dial, T: StateTopic, F: Disk, L: DeadLetters, M: StartMark>(
    settings: &Settings,
    ports: ReplicaPorts<D, T, FileOffsetStore<F>, L, M>,
    observer: &dyn Observer,
    stop: impl Future<Output = ()>,
) -> Result<(), RunError> {
    let shared = &Shared::new(settings, observer);
    let prepare = async {
        let store = TopicStore { topic: &ports.topic, route: &settings.route };
        let logs = Survey::new(shared, &ports.dial).describe(|_| false).await;
        shared
            .unless_refused(Part::Kafka, async || store.prepare(partition_count(&logs), true).await)
            .await?;
        let replica = Replica {
            shared,
            ports: &ports,
            store,
            checked: Cell::new((partition_count(&logs), Instant::now())),
            logs,
            started: RefCell::default(),
            has_started: Cell::new(false),
            batch_bytes: Cell::new(FIRST_BATCH_BYTES),
            on_their_way: Semaphore::new(settings.window_records as usize),
            reads_back: Cell::new(true),
            open_since: RefCell::default(),
            marked: OnceCell::new(),
        };
        replica.try_reading().await;
        replica.look_at_files().await;
        Ok(replica)
    };
    let hold = async |replica: &mut Replica<'_, D, T, F, L, M>, share: &Share<'_>| {
        replica.hold(share).await
    };
    Box::pin(tenure::serve(shared, &ports.topic, stop, prepare, hold)).await
}

/// What its owners have in common.
pub(super) struct Replica<'a, D, T, F: Disk, L, M> {
    /// Its window stays empty.
    pub(super) shared: &'a Shared<'a>,
    pub(super) ports: &'a ReplicaPorts<D, T, FileOffsetStore<F>, L, M>,
    pub(super) store: TopicStore<'a, T>,
    /// booblik's, when the replica started.
    pub(super) logs: Logs,
    /// How many partitions the state topic was seen to have, and when.
    checked: Cell<(u32, Instant)>,
    /// The partitions of this share whose position is known.
    started: RefCell<BTreeSet<u32>>,
    /// Once any has been, an empty state topic is a loss and no first start.
    pub(super) has_started: Cell<bool>,
    pub(super) batch_bytes: Cell<usize>,
    /// A permit for each record that a producer has not reported on.
    pub(super) on_their_way: Semaphore,
    /// Whether the login may read the destination, as far as is known.
    pub(super) reads_back: Cell<bool>,
    open_since: RefCell<OpenSince>,
    marked: OnceCell<()>,
}

impl<D: Dial, T: StateTopic, F: Disk, L: DeadLetters, M: StartMark> Replica<'_, D, T, F, L, M> {
    async fn hold(&self, share: &Share<'_>) -> Result<Tenure, RunError> {
        let settings = self.shared.settings;
        self.started.take();
        let owners = share.partitions.iter().map(|&at| Owner::new(self, share, at).run());
        let work = async {
            let halts = try_join_all(owners).await?;
            tokio::select! {
                biased;
                () = share.ending() => Ok(Tenure::Released(Release::Drained)),
                () = async {}, if settings.until_caught_up => {
                    if halts.contains(&true) { Err(RunError::Halted) } else { Ok(Tenure::CaughtUp) }
                }
            }
        };
        let overdue = async {
            share.ending().await;
            sleep(settings.shutdown_timeout).await;
        };
        let release = tokio::select! {
            biased;
            () = share.lost() => Release::Fenced,
            tenure = work => return tenure,
            () = overdue => Release::Unfinished,
            never = self.watch() => match never {},
            never = self.watch_transactions() => match never {},
        };
        if release == Release::Unfinished && share.is_stopping() {
            return Err(RunError::Unfinished);
        }
        Ok(Tenure::Released(release))
    }

    /// The record to store after a transaction, from the position before it and its own records.
    pub(super) fn progress(&self, proven: Position, newest: Option<(Position, Spans)>) -> Progress {
        let trusts_commit = !self.reads_back.get();
        match newest {
            Some((position, spans)) if spans.is_empty() || trusts_commit => {
                Progress { trusts_commit, ..Progress::at(position) }
            }
            unproven => Progress { proven, unproven, trusts_commit },
        }
    }

    /// A partition's position is stored.
    pub(super) async fn started(&self, partition: u32) {
        self.started.borrow_mut().insert(partition);
        self.has_started.set(true);
        // No record is sent before a mark has been tried, so every owner waits for the first one's try.
        let mark = async || {
            let in_group = answer(Part::Kafka, self.ports.topic.mark()).await;
            if let (Err(reason), Err(_)) = (in_group, self.ports.mark.write(None).await) {
                self.shared.emit(Event::Warning(Warning::Unmarked(reason)));
            }
        };
        self.marked.get_or_init(mark).await;
    }

    pub(super) fn set_reads_back(&self, is_allowed: bool) {
        if self.reads_back.replace(is_allowed) && !is_allowed {
            self.shared.emit(Event::Warning(Warning::WriteOnly));
        }
    }

    async fn try_reading(&self) {
        match page(&self.ports.topic, 0, 0, 1, Isolation::ReadCommitted).await {
            Err(ReadBackError::Failed(_)) => {}
            read => self.set_reads_back(read != Err(ReadBackError::Forbidden)),
        }
    }

    /// Only a partition's first owner is stopped by files that disagree with the start, so the others say it.
    async fn look_at_files(&self) {
        let problem = match self.ports.files.peek().await {
            Ok((files, _)) if files.is_empty() => return,
            Err(StoreError::Refused(_) | StoreError::Unavailable(_)) => return,
            files => match (files, self.store.start(Reach::Visible).await) {
                (Ok((files, _)), Ok(Some(start))) => disagreement(&files, &start, |_| true),
                (Err(_), Ok(Some(_))) => {
                    Some("STATE_DIR has positions that are damaged".to_owned())
                }
                _ => None,
            },
        };
        if let Some(problem) = problem {
            self.shared.emit(Event::Warning(Warning::UnusedFiles(problem)));
        }
    }

    async fn watch_transactions(&self) -> Infallible {
        loop {
            sleep(INTERVAL).await;
            // An outage is for the other parts to report.
            let Ok(open) = answer(Part::Kafka, self.ports.topic.open_transactions()).await else {
                continue;
            };
            match self.open_since.borrow_mut().update(open, self.reads_back.get()) {
                Some(report) => self.shared.trouble(Part::Hanging, report),
                None => self.shared.working(Part::Hanging),
            }
        }
    }

    async fn recheck(&self, wanted: u32) -> Result<(), StoreError> {
        self.store.prepare(wanted, false).await?;
        // A topic that was made again shows otherwise only at the next takeover.
        if self.has_started.get() && answer(Part::Kafka, self.ports.topic.bounds(0)).await?.end == 0
        {
            return Err(self.store.gone());
        }
        self.try_reading().await;
        if self.has_started.get() && self.reads_back.get() {
            // Kafka forgets the mark a week after it was last left.
            answer(Part::Kafka, self.ports.topic.mark()).await.ok();
        }
        Ok(())
    }

    /// Gives the state topic a partition for each of booblik's, which makes the group share them out anew.
    async fn watch(&self) -> Infallible {
        let mut survey = Survey::new(self.shared, &self.ports.dial);
        loop {
            let wanted =
                partition_count(&survey.describe(|at| self.started.borrow().contains(&at)).await);
            let (known, at) = self.checked.get();
            if wanted > known || at.elapsed() >= RECHECK {
                match self.recheck(wanted).await {
                    Ok(()) => {
                        self.checked.set((wanted, Instant::now()));
                        self.shared.working(Part::Kafka);
                        self.shared.working(Part::Checkpoint);
                    }
                    Err(error) => self.shared.trouble(Part::Checkpoint, error),
                }
            }
            sleep(INTERVAL).await;
        }
    }
}
