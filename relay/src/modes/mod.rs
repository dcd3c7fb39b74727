//! The three ways to relay. Each `run` shows its four steps: fetch, send, flush and checkpoint.

pub mod exactly_once;
pub mod to_booblik;
pub mod to_kafka;
