//! What the relay's ports are plugged into under simulation. Each model records what it really did.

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
