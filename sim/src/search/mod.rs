//! Many simulated runs: one for each seed, or one for each crash point.

pub mod explore;
pub mod sweep;
