//! The real implementations of the ports: TCP, Kafka and the file system.
//!
//! The simulator does not run this code, so the rules against nondeterminism do not apply here.
#![allow(clippy::disallowed_types, clippy::disallowed_methods)]

pub mod disk;
pub mod kafka;
pub mod tcp;
