//! The memory for records between their fetch and their checkpoint.
//!
//! A route's budget is its window. Several routes also draw on one pool. Half of the pool is divided into
//! equal **shares**, and no route can take another's. The other half is **lent** to routes that have a
//! backlog, first come first served. A stalled route keeps its loans, so no route depends on getting one.

use std::cell::Cell;

use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Mutex, Notify, OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, timeout_at};

/// Each entry of a window is charged this much beside its records, so that many tiny entries cannot
/// outgrow the budget.
const ENTRY_BYTES: usize = 512;
/// Routes queue for loans only while all that can be lent comes back within this time, and then only so long.
const TURNOVER: Duration = Duration::from_secs(1);
const LONGEST_WAIT: Duration = Duration::from_secs(5);

/// The memory of all the routes of a process.
pub struct MemoryPool {
    half_bytes: usize,
    lendable: Arc<Semaphore>,
    routes: Cell<usize>,
    /// When the loans last turned over, or were plentiful, and how many bytes have come back since.
    turned: Cell<(Instant, usize)>,
}

impl MemoryPool {
    pub fn new(bytes: usize) -> Rc<Self> {
        Rc::new(Self {
            half_bytes: bytes / 2,
            lendable: Arc::new(Semaphore::new(bytes / 2)),
            routes: Cell::new(0),
            turned: Cell::new((Instant::now(), 0)),
        })
    }

    /// The budget of one more route. The other routes' shares are smaller while it lasts.
    pub fn budget(self: &Rc<Self>, window_bytes: u32) -> MemoryBudget {
        self.routes.update(|count| count + 1);
        let share = Share {
            pool: self.clone(),
            used_bytes: Cell::new(0),
            loans: Cell::new(0),
            freed: Notify::new(),
            turn: Mutex::default(),
        };
        MemoryBudget { share: Some(Rc::new(share)), ..MemoryBudget::new(window_bytes) }
    }

    fn share_bytes(&self) -> usize {
        self.half_bytes / self.routes.get().max(1)
    }

    fn is_plentiful(&self) -> bool {
        self.lendable.available_permits() >= self.half_bytes / 2
    }

    fn lend_now(&self, bytes: usize) -> Option<OwnedSemaphorePermit> {
        if self.is_plentiful() {
            self.turned.set((Instant::now(), 0));
        }
        self.lendable.clone().try_acquire_many_owned(charge(bytes, self.half_bytes)).ok()
    }

    async fn lend(&self, bytes: usize) -> Option<OwnedSemaphorePermit> {
        if let Some(loan) = self.lend_now(bytes) {
            return Some(loan);
        }
        let mut queued =
            pin!(self.lendable.clone().acquire_many_owned(charge(bytes, self.half_bytes)));
        let latest = Instant::now() + LONGEST_WAIT;
        while let Some(deadline) =
            Some(latest.min(self.turned.get().0 + TURNOVER)).filter(|&at| at > Instant::now())
        {
            if let Ok(loan) = timeout_at(deadline, &mut queued).await {
                return loan.ok();
            }
        }
        None
    }

    fn repaid(&self, bytes: usize) {
        self.turned.update(|(at, earlier)| match earlier + bytes {
            sum if sum >= self.half_bytes => (Instant::now(), 0),
            sum => (at, sum),
        });
    }
}

/// What `bytes` of records count for. More than there is in all counts as all there is.
fn charge(bytes: usize, total_bytes: usize) -> u32 {
    (bytes + ENTRY_BYTES).min(total_bytes).try_into().unwrap_or(u32::MAX)
}

/// One route's part of the pool.
struct Share {
    pool: Rc<MemoryPool>,
    used_bytes: Cell<usize>,
    loans: Cell<usize>,
    freed: Notify,
    /// Held by the partition that is next to get some of the share.
    turn: Mutex<()>,
}

impl Share {
    /// A share that is empty takes a batch of any size, so that every record can pass.
    async fn take(self: &Rc<Self>, bytes: usize) -> Pooled {
        let (_turn, own_bytes) = (self.turn.lock().await, bytes + ENTRY_BYTES);
        loop {
            let used_bytes = self.used_bytes.get();
            let fits = used_bytes + own_bytes <= self.pool.share_bytes();
            if !fits && let Some(loan) = self.pool.lend_now(bytes) {
                return self.borrowed(loan);
            }
            if fits || used_bytes == 0 {
                self.used_bytes.set(used_bytes + own_bytes);
                return Pooled { share: self.clone(), own_bytes, loan: None };
            }
            self.freed.notified().await;
        }
    }

    fn borrowed(self: &Rc<Self>, loan: OwnedSemaphorePermit) -> Pooled {
        self.loans.update(|count| count + 1);
        Pooled { share: self.clone(), own_bytes: 0, loan: Some(loan) }
    }

    fn is_short(&self) -> bool {
        self.used_bytes.get() > self.pool.share_bytes() / 2
            || self.loans.get() > 0
            || self.turn.try_lock().is_err()
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.pool.routes.update(|count| count - 1);
    }
}

/// Bytes of a route's own share, or else a loan.
struct Pooled {
    share: Rc<Share>,
    own_bytes: usize,
    loan: Option<OwnedSemaphorePermit>,
}

impl Drop for Pooled {
    fn drop(&mut self) {
        let Share { pool, used_bytes, loans, freed, .. } = &*self.share;
        used_bytes.update(|bytes| bytes - self.own_bytes);
        if let Some(loan) = &self.loan {
            loans.update(|count| count - 1);
            pool.repaid(loan.num_permits());
        }
        freed.notify_one();
    }
}

/// A part of a budget, which is given back when this is dropped.
pub(crate) struct MemoryPermit {
    _of_window: Option<OwnedSemaphorePermit>,
    _of_pool: Option<Pooled>,
}

/// The memory of one route.
pub struct MemoryBudget {
    free: Arc<Semaphore>,
    window_bytes: usize,
    share: Option<Rc<Share>>,
}

impl MemoryBudget {
    /// For a route that has its process to itself.
    pub fn new(window_bytes: u32) -> Self {
        let window_bytes = window_bytes as usize;
        Self { free: Arc::new(Semaphore::new(window_bytes)), window_bytes, share: None }
    }

    /// How many routes the process has.
    pub(crate) fn routes(&self) -> u32 {
        self.share.as_ref().map_or(1, |it| it.pool.routes.get().try_into().unwrap_or(u32::MAX))
    }

    /// The size of a fetch that has no loan, if the route would like `full_bytes`.
    pub(crate) fn fetch_bytes(&self, full_bytes: usize) -> usize {
        self.share.as_ref().map_or(full_bytes, |it| full_bytes.min(it.pool.share_bytes() / 2))
    }

    /// Waits, first come first served, until there is room for `bytes` of records.
    pub(crate) async fn acquire(&self, bytes: usize) -> MemoryPermit {
        let of_window = self.window_room(bytes).await;
        let of_pool = match &self.share {
            Some(share) => Some(share.take(bytes).await),
            None => None,
        };
        MemoryPermit { _of_window: of_window, _of_pool: of_pool }
    }

    /// Room for a fetch that is too large for the share. There is none if the share is enough, or if loans
    /// come back too slowly to wait for one.
    pub(crate) async fn borrow(&self, bytes: usize) -> Option<MemoryPermit> {
        let share = self.share.as_ref().filter(|_| self.fetch_bytes(bytes) < bytes)?;
        let of_window = self.window_room(bytes).await;
        let loan = share.pool.lend(bytes).await?;
        Some(MemoryPermit { _of_window: of_window, _of_pool: Some(share.borrowed(loan)) })
    }

    /// This fails only on a closed semaphore, and nothing closes it.
    async fn window_room(&self, bytes: usize) -> Option<OwnedSemaphorePermit> {
        self.free.clone().acquire_many_owned(charge(bytes, self.window_bytes)).await.ok()
    }

    pub(crate) fn is_window_short(&self) -> bool {
        self.free.available_permits() < self.window_bytes / 2
    }

    /// Whether this route or another is waiting for the part of the pool that this one holds, or may soon be.
    pub(crate) fn is_pool_short(&self) -> bool {
        self.share.as_ref().is_some_and(|it| it.is_short())
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use futures_util::future::{join, join_all};
    use tokio::time::sleep;

    use super::*;

    const KIB: usize = 1 << 10;

    /// Two routes, which each have a share of 16 KiB, and can borrow 32 KiB between them.
    fn two_routes() -> [MemoryBudget; 2] {
        let pool = MemoryPool::new(64 * KIB);
        [(); 2].map(|()| pool.budget(1 << 20))
    }

    fn take_all(budget: &MemoryBudget) -> Vec<MemoryPermit> {
        std::iter::from_fn(|| budget.acquire(4 * KIB - ENTRY_BYTES).now_or_never()).collect()
    }

    #[tokio::test(start_paused = true)]
    async fn a_stalled_route_keeps_its_share_and_the_loans_and_no_more() {
        let [stalled, other] = two_routes();
        let (kept, own) = (take_all(&stalled), take_all(&other));
        assert_eq!((kept.len(), own.len()), (12, 4));
        drop(own);
        assert!(stalled.is_pool_short() && !other.is_pool_short());
        assert!(other.acquire(100 * KIB).now_or_never().is_some(), "a large record must pass");

        let began = Instant::now();
        assert!(other.borrow(16 * KIB).await.is_none() && other.borrow(16 * KIB).await.is_none());
        assert_eq!(began.elapsed(), TURNOVER, "only the first request waits");
        drop((kept, stalled));
        assert_eq!((other.routes(), other.fetch_bytes(1 << 20)), (1, 16 * KIB));
    }

    #[tokio::test(start_paused = true)]
    async fn a_route_waits_for_a_loan_but_never_for_long() {
        for (holders, held_ms, gets_one) in [(5, 900, true), (6, 900, false), (2, 1100, false)] {
            let [busy, other] = two_routes();
            let hold = async || {
                let _loan = busy.borrow(32 * KIB).await;
                sleep(Duration::from_millis(held_ms)).await;
            };
            let (_, loan) =
                join(join_all((0..holders).map(|_| hold())), other.borrow(32 * KIB)).await;
            assert_eq!(loan.is_some(), gets_one);
        }
    }
}
