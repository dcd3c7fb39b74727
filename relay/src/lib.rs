//! Carries a topic from booblik to Apache Kafka or back: fetch, send, flush, and only then checkpoint.
//!
//! **Every Rust item here is internal to this workspace** and may change in any release. The
//! stable interface is the `booblik-relay` command, its HTTP routes and the formats that it stores.
//!
//! Start reading at [`modes::to_kafka`]. The modules are listed in their import order: each one
//! imports only from those above it. All but the last two run unchanged in the simulator.

pub mod core;

pub mod format;

pub mod ports;

pub mod booblik;

pub mod kafka;

pub mod pipeline;

pub mod modes;

pub mod routes;

pub mod verify;

pub mod adapters;

pub mod app;
