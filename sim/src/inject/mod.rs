//! Wrappers around the relay's ports. They crash the relay, plant bugs in it, or record its calls.

pub mod bugs;
pub mod crash_points;
pub mod port_recorder;
