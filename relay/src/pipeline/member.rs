//! The relay as a member of a consumer group, from Kafka to booblik.
//!
//! Each share that the group hands out is a tenure, with a window, a connection and a saver of its
//! own. A revocation ends it just as SIGTERM ends a run. They are dropped together before the relay
//! joins again, so a late acknowledgement has no position left to move.

use std::collections::BTreeMap;
use std::future::pending;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::intake::Intake;
use super::ports::{
    DeadLetters, Group, MemberPorts, Observer, OffsetStore, Revocation, Sink, Standing, StoreError,
};
use super::saver::Saver;
use super::settings::{Settings, Start};
use super::shared::Shared;
use super::survey::INTERVAL;
use super::{Ending, RunError, begin, carry};
use crate::decide::batch::Position;
use crate::decide::checkpoint::Positions;
use crate::decide::codec::Bounds;
use crate::decide::event::{Event, Origin, Part, Release};

/// Leaving is a courtesy, so it gets little time.
const LEAVE: Duration = Duration::from_secs(2);
/// No topic is deleted, made again and refilled between two commits that are this close.
const MOMENT: Duration = Duration::from_millis(250);

/// Relays until `stop` ends or, if the settings say so, until its share has caught up.
pub async fn run(
    settings: &Settings,
    ports: MemberPorts<impl Group, impl Sink, impl DeadLetters>,
    observer: &dyn Observer,
    stop: impl Future<Output = ()>,
) -> Result<(), RunError> {
    let MemberPorts { group, sink, letters } = &ports;
    let stop = stop.map(|()| Instant::now() + settings.shutdown_timeout).shared();
    let stopping = || stop.clone().map(drop);
    let serve = async {
        let shared = &Shared::new(settings, observer);
        let mut member = tokio::select! {
            biased;
            () = stopping() => return settings.stopped(),
            member = shared.retry(Part::Kafka, async || Member::new(settings, group).await) => member,
        };
        loop {
            let shared = &Shared::new(settings, observer);
            let release = match member.tenure(shared, sink, letters, stopping).await {
                Ok(Tenure::CaughtUp) => return Ok(()),
                Ok(Tenure::Released(_)) if stop.peek().is_some() => return settings.stopped(),
                Ok(Tenure::Released(release)) => release,
                Err(RunError::Undrained(count)) if stop.peek().is_none() => {
                    Release::Undrained(count)
                }
                Err(error) => return Err(error),
            };
            shared.emit(Event::Released(release));
        }
    };
    // The first branch notes the moment of a stop that comes while a revoked share is drained.
    let result = tokio::select! { biased; never = stopping().then(|()| pending()) => never, result = serve => result };
    let deadline = stop.peek().into_iter().copied().fold(Instant::now() + LEAVE, Instant::min);
    timeout_at(deadline, group.leave()).await.ok();
    result
}

enum Tenure {
    CaughtUp,
    Released(Release),
}

struct Member<'a, G> {
    group: &'a G,
    /// Each partition's end when the relay started, if it has a use for that.
    ends: BTreeMap<u32, u64>,
    /// Where `RELAY_START=latest` puts a group that was new then, until it has an offset of its own.
    /// Any other partition without an offset is read from its start, which cannot lose a record.
    latest: BTreeMap<u32, u64>,
}

impl<'a, G: Group> Member<'a, G> {
    async fn new(settings: &Settings, group: &'a G) -> Result<Self, String> {
        let found = group.describe().await?;
        let is_latest =
            settings.start == Start::Latest && found.values().all(|it| it.committed.is_none());
        let needed = found.keys().filter(|_| is_latest || settings.until_caught_up);
        let ends: BTreeMap<_, _> =
            needed.map(|&at| Ok((at, log(&found, at)?.end))).collect::<Result<_, String>>()?;
        Ok(Self { group, latest: if is_latest { ends.clone() } else { BTreeMap::new() }, ends })
    }

    async fn tenure<S: Future<Output = ()>>(
        &mut self,
        shared: &Shared<'_>,
        sink: &impl Sink,
        letters: &impl DeadLetters,
        stopping: impl Fn() -> S,
    ) -> Result<Tenure, RunError> {
        let group = self.group;
        let waiting = "waiting for the group to share out its partitions, which takes 10 s after a member has died";
        let join = async || shared.unready_if_slow(Part::Group, waiting, group.join()).await;
        let share = tokio::select! {
            biased;
            () = stopping() => return Ok(Tenure::Released(Release::Drained)),
            share = shared.retry(Part::Group, join) => share,
        };
        let revoked = group.revoked().shared();
        let ending = || async {
            tokio::select! { biased; () = stopping() => {}, _ = revoked.clone() => {} }
        };
        let mut saver = Saver::new(
            shared,
            Offsets { group, share, latest: &mut self.latest, stored_at: None },
            letters,
        );
        let start = async {
            let (positions, origin) = saver.load().await.map_err(RunError::Refused)?;
            begin(shared, &mut saver, positions.clone(), origin).await.map(|()| positions)
        };
        let positions = tokio::select! {
            biased;
            () = ending() => return Ok(Tenure::Released(Release::Drained)),
            positions = start => positions?,
        };

        let targets = shared.settings.until_caught_up.then_some(&self.ends);
        let intake = Intake { shared, group, wanted: positions.clone(), targets };
        let lost = revoked.clone().then(async |how| {
            if how == Revocation::Asked {
                pending::<()>().await
            }
        });
        let release = tokio::select! {
            biased;

            () = lost => match shared.window().sent_records() {
                count @ 1.. if stopping().now_or_never().is_some() => return Err(RunError::Undrained(count)),
                _ => Release::Lost,
            },
            () = until_forgotten(shared, group, &positions) => Release::Forgotten,
            ending = carry(shared, &mut saver, sink, intake.run(), ending()) => match ending? {
                Ending::CaughtUp => return Ok(Tenure::CaughtUp),
                Ending::Stopped => Release::Drained,
            },
        };
        if release == Release::Forgotten {
            timeout(LEAVE, group.leave()).await.ok();
        }
        Ok(Tenure::Released(release))
    }
}

/// Watches the topic. Kafka deletes a group's offsets with their topic, and at no other time while
/// the group reads it. So when one is gone, the positions in the window belong to another log.
async fn until_forgotten(shared: &Shared<'_>, group: &impl Group, share: &Positions) {
    loop {
        let look = async || {
            let found = group.describe().await?;
            if is_forgotten(&found, share) {
                return Ok(true);
            }
            for &partition in share.keys() {
                shared.emit(Event::EndSeen { partition, end: log(&found, partition)?.end });
            }
            Ok::<_, String>(false)
        };
        if shared.retry(Part::Kafka, look).await {
            return;
        }
        sleep(INTERVAL).await;
    }
}

fn is_forgotten(found: &BTreeMap<u32, Standing>, share: &Positions) -> bool {
    share.keys().any(|at| found.get(at).is_none_or(|it| it.committed.is_none()))
}

fn log(found: &BTreeMap<u32, Standing>, partition: u32) -> Result<Bounds, String> {
    let log = found.get(&partition).and_then(|standing| standing.log);
    log.ok_or_else(|| format!("partition {partition} has no leader; check Kafka's brokers"))
}

/// The group's offsets in one share.
struct Offsets<'a, G> {
    group: &'a G,
    share: Vec<u32>,
    latest: &'a mut BTreeMap<u32, u64>,
    /// When the last commit that succeeded began.
    stored_at: Option<Instant>,
}

impl<G: Group> OffsetStore for Offsets<'_, G> {
    async fn load(&mut self) -> Result<(Positions, Origin), StoreError> {
        let found = self.group.describe().await.map_err(StoreError::Unavailable)?;
        self.latest
            .retain(|partition, _| found.get(partition).is_some_and(|it| it.committed.is_none()));
        let position = |&at: &u32| {
            let latest = self.latest.get(&at).map(|&end| Position::bare(end));
            let known = found.get(&at).and_then(|it| it.committed).or(latest);
            Ok((
                at,
                known.map_or_else(|| log(&found, at).map(|log| Position::bare(log.start)), Ok)?,
            ))
        };
        let positions = self
            .share
            .iter()
            .map(position)
            .collect::<Result<_, _>>()
            .map_err(StoreError::Unavailable)?;
        let is_new = found.values().all(|standing| standing.committed.is_none());
        Ok((positions, if is_new { Origin::FirstStart } else { Origin::Group }))
    }

    async fn save(&mut self, positions: &Positions) -> Result<(), StoreError> {
        // A commit into a topic that was made again would hide that from `until_forgotten`.
        if self.stored_at.is_some_and(|at| at.elapsed() >= MOMENT) {
            let found = self.group.describe().await.map_err(StoreError::Unavailable)?;
            if is_forgotten(&found, positions) {
                return Err(StoreError::Unavailable(Release::Forgotten.to_string()));
            }
        }
        let began = Instant::now();
        if !positions.is_empty() {
            self.group.commit(positions).await.map_err(StoreError::Unavailable)?;
        }
        self.stored_at = Some(began);
        self.latest.retain(|partition, _| !positions.contains_key(partition));
        Ok(())
    }
}
