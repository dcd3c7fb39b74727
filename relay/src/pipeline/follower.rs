//! Reads one partition into the window, on a connection of its own.
//!
//! Nothing is fetched on a connection until the log is known to continue from the position. A log
//! can be rewound only by a restart of the broker, which breaks the connection, so that check
//! covers every fetch after it.

use std::ops::ControlFlow::{self, Break, Continue};
use std::time::Duration;

use tokio::time::{Instant, sleep, sleep_until};

use super::client::{Client, ClientError};
use super::damage::first_readable;
use super::ports::{Dial, Socket};
use super::shared::Shared;
use crate::decide::backoff::Backoff;
use crate::decide::batch::{Batch, Fingerprint, HEADER_BYTES, Position, Tail};
use crate::decide::codec::{Bounds, Fetch, FetchHead, ReplyError};
use crate::decide::continuity::{self, Look};
use crate::decide::event::{Cause, Event, Loss, Part};
use crate::decide::letter::Letter;

/// Short, because booblik reports an offset out of range only after the whole wait.
const WAIT_MILLIS: u32 = 2_000;
/// Keeps a broker that does not hold fetches from being asked in a busy loop.
const EMPTY_PAUSE: Duration = Duration::from_millis(50);
/// booblik's watermark can trail its own replies for a moment, so a break must outlast all these.
const LOOKS: u32 = 4;
const LOOK_PAUSE: Duration = Duration::from_millis(250);
/// Reads of one record, each on a new connection, before its damage is blamed on the log.
const STRIKES: u32 = 3;

/// `Break` means that the partition has halted or is done.
type Step = Result<ControlFlow<()>, ClientError>;

pub(super) struct Follower<'a, D> {
    shared: &'a Shared<'a>,
    dial: &'a D,
    partition: u32,
    /// After the last record put into the window.
    position: Position,
    /// The offset to stop at, if any.
    target: Option<u64>,
    /// The size of the record at the position, with its header, if a cut tail has shown it.
    needs_bytes: usize,
    strikes: u32,
    /// How often booblik has closed the connection at this position.
    closes: u32,
    backoff: Backoff,
}

impl<'a, D: Dial> Follower<'a, D> {
    pub(super) fn new(
        shared: &'a Shared<'a>,
        dial: &'a D,
        partition: u32,
        position: Position,
        target: Option<u64>,
    ) -> Self {
        Self {
            shared,
            dial,
            partition,
            position,
            target,
            needs_bytes: 0,
            strikes: 0,
            closes: 0,
            backoff: shared.backoff(),
        }
    }

    /// Ends when the partition halts or reaches its target.
    pub(super) async fn run(mut self) {
        let part = Part::Partition(self.partition);
        let mut has_warned = false;
        while let Err(error) = self.follow().await {
            self.closes += u32::from(matches!(error, ClientError::Closed));
            let is_owed = self.target.is_some_and(|target| self.position.next < target);
            if is_owed || self.shared.common.listed.borrow().contains(&self.partition) {
                has_warned = false;
                self.shared.trouble(part, error);
            } else {
                // The broker was restarted with fewer partitions. Another restart may bring this one back.
                if !std::mem::replace(&mut has_warned, true) {
                    self.shared.emit(Event::Unlisted { partition: self.partition });
                }
                self.shared.working(part);
                if self.target.is_some() {
                    break;
                }
            }
            sleep(self.backoff.delay()).await;
        }
        self.shared.working(part);
    }

    async fn follow(&mut self) -> Result<(), ClientError> {
        let mut client =
            Client::connect(self.dial, &self.shared.settings.route.booblik_topic).await?;
        let mut step = if self.is_after_damage().await? {
            self.shared
                .emit(Event::Unverified { partition: self.partition, position: self.position });
            self.pass_damage(self.position.next).await?
        } else {
            self.align(&mut client).await?
        };
        // The first fetch is not held, so that a recovery shows at once on an idle topic.
        let mut wait_millis = 0;
        while step.is_continue() && self.wants_more() {
            // With one header to spare, the reply shows the size of the record after a large one.
            let max_bytes = self.shared.settings.fetch_bytes().max(self.needs_bytes + HEADER_BYTES);
            let fetch = Fetch {
                partition: self.partition,
                offset: self.position.next,
                max_bytes,
                wait_millis,
            };
            let asked = Instant::now();
            step = match client.fetch(fetch).await? {
                None => {
                    sleep_until(asked + EMPTY_PAUSE).await;
                    self.align(&mut client).await?
                }
                Some(FetchHead { record_bytes: 0, watermark }) if watermark > fetch.offset => {
                    self.strike(None).await?
                }
                // The log lost its tail, so it ends before the target does.
                Some(FetchHead { record_bytes: 0, .. }) if self.target.is_some() => Break(()),
                Some(FetchHead { record_bytes: 0, .. }) => {
                    if wait_millis > 0 {
                        self.backoff.reset();
                        sleep_until(asked + EMPTY_PAUSE).await;
                    }
                    self.shared.working(Part::Partition(self.partition));
                    Continue(())
                }
                Some(head) => self.receive(&mut client, head.record_bytes, max_bytes).await?,
            };
            wait_millis = WAIT_MILLIS;
        }
        Ok(())
    }

    /// Whether asking for the record before the position is what closes the connections.
    async fn is_after_damage(&self) -> Result<bool, ClientError> {
        if self.closes <= STRIKES || self.position.before != Fingerprint::Unknown {
            return Ok(false);
        }
        let mut client =
            Client::connect(self.dial, &self.shared.settings.route.booblik_topic).await?;
        client.describe().await?;
        let before = client.fingerprint(self.partition, self.position.next).await;
        Ok(matches!(before, Err(ClientError::Closed)))
    }

    fn wants_more(&self) -> bool {
        self.shared.window().is_open(self.partition)
            && self.target.is_none_or(|target| self.position.next < target)
    }

    /// Reads a reply's records once the window has room for them.
    async fn receive(
        &mut self,
        client: &mut Client<impl Socket>,
        record_bytes: usize,
        max_bytes: usize,
    ) -> Step {
        let hold = self.shared.hold(record_bytes).await;
        let frames = client.read(record_bytes).await?;
        let (batch, tail) = Batch::parse(self.position.next, &frames);
        match (batch, &tail) {
            // Whatever is wrong with the tail is met again at the front of the next reply.
            (Some(mut batch), _) => {
                if let Some(target) = self.target {
                    batch.split_off(target - batch.first());
                }
                self.move_to(batch.end());
                self.shared.admit(self.partition, batch, hold);
            }
            (None, Tail::Cut { .. }) if record_bytes == max_bytes => {}
            (None, Tail::BadChecksum(_)) => {
                let letter = Letter::corrupt(self.partition, self.position.next, &frames);
                drop((hold, frames));
                return self.strike(letter).await;
            }
            (None, &Tail::WrongSize { size }) if self.strikes + 1 >= STRIKES => {
                return Ok(self.lose(self.position.next + 1, Cause::WrongSize { size }).await);
            }
            // Its size is impossible, or reaches beyond what the log has.
            (None, _) => {
                drop((hold, frames));
                return self.strike(None).await;
            }
        }
        if let Tail::Cut { needs_bytes } = tail {
            self.needs_bytes = needs_bytes;
        }
        Ok(Continue(()))
    }

    /// `letter` is the damaged record, unless even its size is unknown.
    async fn strike(&mut self, letter: Option<Letter>) -> Step {
        self.strikes += 1;
        let offset = self.position.next;
        Ok(match letter {
            Some(_) if self.strikes < STRIKES => return Err(ClientError::Checksum(offset)),
            None if self.strikes < STRIKES => return Err(ClientError::Size(offset)),
            Some(letter) => self.go_on(self.shared.reject(letter).await),
            None => self.pass_damage(offset + 1).await?,
        })
    }

    /// Applies the policy to the offsets up to the first good record from `from` on.
    async fn pass_damage(&mut self, from: u64) -> Step {
        let topic = &self.shared.settings.route.booblik_topic;
        let end = first_readable(self.dial, topic, self.partition, from).await?;
        Ok(if end > self.position.next {
            self.lose(end, Cause::Unreadable).await
        } else {
            Continue(())
        })
    }

    /// Makes sure that the log continues from the position, or applies the policy for what broke it.
    async fn align(&mut self, client: &mut Client<impl Socket>) -> Step {
        let next = self.position.next;
        let look = self.look(client).await?;
        if look.continues(self.position) {
            if next > 0 && look.before == Fingerprint::Absent {
                self.shared
                    .emit(Event::Unverified { partition: self.partition, position: self.position });
            }
            if self.position.before == Fingerprint::Unknown {
                let known = Position { next, before: look.before };
                return Ok(self.go_on(self.shared.jump(self.partition, known, None).await));
            }
            return Ok(Continue(()));
        }
        let bounds =
            *client.describe().await?.get(&self.partition).ok_or(ReplyError::UnknownTopic)?;

        Ok(match look.diagnose(self.position, bounds) {
            continuity::Break::Rewound => {
                self.go_on(self.shared.rewind(self.partition, next, bounds).await)
            }
            continuity::Break::Trimmed => self.lose(bounds.start, Cause::Trimmed).await,
            continuity::Break::Hole => match self.end_of_hole(client, bounds).await? {
                end if end > next => self.lose(end, Cause::Hole).await,
                _ => return Err(ReplyError::OutOfRange.into()),
            },
        })
    }

    /// The first look at which the log continues, or else the last.
    async fn look(&self, client: &mut Client<impl Socket>) -> Result<Look, ClientError> {
        let (next, mut looks) = (self.position.next, 0);
        loop {
            // In this order: once the position is in range, the record before it is below the watermark.
            let in_range = client.first_in_range(self.partition, next..next + 1).await?.is_some();
            let look = Look { in_range, before: client.fingerprint(self.partition, next).await? };
            looks += 1;
            if look.continues(self.position) || looks == LOOKS {
                return Ok(look);
            }
            sleep(LOOK_PAUSE).await;
        }
    }

    /// Searches twice, since one spurious answer would skip a record that is there.
    async fn end_of_hole(
        &self,
        client: &mut Client<impl Socket>,
        bounds: Bounds,
    ) -> Result<u64, ClientError> {
        let search = async {
            let mut end = bounds.end;
            for _ in 0..2 {
                end = client
                    .first_in_range(self.partition, self.position.next..end)
                    .await?
                    .unwrap_or(end);
            }
            Ok(end)
        };
        let reason = "booblik's log has a hole here; searching for its end";
        self.shared.unready_if_slow(Part::Partition(self.partition), reason, search).await
    }

    async fn lose(&mut self, end: u64, cause: Cause) -> ControlFlow<()> {
        let loss = Loss { offsets: self.position.next..end, cause };
        self.go_on(self.shared.lose(self.partition, loss).await)
    }

    fn go_on(&mut self, from: Option<Position>) -> ControlFlow<()> {
        from.map(|position| self.move_to(position)).map_or(Break(()), Continue)
    }

    fn move_to(&mut self, position: Position) {
        (self.position, self.needs_bytes, self.strikes, self.closes) = (position, 0, 0, 0);
        self.backoff.reset();
        self.shared.working(Part::Partition(self.partition));
    }
}
