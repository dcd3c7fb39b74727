//! The real world: sockets, librdkafka, the file system, signals, HTTP and the command line.
//!
//! The simulator replaces all of this, so the rules against nondeterminism do not apply here.
#![allow(clippy::disallowed_types, clippy::disallowed_methods)]

pub mod app;
pub mod cli;
pub mod disk;
mod http;
pub mod kafka;
mod log;
mod metrics;
mod monitor;
pub mod tcp;
mod tools;
pub mod usage;
mod values;
