//! The places at which a plan can crash the relay.

use serde::{Deserialize, Serialize};
use strum::VariantArray;

use super::Mode;

/// The named crash points.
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
    /// Bytes of a reply have been read from booblik.
    AfterFetch,
    BeforeConnect,
    AfterConnect,
    BeforeCheck,
    AfterCheck,
    BeforeSend,
    /// The producer has the records, and the destination has not answered.
    MidSend,
    /// After flush, before checkpoint or commit: the destination has answered, and no save covers the records.
    AfterFlush,
    /// Joining the consumer group, or leaving it.
    BeforeJoin,
    AfterJoin,
    /// Records have been read from Kafka.
    AfterPoll,
    /// The group's offsets, or a transaction.
    BeforeCommit,
    AfterCommit,
    BeforeFence,
    AfterFence,
    /// Writing a transaction's last record, to the state topic.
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
    /// Those that a relay passes in one mode, but for dead letters and imports.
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
