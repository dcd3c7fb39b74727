//! Shows a history to people.

pub mod timeline;
