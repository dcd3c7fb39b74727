//! Faults that come again and again, for people who test their own clients against a broker.

use std::num::NonZero;

/// Strikes every `every`th request, with each of its faults in turn.
pub struct Recurring<F> {
    faults: Vec<F>,
    every: NonZero<usize>,
    requests: usize,
    is_endless: bool,
}

impl<F: Copy> Recurring<F> {
    pub fn new(faults: Vec<F>, every: NonZero<usize>) -> Self {
        Self { faults, every, requests: 0, is_endless: true }
    }

    /// Has each fault strike only once.
    pub fn once(self) -> Self {
        Self { is_endless: false, ..self }
    }

    /// Counts a request, and returns the fault that strikes it.
    pub(super) fn strike(&mut self) -> Option<F> {
        self.requests += 1;
        let turn =
            (self.requests / self.every).checked_sub(1).filter(|_| self.requests % self.every == 0);
        let turn = turn.filter(|&turn| self.is_endless || turn < self.faults.len());
        Some(self.faults[turn?.checked_rem(self.faults.len())?])
    }
}
