//! The parts of Kafka's protocol that need no I/O: its record batches and its topic settings.

pub mod batch_builder;
pub mod log_cursor;
pub mod record_batch;
pub mod topic_config;
