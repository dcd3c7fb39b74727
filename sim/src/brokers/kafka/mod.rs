//! A Kafka cluster that speaks the wire protocol, and keeps its records in memory.
//!
//! It serves producers, with idempotence and both versions of transactions, and consumers, with groups
//! under the classic protocol. Its brokers share one copy of each log, so a
//! leader that moves loses nothing. The contract tests hold its answers to those of real Kafka.

mod admin;
pub mod batch;
pub mod cluster;
mod coordinator;
pub mod faults;
mod group;
mod groups;
pub mod log;
mod produce;
mod read;
mod server;
mod session;

pub use self::cluster::{Cluster, Event, Place, Topic};
pub use self::server::Server;
pub use self::session::Kafka;
