//! What an operator decides about a run.

use std::time::Duration;

use crate::decide::codec::largest_record_bytes;
use crate::decide::content::Content;
use crate::decide::route::{Direction, Route};
use crate::decide::throttle::Rate;

#[derive(Clone, Debug)]
pub struct Settings {
    pub direction: Direction,
    pub route: Route,
    /// As `host:port`. It only tells one broker from another; the ports do the connecting.
    pub booblik_address: String,
    /// booblik's records are envelopes, and not plain values.
    pub envelope: bool,
    /// The positions are in a state topic, and move in the same transactions as the records.
    pub exactly_once: bool,
    /// The name of what keeps the positions: the consumer group, the state topic, or none for a file.
    pub keeper: String,
    pub start: Start,
    pub on_gap: OnGap,
    pub on_rewind: OnRewind,
    pub on_bad_record: OnBadRecord,
    pub rate: Rate,
    pub until_caught_up: bool,
    /// Fetched and not yet saved, over all partitions. A larger record has the window to itself.
    pub window_bytes: u32,
    /// Sent and not yet saved, over all partitions, or in one transaction.
    pub window_records: u32,
    pub shutdown_timeout: Duration,
    /// For the jitter of retries.
    pub seed: u64,
}

impl Settings {
    pub fn content(&self) -> Content {
        match self.direction {
            Direction::BooblikToKafka if self.envelope => Content::Envelopes,
            Direction::BooblikToKafka => Content::Values,
            Direction::KafkaToBooblik => Content::FromKafka {
                whole: self.envelope,
                max_bytes: largest_record_bytes(&self.route.booblik_topic),
            },
        }
    }

    /// How much to take from the source at once.
    pub fn fetch_bytes(&self) -> usize {
        (self.window_bytes as usize / 4).min(1 << 20)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    Earliest,
    Latest,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnGap {
    Halt,
    Skip,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnRewind {
    Halt,
    Replay,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnBadRecord {
    Halt,
    Skip,
    DeadLetter,
}
