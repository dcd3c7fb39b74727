//! What the parts of the pipeline have in common: the window, its memory limit and the observer.

use std::cell::{Cell, Ref, RefCell};
use std::collections::BTreeSet;
use std::fmt::Display;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};
use tokio::time::{sleep, timeout};

use super::ports::Observer;
use super::settings::Settings;
use crate::decide::backoff::Backoff;
use crate::decide::batch::Batch;
use crate::decide::event::{Event, Halt, Part};
use crate::decide::letter::Letter;
use crate::decide::window::{Chunk, Window};

/// Charged for each entry beside its records, so that many tiny ones cannot outgrow the limit.
const ENTRY_BYTES: usize = 512;

/// Work that takes this long makes the relay not ready.
pub(super) const STALL: Duration = Duration::from_secs(5);

/// A share of the window's bytes.
pub(super) type Hold = Option<OwnedSemaphorePermit>;

pub(super) struct Shared<'a> {
    pub(super) settings: &'a Settings,
    observer: &'a dyn Observer,
    window: RefCell<Window<Hold>>,
    memory: Arc<Semaphore>,
    seeds: RefCell<fastrand::Rng>,
    /// The partitions that the broker named last.
    pub(super) listed: RefCell<BTreeSet<u32>>,
    /// Not yet stored. Their records count against the window until the save that follows them.
    pub(super) letters: RefCell<Vec<Letter>>,
    has_halted: Cell<bool>,
    is_draining: Cell<bool>,
    // Each has one waiter, so a notification that comes before the wait is kept for it.
    pub(super) wake_sender: Notify,
    pub(super) wake_saver: Notify,
    wake_drain: Notify,
}

impl<'a> Shared<'a> {
    pub(super) fn new(settings: &'a Settings, observer: &'a dyn Observer) -> Self {
        Self {
            settings,
            observer,
            window: RefCell::new(Window::new(settings.window_records.into()).paced(settings.rate)),
            memory: Arc::new(Semaphore::new(settings.window_bytes as usize)),
            seeds: RefCell::new(fastrand::Rng::with_seed(settings.seed)),
            listed: RefCell::default(),
            letters: RefCell::default(),
            has_halted: Cell::new(false),
            is_draining: Cell::new(false),
            wake_sender: Notify::new(),
            wake_saver: Notify::new(),
            wake_drain: Notify::new(),
        }
    }

    pub(super) fn window(&self) -> Ref<'_, Window<Hold>> {
        self.window.borrow()
    }

    /// Changes the window and wakes everyone who waits on it.
    pub(super) fn change<T>(&self, change: impl FnOnce(&mut Window<Hold>) -> T) -> T {
        for waiter in [&self.wake_sender, &self.wake_saver, &self.wake_drain] {
            waiter.notify_one();
        }
        change(&mut self.window.borrow_mut())
    }

    /// Takes records to send. Nobody waits for that, so it wakes nobody.
    pub(super) fn next_chunk(&self) -> Option<Chunk> {
        self.window.borrow_mut().next_chunk()
    }

    /// Waits, first come first served, until the window has room for `bytes` of records.
    pub(super) async fn hold(&self, bytes: usize) -> Hold {
        let share =
            u32::try_from(bytes + ENTRY_BYTES).unwrap_or(u32::MAX).min(self.settings.window_bytes);
        // This fails only on a closed semaphore, and nothing closes it.
        self.memory.clone().acquire_many_owned(share).await.ok()
    }

    pub(super) fn admit(&self, partition: u32, batch: Batch, hold: Hold) {
        self.emit(Event::Fetched { partition, batch: batch.clone() });
        self.change(|window| window.push(partition, batch, hold));
    }

    /// Whether something is, or soon will be, waiting for a save.
    pub(super) fn is_pressed(&self) -> bool {
        self.is_draining.get()
            || self.memory.available_permits() < self.settings.window_bytes as usize / 2
            || self.window().sent_records() > u64::from(self.settings.window_records) / 2
    }

    pub(super) fn close(&self) {
        self.is_draining.set(true);
        self.change(Window::close);
    }

    /// Ends when everything in the window is saved.
    pub(super) async fn drained(&self) {
        while !self.window().is_empty() {
            self.wake_drain.notified().await;
        }
    }

    pub(super) fn backoff(&self) -> Backoff {
        Backoff::new(self.seeds.borrow_mut().u64(..))
    }

    pub(super) fn emit(&self, event: Event) {
        self.observer.observe(event);
    }

    pub(super) fn trouble(&self, part: Part, reason: impl Display) {
        self.emit(Event::Trouble { part, reason: reason.to_string() });
    }

    /// Tries until `attempt` succeeds, and reports how `part` is doing.
    pub(super) async fn retry<T, E: Display>(
        &self,
        part: Part,
        mut attempt: impl AsyncFnMut() -> Result<T, E>,
    ) -> T {
        let mut backoff = self.backoff();
        loop {
            match attempt().await {
                Ok(answer) => {
                    self.working(part);
                    return answer;
                }
                Err(error) => self.trouble(part, error),
            }
            sleep(backoff.delay()).await;
        }
    }

    /// Waits for `work` however long it takes, and reports it as a trouble once it is late.
    pub(super) async fn unready_if_slow<T>(
        &self,
        part: Part,
        reason: &str,
        work: impl Future<Output = T>,
    ) -> T {
        let mut work = pin!(work);
        if let Ok(result) = timeout(STALL, &mut work).await {
            return result;
        }
        self.trouble(part, reason);
        work.await
    }

    pub(super) fn working(&self, part: Part) {
        self.emit(Event::Working { part });
    }

    pub(super) fn halt(&self, partition: u32, halt: Halt) {
        self.has_halted.set(true);
        self.emit(Event::Halted { partition, halt });
    }

    pub(super) fn has_halted(&self) -> bool {
        self.has_halted.get()
    }
}
