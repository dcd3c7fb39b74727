//! The deterministic simulator and the crash harness, which check what the relay promises.
//!
//! **Every Rust item here is internal to this workspace** and may change in any release. The
//! stable interface is the `booblik-sim` command and its saved plans.
//!
//! A seed becomes a [`plan`]. The [`world`] plays the plan and records a [`history`], and the
//! [`checker`] judges that history. [`search`] does this many times.
//!
//! The modules are listed in their import order: each one imports only from those above it.

pub mod plan;

pub mod history;

pub mod checker;

pub mod brokers;

pub mod models;

pub mod inject;

pub mod world;

pub mod search;

pub mod real;

pub mod report;
