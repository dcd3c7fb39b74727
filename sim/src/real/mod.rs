//! Real processes: the demo, `crash-test`, the relay as a child to be killed, and Kafka in containers.

pub mod admin;
#[cfg(feature = "containers")]
pub mod cluster;
pub mod crash_test;
pub mod demo;
pub mod read_back;
pub mod victim;
