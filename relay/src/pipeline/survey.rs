//! Watches the topic's partitions on a connection of its own, and keeps a follower on each.

use std::collections::{BTreeMap, BTreeSet};
use std::pin::pin;
use std::time::Duration;

use futures_util::stream::{self, FuturesUnordered, StreamExt};
use tokio::time::sleep;

use super::client::{Client, ClientError};
use super::follower::Follower;
use super::ports::Dial;
use super::settings::Start;
use super::shared::Shared;
use crate::decide::batch::Position;
use crate::decide::checkpoint::Positions;
use crate::decide::codec::Bounds;
use crate::decide::event::{Event, Part, Warning};

pub(super) const INTERVAL: Duration = Duration::from_secs(2);

pub(super) struct Survey<'a, D: Dial> {
    shared: &'a Shared<'a>,
    dial: &'a D,
    client: Option<Client<D::Stream>>,
}

impl<'a, D: Dial> Survey<'a, D> {
    pub(super) fn new(shared: &'a Shared<'a>, dial: &'a D) -> Self {
        Self { shared, dial, client: None }
    }

    /// Where a relay without stored positions begins.
    pub(super) async fn first_positions(&mut self) -> Positions {
        let start = self.shared.settings.start;
        let first = async |client: &mut Client<D::Stream>| {
            let (mut positions, mut passed) = (Positions::new(), 0_u64);
            for (partition, bounds) in client.describe().await? {
                let position = match start {
                    Start::Earliest => Position::bare(bounds.start),
                    Start::Latest => Position {
                        next: bounds.end,
                        before: client.fingerprint(partition, bounds.end).await?,
                    },
                };
                passed = passed.saturating_add(position.next - bounds.start);
                positions.insert(partition, position);
            }
            Ok((positions, passed))
        };
        let (positions, passed) = self.ask(first).await;
        if passed > 0 {
            self.shared.emit(Event::Warning(Warning::PassedOver(passed)));
        }
        positions
    }

    /// Ends only under `until_caught_up`, when each partition has halted or is fetched to its end.
    pub(super) async fn follow_all(&mut self) {
        let (shared, dial) = (self.shared, self.dial);
        let until_caught_up = shared.settings.until_caught_up;
        let mut followed = BTreeSet::new();
        let mut to_follow = |listed: BTreeMap<u32, Bounds>| -> Vec<_> {
            let stored: Vec<_> = shared.window().partitions().collect();
            let all = listed.keys().copied().chain(stored);
            let follow = |partition| {
                // A partition that appears later is read whole: none of it was there at the start.
                let position = shared.change(|window| window.open(partition, Position::bare(0)));
                let end = listed.get(&partition).map_or(0, |bounds| bounds.end);
                Follower::new(shared, dial, partition, position, until_caught_up.then_some(end))
                    .run()
            };
            all.filter(|&partition| followed.insert(partition)).map(follow).collect()
        };

        let mut followers = FuturesUnordered::from_iter(to_follow(self.describe(|_| true).await));
        let mut later = pin!(stream::unfold(self, async |survey| {
            sleep(INTERVAL).await;
            Some((survey.describe(|_| true).await, survey))
        }));
        while !(until_caught_up && followers.is_empty()) {
            tokio::select! {
                biased;
                Some(partitions) = later.next() => if !until_caught_up {
                    followers.extend(to_follow(partitions));
                },
                Some(()) = followers.next() => {}
            }
        }
    }

    /// It reports the ends of the partitions that are this relay's own.
    pub(super) async fn describe(&mut self, is_own: impl Fn(u32) -> bool) -> BTreeMap<u32, Bounds> {
        let partitions = self.ask(async |client| client.describe().await).await;
        self.shared.common.listed.replace(partitions.keys().copied().collect());
        for (&partition, bounds) in partitions.iter().filter(|(at, _)| is_own(**at)) {
            self.shared.emit(Event::EndSeen { partition, end: bounds.end });
        }
        partitions
    }

    /// Asks until it has an answer, on a new connection after each failure.
    async fn ask<T>(
        &mut self,
        question: impl AsyncFn(&mut Client<D::Stream>) -> Result<T, ClientError>,
    ) -> T {
        let shared = self.shared;
        let attempt = async || {
            let mut client = match self.client.take() {
                Some(client) => client,
                None => Client::connect(self.dial, &shared.settings.route.booblik_topic).await?,
            };
            let answer = question(&mut client).await?;
            self.client = Some(client);
            Ok::<_, ClientError>(answer)
        };
        shared.retry(Part::Booblik, attempt).await
    }
}
