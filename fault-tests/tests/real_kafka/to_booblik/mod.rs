//! From real Kafka into the simulated broker.

mod bridge;
mod group;
mod records;
