//! Reads stretches of either topic for `verify`, and reduces each record to what is compared.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;
use std::time::Duration;

use indicatif::ProgressBar;
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::inspector::Inspector;
use crate::booblik::client::{Client, ClientError, Lookup};
use crate::booblik::frames::Tail;
use crate::core::{Batch, Cause, Error, Mode, Peer, Result};
use crate::format::envelope::{Envelope, KAFKA_PROVENANCE, PROVENANCE};
use crate::pipeline::Content;
use crate::ports::{Group, Polled, ReadError, Reader};
use crate::verify::findings::Finding;
use crate::verify::scan::{Ranges, Scan, Scanned, Side};

pub(super) const SILENCE: Duration = Duration::from_secs(30);
const SILENT: &str = "Kafka sent nothing for 30 s";
const LOG_CHANGED: &str = "Kafka's retention or a new leader changed the log during the reading";
const FETCH_BYTES: usize = 1 << 20;

type Visit<'a> = &'a mut dyn FnMut(u32, u64, Scanned);

pub(super) struct Scanner<'a> {
    pub(super) inspector: &'a Inspector<'a>,
    pub(super) progress: &'a ProgressBar,
}

impl Scan for Scanner<'_> {
    async fn scan(&self, side: Side, ranges: &Ranges, visit: Visit<'_>) -> Result<()> {
        let mut ranges: Ranges =
            ranges.clone().into_iter().filter(|(_, it)| !it.is_empty()).collect();
        let broker =
            if side == Side::Source { self.inspector.source } else { self.inspector.destination };
        if broker == Peer::Kafka {
            return self.scan_kafka(&mut ranges, visit).await;
        }
        let mut client = self.inspector.booblik().await?;
        for (partition, offsets) in ranges {
            self.scan_booblik(&mut client, partition, offsets, visit).await?;
        }
        Ok(())
    }
}

fn held_up(unread: &Ranges) -> Error {
    let places = unread.iter().take(10).map(|(at, range)| format!("{at}:{}", range.start));
    Error::retry(format!("{SILENT} at partition:offset {}", places.collect::<Vec<_>>().join(" "))).remedy(
        "a killed replica's transaction holds readers up until a replica takes over, or for a minute. If it lasts, Kafka has failed to end it; start a replica, whose /ready gives the remedy",
    )
}

impl Scanner<'_> {
    async fn scan_kafka(&self, ranges: &mut Ranges, visit: Visit<'_>) -> Result<()> {
        // An open transaction ends the reading early, and may hide records that a position covers.
        let may_hide = self.inspector.settings.mode == Mode::ExactlyOnce;
        while !ranges.is_empty() {
            let mut reader =
                self.inspector.kafka.read(&ranges.iter().map(|(&at, it)| (at, it.start)).collect());
            // A reader would go on through the partitions that are done, so it is replaced once it does.
            let mut in_vain = 0;
            while !ranges.is_empty() && in_vain < 8 * FETCH_BYTES {
                let Polled { batches, ends, failures, unreadable, .. } =
                    match timeout(SILENCE, reader.poll()).await {
                        Ok(Ok(polled)) => polled,
                        Ok(Err(ReadError::Failed(error))) => return Err(error),
                        Ok(Err(_)) => return Err(Error::retry(LOG_CHANGED).remedy("run it again")),
                        Err(_) if may_hide => return Err(held_up(ranges)),
                        Err(_) => return Err(Error::retry(SILENT).remedy("check its brokers")),
                    };
                for (partition, batch) in batches {
                    let Some(range) = ranges.get_mut(&partition) else {
                        in_vain += batch.bytes();
                        continue;
                    };
                    self.show(Peer::Kafka, partition, &batch, range.end, visit);
                    range.start = batch.end().next;
                }

                for (partition, end) in ends {
                    if let Some(range) = ranges.get_mut(&partition) {
                        range.start = if may_hide { range.start.max(end) } else { range.end };
                    }
                }
                for (partition, loss) in unreadable {
                    let Some(range) =
                        ranges.get_mut(&partition).filter(|it| loss.offsets.start < it.end)
                    else {
                        continue;
                    };
                    if loss.cause != Cause::Unreadable {
                        return Err(Error::halt(format!("partition {partition}, {loss}"))
                            .remedy("run it with a larger one"));
                    }
                    range.start = loss.offsets.end.min(range.end);
                    (loss.offsets.start..range.start)
                        .for_each(|at| visit(partition, at, Scanned::Flawed(Finding::Unreadable)));
                    // The reader has left that partition.
                    in_vain = usize::MAX;
                }
                if let Some((partition, reason)) = failures.first() {
                    return Err(Error::retry(format!("partition {partition}: {reason}")));
                }
                ranges.retain(|_, range| !range.is_empty());
            }
        }
        Ok(())
    }

    async fn scan_booblik(
        &self,
        client: &mut Client<TcpStream>,
        partition: u32,
        offsets: Range<u64>,
        visit: Visit<'_>,
    ) -> Result<(), ClientError> {
        let (mut offset, mut bad_reads) = (offsets.start, 0);
        while offset < offsets.end {
            let next = match client.look_up(partition, offset, FETCH_BYTES).await? {
                Lookup::Batch(batch) => {
                    self.show(Peer::Booblik, partition, &batch, offsets.end, visit);
                    (offset, bad_reads) = (batch.end().next, 0);
                    continue;
                }
                // One bad answer can be spurious.
                _ if bad_reads < 2 => {
                    bad_reads += 1;
                    continue;
                }
                Lookup::Damaged(Tail::BadChecksum(_)) => offset + 1,
                Lookup::Damaged(_) => {
                    self.inspector.end_of_damage(partition, offset).await?.min(offsets.end)
                }
                Lookup::OutOfRange => client
                    .first_in_range(partition, offset + 1..offsets.end)
                    .await?
                    .unwrap_or(offsets.end),
            };
            (offset..next)
                .for_each(|offset| visit(partition, offset, Scanned::Flawed(Finding::Unreadable)));
            (offset, bad_reads) = (next, 0);
        }
        Ok(())
    }

    fn show(&self, broker: Peer, partition: u32, batch: &Batch, end: u64, visit: Visit<'_>) {
        let content = Content::of(&self.inspector.settings);
        for (offset, record) in batch.records().take_while(|&(offset, _)| offset < end) {
            let opened = match broker {
                _ if broker == self.inspector.source && content.flaw(record).is_some() => None,
                Peer::Booblik if !self.inspector.settings.envelope => Some(Envelope::plain(record)),
                _ => Envelope::read(record),
            };
            visit(
                partition,
                offset,
                opened.map_or(Scanned::Flawed(Finding::Bad), |record| self.reduce(&record)),
            );
        }
        self.progress.inc(batch.end().next.min(end).saturating_sub(batch.first()));
    }

    /// Timestamps are left out, since a topic may set its own.
    fn reduce(&self, record: &Envelope) -> Scanned {
        let settings = &self.inspector.settings;
        let added = settings.mode.order(PROVENANCE, KAFKA_PROVENANCE).0;
        let mut hasher = DefaultHasher::new();
        record.value.hash(&mut hasher);
        if settings.envelope {
            record.key.hash(&mut hasher);
            let own = record
                .headers
                .iter()
                .filter(|(name, _)| !PROVENANCE.contains(name) && !added.contains(name));
            own.for_each(|header| header.hash(&mut hasher));
        }
        let [topic, partition, offset] = added.map(|name| {
            str::from_utf8(record.headers.iter().rfind(|header| header.0 == name)?.1?).ok()
        });
        let origin = || Some((partition?.parse().ok()?, offset?.parse().ok()?));
        let origin = origin().filter(|_| topic == Some(settings.topic_names().0));
        Scanned::Record { hash: hasher.finish(), origin }
    }
}
