//! The cases that a producer is put through, each with the outcome that Kafka 4.3.1 was seen to
//! give.
//!
//! An outcome has a character for each record's report, chunk by chunk: `a` acknowledged, `T` too
//! large, `R` refused, `-` abandoned, `U` a success without an offset, and `?` no report. `wait`
//! means that no report came while the disruption lasted. After `=>` come the numbers of the
//! records that landed.

use booblik_sim::plan::KafkaFault;
use booblik_sim::plan::KafkaFault::{Fatal, NoOffset, Partial};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Disruption {
    Nothing,
    /// The topic takes batches of at most [`LIMIT`] bytes.
    SizeLimit,
    Compacted,
    MissingTopic,
    Frozen,
    Restarted,
    /// Too few replicas are in sync for the first request, and enough for the second.
    ReplicasReturn,
}

pub(super) const LIMIT: usize = 10_000;

#[derive(Clone, Copy)]
pub(super) struct Case {
    pub(super) name: &'static str,
    pub(super) disruption: Disruption,
    pub(super) mirror: bool,
    pub(super) batch_bytes: usize,
    /// Whether each partition has had a record acknowledged before the disruption, which the relay
    /// makes sure of.
    pub(super) is_warm: bool,
    /// The chunks that are sent at once. Each is a partition and the sizes of its records.
    pub(super) chunks: &'static [(u32, &'static [usize])],
    /// Whether the producer is dropped during the disruption. If not, it sends one more record at
    /// the end.
    pub(super) is_dropped: bool,
    /// The model may give each chunk one of these faults. Outages and size limits need none.
    pub(super) faults: &'static [KafkaFault],
    pub(super) seen: &'static str,
}

const PLAIN: Case = Case {
    name: "no fault",
    disruption: Disruption::Nothing,
    mirror: true,
    batch_bytes: 1_000_000,
    is_warm: true,
    chunks: &[(0, &[50, 50]), (0, &[50]), (1, &[50])],
    is_dropped: false,
    faults: &[],
    seen: "aa a a a => 0 1 2 4 3",
};

/// In gapless mode a refusal is fatal to the producer, and so reaches the other partitions.
const LIMITED: Case = Case { disruption: Disruption::SizeLimit, faults: &[Fatal], ..PLAIN };

pub(super) const FALSE_REPORT: Case = Case {
    name: "a new producer's first batch is refused and its second is taken",
    disruption: Disruption::ReplicasReturn,
    batch_bytes: 1,
    is_warm: false,
    chunks: &[(0, &[50]), (0, &[50])],
    faults: &[NoOffset],
    seen: "U a a => 1 2",
    ..PLAIN
};

pub(super) const CASES: &[Case] = &[
    PLAIN,
    Case { name: "no fault, unmirrored", mirror: false, seen: "aa a a a => 0 1 2 3 4", ..PLAIN },
    Case {
        name: "a missing topic",
        disruption: Disruption::MissingTopic,
        seen: "no producer",
        ..PLAIN
    },
    Case {
        name: "a batch over the limit",
        chunks: &[(0, &[6000, 6000, 50])],
        seen: "TTT - =>",
        ..LIMITED
    },
    Case {
        name: "two chunks that are over the limit only together",
        chunks: &[(0, &[6000]), (0, &[6000])],
        seen: "T T - =>",
        ..LIMITED
    },
    Case {
        name: "a record over the limit, and batches behind it",
        batch_bytes: 1,
        chunks: &[(0, &[50, 20_000, 50]), (0, &[50])],
        seen: "aT- - - => 0",
        ..LIMITED
    },
    Case {
        name: "two records over the limit",
        batch_bytes: 1,
        chunks: &[(0, &[20_000, 20_000])],
        seen: "TT - =>",
        ..LIMITED
    },
    Case {
        name: "a record over the limit, and another partition",
        chunks: &[(0, &[20_000]), (1, &[50])],
        seen: "T a - => 1",
        ..LIMITED
    },
    Case {
        name: "a record over the limit, unmirrored",
        mirror: false,
        batch_bytes: 1,
        chunks: &[(0, &[50, 20_000, 50])],
        seen: "aT- - => 0",
        ..LIMITED
    },
    Case {
        name: "a compacted topic",
        disruption: Disruption::Compacted,
        is_warm: false,
        chunks: &[(0, &[50, 50]), (0, &[50])],
        faults: &[Partial { at: 0 }],
        seen: "RR R - =>",
        ..PLAIN
    },
    Case {
        name: "a frozen broker",
        disruption: Disruption::Frozen,
        seen: "wait aa a a a => 0 1 2 4 3",
        ..PLAIN
    },
    Case {
        name: "a restarted broker",
        disruption: Disruption::Restarted,
        seen: "wait aa a a a => 0 1 2 4 3",
        ..PLAIN
    },
    Case {
        name: "a producer dropped with requests on their way",
        disruption: Disruption::Frozen,
        batch_bytes: 1,
        chunks: &[(0, &[50, 50, 50]), (0, &[50, 50, 50, 50])],
        is_dropped: true,
        seen: "wait => 0 1 2 3 4",
        ..PLAIN
    },
    FALSE_REPORT,
];
