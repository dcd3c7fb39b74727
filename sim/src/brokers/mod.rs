//! Brokers that speak their wire protocol, on the simulated network and on real TCP.

pub mod booblik;
pub mod kafka;
pub mod recurring;
