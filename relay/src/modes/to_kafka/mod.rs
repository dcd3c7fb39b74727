//! From booblik to Kafka, at least once, with the positions in a checkpoint file.
//!
//! A crash between flush and checkpoint repeats records. No crash loses one, because a position is
//! stored only after Kafka has acknowledged every record before it.

use crate::core::{Origin, Result, RunError};
use crate::pipeline::at_least_once::{Finish, run_steps};
use crate::pipeline::checkpointer::Checkpointer;
use crate::pipeline::delivery_loop::send_and_flush;
use crate::pipeline::partition_discovery::PartitionDiscovery;
use crate::pipeline::stores::start_mark::{judge_lost_position, leave_mark};
use crate::pipeline::{Context, InFlight};
use crate::ports::{Adapters, Dial, OffsetStore, StartMark};

pub async fn run(context: &Context<'_>, adapters: &impl Adapters) -> Result<(), RunError> {
    let (in_flight, booblik) = (&InFlight::new(context), adapters.booblik());
    let mut discovery = PartitionDiscovery::new(context, &booblik);
    let mut checkpointer = Checkpointer::new(in_flight, adapters.checkpoint());
    let start = start(context, &mut checkpointer, &mut discovery, adapters.start_mark());
    let Some(()) = context.unless_stopped(start).await.transpose()? else {
        return context.stopped();
    };

    // Fetch each of booblik's partitions into the window.
    let fetch = discovery.fetch_all(in_flight);
    // Send those records to Kafka, and flush: wait until Kafka has acknowledged each one.
    let send_and_flush = send_and_flush(in_flight, adapters.kafka_sink());
    // Checkpoint the position behind the records that are acknowledged.
    let checkpoint = checkpointer.run(adapters.dead_letters());

    let stop = context.shutdown.cancelled();
    match run_steps(in_flight, fetch, send_and_flush, checkpoint, stop).await? {
        Finish::CaughtUp => Ok(()),
        Finish::Stopped => context.stopped(),
    }
}

/// Finds the positions to start from, and stores them.
async fn start(
    Context { settings, health, .. }: &Context<'_>,
    checkpointer: &mut Checkpointer<'_, impl OffsetStore>,
    discovery: &mut PartitionDiscovery<'_, impl Dial>,
    mark: impl StartMark,
) -> Result<()> {
    let (mut positions, origin) = checkpointer.load().await?;
    if origin == Origin::FirstStart {
        if mark.read().await.is_some() {
            health.warn(judge_lost_position(settings)?);
        }
        positions = discovery.first_positions().await;
    }
    checkpointer.start(positions, origin).await?;
    leave_mark(health, &mark, None).await;
    Ok(())
}
