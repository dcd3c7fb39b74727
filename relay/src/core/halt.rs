//! Why a partition halts: the source has lost records, its log was rewound, or a record is bad.
//! Each reason comes with its remedy.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::Peer;

/// Records that cannot be relayed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
#[error("offsets {} to {} ({} in all): {cause}", offsets.start, offsets.end - 1, self.count())]
pub struct Loss {
    /// Never empty.
    pub offsets: Range<u64>,
    pub cause: Cause,
}

impl Loss {
    pub fn count(&self) -> u64 {
        self.offsets.end - self.offsets.start
    }
}

/// Why records cannot be relayed: a gap in the source, or a bad record.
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
    #[error("the record is not JSON, or has no string or number where RELAY_KEY_FROM points")]
    NoKeyField,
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
    /// The cause's name in a dead letter. It is part of that format, and must not change.
    pub fn name(self) -> &'static str {
        match self {
            Self::Trimmed | Self::Expired => "retention",
            Self::Hole => "hole",
            Self::Corrupt | Self::Unreadable | Self::WrongSize { .. } => "corrupt",
            Self::TooLarge { .. }
            | Self::Oversize { .. }
            | Self::OverRequestSize { .. }
            | Self::BatchOverLimit { .. } => "too-large",
            Self::NoKey | Self::NoKeyField => "no-key",
            Self::Timestamp { .. } => "timestamp",
            Self::Invalid => "invalid",
            Self::NoEnvelope => "no-envelope",
            Self::NoValue => "no-value",
            Self::HeaderName => "header-name",
        }
    }

    /// Whether one wrong setting can make Kafka refuse every record for this cause.
    pub fn can_hit_all(self) -> bool {
        use Cause::{Invalid, NoEnvelope, NoKey, NoKeyField, OverRequestSize, Timestamp, TooLarge};
        matches!(
            self,
            TooLarge { .. }
                | OverRequestSize { .. }
                | NoEnvelope
                | NoKey
                | NoKeyField
                | Timestamp { .. }
                | Invalid
        )
    }

    /// Whether the gap policy applies, and not the bad-record policy.
    pub fn is_gap(self) -> bool {
        matches!(self, Self::Trimmed | Self::Expired | Self::Hole)
    }

    /// How to remove the cause, where that can be done.
    pub fn remedy(self) -> &'static str {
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
            Self::NoKeyField => "correct --key-from, and restart",
            Self::Timestamp { .. } => {
                "check the clocks, or raise that setting of the topic, and restart"
            }
            Self::Invalid => "look for the reason in the Kafka brokers' logs, mend it and restart",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
#[error("{peer}'s log was rewound or replaced: it no longer holds what was read before offset {position}, and now starts at {} and ends at {}", log.start, log.end)]
pub struct Rewind {
    pub position: u64,
    pub log: Range<u64>,
    pub peer: Peer,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
pub enum Halt {
    #[error(transparent)]
    Loss(Loss),
    #[error(transparent)]
    Rewind(Rewind),
    /// The `skip` policy would pass over so many records that it could drain the topic.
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

    /// What the operator can do to resolve the halt. A remedy that loses nothing comes first, and one
    /// that gives records up says so.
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
        let (repair, set) = (loss.cause.remedy(), set(&loss.offsets.end.to_string()));
        let keep = "restart with --on-bad-record dead-letter to keep a copy and go on";
        let give_up =
            format!("to give the records up, restart with --on-bad-record skip, or {set}");
        match loss.cause {
            _ if matches!(self, Self::AllRefused(_)) => format!("{repair}; or {keep}"),
            cause if cause.is_gap() => format!("{repair}; or {set}"),
            Cause::BatchOverLimit { .. } | Cause::WrongSize { .. } => repair.to_owned(),
            Cause::Unreadable => format!("{repair}; or, {give_up}"),
            _ => format!("{repair}; or {keep}; or, {give_up}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn loss(cause: Cause) -> Loss {
        Loss { offsets: 4..5, cause }
    }

    #[test]
    fn a_remedy_offers_only_what_can_work_for_its_cause() {
        let offers = ["--on-bad-record dead-letter", "--on-bad-record skip", "offsets set 0=5"];
        for (halt, expected) in [
            (Halt::Loss(loss(Cause::Corrupt)), [true, true, true]),
            (Halt::Loss(loss(Cause::Unreadable)), [false, true, true]),
            (Halt::Loss(loss(Cause::Hole)), [false, false, true]),
            (Halt::Loss(loss(Cause::WrongSize { size: 1 })), [false; 3]),
            (Halt::Loss(loss(Cause::BatchOverLimit { max_bytes: 1 })), [false; 3]),
            (Halt::AllRefused(loss(Cause::NoKey)), [true, false, false]),
        ] {
            assert_eq!(offers.map(|it| halt.remedy(0).contains(it)), expected, "{halt}");
        }
    }

    #[test]
    fn a_refused_timestamp_names_the_setting_of_its_side() {
        for (ms, words) in [
            (130, "30 ms ahead"),
            (130, "after.max.ms of 9"),
            (100, "0 ms old"),
            (80, "before.max.ms of 9"),
        ] {
            let text = Cause::Timestamp { ms, now_ms: 100, max_ms: Some(9) }.to_string();
            assert!(text.contains(words), "{text}");
        }
    }

    #[test]
    fn only_a_cause_that_a_setting_decides_can_hit_every_record() {
        let causes = [Cause::NoKey, Cause::Corrupt, Cause::NoValue];
        assert_eq!(causes.map(Cause::can_hit_all), [true, false, false]);
        assert_eq!(causes.map(Cause::name), ["no-key", "corrupt", "no-value"]);
    }
}
