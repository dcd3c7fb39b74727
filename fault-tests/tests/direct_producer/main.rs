//! The direct producer's parts, each under seeded random input.
#![allow(clippy::unwrap_used, clippy::panic)]

mod encoder;
mod garbled;
mod outbox;
