//! Whether booblik's log still continues from a position, and if not, what happened to it.

use super::batch::{Fingerprint, Position};
use super::codec::Bounds;

/// What the broker answered about a position.
#[derive(Clone, Copy, Debug)]
pub struct Look {
    /// A fetch at the position was not refused as out of range.
    pub in_range: bool,
    /// What lies before the position now.
    pub before: Fingerprint,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Break {
    /// Retention took the records from the position up to the log's start.
    Trimmed,
    /// The position is inside the log, yet nothing can be read there.
    Hole,
    /// The log lost records that were already read, and may have reused their offsets.
    Rewound,
}

impl Look {
    pub fn continues(self, position: Position) -> bool {
        self.in_range && !self.contradicts(position)
    }

    /// Names the reason why the log does not continue from `position`.
    pub fn diagnose(self, position: Position, bounds: Bounds) -> Break {
        if self.contradicts(position) || position.next > bounds.end {
            Break::Rewound
        } else if position.next < bounds.start {
            Break::Trimmed
        } else {
            Break::Hole
        }
    }

    /// A record that has gone proves nothing, since retention takes records that were relayed long
    /// ago. A record where there was none, or another one, proves that the log is not the same.
    fn contradicts(self, position: Position) -> bool {
        position.before != Fingerprint::Unknown
            && self.before != Fingerprint::Absent
            && self.before != position.before
    }
}

#[cfg(test)]
mod tests {
    use super::Fingerprint::{Absent, Unknown};
    use super::*;

    const A: Fingerprint = Fingerprint::Record { size: 1, crc: 1 };
    const B: Fingerprint = Fingerprint::Record { size: 1, crc: 2 };

    #[test]
    fn every_look_at_offset_100_has_its_verdict() {
        for (stored, seen, in_range, log, verdict) in [
            (A, A, true, 0..200, None),
            (Unknown, B, true, 0..200, None),
            (A, Absent, true, 100..200, None),
            (Absent, Absent, true, 100..100, None),
            (A, B, true, 0..200, Some(Break::Rewound)),
            (Absent, A, true, 0..200, Some(Break::Rewound)),
            (A, B, false, 0..200, Some(Break::Rewound)),
            (A, Absent, false, 0..99, Some(Break::Rewound)),
            (Unknown, Absent, false, 0..99, Some(Break::Rewound)),
            (A, Absent, false, 101..200, Some(Break::Trimmed)),
            (A, A, false, 0..200, Some(Break::Hole)),
            (A, Absent, false, 100..200, Some(Break::Hole)),
            (A, A, false, 0..100, Some(Break::Hole)),
        ] {
            let (position, look) =
                (Position { next: 100, before: stored }, Look { in_range, before: seen });
            let bounds = Bounds { start: log.start, end: log.end };
            let found = (!look.continues(position)).then(|| look.diagnose(position, bounds));
            assert_eq!(found, verdict, "{position:?} {look:?} {log:?}");
        }
    }
}
