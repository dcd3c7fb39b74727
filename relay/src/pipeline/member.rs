//! The relay as a member of a consumer group, from Kafka to booblik.
//!
//! Each tenure has a window, a connection and a saver of its own. A revocation drains them just as
//! SIGTERM does.

use std::collections::BTreeMap;

use tokio::time::sleep;

use super::group_offsets::Starts;
use super::intake::Intake;
use super::ports::{DeadLetters, Group, MemberPorts, Observer, Sink, StartMark, StoreError};
use super::saver::Saver;
use super::settings::{Settings, Start};
use super::shared::Shared;
use super::start_mark::judge_lost_position;
use super::survey::INTERVAL;
use super::tenure::{self, Share, Tenure};
use super::{Ending, RunError, carry};
use crate::decide::bookmark::{TopicId, is_other_topic};
use crate::decide::checkpoint::Positions;
use crate::decide::event::{Event, Part, Release, Warning};

/// Relays until `stop` ends or, if the settings say so, until its share has caught up.
pub async fn run(
    settings: &Settings,
    ports: MemberPorts<impl Group, impl Sink, impl DeadLetters, impl StartMark>,
    observer: &dyn Observer,
    stop: impl Future<Output = ()>,
) -> Result<(), RunError> {
    let MemberPorts { group, sink, letters, mark } = &ports;
    let shared = &Shared::new(settings, observer);
    let prepare =
        shared.unless_refused(Part::Kafka, async || Member::new(shared, group, mark).await);
    let hold = async |member: &mut Member<'_, _>, share: &Share<'_>| {
        member.hold(&shared.sibling(), sink, letters, mark, share).await
    };
    Box::pin(tenure::serve(shared, group, stop, prepare, hold)).await
}

struct Member<'a, G> {
    group: &'a G,
    /// Each partition's end when the relay started, if it has a use for that.
    ends: BTreeMap<u32, u64>,
    starts: Starts,
}

impl<'a, G: Group> Member<'a, G> {
    /// It is refused before it joins, so that a relay that must not run disturbs no other.
    async fn new(
        shared: &Shared<'_>,
        group: &'a G,
        mark: &impl StartMark,
    ) -> Result<Self, StoreError> {
        // The mark follows the first commit, so it is read before the offsets.
        let (settings, marked) = (shared.settings, mark.read().await);
        let found = group.describe().await?;
        found.check_route(settings)?;
        let is_replaced = marked.is_some_and(|id| is_other_topic(id, found.topic_id));
        let is_latest = settings.start == Start::Latest && !found.has_offsets() && marked.is_none();
        let needed = found.partitions.keys().filter(|_| is_latest || settings.until_caught_up);
        let logs: Vec<_> =
            needed.map(|&at| Ok((at, found.log(at)?))).collect::<Result<_, String>>()?;
        let ends: BTreeMap<_, _> = logs.iter().map(|(at, log)| (*at, log.end)).collect();
        let passed =
            logs.iter().fold(0_u64, |sum, (_, log)| sum.saturating_add(log.end - log.start));

        let mut starts = Starts { topic_id: found.topic_id, ..Starts::default() };
        let warn = |warning| shared.emit(Event::Warning(warning));
        if let Some(other) =
            found.stamps().find(|it| it.booblik_address != settings.booblik_address)
        {
            warn(Warning::OtherBroker(other.booblik_address.clone()));
        }
        if is_latest {
            starts.latest.clone_from(&ends);
            (passed > 0).then(|| warn(Warning::PassedOver(passed)));
        } else if is_replaced && !found.has_offsets() {
            starts.deleted.extend(marked);
            warn(Warning::Replaced);
        } else if marked.is_some() && !found.has_offsets() {
            warn(judge_lost_position(settings)?);
        }
        Ok(Self { group, ends, starts })
    }

    async fn hold(
        &mut self,
        shared: &Shared<'_>,
        sink: &impl Sink,
        letters: &impl DeadLetters,
        mark: &impl StartMark,
        share: &Share<'_>,
    ) -> Result<Tenure, RunError> {
        let (group, settings) = (self.group, shared.settings);
        let start = async {
            let assign = async || {
                self.starts.assign(settings, group, &group.describe().await?, &share.partitions)
            };
            let offsets = shared.unless_refused(Part::Checkpoint, assign).await?;
            let (topic_id, stale) =
                (offsets.stamp.topic_id, offsets.stale.keys().copied().collect());
            let mut saver = Saver::new(shared, offsets, letters);
            let (positions, origin) = saver.load().await?;
            saver.begin(positions.clone(), origin).await?;
            self.starts.latest.retain(|partition, _| !positions.contains_key(partition));
            if !positions.is_empty() {
                shared.leave_mark(mark, topic_id).await;
            }
            Ok::<_, RunError>((saver, positions, topic_id, stale))
        };
        let (mut saver, positions, topic_id, stale) = tokio::select! {
            biased;
            () = share.ending() => return Ok(Tenure::Released(Release::Drained)),
            started = start => started?,
        };

        let targets = settings.until_caught_up.then_some(&self.ends);
        let intake = Intake { shared, group, topic_id, wanted: positions.clone(), stale, targets };
        let release = tokio::select! {
            biased;
            () = share.lost() => match shared.window().sent_records() {
                count @ 1.. if share.is_stopping() => return Err(RunError::Undrained(count)),
                _ => Release::Lost,
            },
            result = watch(shared, group, topic_id, &positions) => result.map(|()| Release::Forgotten)?,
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

/// Reports the partitions' ends. It returns when the positions no longer belong to the topic, and fails
/// when another route turns out to own the group.
async fn watch(
    shared: &Shared<'_>,
    group: &impl Group,
    topic_id: TopicId,
    share: &Positions,
) -> Result<(), RunError> {
    let (settings, mut has_warned) = (shared.settings, false);
    loop {
        let look = async || {
            let found = group.describe().await?;
            found.check_route(settings)?;
            if found.has_forgotten(topic_id, share) {
                return Ok::<_, StoreError>(true);
            }
            if let Some(other) =
                found.stamps().find(|it| it.booblik_address != settings.booblik_address)
                && !std::mem::replace(&mut has_warned, true)
            {
                shared.emit(Event::Warning(Warning::OtherBroker(other.booblik_address.clone())));
            }
            for &partition in share.keys() {
                shared.emit(Event::EndSeen { partition, end: found.log(partition)?.end });
            }
            Ok(false)
        };
        if shared.unless_refused(Part::Kafka, look).await? {
            return Ok(());
        }
        sleep(INTERVAL).await;
    }
}
