//! Decisions and formats, without I/O or a clock.

pub mod audit;
pub mod backoff;
pub mod batch;
pub mod bookmark;
pub mod checkpoint;
pub mod codec;
pub mod content;
pub mod continuity;
pub mod delivery;
pub mod envelope;
pub mod event;
pub mod gather;
pub mod legacy;
pub mod letter;
pub mod log_walk;
pub mod outbox;
pub mod placement;
pub mod progress;
pub mod proof;
pub mod record_batch;
pub mod route;
pub mod send_limit;
pub mod spread;
pub mod status;
pub mod throttle;
pub mod topic_rules;
pub mod window;

/// Strips what editors add around a text: a byte order mark, spaces and line ends.
pub fn trim(text: &str) -> &str {
    text.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}')
}

/// Reads plain decimal digits. `str::parse` alone would also take a sign.
fn decimal<T: std::str::FromStr>(text: &str) -> Option<T> {
    text.bytes().all(|byte| byte.is_ascii_digit()).then(|| text.parse().ok())?
}
