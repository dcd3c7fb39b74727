//! A simulated booblik broker, and the harness that crashes the relay and checks what it promised.
//!
//! **Every Rust item here is internal to this workspace** and may change in any release. The
//! stable interface is the `booblik-sim` command and its saved plans.
//!
//! A seed becomes a [`plan`] in [`generate`], the [`world`] plays it and records a [`history`], and
//! the [`checker`] judges that. [`sweep`] and [`explore`] do so many times.

pub mod broker;
pub mod bugs;
pub mod checker;
#[cfg(feature = "containers")]
pub mod cluster;
pub mod demo;
pub mod edges;
pub mod explore;
pub mod generate;
pub mod guarantee;
pub mod history;
pub mod message;
pub mod model;
pub mod plan;
mod process;
pub mod read_back;
pub mod sweep;
pub mod timeline;
pub mod victim;
pub mod witness;
pub mod world;
