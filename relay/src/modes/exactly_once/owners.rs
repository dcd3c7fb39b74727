//! Keeps an owner on each assigned partition. A cooperative group adds and takes away single partitions, and the
//! owners of the others do not notice.

use std::collections::BTreeMap;

use futures_util::FutureExt;
use futures_util::stream::{FuturesUnordered, StreamExt};
use tokio::time::sleep;

use super::partition_owner;
use super::replica::Replica;
use crate::core::{Event, Release, Result, RunError};
use crate::pipeline::Context;
use crate::pipeline::assignment::{Assignment, AssignmentEnd};
use crate::ports::{Adapters, StateTopic};

/// Ends when the whole assignment has, or under `until_caught_up` when each partition has caught up or halted.
pub(super) async fn run(
    replica: &Replica<'_, impl Adapters, impl StateTopic>,
    assignment: &Assignment<'_>,
) -> Result<AssignmentEnd, RunError> {
    let (Context { settings, health, .. }, group) = (replica.context, replica.store.topic);
    let (mut wanted, mut stops) = (assignment.partitions.clone(), BTreeMap::new());
    let (mut owners, mut has_halted) = (FuturesUnordered::new(), false);
    loop {
        replica.owned.set(wanted.len());
        for &partition in &wanted {
            stops.entry(partition).or_insert_with(|| {
                let (own, stop) = assignment.only(partition);
                owners.push(own_until_ended(replica, own, assignment, partition));
                stop
            });
        }
        let is_over = assignment.ended().now_or_never().is_some();
        if owners.is_empty() && (is_over || settings.until_caught_up) {
            return match (is_over, has_halted) {
                (true, _) => {
                    Ok(AssignmentEnd::Released(assignment.drained_unless_lost(Release::Fenced)))
                }
                (false, true) => Err(RunError::Halted),
                (false, false) => Ok(AssignmentEnd::CaughtUp),
            };
        }
        tokio::select! {
            biased;
            Some((partition, halted)) = owners.next() => {
                has_halted |= halted?;
                if stops[&partition].is_cancelled() && !replica.context.shutdown.is_cancelled() {
                    stops.remove(&partition);
                    replica.started.borrow_mut().remove(&partition);
                    health.emit(Event::HandedOver { partition });
                    group.release(partition);
                }
            }
            () = assignment.ended(), if !is_over => {}
            next = group.reassigned(&wanted), if !is_over => {
                wanted = next;
                stops.iter().filter(|(at, _)| !wanted.contains(at)).for_each(|(_, stop)| stop.cancel());
            }
        }
    }
}

/// Relays one partition, and returns whether it has halted. A halted partition stays assigned. One that is taken
/// away gets as long as a shutdown would, and then the next owner ends its transaction.
async fn own_until_ended(
    replica: &Replica<'_, impl Adapters, impl StateTopic>,
    own: Assignment<'_>,
    whole: &Assignment<'_>,
    partition: u32,
) -> (u32, Result<bool>) {
    let settings = replica.context.settings;
    let relay = async {
        let has_halted = partition_owner::run(replica, &own, partition).await?;
        if !settings.until_caught_up {
            own.ended().await;
        }
        Ok(has_halted)
    };
    let overdue = async {
        own.ended().await;
        sleep(settings.shutdown_timeout).await;
        // The end of the whole assignment has a deadline of its own, which reports the open transaction.
        whole.ended().now_or_never().is_none()
    };
    tokio::select! {
        biased;
        result = Box::pin(relay) => (partition, result),
        true = overdue => (partition, Ok(false)),
    }
}
