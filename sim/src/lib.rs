//! A simulated booblik broker, and the harness that crashes the relay and checks what it promised.
//!
//! **Every Rust item here is internal to this workspace** and may change in any release. The
//! stable interface is the `booblik-sim` command and its saved plans.

pub mod broker;
pub mod bugs;
pub mod demo;
pub mod edges;
pub mod guarantee;
pub mod read_back;
pub mod victim;
