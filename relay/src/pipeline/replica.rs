//! The relay as one of several replicas, from booblik to Kafka exactly once.
//!
//! The consumer group says which partitions are this replica's, and each of those has an `owner`.
//! The group only divides the work. What keeps two replicas from both writing is Kafka's fencing.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::convert::Infallible;
use std::time::Duration;

use futures_util::future::try_join_all;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep};

use super::file_store::FileOffsetStore;
use super::owner::Owner;
use super::ports::{DeadLetters, Dial, Disk, Observer, ReplicaPorts, StateTopic, StoreError};
use super::settings::Settings;
use super::shared::{Shared, answer};
use super::survey::{INTERVAL, Survey};
use super::tenure::{self, Share, Tenure};
use super::topic_store::{TopicStore, partition_count};
use super::{FIRST_BATCH_BYTES, RunError};
use crate::decide::audit::Logs;
use crate::decide::event::{Part, Release};

/// How often the state topic's settings are looked at again.
const RECHECK: Duration = Duration::from_secs(30);

/// Relays until `stop` ends or, if the settings say so, until its share has caught up.
pub async fn run<D: Dial, T: StateTopic, F: Disk, L: DeadLetters>(
    settings: &Settings,
    ports: ReplicaPorts<D, T, FileOffsetStore<F>, L>,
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
        Ok(Replica {
            shared,
            ports: &ports,
            store,
            checked: Cell::new((partition_count(&logs), Instant::now())),
            logs,
            started: RefCell::default(),
            has_started: Cell::new(false),
            batch_bytes: Cell::new(FIRST_BATCH_BYTES),
            on_their_way: Semaphore::new(settings.window_records as usize),
        })
    };
    let hold =
        async |replica: &mut Replica<'_, D, T, F, L>, share: &Share<'_>| replica.hold(share).await;
    tenure::serve(shared, &ports.topic, stop, prepare, hold).await
}

/// What its owners have in common.
pub(super) struct Replica<'a, D, T, F: Disk, L> {
    /// Its window stays empty.
    pub(super) shared: &'a Shared<'a>,
    pub(super) ports: &'a ReplicaPorts<D, T, FileOffsetStore<F>, L>,
    pub(super) store: TopicStore<'a, T>,
    /// booblik's, when the replica started.
    pub(super) logs: Logs,
    /// How many partitions the state topic was seen to have, and when.
    checked: Cell<(u32, Instant)>,
    /// The partitions of this share whose position is known.
    pub(super) started: RefCell<BTreeSet<u32>>,
    /// Once any has been, an empty state topic is a loss and no first start.
    pub(super) has_started: Cell<bool>,
    pub(super) batch_bytes: Cell<usize>,
    /// A permit for each record that a producer has not reported on.
    pub(super) on_their_way: Semaphore,
}

impl<D: Dial, T: StateTopic, F: Disk, L: DeadLetters> Replica<'_, D, T, F, L> {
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
        };
        if release == Release::Unfinished && share.is_stopping() {
            return Err(RunError::Unfinished);
        }
        Ok(Tenure::Released(release))
    }

    async fn recheck(&self, wanted: u32) -> Result<(), StoreError> {
        self.store.prepare(wanted, false).await?;
        // A topic that was made again shows otherwise only at the next takeover.
        if self.has_started.get() && answer(Part::Kafka, self.ports.topic.bounds(0)).await?.end == 0
        {
            return Err(self.store.gone());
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
