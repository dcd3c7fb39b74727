//! A run as data: the relay's settings, a workload and faults. `docs/simulator.md` describes the format.
//!
//! Numbers are narrow on purpose: their types are their limits. A partition number counts modulo
//! the partitions there are, so that a plan still makes sense while it shrinks.

use std::io::Read;
use std::num::NonZero;
use std::path::Path;

use anyhow::{Context, ensure};

use booblik_relay::decide::trim;
use serde::{Deserialize, Serialize};

use crate::broker::Quirk;
use crate::bugs::Bug;
use crate::edges::Edge;

/// Version 2 added `to_booblik`, dead letters and the rate, and version 3 `exactly_once`. A plan is
/// saved as the first version that has its settings.
const NEWEST_VERSION: u32 = 3;
pub(crate) const MAX_RELAYS: u8 = 3;
const MAX_FILE_BYTES: u64 = 1 << 20;
const MAX_STEPS: usize = 1000;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Plan {
    pub version: u32,
    /// Decides what the steps leave open, such as latencies.
    #[serde(default)]
    pub seed: u64,
    pub bug: Option<Bug>,
    #[serde(default)]
    pub setup: Setup,
    pub steps: Vec<Step>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[expect(clippy::struct_excessive_bools, reason = "they are the relay's switches")]
pub struct Setup {
    pub partitions: u8,
    pub segment_bytes: u16,
    /// Records in each partition before the relay first starts.
    pub backlog: u8,
    /// The original relay's position in each partition, if it left `.offset` files or a group.
    pub imported: Option<u8>,
    pub start_latest: bool,
    pub mirror: bool,
    pub skip_gaps: bool,
    pub replay_rewinds: bool,
    pub skip_bad_records: bool,
    /// The relay exits when it has caught up, and is started again each time.
    pub until_caught_up: bool,
    pub window_bytes: u16,
    pub window_records: u16,
    /// Turns the relay round. `partitions` and `backlog` are then Kafka's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub to_booblik: Option<ToBooblik>,
    /// With `skip_bad_records`, they are stored as dead letters.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub dead_letters: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_records_per_second: Option<NonZero<u16>>,
    /// Up to three replicas, with their positions in a state topic.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub exactly_once: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    ToKafka,
    ExactlyOnce,
    ToBooblik,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ToBooblik {
    /// booblik's.
    pub partitions: u8,
    /// How many different keys each Kafka partition has. Some records have none.
    pub keys: u8,
    pub envelope: bool,
    pub java_hash: bool,
}

impl Default for ToBooblik {
    fn default() -> Self {
        Self { partitions: 3, keys: 5, envelope: false, java_hash: false }
    }
}

impl Setup {
    pub fn mode(&self) -> Mode {
        match self.to_booblik {
            Some(_) => Mode::ToBooblik,
            None if self.exactly_once => Mode::ExactlyOnce,
            None => Mode::ToKafka,
        }
    }
}

impl Default for Setup {
    fn default() -> Self {
        Self {
            partitions: 1,
            segment_bytes: 512,
            backlog: 0,
            imported: None,
            start_latest: false,
            mirror: false,
            skip_gaps: false,
            replay_rewinds: false,
            skip_bad_records: false,
            until_caught_up: false,
            window_bytes: 4096,
            window_records: 16,
            to_booblik: None,
            dead_letters: false,
            max_records_per_second: None,
            exactly_once: false,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Step {
    /// Simulated time since the step before.
    #[serde(default)]
    pub wait_ms: u16,
    #[serde(rename = "do")]
    pub action: Action,
}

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
    pub at: Option<Edge>,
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

impl Plan {
    pub fn new(setup: Setup, steps: impl IntoIterator<Item = (u16, Action)>) -> Self {
        let steps = steps.into_iter().map(|(wait_ms, action)| Step { wait_ms, action }).collect();
        let is_newer = setup.to_booblik.is_some()
            || setup.dead_letters
            || setup.max_records_per_second.is_some();
        let version = if setup.exactly_once { 3 } else { 1 + u32::from(is_newer) };
        Self { version, seed: 0, bug: None, setup, steps }
    }

    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let read = || {
            let mut bytes = Vec::new();
            #[expect(clippy::disallowed_types, reason = "this is outside the simulation")]
            let length =
                std::fs::File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
            ensure!(length as u64 <= MAX_FILE_BYTES, "a plan is at most 1 MiB");
            Self::from_json(str::from_utf8(&bytes).context("save it as UTF-8")?)
        };
        read().with_context(|| format!("cannot read the plan {}", path.display()))
    }

    pub fn from_json(text: &str) -> anyhow::Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let Versioned { version } = serde_json::from_str(trim(text))?;
        ensure!(
            (1..=NEWEST_VERSION).contains(&version),
            "it has version {version}, and this booblik-sim reads up to version {NEWEST_VERSION}; use the one that saved it"
        );
        let plan: Self = serde_json::from_str(trim(text))?;
        let Setup { partitions, segment_bytes, window_bytes, window_records, .. } = plan.setup;
        let others = plan.setup.to_booblik.map(|setup| setup.partitions);
        ensure!(
            others.into_iter().chain([partitions]).all(|count| (1..=8).contains(&count)),
            "partitions must be from 1 to 8"
        );
        ensure!(
            segment_bytes >= 264,
            "segment_bytes must be at least 264, to hold the largest record"
        );
        ensure!(
            window_bytes > 0 && window_records > 0,
            "window_bytes and window_records must be at least 1"
        );
        ensure!(
            others.is_none() || !plan.setup.exactly_once,
            "to_booblik has no exactly_once; remove one of them"
        );
        ensure!(plan.steps.len() <= MAX_STEPS, "a plan has at most {MAX_STEPS} steps");
        Ok(plan)
    }

    /// One line for each step.
    pub fn to_json(&self) -> String {
        let steps: Vec<_> = self.steps.iter().map(|step| format!("\n  {}", json(step))).collect();
        let (Self { version, seed, .. }, bug, setup) = (self, json(&self.bug), json(&self.setup));
        format!(
            "{{\"version\":{version},\"seed\":{seed},\"bug\":{bug},\n \"setup\":{setup},\n \"steps\":[{}\n]}}\n",
            steps.join(",")
        )
    }
}

pub(crate) fn json(value: &impl Serialize) -> String {
    serde_json::to_string(value).unwrap_or_else(|error| error.to_string())
}
