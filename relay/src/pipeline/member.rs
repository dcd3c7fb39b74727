//! The relay as a member of a consumer group, from Kafka to booblik.
//!
//! Each tenure has a window, a connection and a saver of its own. A revocation drains them just as
//! SIGTERM does.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::intake::Intake;
use super::ports::{
    DeadLetters, Group, MemberPorts, Observer, OffsetStore, Sink, Standing, StoreError,
};
use super::saver::Saver;
use super::settings::{Settings, Start};
use super::shared::Shared;
use super::survey::INTERVAL;
use super::tenure::{self, Share, Tenure};
use super::{Ending, RunError, carry};
use crate::decide::batch::Position;
use crate::decide::checkpoint::Positions;
use crate::decide::codec::Bounds;
use crate::decide::event::{Event, Origin, Part, Release};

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
    let shared = &Shared::new(settings, observer);
    let prepare =
        async { Ok(shared.retry(Part::Kafka, async || Member::new(settings, group).await).await) };
    let hold = async |member: &mut Member<'_, _>, share: &Share<'_>| {
        member.hold(&shared.sibling(), sink, letters, share).await
    };
    Box::pin(tenure::serve(shared, group, stop, prepare, hold)).await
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

    async fn hold(
        &mut self,
        shared: &Shared<'_>,
        sink: &impl Sink,
        letters: &impl DeadLetters,
        share: &Share<'_>,
    ) -> Result<Tenure, RunError> {
        let group = self.group;
        let offsets =
            Offsets { group, share: &share.partitions, latest: &mut self.latest, stored_at: None };
        let mut saver = Saver::new(shared, offsets, letters);
        let start = async {
            let (positions, origin) = saver.load().await?;
            saver.begin(positions.clone(), origin).await.map(|()| positions)
        };
        let positions = tokio::select! {
            biased;
            () = share.ending() => return Ok(Tenure::Released(Release::Drained)),
            positions = start => positions?,
        };

        let targets = shared.settings.until_caught_up.then_some(&self.ends);
        let intake = Intake { shared, group, wanted: positions.clone(), targets };
        let release = tokio::select! {
            biased;
            () = share.lost() => match shared.window().sent_records() {
                count @ 1.. if share.is_stopping() => return Err(RunError::Undrained(count)),
                _ => Release::Lost,
            },
            () = until_forgotten(shared, group, &positions) => Release::Forgotten,
            ending = carry(shared, &mut saver, sink, intake.run(), share.ending()) => match ending {
                Ok(Ending::CaughtUp) => return Ok(Tenure::CaughtUp),
                Ok(Ending::Stopped) => Release::Drained,
                Err(RunError::Undrained(count)) if !share.is_stopping() => Release::Undrained(count),
                Err(error) => return Err(error),
            },
        };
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
    log.ok_or_else(|| leaderless(partition))
}

pub(crate) fn leaderless(partition: u32) -> String {
    format!("partition {partition} has no leader; check Kafka's brokers")
}

/// The group's offsets in one share.
struct Offsets<'a, G> {
    group: &'a G,
    share: &'a [u32],
    latest: &'a mut BTreeMap<u32, u64>,
    /// When the last commit that succeeded began.
    stored_at: Option<Instant>,
}

impl<G: Group> OffsetStore for Offsets<'_, G> {
    async fn load(&mut self) -> Result<(Positions, Origin), StoreError> {
        let found = self.group.describe().await?;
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
        let positions = self.share.iter().map(position).collect::<Result<_, String>>()?;
        let is_new = found.values().all(|standing| standing.committed.is_none());
        Ok((positions, if is_new { Origin::FirstStart } else { Origin::Group }))
    }

    async fn save(&mut self, positions: &Positions) -> Result<(), StoreError> {
        // A commit into a topic that was made again would hide that from `until_forgotten`.
        if self.stored_at.is_some_and(|at| at.elapsed() >= MOMENT) {
            let found = self.group.describe().await?;
            if is_forgotten(&found, positions) {
                return Err(StoreError::Unavailable(Release::Forgotten.to_string()));
            }
        }
        let began = Instant::now();
        if !positions.is_empty() {
            self.group.commit(positions).await?;
        }
        self.stored_at = Some(began);
        self.latest.retain(|partition, _| !positions.contains_key(partition));
        Ok(())
    }
}
