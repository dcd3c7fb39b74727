//! The port through which `verify` reads the two topics.

use std::collections::BTreeMap;
use std::ops::Range;

use super::findings::Finding;
use crate::core::{Logs, Result};

pub type Ranges = BTreeMap<u32, Range<u64>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Source,
    Destination,
}

#[derive(Clone, Copy, Debug)]
pub enum Scanned {
    /// `origin` is the partition and offset that its provenance headers give.
    Record { hash: u64, origin: Option<(u32, u64)> },
    /// [`Finding::Bad`] or [`Finding::Unreadable`].
    Flawed(Finding),
}

#[allow(async_fn_in_trait)]
pub trait Scan {
    /// Calls `visit` with each record, its partition and its offset. The records of one partition come
    /// in order.
    async fn scan(
        &self,
        side: Side,
        ranges: &Ranges,
        visit: &mut dyn FnMut(u32, u64, Scanned),
    ) -> Result<()>;
}

pub(super) fn all_offsets(logs: &Logs) -> Ranges {
    logs.iter().map(|(&partition, log)| (partition, log.start..log.end)).collect()
}
