//! What happened in a run, in order. The checker, the trace and the timeline read nothing else.
//!
//! What booblik held and what Kafka took come from the models, or from reading them, and not from the relay's word for it.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::rc::Rc;

use booblik_relay::decide::batch::Batch;
use booblik_relay::decide::checkpoint::Positions;
use booblik_relay::decide::event::{Halt, Loss, Release};
use booblik_relay::pipeline::RunError;
use serde::{Deserialize, Serialize};

use crate::edges::Edge;
use crate::message::Message;
use crate::plan::{Action, json};

/// A fault that really took effect, which a planned one may not.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    strum::Display,
    strum::VariantArray,
    Serialize,
    Deserialize,
)]
#[strum(serialize_all = "kebab-case")]
pub enum Fault {
    Kill,
    PowerCut,
    CrashDuringRecovery,
    CleanStop,

    DataLost,
    DataCutToPrefix,
    DataTorn,
    DataZeroed,
    NameBeforeData,
    NameLost,
    DiskFull,
    DiskIoError,
    FsyncFailed,
    SlowDisk,
    DamageAtRest,

    Delay,
    SplitFrame,
    Reset,
    Silence,
    RefusedConnect,

    BooblikRestart,
    Retention,
    Hole,
    LostTail,
    WipedLog,
    BadChecksum,
    GarbledReply,
    BeyondWatermark,
    SpuriousOutOfRange,
    PartitionUnavailable,
    AddedPartition,
    BooblikPowerCut,

    Rebalance,
    SessionExpired,
    FencedCommit,
    LostCommit,
    LostCommitReply,
    SlowCommit,
    FailedJoin,
    FailedRead,
    UnservedOffsets,
    KafkaRetention,
    AddedKafkaPartition,

    Pause,
    FencedProducer,
    FailedFence,
    TransactionTimeout,
    DelayedCommit,
    DelayedAbort,
    TornTransaction,
    SlowMarkers,

    SlowAck,
    ReorderedAck,
    UnacknowledgedWrite,
    PartialFailure,
    FullQueue,
    Outage,
    OversizeBatch,
    OversizeRecord,
    FatalError,
    ReportWithoutOffset,
    SilentProducer,
    LandedAfterDeath,
}

impl Fault {
    /// The faults of Kafka as a destination are the last of the list.
    pub fn is_kafkas(self) -> bool {
        self >= Self::SlowAck
    }
}

/// Consecutive records of a booblik partition. No two records of a run have the same payload.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Records {
    pub partition: u32,
    pub first: u64,
    pub payloads: Vec<Vec<u8>>,
}

impl Records {
    pub fn of(partition: u32, batch: &Batch) -> Self {
        let payloads = batch.records().map(|(_, payload)| payload.to_vec()).collect();
        Self { partition, first: batch.first(), payloads }
    }

    /// The unbroken runs of the chosen records.
    pub fn runs(&self, chosen: impl IntoIterator<Item = bool>) -> impl Iterator<Item = Self> {
        let mut runs: Vec<Self> = Vec::new();
        for ((offset, payload), _) in
            self.offsets().zip(&self.payloads).zip(chosen).filter(|(_, chosen)| *chosen)
        {
            match runs.last_mut() {
                Some(run) if run.offsets().end == offset => run.payloads.push(payload.clone()),
                _ => runs.push(Self {
                    partition: self.partition,
                    first: offset,
                    payloads: vec![payload.clone()],
                }),
            }
        }
        runs.into_iter()
    }

    pub fn offsets(&self) -> Range<u64> {
        self.first..self.first + self.payloads.len() as u64
    }
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fact {
    Step(Action),
    Fault(Fault),
    /// No fault comes after this.
    Healed,
    /// The relay has caught up and stopped, or has run out of time. `unready` leaves halts out.
    Ended {
        unready: Vec<String>,
    },
    Panicked(String),

    Appended(Records),
    /// By retention or by a hole.
    Removed {
        partition: u32,
        offsets: Range<u64>,
    },
    Rewound {
        partition: u32,
        end: u64,
    },
    Corrupted {
        partition: u32,
        offset: u64,
    },

    /// Handed to a producer.
    Sent(Records),
    /// Reported as failed, or never reported because the producer was dropped.
    Doubted(Records),
    /// Written to Kafka, and committed if it was in a transaction.
    Landed(Records),
    /// Written, and reported so with an offset.
    Acknowledged(Records),
    /// Refused for its size, and too large even alone.
    Oversize(Records),

    /// Written in a transaction that was aborted.
    Aborted(Records),
    /// About to be committed without their position, by the second copy of an earlier commit.
    Torn(Records),
    /// Committed to the state topic: one partition's position, or the start of all.
    Placed {
        relay: u8,
        is_start: bool,
        positions: Positions,
    },

    /// From Kafka to booblik: committed records of one partition, and where its log ends after them.
    Produced {
        partition: u32,
        messages: Vec<Message>,
        end: u64,
    },
    /// Kafka's retention has moved a log's start.
    Expired {
        partition: u32,
        start: u64,
    },
    /// How many partitions booblik has from now on.
    Listed(u32),
    /// Written to booblik.
    Stored(Records),
    /// booblik's acknowledgement has reached the relay.
    Taken {
        partition: u32,
        offsets: Range<u64>,
    },
    /// A new generation of the group: each relay's share.
    Assigned(BTreeMap<u8, Vec<u32>>),
    /// The group's offsets have changed, by a relay's commit if that is known.
    Committed {
        relay: Option<u8>,
        offsets: BTreeMap<u32, u64>,
    },
    Released(Release),
    /// A fact about one of several relays.
    Of(u8, Box<Fact>),

    /// What the dead letters' disks hold at the end, after a last power cut: each one's partition, offset and value.
    Letters(Vec<(u32, u64, Vec<u8>)>),

    /// The original relay left these.
    Inherited(Positions),
    /// Whether the stored checkpoint is damaged from now on.
    Damaged(bool),
    /// Empty on a first start.
    Loaded(Positions),
    SaveBegan(Positions),
    SaveCompleted(Positions),

    Booted,
    Crashed(Option<Edge>),
    Stopping,
    Exited(Result<(), RunError>),
    Fetched {
        partition: u32,
        offsets: Range<u64>,
    },
    /// Under `dead_letters`, a bad record is passed over only once the relay says that it is stored.
    Skipped {
        partition: u32,
        loss: Loss,
    },
    Replaying {
        partition: u32,
        position: u64,
    },
    /// The relay goes on from a position although it found no record before it.
    Unverified {
        partition: u32,
        position: u64,
    },
    Halted {
        partition: u32,
        halt: Halt,
    },
    /// A log line that matters only to the reader of a trace.
    Said(String),
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    pub at_ms: u64,
    pub fact: Fact,
}

/// The history being written, and its clock.
#[derive(Clone, Default)]
pub struct Recorder(Rc<(Cell<u64>, RefCell<Vec<Entry>>)>);

impl Recorder {
    pub fn now_ms(&self) -> u64 {
        self.0.0.get()
    }

    pub fn advance(&self, ms: u64) {
        self.0.0.set(self.now_ms() + ms);
    }

    pub fn record(&self, fact: Fact) {
        self.0.1.borrow_mut().push(Entry { at_ms: self.now_ms(), fact });
    }

    pub fn fired(&self, fault: Fault) {
        self.record(Fact::Fault(fault));
    }

    pub fn take(&self) -> Vec<Entry> {
        self.0.1.take()
    }
}

impl fmt::Display for Records {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "p{} {:?}", self.partition, self.offsets())
    }
}

pub(crate) fn show(positions: &Positions) -> String {
    let each: Vec<_> = positions
        .iter()
        .map(|(partition, position)| format!("p{partition}={}", position.next))
        .collect();
    if each.is_empty() { "nothing".to_owned() } else { each.join(" ") }
}

fn show_each<K, V>(all: &BTreeMap<K, V>, show: impl Fn(&K, &V) -> String) -> String {
    all.iter().map(|(key, value)| show(key, value)).collect::<Vec<_>>().join(" ")
}

impl Fact {
    /// The fact itself, and the number of the relay that it is about.
    pub fn bare(&self) -> (&Self, u8) {
        if let Self::Of(relay, fact) = self { (fact, *relay) } else { (self, 0) }
    }

    /// Who it is about, and what.
    pub fn describe(&self) -> (&'static str, String) {
        match self {
            Self::Step(action) => ("plan", json(action)),
            Self::Fault(fault) => ("FAULT", fault.to_string()),
            Self::Healed => ("plan", "all faults healed".to_owned()),
            Self::Ended { .. } => ("plan", "ended".to_owned()),
            Self::Panicked(message) => ("PANIC", message.clone()),
            Self::Appended(records) => ("booblik", format!("appended {records}")),
            Self::Removed { partition, offsets } => {
                ("booblik", format!("removed p{partition} {offsets:?}"))
            }
            Self::Rewound { partition, end } => {
                ("booblik", format!("p{partition} now ends at {end}"))
            }
            Self::Corrupted { partition, offset } => {
                ("booblik", format!("corrupted p{partition} {offset}"))
            }
            Self::Sent(records) => ("relay", format!("sent {records}")),
            Self::Doubted(records) => ("kafka", format!("did not acknowledge {records}")),
            Self::Landed(records) => ("kafka", format!("wrote {records}")),
            Self::Acknowledged(records) => ("kafka", format!("acknowledged {records}")),
            Self::Oversize(records) => ("kafka", format!("refused {records} as too large")),
            Self::Aborted(records) => ("kafka", format!("aborted {records}")),
            Self::Torn(records) => ("kafka", format!("an earlier commit's copy catches {records}")),
            Self::Placed { relay, is_start, positions } => {
                let what = if *is_start { "start" } else { "position" };
                ("kafka", format!("committed #{relay}'s {what} {}", show(positions)))
            }
            Self::Produced { partition, messages, end } => {
                ("kafka", format!("p{partition} got {} records, and ends at {end}", messages.len()))
            }
            Self::Expired { partition, start } => {
                ("kafka", format!("p{partition} now starts at {start}"))
            }
            Self::Listed(count) => ("booblik", format!("has {count} partitions")),
            Self::Stored(records) => ("booblik", format!("wrote its {records}")),
            Self::Taken { partition, offsets } => {
                ("relay", format!("booblik acknowledged p{partition} {offsets:?}"))
            }
            Self::Assigned(shares) => (
                "kafka",
                format!(
                    "assigned {}",
                    show_each(shares, |relay, share| format!("#{relay}={share:?}"))
                ),
            ),
            Self::Committed { offsets, .. } => (
                "kafka",
                format!("committed {}", show_each(offsets, |at, next| format!("p{at}={next}"))),
            ),
            Self::Released(release) => ("relay", format!("released its share: {release}")),
            Self::Of(relay, fact) => ("relay", format!("#{relay} {}", fact.describe().1)),
            Self::Letters(letters) => ("disk", format!("holds {} dead letters", letters.len())),
            Self::Inherited(positions) => {
                ("disk", format!("the original relay left {}", show(positions)))
            }
            Self::Damaged(true) => ("disk", "the checkpoint is damaged".to_owned()),
            Self::Damaged(false) => ("disk", "the checkpoint is restored".to_owned()),
            Self::Loaded(positions) => ("relay", format!("loaded {}", show(positions))),
            Self::SaveBegan(positions) => ("relay", format!("saving {}", show(positions))),
            Self::SaveCompleted(positions) => ("relay", format!("saved {}", show(positions))),
            Self::Booted => ("relay", "started".to_owned()),
            Self::Crashed(Some(edge)) => ("relay", format!("died at {edge}")),
            Self::Crashed(None) => ("relay", "died".to_owned()),
            Self::Stopping => ("relay", "got SIGTERM".to_owned()),
            Self::Exited(Ok(())) => ("relay", "exited".to_owned()),
            Self::Exited(Err(error)) => ("relay", format!("failed: {error}")),
            Self::Fetched { partition, offsets } => {
                ("relay", format!("fetched p{partition} {offsets:?}"))
            }
            Self::Skipped { partition, loss } => ("relay", format!("skipped p{partition}, {loss}")),
            Self::Replaying { partition, position } => {
                ("relay", format!("replays p{partition}, rewound before {position}"))
            }
            Self::Unverified { partition, position } => {
                ("relay", format!("found no record before p{partition}={position}"))
            }
            Self::Halted { partition, halt } => ("relay", format!("halted p{partition}, {halt}")),
            Self::Said(line) => ("relay", line.clone()),
        }
    }
}

pub(crate) fn seconds(ms: u64) -> String {
    format!("{}.{:02}", ms / 1000, ms % 1000 / 10)
}

impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (who, what) = self.fact.describe();
        write!(f, "{:>7}  {who:<7}  {what}", seconds(self.at_ms))
    }
}
