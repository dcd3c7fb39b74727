//! Carries a topic from booblik to Apache Kafka or back: fetch, send, flush, and only then checkpoint.
//!
//! **Every Rust item here is internal to this workspace** and may change in any release. The
//! stable interface is the `booblik-relay` command, its routes and the formats that it stores.
//!
//! Three rings, each importing only inward: [`decide`] has no I/O, [`pipeline`] does its I/O
//! through ports, and [`edge`] plugs the real world into them.

pub mod decide;
pub mod edge;
pub mod pipeline;
