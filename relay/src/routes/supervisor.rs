//! Keeps the routes that run in step with the routes that are wanted.
//!
//! - A route that is wanted as it is runs on, whatever becomes of the others.
//! - A route that is changed or removed is shut down, and so drains and checkpoints.
//! - A route starts only when each route that has its name or its position has returned.

use std::collections::BTreeMap;
use std::pin::pin;

use futures_util::stream::{FuturesUnordered, Stream, StreamExt};
use tokio_util::sync::CancellationToken;

/// All that decides what a route does. Two equal definitions are the same route.
pub trait Definition: Clone + PartialEq {
    /// Whether the two would store their positions in the same place.
    fn shares_position(&self, other: &Self) -> bool;
}

/// Routes by their names. No two of them share a position.
pub type Wanted<D> = BTreeMap<String, D>;

/// Each item of `wanted` replaces the one before it. `run` is given a route's name, definition and shutdown
/// signal. A route that returns by itself is not started again while it is wanted unchanged.
///
/// This returns when no route runs, and either `shutdown` is cancelled or `wanted` has ended.
pub async fn supervise<D: Definition>(
    wanted: impl Stream<Item = Wanted<D>>,
    shutdown: &CancellationToken,
    run: impl AsyncFn(&str, &D, CancellationToken),
) {
    let (mut changes, mut is_final) = (pin!(wanted), false);
    let (mut wanted, mut waiting) = (Wanted::<D>::new(), Wanted::<D>::new());
    let mut running = BTreeMap::<String, (D, CancellationToken)>::new();
    let mut stopping = Wanted::<D>::new();
    let mut routes = FuturesUnordered::new();
    let start = async |name: String, route: D, stop| {
        run(&name, &route, stop).await;
        name
    };
    while !(routes.is_empty() && (is_final || shutdown.is_cancelled())) {
        tokio::select! {
            biased;
            () = shutdown.cancelled(), if routes.is_empty() => {}
            next = changes.next(), if !is_final && !shutdown.is_cancelled() => {
                is_final = next.is_none();
                let Some(next) = next else { continue };
                running.retain(|name, (route, stop)| {
                    if next.get(name) != Some(route) {
                        stop.cancel();
                        stopping.insert(name.clone(), route.clone());
                    }
                    !stopping.contains_key(name)
                });
                let is_new = |(name, route): &(String, D)| wanted.get(name) != Some(route) || waiting.contains_key(name);
                waiting = next.clone().into_iter().filter(is_new).collect();
                wanted = next;
            }
            Some(name) = routes.next() => drop((running.remove(&name), stopping.remove(&name))),
        }
        waiting.retain(|name, route| {
            let must_wait = shutdown.is_cancelled()
                || stopping.iter().any(|(other, old)| other == name || old.shares_position(route));
            if !must_wait {
                let stop = shutdown.child_token();
                running.insert(name.clone(), (route.clone(), stop.clone()));
                routes.push(start(name.clone(), route.clone(), stop));
            }
            must_wait
        });
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;
    use std::time::Duration;

    use futures_util::stream;
    use tokio::time::{Instant, sleep};

    use super::*;

    /// A route's position is its letter, in either case.
    impl Definition for char {
        fn shares_position(&self, other: &Self) -> bool {
            self.eq_ignore_ascii_case(other)
        }
    }

    /// A new set is wanted each second, and the shutdown comes at 20 s. A route is a digit for its name and
    /// a letter. It takes 3 s to drain, except that `x` ends by itself at once.
    async fn story(sets: &[&str]) -> String {
        let (log, began, shutdown) =
            (RefCell::new(Vec::new()), Instant::now(), CancellationToken::new());
        let run = async |name: &str, &route: &char, stop: CancellationToken| {
            let start = began.elapsed().as_secs();
            if route != 'x' {
                stop.cancelled().await;
                sleep(Duration::from_secs(3)).await;
            }
            log.borrow_mut().push(format!("{name}{route}:{start}-{}", began.elapsed().as_secs()));
        };
        let wanted = stream::iter(sets).then(async |set| {
            sleep(Duration::from_secs(1)).await;
            set.split_whitespace()
                .map(|it| (it[..1].to_owned(), it.chars().last().unwrap()))
                .collect()
        });
        let stop = async {
            sleep(Duration::from_secs(20)).await;
            shutdown.cancel();
        };
        tokio::join!(biased; supervise(wanted, &shutdown, run), stop);
        log.borrow_mut().sort();
        log.take().join(" ")
    }

    #[tokio::test(start_paused = true)]
    async fn a_successor_waits_for_whatever_had_its_name_or_its_position() {
        assert_eq!(story(&["1a 2b", "1c 2b"]).await, "1a:1-5 1c:5-23 2b:1-23");
        assert_eq!(story(&["1a", "2A 3b"]).await, "1a:1-5 2A:5-23 3b:2-23");
        assert_eq!(story(&["1a", "", "1a"]).await, "1a:1-5 1a:5-23");
        assert_eq!(story(&["1a", "1b", "1c", "1c"]).await, "1a:1-5 1c:5-23");
    }

    #[tokio::test(start_paused = true)]
    async fn a_route_that_has_ended_starts_again_only_after_a_change() {
        assert_eq!(story(&["1x", "1x", "", "1x"]).await, "1x:1-1 1x:4-4");
    }

    #[tokio::test(start_paused = true)]
    async fn no_successor_starts_after_the_shutdown() {
        assert_eq!(story(&[["1a"; 18].as_slice(), &["1b"]].concat()).await, "1a:1-22");
    }
}
