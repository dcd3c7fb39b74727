//! Models of what lies behind the relay's ports: booblik, Kafka, the network and the disk.
//!
//! Each model records in the history what it really did, and takes its randomness only from the
//! plan's seed.

pub(crate) mod booblik;
pub(crate) mod disk;
pub mod group;
pub mod group_client;
pub mod kafka;
mod marked_log;
pub(crate) mod network;
pub mod reader;
pub(crate) mod source;
pub mod state;
pub mod transactions;

/// Removes the first armed fault that fits the current call, so that each fault strikes once.
fn take_fault<T>(faults: &mut Vec<T>, fits: impl Fn(&T) -> bool) -> Option<T> {
    faults.iter().position(fits).map(|index| faults.remove(index))
}
