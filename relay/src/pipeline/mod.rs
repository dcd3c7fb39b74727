//! The relay at work: the source is read into the window, the sender empties it into the
//! destination, and the saver stores the position of what was acknowledged.
//!
//! There are three ways in: [`run`], [`replica::run`] and [`member::run`]. `docs/architecture.md`
//! shows which parts each uses.
//!
//! All of them are futures of one task and meet only in [`shared::Shared`]. This code runs unchanged
//! in the simulator, so it has no thread, no spawned task and no clock but tokio's.

pub mod audit;
pub mod client;
pub mod damage;
pub mod file_store;
mod follower;
pub mod group_offsets;
mod hanging;
mod intake;
pub mod letter_store;
pub mod member;
mod owner;
mod policy;
pub mod ports;
mod read_back;
pub mod replica;
mod saver;
mod sender;
pub mod settings;
mod shared;
pub mod start_mark;
mod state_dir;
mod survey;
mod takeover;
mod tenure;
pub mod topic_store;
mod transaction;
pub mod writer;

use std::convert::Infallible;
use std::pin::pin;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use self::ports::{DeadLetters, Dial, Observer, OffsetStore, Ports, Sink, StartMark, StoreError};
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
    #[error(
        "stopped with a transaction open; nothing is lost or repeated, and readers wait until the next owner or its timeout ends it"
    )]
    Unfinished,
}

impl From<StoreError> for RunError {
    fn from(error: StoreError) -> Self {
        Self::Refused(error.to_string())
    }
}

/// Relays booblik to Kafka until `stop` ends or, if the settings say so, until it has caught up.
pub async fn run(
    settings: &Settings,
    ports: Ports<impl Dial, impl Sink, impl OffsetStore, impl DeadLetters, impl StartMark>,
    observer: &dyn Observer,
    stop: impl Future<Output = ()>,
) -> Result<(), RunError> {
    let shared = &Shared::new(settings, observer);
    let mut stop = pin!(stop);
    let mut saver = Saver::new(shared, ports.store, &ports.letters);
    let mut survey = Survey::new(shared, &ports.dial);
    let start = async {
        let (mut positions, origin) = saver.load().await?;
        if origin == Origin::FirstStart {
            if ports.mark.read().await.is_some() {
                shared.emit(Event::Warning(start_mark::judge_lost_position(settings)?));
            }
            positions = survey.first_positions().await;
        }
        saver.begin(positions, origin).await?;
        shared.leave_mark(&ports.mark, None).await;
        Ok::<_, RunError>(())
    };
    tokio::select! {
        biased;
        () = &mut stop => return settings.stopped(),
        started = start => started?,
    }
    match Box::pin(carry(shared, &mut saver, &ports.sink, survey.follow_all(), stop)).await? {
        Ending::CaughtUp => Ok(()),
        Ending::Stopped => settings.stopped(),
    }
}

impl Settings {
    /// How a run ends that was stopped in good order.
    fn stopped(&self) -> Result<(), RunError> {
        if self.until_caught_up { Err(RunError::Interrupted) } else { Ok(()) }
    }
}

/// After either, all that was sent is saved.
enum Ending {
    CaughtUp,
    Stopped,
}

/// Sends and saves what `read` puts into the window, until that or `stop` ends.
async fn carry(
    shared: &Shared<'_>,
    saver: &mut Saver<'_, impl OffsetStore, impl DeadLetters>,
    sink: &impl Sink,
    read: impl Future<Output = ()>,
    stop: impl Future<Output = ()>,
) -> Result<Ending, RunError> {
    let lead = async {
        let catch_up = async {
            read.await;
            shared.drained().await;
        };
        tokio::select! {
            biased;
            () = stop => drain(shared, shared.settings.shutdown_timeout).await.map(|()| Ending::Stopped),
            () = catch_up => if shared.has_halted() { Err(RunError::Halted) } else { Ok(Ending::CaughtUp) },
        }
    };
    // Fetched records go out and acknowledged ones are saved before more are fetched.
    let never: Infallible = tokio::select! {
        biased;
        never = saver.run() => never,
        never = sender::run(shared, sink) => never,
        result = lead => return result,
    };
    match never {}
}

/// Waits for what was already sent to be acknowledged and saved, so that a restart repeats nothing.
async fn drain(shared: &Shared<'_>, deadline: Duration) -> Result<(), RunError> {
    shared.close();
    timeout(deadline, shared.drained())
        .await
        .map_err(|_| RunError::Undrained(shared.window().sent_records()))
}
