//! From real Kafka into the simulated broker.

mod batches;
mod bridge;
mod group;
mod positions;
mod records;
