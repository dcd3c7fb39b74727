//! The audit behind `booblik-relay verify`: what became of each record of the source.

pub mod by_content;
pub mod by_provenance;
pub mod findings;
pub mod scan;
