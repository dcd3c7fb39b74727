//! Searches for violations in many simulated runs: one for each seed, or one for each crash.

pub mod explore;
pub mod sweep;
