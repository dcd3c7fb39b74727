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
