//! Checks that the routes of one process leave each other alone, in any mode.

use crate::history::{Fact, show};

/// Far more than a record needs on a route that has no fault of its own, and less than a stop may take.
pub(crate) const NEIGHBOUR_MS: u64 = 500;

/// Describes how a fact breaks isolation, if it does.
pub(super) fn breach(fact: &Fact) -> Option<String> {
    match fact.untagged().0 {
        Fact::NeighbourWaited { ms } if *ms >= NEIGHBOUR_MS => {
            Some(format!("a route without a fault has not relayed a record in {ms} ms"))
        }
        Fact::StoppedUnchanged(name) => {
            Some(format!("route {name} was stopped, and had not changed"))
        }
        Fact::SavedLate(positions) => {
            Some(format!("a route is saving {}, after its successor has started", show(positions)))
        }
        _ => None,
    }
}
