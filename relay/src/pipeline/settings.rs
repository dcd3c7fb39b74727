//! What an operator decides about a run.

use std::time::Duration;

use crate::decide::route::Route;

#[derive(Clone, Debug)]
pub struct Settings {
    pub route: Route,
    pub start: Start,
    pub on_gap: OnLoss,
    pub on_rewind: OnRewind,
    pub on_bad_record: OnLoss,
    pub until_caught_up: bool,
    /// Fetched and not yet saved, over all partitions. A larger record has the window to itself.
    pub window_bytes: u32,
    /// Sent and not yet saved, over all partitions.
    pub window_records: u32,
    pub shutdown_timeout: Duration,
    /// For the jitter of retries.
    pub seed: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    Earliest,
    Latest,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnLoss {
    Halt,
    Skip,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnRewind {
    Halt,
    Replay,
}
