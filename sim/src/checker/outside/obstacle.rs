//! Records that no relay can be expected to carry, and whether the program has said so.

use std::collections::BTreeSet;
use std::ops::Range;

use crate::plan::guarantee::Guarantee;

const MAX_ROUTINE_LINES: usize = 10_000;

/// The kinds of line that the program wrote while all was well. Such a line may have an offset, and reports no fault.
#[derive(Default)]
pub(super) struct Routine(BTreeSet<u32>);

impl Routine {
    fn kind(line: &str) -> u32 {
        crc32c::crc32c(line.replace(|c: char| !c.is_alphabetic(), "").as_bytes())
    }

    pub(super) fn learn(&mut self, line: &str) {
        self.0.extend((self.0.len() < MAX_ROUTINE_LINES).then(|| Self::kind(line)));
    }

    pub(super) fn has(&self, line: &str) -> bool {
        self.0.contains(&Self::kind(line))
    }
}

pub(super) struct Obstacle {
    pub(super) offsets: Range<u64>,
    /// Going past these records in silence breaks this guarantee.
    pub(super) guarantee: Guarantee,
    /// The last line in which the running program has named either end of the offsets. That excuses a halt.
    pub(super) named_in: Option<String>,
    /// Some line has named both ends, as a program must do if it skips the records.
    pub(super) is_named_whole: bool,
}

impl Obstacle {
    pub(super) fn new(offsets: Range<u64>, guarantee: Guarantee) -> Self {
        Self { offsets, guarantee, named_in: None, is_named_whole: false }
    }

    /// Reads a line of the program's output. The end may be written as the last offset, or as the next one.
    pub(super) fn read(&mut self, line: &str) {
        let words = line.split(|c: char| !c.is_alphanumeric() && c != '.');
        // A single dot stays inside its word, so that the fraction in a time is no number.
        let numbers = words
            .flat_map(|word| word.split(".."))
            .filter_map(|word| word.trim_matches('.').parse().ok());
        let (numbers, Range { start, end }): (Vec<u64>, _) = (numbers.collect(), &self.offsets);
        // A zero is in too many lines to name anything, so a range from the log's start needs only its end.
        let has = |number: u64| number > 0 && numbers.contains(&number);
        let (has_start, has_end) = (has(*start), has(*end) || has(end - 1));
        if has_start || has_end {
            self.named_in = Some(line.to_owned());
        }
        self.is_named_whole |= (has_start || *start == 0) && has_end;
    }
}
