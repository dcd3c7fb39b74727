//! The steps of a plan: the workload, and every fault.

use std::num::NonZero;

use serde::{Deserialize, Serialize};

use super::crash_point::CrashPoint;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, strum::EnumDiscriminants)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub enum Action {
    Wait,
    Append {
        partition: u8,
        count: u8,
        bytes: u8,
    },

    /// Each crash is armed when the one before it has happened.
    Crash(Vec<Crash>),
    /// SIGTERM.
    Stop {
        down_ms: u16,
    },

    /// `applied` calls take effect although they report the error.
    DiskError {
        call: Option<DiskCall>,
        full: bool,
        applied: bool,
        times: u8,
    },
    SlowDisk {
        ms: u16,
    },
    /// The machine is off meanwhile. Once the relay has refused the file, it is restored.
    DamageCheckpoint {
        how: Damage,
        at: u16,
    },

    Delay {
        ms: u16,
    },
    /// From now on, reads and writes move at most this many bytes.
    SplitFrames {
        bytes: u8,
    },
    Reset {
        after_bytes: u8,
    },
    Silence {
        after_bytes: u8,
    },
    RefuseConnects {
        times: u8,
    },

    RestartBooblik {
        down_ms: u16,
    },
    /// `append` records come first in this and the next three, so that the fault finds unread ones.
    Retention {
        partition: u8,
        append: u8,
        keep_bytes: u16,
    },
    Hole {
        partition: u8,
        append: u8,
        back: u8,
    },
    Corrupt {
        partition: u8,
        append: u8,
        back: u8,
    },
    TrailWatermark {
        partition: u8,
        append: u8,
        ms: u8,
    },
    LoseTail {
        partition: u8,
        count: u8,
        refill: u8,
    },
    Wipe {
        partition: u8,
        refill: u8,
    },
    Quirk {
        partition: u8,
        quirk: Quirk,
    },
    AddPartition {
        append: u8,
    },

    /// Applies to the next batch that is sent.
    Kafka(KafkaFault),
    Outage {
        ms: u16,
    },
    /// The topic's largest batch from now on. It is never below the smallest record.
    SizeLimit {
        bytes: u16,
    },

    /// This and the next two are for `to_booblik` and `exactly_once`. Starts or stops relays until this many run, from 1 to 3.
    Scale {
        relays: u8,
    },
    /// The group drops a relay, which goes on for `ms` before it notices.
    Expire {
        relay: u8,
        ms: u16,
    },
    /// Applies to the next call that it fits.
    Group(GroupFault),
    /// This and the next three are for `to_booblik`. Offsets that Kafka does not serve, as after compaction or an aborted transaction.
    Unserved {
        partition: u8,
        count: u8,
    },
    /// Between two good ones. It is too large for booblik, or else has a null or an empty value.
    BadRecord {
        partition: u8,
        oversize: bool,
    },
    /// booblik restarts without what it had not forced to disk.
    CutBooblikPower {
        down_ms: u16,
    },
    AddKafkaPartition {
        append: u8,
    },

    /// From here on, for `exactly_once`. SIGSTOP, and SIGCONT after `ms`.
    Pause {
        relay: u8,
        ms: u16,
    },
    /// SIGKILL for any replica, wherever it is. `crash` strikes only the first.
    Kill {
        relay: u8,
        down_ms: u16,
    },
    /// Applies to the next call that it fits.
    Transaction(TransactionFault),
    /// Applies to the next transaction that it fits.
    Marker(MarkerFault),
    /// The replicas are killed, and a position is garbled or the whole topic `emptied`. Once one has
    /// refused that, it is restored.
    DamageState {
        partition: u8,
        emptied: bool,
    },

    /// This and the next are for both ways to Kafka. It takes no more than this from now on.
    Quota {
        bytes_per_second: NonZero<u16>,
    },
    /// With `envelopes`: records that are none, or else have a timestamp that Kafka refuses.
    RefusedRecords {
        partition: u8,
        count: u8,
        plain: bool,
    },

    /// From here on, for `to_booblik`.
    Leaderless {
        partition: u8,
        ms: u16,
    },
    /// One record is written, and its batch can never be read.
    DamagedBatch {
        partition: u8,
    },
    /// The relays are killed, and the group's offsets expire. If a relay refuses that, they are restored.
    DeleteOffsets,
    /// The Kafka topic is deleted, and made again with this many records in each partition.
    RemakeTopic {
        append: u8,
    },
}

/// What can go wrong with the markers that carry a transaction's outcome to its partitions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::VariantArray)]
#[serde(rename_all = "kebab-case")]
pub enum MarkerFault {
    /// One partition of the destination never gets its marker, as in KAFKA-20734.
    Dropped,
    /// The same in the state topic.
    DroppedInState,
    /// An earlier commit reaches a partition in the middle of this transaction.
    DelayedCommit,
    /// So does an abort, and the transaction still commits.
    DelayedAbort,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub enum TransactionFault {
    LostCommit,
    /// Committed, and reported as failed.
    LostReply,
    SlowCommit {
        ms: u16,
    },
    /// Reported as failed. The request arrives during the next transaction of its transactional id.
    DelayedCommit,
    /// So does the abort of a producer that is dropped.
    DelayedAbort,
    /// The client sends a commit twice and reports success. One copy arrives during the next transaction.
    RepeatedCommit,
    /// The coordinator gives the transaction up just before its commit.
    Timeout,
    /// Readers learn of a transaction's outcome this much later than its producer.
    SlowMarkers {
        ms: u16,
    },
    /// It takes effect, and is reported as failed.
    FailedFence,
    FailedRead,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub enum GroupFault {
    LostCommit,
    /// Stored, and reported as failed.
    LostReply,
    SlowCommit {
        ms: u16,
    },
    FailedJoin,
    FailedRead,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Crash {
    /// Any edge counts if none is named.
    pub at: Option<CrashPoint>,
    /// How many such edges to pass first.
    pub skip: u16,
    /// Without one it is a kill, which keeps the page cache.
    pub power_cut: Option<PowerCut>,
    pub down_ms: u16,
}

/// What a power cut leaves of everything that was not synced.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PowerCut {
    pub names: Names,
    pub data: Data,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::VariantArray)]
#[serde(rename_all = "kebab-case")]
pub enum Names {
    Lost,
    /// The earlier half of the changes to the directory.
    Partly,
    Kept,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::VariantArray)]
#[serde(rename_all = "kebab-case")]
pub enum Data {
    Lost,
    /// The first half is there.
    Prefix,
    /// The second half is there, after old bytes or zeros.
    Torn,
    Zeros,
    Kept,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display, strum::VariantArray,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum DiskCall {
    Mkdir,
    Lock,
    List,
    Read,
    Create,
    Write,
    Fsync,
    Rename,
    DirFsync,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::VariantArray)]
#[serde(rename_all = "kebab-case")]
pub enum Damage {
    Prefix,
    BitFlip,
    Zeros,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub enum KafkaFault {
    SlowAck {
        ms: u16,
    },
    /// Written, and reported as failed.
    Unacknowledged,
    /// One record fails. With mirrored partitions, so does all that follows it.
    Partial {
        at: u8,
    },
    FullQueue {
        at: u8,
    },
    /// Most of what is outstanding fails, written or not.
    Fatal,
    /// Reported as delivered, without an offset. If the partition does not know the producer, being
    /// new to it or long idle, the batch is then not written.
    NoOffset,
    /// The producer goes on writing and never reports again.
    Silent,
}

/// A wrong answer to one fetch. `Unavailable` also refuses a write.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::VariantArray)]
#[serde(rename_all = "kebab-case")]
pub enum Quirk {
    /// Error 2 for an offset that is in range.
    OutOfRange,
    /// Error 6.
    Unavailable,
    /// The first record's payload changes on its way out.
    Garbled,
}
