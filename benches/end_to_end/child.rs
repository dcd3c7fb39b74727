//! What the benchmark's child processes share.

use std::io::{self, Read};

/// Standard input ends only if the benchmark has died.
pub(crate) fn wait_for_parent() -> anyhow::Result<()> {
    Ok(io::stdin().read_to_end(&mut Vec::new()).map(drop)?)
}
