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
    /// A part failed or is late. The relay keeps trying.
    Trouble {
        part: Part,
        reason: String,
    },
    Working {
        part: Part,
    },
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
    #[error(
        "the group's offsets are gone, as when the topic is made again; reading it from its start"
    )]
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
}

impl Cause {
    /// For dead letters, where it must stay the same.
    pub fn name(self) -> &'static str {
        match self {
            Self::Trimmed | Self::Expired => "retention",
            Self::Hole => "hole",
            Self::Corrupt => "corrupt",
            Self::TooLarge { .. } | Self::Oversize { .. } => "too-large",
            Self::NoEnvelope => "no-envelope",
            Self::NoValue => "no-value",
            Self::HeaderName => "header-name",
        }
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
}

impl Halt {
    /// The setting that resolves it for good, and the command that does so once.
    pub fn remedy(&self, partition: u32) -> String {
        let (to, also) = match self {
            Self::Rewind(_) => ("earliest".to_owned(), ""),
            Self::Loss(loss) => (
                loss.offsets.end.to_string(),
                if loss.cause.is_gap() {
                    ""
                } else {
                    " (dead-letter instead of skip keeps a copy)"
                },
            ),
        };
        format!(
            "{}{also}; or stop the relay and run `booblik-relay offsets set {partition}={to} --yes`",
            self.setting()
        )
    }

    fn setting(&self) -> &'static str {
        match self {
            Self::Rewind(_) => {
                "restart with --on-rewind replay to relay the log again from its start"
            }
            Self::Loss(loss) => match loss.cause {
                Cause::Trimmed | Cause::Expired | Cause::Hole => {
                    "restart with --on-gap skip to go on without them"
                }
                Cause::Corrupt => {
                    "restore the segment and restart, or restart with --on-bad-record skip"
                }
                Cause::TooLarge { .. } => {
                    "raise the Kafka topic's max.message.bytes and restart, or restart with --on-bad-record skip"
                }
                Cause::NoEnvelope => {
                    "restart with --on-bad-record skip, or without --envelope if the topic holds plain records"
                }
                Cause::Oversize { .. } => {
                    "below 8 MiB, raise booblik's BOOBLIK_SEGMENT_CAPACITY_BYTES and restart; or restart with --on-bad-record skip"
                }
                Cause::NoValue => {
                    "restart with --on-bad-record skip, or with --envelope if the topic's readers can unwrap it"
                }
                Cause::HeaderName => "restart with --on-bad-record skip",
            },
        }
    }
}
