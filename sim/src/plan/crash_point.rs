//! The places at which a plan can crash the relay.
//!
//! The variants are grouped by the modes that pass them, and `CrashPoint::all` relies on that
//! order.

use serde::{Deserialize, Serialize};
use strum::VariantArray;

use super::Mode;

/// A moment just before or after the relay calls a broker or the disk.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    strum::Display,
    strum::EnumString,
    strum::VariantArray,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum CrashPoint {
    BeforeDial,
    AfterDial,
    BeforeRequest,
    AfterRequest,
    /// Bytes of a reply have been read from booblik or, in the simulator, from Kafka.
    AfterFetch,
    BeforeConnect,
    AfterConnect,
    BeforeCheck,
    AfterCheck,
    BeforeSend,
    /// The producer has the records, and the destination has not answered.
    MidSend,
    /// The destination has answered, and no checkpoint or commit covers the records yet.
    AfterFlush,
    /// The relay is about to join the consumer group, or to leave it.
    BeforeJoin,
    AfterJoin,
    /// Records have been read from Kafka.
    AfterPoll,
    /// The relay is about to commit the group's offsets or a transaction.
    BeforeCommit,
    AfterCommit,
    BeforeFence,
    AfterFence,
    /// The relay is about to write a transaction's last record, which goes to the state topic.
    BeforePosition,
    AfterPosition,
    BeforeMkdir,
    AfterMkdir,
    BeforeLock,
    AfterLock,
    BeforeList,
    AfterList,
    BeforeRead,
    AfterRead,
    BeforeCreate,
    AfterCreate,
    BeforeWrite,
    AfterWrite,
    BeforeFsync,
    AfterFsync,
    BeforeRename,
    AfterRename,
    BeforeDirFsync,
    AfterDirFsync,
}

impl CrashPoint {
    /// The crash points that a relay passes in one mode, not counting the disk calls for dead
    /// letters and imports.
    pub fn all(mode: Mode) -> Vec<Self> {
        let is_passed = |point: &Self| match mode {
            Mode::ToKafka => !(Self::BeforeJoin..Self::BeforeMkdir).contains(point),
            Mode::ToBooblik => *point < Self::BeforeFence,
            Mode::ExactlyOnce => {
                *point < Self::BeforeMkdir
                    && !matches!(point, Self::BeforeConnect | Self::AfterConnect)
            }
        };
        Self::VARIANTS.iter().copied().filter(is_passed).collect()
    }
}
