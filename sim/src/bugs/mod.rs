//! Bugs planted on purpose, to show that the harness finds them.
//!
//! Each is a wrapper that lies to the relay about what a port did. The relay's own code has none.

mod group;
mod state;

use std::cell::Cell;
use std::io;
use std::path::{Path, PathBuf};

use booblik_relay::decide::batch::{Batch, Fingerprint};
use booblik_relay::decide::bookmark::TopicId;
use booblik_relay::decide::checkpoint::Positions;
use booblik_relay::decide::delivery::{Failure, Report};
use booblik_relay::decide::event::Origin;
use booblik_relay::decide::route::Route;
use booblik_relay::pipeline::file_store::FileOffsetStore;
use booblik_relay::pipeline::ports::{Disk, OffsetStore, Producer, Sink, StartMark, StoreError};
use serde::{Deserialize, Serialize};

pub use self::group::LyingGroup;
pub use self::state::LyingTopic;
use crate::broker::stored_record;
use crate::guarantee::Guarantee;
use crate::plan::Mode;

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    strum::Display,
    strum::EnumString,
    strum::VariantArray,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Bug {
    CheckpointBeforeFlush,
    IgnoredDeliveryError,
    TrustedReportWithoutOffset,
    DropUnderBackpressure,
    SendTwice,
    SendOutOfOrder,
    TruncatedPayload,
    InPlaceCheckpoint,
    NoFileFsync,
    NoDirectoryFsync,
    IgnoredSaveError,
    DamageReadsAsFirstStart,
    ResumeAllFromPartitionZero,
    NoRewindCheck,
    PanicOnFailure,
    UnsyncedDeadLetter,

    CommitBeforeAck,
    AutoCommit,
    UnforcedWrites,
    IgnoredRefusal,
    OvertakenKey,
    NoDrainOnRevoke,
    LateCommit,
    SilentOffsetReset,
    CommitWithoutTopicId,
    LostOffsetsAsFirstStart,

    PositionOutsideTransaction,
    NoFencing,
    PositionReadTooEarly,
    UnreadableAsAbsent,
    RetriedCommit,
    UnconfirmedOwner,
    TrustsTheCommit,
    UnmarkedStateTopic,
}

impl Bug {
    pub fn mode(self) -> Mode {
        match self as u8 {
            number if number >= Self::PositionOutsideTransaction as u8 => Mode::ExactlyOnce,
            number if number >= Self::CommitBeforeAck as u8 => Mode::ToBooblik,
            _ => Mode::ToKafka,
        }
    }

    /// Why it cannot be planted in a relay of that mode, if it cannot.
    pub fn misfit(self, mode: Mode) -> Option<String> {
        (self.mode() != mode).then(|| format!("the bug {self} is for a relay {}, and this one runs {mode}; `booblik-sim bugs` lists the others", self.mode()))
    }

    /// A producer tells the same lies, whichever broker it writes to.
    fn lie(self) -> Self {
        match self {
            Self::CommitBeforeAck => Self::CheckpointBeforeFlush,
            Self::IgnoredRefusal => Self::IgnoredDeliveryError,
            Self::OvertakenKey => Self::SendOutOfOrder,
            _ => self,
        }
    }

    /// The guarantee that it breaks, and how.
    pub fn describe(self) -> (Guarantee, &'static str) {
        use Guarantee::{
            BoundedDuplicates, ExactlyOnce, NoEarlyCheckpoint, NoInvention, NoLoss, NoSilentSkip,
            NoTruncatedReplay, OneWriter, Order, Progress,
        };
        match self {
            Self::CheckpointBeforeFlush => {
                (NoEarlyCheckpoint, "records count as flushed once they are queued")
            }
            Self::IgnoredDeliveryError => (NoLoss, "a failed delivery counts as a good one"),
            Self::TrustedReportWithoutOffset => {
                (NoLoss, "a success report without an offset is believed")
            }
            Self::DropUnderBackpressure => (NoLoss, "a batch is dropped while two others wait"),
            Self::SendTwice => (BoundedDuplicates, "every batch is sent twice"),
            Self::SendOutOfOrder => (Order, "a batch's first record is sent last"),
            Self::TruncatedPayload => (NoInvention, "payloads are cut to 32 bytes"),
            Self::InPlaceCheckpoint => (
                NoTruncatedReplay,
                "offsets are written in place, without a checksum: 12 can become 1",
            ),
            Self::NoFileFsync => (Progress, "the checkpoint is renamed before its data is on disk"),
            Self::NoDirectoryFsync => {
                (NoTruncatedReplay, "a save completes before its rename is on disk")
            }
            Self::IgnoredSaveError => {
                (NoTruncatedReplay, "a failed save counts as a completed one")
            }
            Self::DamageReadsAsFirstStart => {
                (NoTruncatedReplay, "a damaged checkpoint counts as none")
            }
            Self::ResumeAllFromPartitionZero => {
                (NoTruncatedReplay, "every partition resumes at partition 0's position")
            }
            Self::NoRewindCheck => (NoSilentSkip, "a restart forgets the fingerprints"),
            Self::PanicOnFailure => (Progress, "a failed delivery panics"),
            Self::UnsyncedDeadLetter => {
                (NoLoss, "a dead letter counts as stored before it is on disk")
            }
            Self::CommitBeforeAck => {
                (NoEarlyCheckpoint, "records for booblik count as written once they are queued")
            }
            Self::AutoCommit => (NoEarlyCheckpoint, "a commit covers all that was read from Kafka"),
            Self::UnforcedWrites => {
                (NoLoss, "booblik is asked for ack 1, which a power cut takes back")
            }
            Self::IgnoredRefusal => (NoLoss, "a request that booblik refused counts as written"),
            Self::OvertakenKey => (Order, "a batch's first record goes to booblik last"),
            Self::NoDrainOnRevoke => (BoundedDuplicates, "a revoked partition is given up at once"),
            Self::LateCommit => {
                (NoTruncatedReplay, "the last share's offsets are committed after a rebalance")
            }
            Self::SilentOffsetReset => {
                (NoSilentSkip, "an expired offset is reset to the log's start")
            }
            Self::CommitWithoutTopicId => {
                (NoEarlyCheckpoint, "a commit does not say which topic it was read from")
            }
            Self::LostOffsetsAsFirstStart => {
                (NoEarlyCheckpoint, "a group without offsets always counts as new")
            }
            Self::TrustsTheCommit => {
                (NoLoss, "records count as committed once Kafka has answered the commit")
            }
            Self::UnmarkedStateTopic => {
                (NoTruncatedReplay, "an empty state topic always counts as new")
            }
            Self::PositionOutsideTransaction => {
                (ExactlyOnce, "the records are committed first, and then their position")
            }
            Self::NoFencing => (ExactlyOnce, "each producer has a transactional id of its own"),
            Self::PositionReadTooEarly => (ExactlyOnce, "the position is read before the fence"),
            Self::UnreadableAsAbsent => {
                (NoTruncatedReplay, "a failed read of the state topic finds no position")
            }
            Self::RetriedCommit => {
                (ExactlyOnce, "after a failed commit, the same producer commits again and goes on")
            }
            Self::UnconfirmedOwner => (OneWriter, "a replica fences without asking the group"),
        }
    }
}

/// A port with a bug in it, or with none.
#[derive(Clone)]
pub struct Lying<P> {
    port: P,
    bug: Option<Bug>,
    unflushed: Cell<u32>,
}

pub fn plant<P>(bug: Option<Bug>, port: P) -> Lying<P> {
    Lying { port, bug: bug.map(Bug::lie), unflushed: Cell::new(0) }
}

impl<K: Sink> Sink for Lying<K> {
    type Producer = Lying<K::Producer>;

    async fn connect(&self, batch_bytes: usize) -> Result<Self::Producer, String> {
        Ok(plant(self.bug, self.port.connect(batch_bytes).await?))
    }
}

impl<P: Producer> Producer for Lying<P> {
    fn send(&self, partition: u32, mut batch: Batch) -> impl Future<Output = Report> {
        let extra = match self.bug {
            Some(Bug::SendTwice) => Some(batch.clone()),
            Some(Bug::SendOutOfOrder) => batch.split_off(1),
            _ => None,
        };
        drop(extra.map(|extra| self.port.send(partition, extra)));
        let batch = match self.bug {
            Some(Bug::DropUnderBackpressure) if self.unflushed.get() >= 2 => None,
            Some(Bug::TruncatedPayload) => truncated(&batch),
            _ => Some(batch),
        };
        let flush = batch.map(|batch| self.port.send(partition, batch));
        self.unflushed.set(self.unflushed.get() + 1);
        async move {
            let mut report = match flush {
                Some(flush) if self.bug != Some(Bug::CheckpointBeforeFlush) => flush.await,
                _ => Report::new(),
            };
            self.unflushed.set(self.unflushed.get() - 1);
            match self.bug {
                Some(Bug::IgnoredDeliveryError) => report.clear(),
                Some(Bug::TrustedReportWithoutOffset) => {
                    report.retain(|_, failure| *failure != Failure::Unconfirmed)
                }
                // Unlike `panic!`, this prints nothing, however often the plan is shrunk.
                Some(Bug::PanicOnFailure) if !report.is_empty() => {
                    std::panic::resume_unwind(Box::new("a planted panic"))
                }
                _ => {}
            }
            report
        }
    }

    async fn check(&self) -> Result<(), String> {
        self.port.check().await
    }

    async fn work(&self) -> String {
        self.port.work().await
    }
}

impl<M: StartMark> StartMark for Lying<M> {
    async fn read(&self) -> Option<TopicId> {
        let is_blind =
            matches!(self.bug, Some(Bug::LostOffsetsAsFirstStart | Bug::UnmarkedStateTopic));
        self.port.read().await.filter(|_| !is_blind)
    }

    async fn write(&self, topic_id: TopicId) -> Result<(), StoreError> {
        self.port.write(topic_id).await
    }
}

/// The disk for dead letters, which has its own bug.
pub fn letters_disk<D>(bug: Option<Bug>, disk: D) -> Lying<D> {
    plant((bug == Some(Bug::UnsyncedDeadLetter)).then_some(Bug::NoFileFsync), disk)
}

fn truncated(batch: &Batch) -> Option<Batch> {
    let frame = |(_, payload): (u64, &[u8])| stored_record(&payload[..payload.len().min(32)]);
    Batch::parse(batch.first(), &batch.records().flat_map(frame).collect()).0
}

impl<D: Disk> Disk for Lying<D> {
    type File = D::File;
    type Lock = D::Lock;

    fn user(&self) -> String {
        self.port.user()
    }

    async fn create_dir_all(&self, dir: &Path) -> io::Result<()> {
        self.port.create_dir_all(dir).await
    }

    async fn lock(&self, path: &Path) -> io::Result<D::Lock> {
        self.port.lock(path).await
    }

    async fn list(&self, dir: &Path) -> io::Result<Vec<String>> {
        self.port.list(dir).await
    }

    async fn read(&self, path: &Path, max_bytes: usize) -> io::Result<Vec<u8>> {
        self.port.read(path, max_bytes).await
    }

    async fn create(&self, path: &Path) -> io::Result<D::File> {
        self.port.create(path).await
    }

    async fn write(&self, file: &D::File, bytes: &[u8]) -> io::Result<()> {
        self.port.write(file, bytes).await
    }

    async fn fsync(&self, file: &D::File) -> io::Result<()> {
        if self.bug == Some(Bug::NoFileFsync) { Ok(()) } else { self.port.fsync(file).await }
    }

    async fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.port.rename(from, to).await
    }

    async fn fsync_dir(&self, dir: &Path) -> io::Result<()> {
        if self.bug == Some(Bug::NoDirectoryFsync) {
            Ok(())
        } else {
            self.port.fsync_dir(dir).await
        }
    }
}

/// The relay's own file store, with a bug in it or in its disk, or with none.
pub struct LyingStore<D: Disk> {
    store: FileOffsetStore<Lying<D>>,
    bug: Option<Bug>,
    disk: D,
    dir: PathBuf,
    topic: String,
}

impl<D: Disk + Clone> LyingStore<D> {
    pub fn new(bug: Option<Bug>, disk: D, dir: PathBuf, route: Route) -> Self {
        let topic = route.booblik_topic.clone();
        Self {
            store: FileOffsetStore::new(plant(bug, disk.clone()), dir.clone(), route),
            bug,
            disk,
            dir,
            topic,
        }
    }
}

impl<D: Disk> LyingStore<D> {
    /// Plain digits in `.offset` files, which the real store reads for want of a checkpoint.
    async fn save_in_place(&self, positions: &Positions) -> io::Result<()> {
        for (partition, position) in positions {
            let file = self
                .disk
                .create(&self.dir.join(format!("{}-{partition}.offset", self.topic)))
                .await?;
            self.disk.write(&file, position.next.to_string().as_bytes()).await?;
        }
        self.disk.fsync_dir(&self.dir).await
    }
}

impl<D: Disk> OffsetStore for LyingStore<D> {
    async fn load(&mut self) -> Result<(Positions, Origin), StoreError> {
        let (mut positions, origin) = match self.store.load().await {
            Err(StoreError::Damaged(_)) if self.bug == Some(Bug::DamageReadsAsFirstStart) => {
                (Positions::new(), Origin::FirstStart)
            }
            loaded => loaded?,
        };
        let first = positions.get(&0).copied();
        for position in positions.values_mut() {
            match self.bug {
                Some(Bug::ResumeAllFromPartitionZero) => *position = first.unwrap_or(*position),
                Some(Bug::NoRewindCheck) => position.before = Fingerprint::Unknown,
                _ => {}
            }
        }
        Ok((positions, origin))
    }

    async fn save(&mut self, positions: &Positions) -> Result<(), StoreError> {
        match self.bug {
            Some(Bug::InPlaceCheckpoint) => self
                .save_in_place(positions)
                .await
                .map_err(|error| StoreError::Unavailable(error.to_string())),
            Some(Bug::IgnoredSaveError) => self.store.save(positions).await.or(Ok(())),
            _ => self.store.save(positions).await,
        }
    }
}
