//! What the parts of the pipeline have in common: the window, its memory limit and the observer.

use std::cell::{Cell, Ref, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::ops::Range;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, sleep, timeout};

use super::RunError;
use super::ports::{Observer, StoreError};
use super::settings::Settings;
use crate::decide::backoff::Backoff;
use crate::decide::batch::Batch;
use crate::decide::event::{Event, Halt, Part};
use crate::decide::letter::Letter;
use crate::decide::throttle::BURST;
use crate::decide::window::{Chunk, Window};

/// Charged for each entry beside its records, so that many tiny ones cannot outgrow the limit.
const ENTRY_BYTES: usize = 512;

/// Work that takes this long makes the relay not ready.
pub(super) const STALL: Duration = Duration::from_secs(5);

/// How long a broker may take over one question.
pub(super) const ANSWER_DEADLINE: Duration = Duration::from_secs(10);

/// A share of the window's bytes.
pub(super) type Hold = Option<OwnedSemaphorePermit>;

/// What is not divided when each partition has a window of its own.
pub(super) struct Common {
    memory: Arc<Semaphore>,
    seeds: RefCell<fastrand::Rng>,
    /// The partitions that the broker named last.
    pub(super) listed: RefCell<BTreeSet<u32>>,
    /// When the rate limit allows the next chunk.
    pub(super) rested_at: Cell<Instant>,
    /// How many records each partition has skipped since its last that arrived, and the offset after them.
    pub(super) skipped_in_a_row: RefCell<BTreeMap<u32, (u64, u64)>>,
    pub(super) has_delivered: Cell<bool>,
}

pub(super) struct Shared<'a> {
    pub(super) settings: &'a Settings,
    observer: &'a dyn Observer,
    pub(super) common: Rc<Common>,
    window: RefCell<Window<Hold>>,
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
        let common = Common {
            memory: Arc::new(Semaphore::new(settings.window_bytes as usize)),
            seeds: RefCell::new(fastrand::Rng::with_seed(settings.seed)),
            listed: RefCell::default(),
            rested_at: Cell::new(Instant::now()),
            skipped_in_a_row: RefCell::default(),
            has_delivered: Cell::new(false),
        };
        Self::with(settings, observer, Rc::new(common))
    }

    /// An empty window under the same limits.
    pub(super) fn sibling(&self) -> Self {
        Self::with(self.settings, self.observer, self.common.clone())
    }

    fn with(settings: &'a Settings, observer: &'a dyn Observer, common: Rc<Common>) -> Self {
        Self {
            settings,
            observer,
            common,
            window: RefCell::new(Window::new(settings.window_records.into()).paced(settings.rate)),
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
    pub(super) fn next_chunk(&self, max_bytes: usize) -> Option<Chunk> {
        self.window.borrow_mut().next_chunk(max_bytes)
    }

    /// Waits, first come first served, until the window has room for `bytes` of records.
    pub(super) async fn hold(&self, bytes: usize) -> Hold {
        let share =
            u32::try_from(bytes + ENTRY_BYTES).unwrap_or(u32::MAX).min(self.settings.window_bytes);
        // This fails only on a closed semaphore, and nothing closes it.
        self.common.memory.clone().acquire_many_owned(share).await.ok()
    }

    pub(super) fn admit(&self, partition: u32, batch: Batch, hold: Hold) {
        self.emit(Event::Fetched { partition, batch: batch.clone() });
        self.change(|window| window.push(partition, batch, hold));
    }

    /// Reports records as relayed.
    pub(super) fn delivered(&self, Chunk { partition, batch, .. }: Chunk) {
        self.common.has_delivered.set(true);
        self.common.skipped_in_a_row.borrow_mut().remove(&partition);
        self.emit(Event::Acknowledged { partition, batch });
    }

    /// Counts a chunk against the rate limit, and returns the time that is its own.
    pub(super) fn charge(&self, chunk: &Chunk) -> Range<Instant> {
        let (now, rate) = (Instant::now(), self.settings.rate);
        let bytes = rate.bytes.map_or(0, |_| self.settings.content().booblik_bytes(&chunk.batch));
        let turn = self.common.rested_at.get().max(now.checked_sub(BURST).unwrap_or(now));
        self.common.rested_at.set(turn + rate.time(chunk.batch.count(), bytes));
        turn..self.common.rested_at.get()
    }

    /// Whether something is, or soon will be, waiting for a save.
    pub(super) fn is_pressed(&self) -> bool {
        self.is_draining.get()
            || self.common.memory.available_permits() < self.settings.window_bytes as usize / 2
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
        Backoff::new(self.common.seeds.borrow_mut().u64(..))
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

    /// The same, but a refusal ends the run.
    pub(super) async fn unless_refused<T>(
        &self,
        part: Part,
        mut attempt: impl AsyncFnMut() -> Result<T, StoreError>,
    ) -> Result<T, RunError> {
        let attempt = async || match attempt().await {
            Err(StoreError::Unavailable(reason)) => Err(reason),
            result => Ok(result.map_err(RunError::from)),
        };
        self.retry(part, attempt).await
    }

    /// Asks a broker once, and reports how `part` is doing.
    pub(super) async fn ask<T>(
        &self,
        part: Part,
        question: impl Future<Output = Result<T, String>>,
    ) -> Option<T> {
        let answer = answer(part, question).await;
        match &answer {
            Ok(_) => self.working(part),
            Err(reason) => self.trouble(part, reason),
        }
        answer.ok()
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

pub(super) async fn answer<T, E: From<String>>(
    part: Part,
    question: impl Future<Output = Result<T, E>>,
) -> Result<T, E> {
    let address =
        if part == Part::Booblik { "BOOBLIK_HOST and BOOBLIK_PORT" } else { "KAFKA_BOOTSTRAP" };
    let silence = |_| Err(format!("no answer in 10 s; check {address}").into());
    timeout(ANSWER_DEADLINE, question).await.unwrap_or_else(silence)
}
