//! What a test says about one guarantee.

use std::collections::BTreeSet;
use std::fmt;

use serde::Serialize;

use crate::plan::guarantee::Guarantee;

/// How many ranges of offsets a verdict shows as text. Its JSON has them all.
const SHOWN_RANGES: usize = 6;

/// The worst outcome comes last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
pub enum Outcome {
    #[strum(to_string = "not run")]
    NotRun,
    #[strum(to_string = "kept")]
    Kept,
    #[strum(to_string = "BROKEN")]
    Broken,
}

/// Consecutive offsets of a partition. Both ends are included.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Offsets {
    pub partition: u32,
    pub first: u64,
    pub last: u64,
}

impl Offsets {
    /// Joins partitions and offsets into ranges.
    pub fn ranges(places: &BTreeSet<(u32, u64)>) -> Vec<Self> {
        let places = Vec::from_iter(places);
        let runs = places.chunk_by(|a, b| (a.0, a.1 + 1) == **b);
        runs.map(|run| Self { partition: run[0].0, first: run[0].1, last: run[run.len() - 1].1 })
            .collect()
    }
}

impl fmt::Display for Offsets {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { partition, first, last } = self;
        if first == last {
            write!(f, "p{partition} offset {first}")
        } else {
            write!(f, "p{partition} offsets {first} to {last}")
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Verdict {
    pub guarantee: Guarantee,
    pub outcome: Outcome,
    /// How the guarantee was broken, or why it was not tested. For a kept one this is usually empty.
    pub detail: String,
    pub offsets: Vec<Offsets>,
    /// When a broken guarantee first showed.
    #[serde(skip)]
    pub at_ms: u64,
}

impl Verdict {
    pub fn new(guarantee: Guarantee, outcome: Outcome, detail: impl Into<String>) -> Self {
        Self { guarantee, outcome, detail: detail.into(), offsets: Vec::new(), at_ms: 0 }
    }
}

/// The offsets, and then the detail.
impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut ranges: Vec<_> =
            self.offsets.iter().take(SHOWN_RANGES).map(Offsets::to_string).collect();
        let more = self.offsets.len() - ranges.len();
        ranges.extend((more > 0).then(|| format!("and {more} more ranges")));
        match self.offsets.iter().map(|it| it.last - it.first + 1).sum() {
            0_u64 => write!(f, "{}", self.detail),
            1 => write!(f, "{}: {}", ranges.concat(), self.detail),
            count => write!(f, "{} ({count} in all): {}", ranges.join(", "), self.detail),
        }
    }
}
