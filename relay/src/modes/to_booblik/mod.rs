//! From Kafka to booblik, at least once, as a member of a consumer group that holds the positions.
//!
//! Each assignment gets a new window and a new connection to booblik. A rebalance drains them just as a
//! shutdown does.

pub mod group_offsets;
mod kafka_fetcher;
mod member;

use self::member::{Member, watch_topic};
use crate::core::{Component, Release, RunError};
use crate::pipeline::assignment::{Assignment, AssignmentEnd, for_each_assignment};
use crate::pipeline::at_least_once::{Finish, run_steps};
use crate::pipeline::delivery_loop::send_and_flush;
use crate::pipeline::{Context, InFlight};
use crate::ports::{Adapters, Group};

pub async fn run(context: &Context<'_>, adapters: &impl Adapters) -> Result<(), RunError> {
    let (group, mark) = (&adapters.group(), &adapters.start_mark());
    let prepare = context
        .health
        .retry_or_halt(Component::Kafka, async || Member::new(context, group, mark).await);
    let Some(mut member) = context.unless_stopped(prepare).await.transpose()? else {
        return context.stopped();
    };
    for_each_assignment(context, group, async |assignment| {
        relay(&InFlight::new(context), adapters, &mut member, assignment).await
    })
    .await
}

/// Relays the partitions of one assignment.
async fn relay<'a>(
    in_flight: &'a InFlight<'a>,
    adapters: &impl Adapters,
    member: &mut Member<'_, impl Group>,
    assignment: &Assignment<'_>,
) -> Result<AssignmentEnd, RunError> {
    let (context, group, mark) = (in_flight.context, member.group, adapters.start_mark());
    let drained = || assignment.drained_unless_lost(Release::Lost);
    let (fetcher, checkpointer) = tokio::select! {
        biased;
        () = assignment.ended() => return Ok(AssignmentEnd::Released(drained())),
        started = member.start(in_flight, &assignment.partitions, &mark) => started?,
    };
    let topic_changed = watch_topic(context, group, fetcher.topic_id, fetcher.wanted.clone());

    // Fetch the assigned partitions of Kafka into the window.
    let fetch = fetcher.run();
    // Send those records to booblik, and flush: wait until booblik has acknowledged each one.
    let send_and_flush = send_and_flush(in_flight, adapters.booblik_sink());
    // Checkpoint: commit the group's offsets behind the records that are acknowledged.
    let checkpoint = checkpointer.run(adapters.dead_letters());

    let steps = run_steps(in_flight, fetch, send_and_flush, checkpoint, assignment.ended());
    let is_stopping = || context.shutdown.is_cancelled();
    let release = tokio::select! {
        biased;
        () = assignment.lost() => match in_flight.window().sent_records() {
            count @ 1.. if is_stopping() => return Err(RunError::Undrained(count)),
            _ => Release::Lost,
        },
        result = topic_changed => result.map(|()| Release::Forgotten)?,
        finish = steps => match finish {
            Ok(Finish::CaughtUp) => return Ok(AssignmentEnd::CaughtUp),
            Ok(Finish::Stopped) => drained(),
            Err(RunError::Undrained(count)) if !is_stopping() => Release::Undrained(count),
            Err(error) => return Err(error),
        },
    };
    Ok(AssignmentEnd::Released(release))
}
