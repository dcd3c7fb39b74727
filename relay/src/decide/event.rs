//! What the pipeline tells its observer. Logs, routes and the simulator's history are built on it.

use std::fmt;
use std::ops::Range;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::batch::{Batch, Position};
use super::checkpoint::Positions;

#[derive(Clone, Debug)]
pub enum Event {
    /// Where these partitions start. The positions are stored, and nothing has been sent from them yet.
    Started {
        positions: Positions,
        origin: Origin,
    },
    /// The consumer group has taken all partitions back. Another `Started` may follow.
    Released(Release),
    /// The checkpoint has a partition that the broker does not. Its position is kept.
    Unlisted {
        partition: u32,
    },
    /// The relay goes on from a position with no record before it, where a rewind would not show.
    Unverified {
        partition: u32,
        position: Position,
    },
    /// The broker named a partition's end.
    EndSeen {
        partition: u32,
        end: u64,
    },
    Fetched {
        partition: u32,
        batch: Batch,
    },
    Acknowledged {
        partition: u32,
        batch: Batch,
    },
    /// A save has completed.
    Checkpointed {
        positions: Positions,
    },
    /// A policy passes over these records.
    Skipped {
        partition: u32,
        loss: Loss,
    },
    /// These records are durably stored as dead letters, and the position may pass them.
    DeadLettered {
        partition: u32,
        loss: Loss,
    },
    /// From handing records to the producer until their report.
    FlushTook(Duration),
    SaveTook(Duration),
    /// A policy reads a rewound log again.
    Replaying {
        partition: u32,
        rewind: Rewind,
    },
    Halted {
        partition: u32,
        halt: Halt,
    },
    /// Kafka refused a batch for its size, so batches are at most this large from now on.
    SmallerBatches {
        bytes: usize,
    },
    /// Kafka answered late, so at most this many bytes are on their way from now on.
    Throttled {
        bytes: usize,
    },
    /// Kafka's log does not show a transaction as committed whole, so these offsets are sent again.
    Unproven {
        partition: u32,
        offsets: Range<u64>,
    },
    /// Because Kafka did not keep a transaction whole, this many records may arrive twice.
    Repeated {
        partition: u32,
        records: u64,
    },
    /// The operator should know this, and the relay goes on.
    Warning(Warning),
    /// A part failed or is late. The relay keeps trying.
    Trouble {
        part: Part,
        reason: String,
    },
    Working {
        part: Part,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Warning {
    #[error(
        "no position is stored, so RELAY_START=latest passes over {0} offsets; if this route has run before, stop it and run `booblik-relay offsets set`"
    )]
    PassedOver(u64),
    #[error(
        "this route has run before, and its stored position is lost; relaying from the log's start, which repeats records, and cannot tell what retention took meanwhile"
    )]
    LostPosition,
    #[error("the Kafka topic was deleted and made again; reading the new one from its start")]
    Replaced,
    #[error(
        "a lost position would pass for a first start, since the relay cannot keep its start mark: {0}"
    )]
    Unmarked(String),
    #[error(
        "the group's offsets were committed by a relay that writes to booblik at {0}; if that is another broker, each gets only a part of the topic, so give each its own KAFKA_GROUP"
    )]
    OtherBroker(String),
    #[error(
        "the login lacks the right Read on KAFKA_TOPIC, so the relay cannot read its transactions back and has to trust each commit; on Kafka 4.3 and 4.4 that can lose records (KAFKA-20734)"
    )]
    WriteOnly,
    #[error(
        "{0}; the state topic has the positions, so check them with `booblik-relay verify`, and remove the files"
    )]
    UnusedFiles(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    Checkpoint,
    Group,
    StateTopic,
    Imported,
    FirstStart,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
pub enum Release {
    #[error("the group is rebalancing, and all that was sent is committed")]
    Drained,
    #[error("the group is rebalancing, and could not wait for {0} sent records; they may repeat")]
    Undrained(u64),
    #[error("the group did not hear from this relay in time; what it had not committed may repeat")]
    Lost,
    #[error("the topic was made again, or the group's offsets are gone; reading it from its start")]
    Forgotten,
    #[error(
        "the group is rebalancing, and could not wait for a transaction; the next owner ends it"
    )]
    Unfinished,
    #[error(
        "the group did not hear from this replica in time; the next owner ends its transactions"
    )]
    Fenced,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Part {
    Booblik,
    Partition(u32),
    Kafka,
    Group,
    Reader,
    Delivery,
    Transaction(u32),
    /// A transaction that stays open, and so holds up every `read_committed` consumer.
    Hanging,
    DeadLetters,
    Checkpoint,
}

impl fmt::Display for Part {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Booblik => f.write_str("booblik"),
            Self::Partition(partition) => write!(f, "partition {partition}"),
            Self::Kafka => f.write_str("kafka"),
            Self::Group => f.write_str("group"),
            Self::Reader => f.write_str("reader"),
            Self::Delivery => f.write_str("delivery"),
            Self::Transaction(partition) => write!(f, "transaction of partition {partition}"),
            Self::Hanging => f.write_str("hanging transaction"),
            Self::DeadLetters => f.write_str("dead letters"),
            Self::Checkpoint => f.write_str("checkpoint"),
        }
    }
}

/// Records that cannot be relayed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
#[error("offsets {} to {} ({} in all): {cause}", offsets.start, offsets.end - 1, offsets.end - offsets.start)]
pub struct Loss {
    /// Never empty.
    pub offsets: Range<u64>,
    pub cause: Cause,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
pub enum Cause {
    #[error("removed by booblik's retention before they were relayed")]
    Trimmed,
    #[error("removed by Kafka's retention before they were relayed")]
    Expired,
    #[error("missing from booblik's log, which has a hole there")]
    Hole,
    #[error("the record fails its checksum on every read")]
    Corrupt,
    #[error("Kafka refuses the record's {bytes} bytes as too large")]
    TooLarge { bytes: usize },
    #[error("the record is no envelope, or one of a later version")]
    NoEnvelope,
    #[error("booblik cannot store the record's {bytes} bytes")]
    Oversize { bytes: usize },
    #[error("the value is null or empty, which booblik cannot store")]
    NoValue,
    #[error("the name of a header is not UTF-8")]
    HeaderName,
    #[error("the record has no key, and the Kafka topic is compacted")]
    NoKey,
    /// `max_ms` is how far from `now_ms` the topic allows, if the relay may ask.
    #[error("{}", explain_timestamp(*ms, *now_ms, *max_ms))]
    Timestamp { ms: i64, now_ms: i64, max_ms: Option<u64> },
    #[error(
        "Kafka refuses the record as invalid; with DescribeConfigs on the topic, the relay could tell a missing key from a bad timestamp"
    )]
    Invalid,
    #[error("the record's {bytes} bytes do not fit into a request of max.request.size")]
    OverRequestSize { bytes: usize },
    /// Unlike a corrupt record, it has no bytes of its own that could be kept as a dead letter.
    #[error("the log is damaged there, and cannot be read")]
    Unreadable,
    /// No policy passes over it, since booblik may serve later records under the offsets of others.
    #[error("the size in the record's header is damaged, and should be {size}")]
    WrongSize { size: usize },
    #[error("their batch has more than the {max_bytes} bytes of receive.message.max.bytes")]
    BatchOverLimit { max_bytes: usize },
}

fn explain_timestamp(ms: i64, now_ms: i64, max_ms: Option<u64>) -> String {
    let (side, setting) = if ms > now_ms { ("ahead", "after") } else { ("old", "before") };
    format!(
        "Kafka refuses the record's timestamp {ms}, which is {} ms {side}, beyond the topic's message.timestamp.{setting}.max.ms{}",
        ms.abs_diff(now_ms),
        max_ms.map(|max_ms| format!(" of {max_ms}")).unwrap_or_default()
    )
}

impl Cause {
    /// For dead letters, where it must stay the same.
    pub fn name(self) -> &'static str {
        match self {
            Self::Trimmed | Self::Expired => "retention",
            Self::Hole => "hole",
            Self::Corrupt | Self::Unreadable | Self::WrongSize { .. } => "corrupt",
            Self::TooLarge { .. }
            | Self::Oversize { .. }
            | Self::OverRequestSize { .. }
            | Self::BatchOverLimit { .. } => "too-large",
            Self::NoKey => "no-key",
            Self::Timestamp { .. } => "timestamp",
            Self::Invalid => "invalid",
            Self::NoEnvelope => "no-envelope",
            Self::NoValue => "no-value",
            Self::HeaderName => "header-name",
        }
    }

    /// Whether one wrong setting towards Kafka can give every record this flaw.
    pub fn can_hit_all(self) -> bool {
        use Cause::{Invalid, NoEnvelope, NoKey, OverRequestSize, Timestamp, TooLarge};
        matches!(
            self,
            TooLarge { .. }
                | OverRequestSize { .. }
                | NoEnvelope
                | NoKey
                | Timestamp { .. }
                | Invalid
        )
    }

    /// Whether the gap policy applies, and not the bad-record policy.
    pub fn is_gap(self) -> bool {
        matches!(self, Self::Trimmed | Self::Expired | Self::Hole)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
#[error("{}'s log was rewound or replaced: it no longer holds what was read before offset {position}, and now starts at {} and ends at {}", if *is_kafkas { "Kafka" } else { "booblik" }, log.start, log.end)]
pub struct Rewind {
    pub position: u64,
    pub log: Range<u64>,
    pub is_kafkas: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
pub enum Halt {
    #[error(transparent)]
    Loss(Loss),
    #[error(transparent)]
    Rewind(Rewind),
    /// Under `skip`, which must not drain a topic.
    #[error(
        "{0}; so many records in a row are refused that a setting is probably wrong, and they are not skipped"
    )]
    AllRefused(Loss),
}

impl Halt {
    /// The first offset that is not relayed.
    pub fn offset(&self) -> u64 {
        match self {
            Self::Loss(loss) | Self::AllRefused(loss) => loss.offsets.start,
            Self::Rewind(rewind) => rewind.position,
        }
    }

    /// What resolves it. A remedy that loses nothing comes first, and one that gives records up says so.
    pub fn remedy(&self, partition: u32) -> String {
        let set = |to: &str| {
            format!("stop the relay and run `booblik-relay offsets set {partition}={to} --yes`")
        };
        let (Self::Loss(loss) | Self::AllRefused(loss)) = self else {
            return format!(
                "restart with --on-rewind replay to relay the log again from its start; or {}",
                set("earliest")
            );
        };
        let (mend, set) = (loss.cause.mend(), set(&loss.offsets.end.to_string()));
        let keep = "restart with --on-bad-record dead-letter to keep a copy and go on";
        let give_up =
            format!("to give the records up, restart with --on-bad-record skip, or {set}");
        match loss.cause {
            _ if matches!(self, Self::AllRefused(_)) => format!("{mend}; or {keep}"),
            cause if cause.is_gap() => format!("{mend}; or {set}"),
            Cause::BatchOverLimit { .. } | Cause::WrongSize { .. } => mend.to_owned(),
            Cause::Unreadable => format!("{mend}; or, {give_up}"),
            _ => format!("{mend}; or {keep}; or, {give_up}"),
        }
    }
}

impl Cause {
    /// How to remove the cause, where that can be done.
    pub fn mend(self) -> &'static str {
        match self {
            Self::Trimmed | Self::Expired => "restart with --on-gap skip to go on without them",
            Self::Hole => {
                "restore the damaged segment from a backup, and restart booblik and the relay; or restart with --on-gap skip to go on without them"
            }
            Self::WrongSize { .. } => {
                "restore the segment from a backup, or correct those four bytes in it, and restart"
            }
            Self::Corrupt | Self::Unreadable => {
                "restore the segment from a backup or another replica, and restart"
            }
            Self::TooLarge { .. } => "raise the Kafka topic's max.message.bytes and restart",
            Self::OverRequestSize { .. } => {
                "raise max.request.size if Kafka takes more, and restart"
            }
            Self::BatchOverLimit { .. } => {
                "restart with a larger -X receive.message.max.bytes, and as much more memory"
            }
            Self::NoEnvelope => "restart without --envelope if the topic holds plain records",
            Self::Oversize { .. } => {
                "below 8 MiB, raise booblik's BOOBLIK_SEGMENT_CAPACITY_BYTES and restart"
            }
            Self::NoValue => "restart with --envelope if the topic's readers can unwrap it",
            Self::HeaderName => {
                "restart without --envelope if the topic's readers need only values"
            }
            Self::NoKey => "relay into a topic that is not compacted",
            Self::Timestamp { .. } => {
                "check the clocks, or raise that setting of the topic, and restart"
            }
            Self::Invalid => "look for the reason in the Kafka brokers' logs, mend it and restart",
        }
    }
}
