//! The relay at work: followers fetch into the window, the sender empties it into Kafka, and the
//! saver checkpoints what Kafka acknowledged.
//!
//! All of them are futures of one task and meet only in [`shared::Shared`]. This code runs unchanged
//! in the simulator, so it has no thread, no spawned task and no clock but tokio's.

pub mod client;
pub mod file_store;
mod follower;
pub mod ports;
mod saver;
mod sender;
pub mod settings;
mod shared;
mod survey;

use std::convert::Infallible;
use std::pin::pin;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use self::ports::{Dial, Observer, OffsetStore, Ports, Sink};
pub use self::saver::PACE;
use self::saver::Saver;
pub use self::sender::FIRST_BATCH_BYTES;
use self::settings::Settings;
use self::shared::Shared;
use self::survey::Survey;
use crate::decide::event::{Event, Origin};

#[derive(Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
pub enum RunError {
    #[error("{0}")]
    Refused(String),
    #[error("not caught up: a partition halted, for the reason logged above")]
    Halted,
    #[error("stopped before it had caught up; run it again to go on")]
    Interrupted,
    #[error(
        "stopped with {0} sent records not checkpointed; none is lost, and the next start may repeat them"
    )]
    Undrained(u64),
}

/// Relays until `stop` ends or, if the settings say so, until it has caught up.
pub async fn run(
    settings: &Settings,
    ports: Ports<impl Dial, impl Sink, impl OffsetStore>,
    observer: &dyn Observer,
    stop: impl Future<Output = ()>,
) -> Result<(), RunError> {
    let shared = &Shared::new(settings, observer);
    let stopped = if settings.until_caught_up { Err(RunError::Interrupted) } else { Ok(()) };
    let mut stop = pin!(stop);
    let mut saver = Saver::new(shared, ports.store);
    let mut survey = Survey::new(shared, &ports.dial);

    tokio::select! {
        biased;
        () = &mut stop => return stopped,
        started = start(shared, &mut saver, &mut survey) => started?,
    }
    let lead = async {
        let catch_up = async {
            survey.follow_all().await;
            shared.drained().await;
        };
        tokio::select! {
            biased;
            () = stop => drain(shared, settings.shutdown_timeout).await.and(stopped),
            () = catch_up => if shared.has_halted() { Err(RunError::Halted) } else { Ok(()) },
        }
    };
    // Fetched records go out and acknowledged ones are saved before more are fetched.
    let never: Infallible = tokio::select! {
        biased;
        never = saver.run() => never,
        never = sender::run(shared, &ports.sink) => never,
        result = lead => return result,
    };
    match never {}
}

/// Finds the positions and stores them before anything is sent. Storing a checkpoint that was just
/// read shows that the directory takes writes, and makes durable what a killed relay only renamed.
async fn start(
    shared: &Shared<'_>,
    saver: &mut Saver<'_, impl OffsetStore>,
    survey: &mut Survey<'_, impl Dial>,
) -> Result<(), RunError> {
    let (mut positions, origin) = saver.load().await.map_err(RunError::Refused)?;
    if origin == Origin::FirstStart {
        positions = survey.first_positions().await;
    }
    saver.save_first(&positions).await.map_err(RunError::Refused)?;
    for (&partition, &position) in &positions {
        shared.change(|window| window.open(partition, position));
    }
    shared.emit(Event::Started { positions, origin });
    Ok(())
}

/// Waits for what was already sent to be acknowledged and saved, so that a restart repeats nothing.
async fn drain(shared: &Shared<'_>, deadline: Duration) -> Result<(), RunError> {
    shared.close();
    timeout(deadline, shared.drained())
        .await
        .map_err(|_| RunError::Undrained(shared.window().sent_records()))
}
