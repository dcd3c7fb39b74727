//! Reads stretches of either topic for `verify`, and reduces each record to what is compared.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;
use std::time::Duration;

use tokio::net::TcpStream;
use tokio::time::timeout;

use super::peers::{Broker, Peers};
use crate::decide::audit::Finding;
use crate::decide::batch::{Batch, HEADER_BYTES, Tail};
use crate::decide::codec::Fetch;
use crate::decide::envelope::{Envelope, PROVENANCE};
use crate::decide::event::Cause;
use crate::edge::log::PROGRESS;
use crate::pipeline::audit::{Ranges, Scan, Seen, Side};
use crate::pipeline::client::{Client, ClientError};
use crate::pipeline::damage::first_readable;
use crate::pipeline::ports::{Group, Polled, ReadError, Reader};

pub(super) const SILENCE: Duration = Duration::from_secs(30);
const FETCH_BYTES: usize = 1 << 20;

type Visit<'a> = &'a mut dyn FnMut(u32, u64, Seen);

impl Scan for Peers<'_> {
    async fn scan(&self, side: Side, ranges: &Ranges, visit: Visit<'_>) -> Result<(), String> {
        let mut ranges: Ranges =
            ranges.clone().into_iter().filter(|(_, it)| !it.is_empty()).collect();
        let broker = if side == Side::Source { self.source } else { self.destination };
        if broker == Broker::Kafka {
            return self.scan_kafka(&mut ranges, visit).await;
        }
        let mut client = self.booblik().await?;
        for (partition, offsets) in ranges {
            self.scan_booblik(&mut client, partition, offsets, visit)
                .await
                .map_err(|it| it.to_string())?;
        }
        Ok(())
    }
}

fn held_up(unread: &Ranges) -> String {
    let places = unread.iter().take(10).map(|(at, range)| format!("{at}:{}", range.start));
    format!(
        "Kafka sent nothing for 30 s at partition:offset {}; a killed replica's transaction holds readers up until a replica takes over, or for a minute. If it lasts, Kafka has failed to end it; start a replica, whose /ready gives the remedy",
        places.collect::<Vec<_>>().join(" ")
    )
}

impl Peers<'_> {
    async fn scan_kafka(&self, ranges: &mut Ranges, visit: Visit<'_>) -> Result<(), String> {
        while !ranges.is_empty() {
            let mut reader =
                self.kafka.read(&ranges.iter().map(|(&at, it)| (at, it.start)).collect());
            // A reader would go on through the partitions that are done, so it is replaced once it does.
            let mut in_vain = 0;
            while !ranges.is_empty() && in_vain < 8 * FETCH_BYTES {
                let Polled { batches, ends, failures, unreadable, .. } = match timeout(
                    SILENCE,
                    reader.poll(),
                )
                .await
                {
                    Ok(Ok(polled)) => polled,
                    Ok(Err(ReadError::Failed(reason))) => return Err(reason),
                    Ok(Err(ReadError::OutOfRange | ReadError::Diverged(_))) => {
                        return Err(
                                "Kafka's retention or a new leader changed the log during the reading; run it again".to_owned()
                            );
                    }
                    Err(_) if self.settings.exactly_once => return Err(held_up(ranges)),
                    Err(_) => {
                        return Err("Kafka sent nothing for 30 s; check its brokers".to_owned());
                    }
                };
                for (partition, batch) in batches {
                    let Some(range) = ranges.get_mut(&partition) else {
                        in_vain += batch.bytes();
                        continue;
                    };
                    self.show(Broker::Kafka, partition, &batch, range.end, visit);
                    range.start = batch.end().next;
                }
                // An open transaction ends the reading early, and may hide records that a position covers.
                let may_hide = self.settings.exactly_once;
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
                        return Err(format!(
                            "partition {partition}, {loss}; run it with a larger one"
                        ));
                    }
                    range.start = loss.offsets.end.min(range.end);
                    (loss.offsets.start..range.start)
                        .for_each(|at| visit(partition, at, Seen::Flawed(Finding::Unreadable)));
                    // The reader has left that partition.
                    in_vain = usize::MAX;
                }
                if let Some((partition, reason)) = failures.first() {
                    return Err(format!("partition {partition}: {reason}"));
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
        let (mut offset, mut max_bytes, mut strikes) = (offsets.start, FETCH_BYTES, 0);
        while offset < offsets.end {
            let parsed = match client
                .fetch(Fetch { partition, offset, max_bytes, wait_millis: 0 })
                .await?
            {
                Some(head) => Some(Batch::parse(offset, &client.read(head.record_bytes).await?)),
                None => None,
            };
            let next = match parsed {
                Some((Some(batch), _)) => {
                    self.show(Broker::Booblik, partition, &batch, offsets.end, visit);
                    (offset, max_bytes, strikes) = (batch.end().next, FETCH_BYTES, 0);
                    continue;
                }
                Some((None, Tail::Cut { needs_bytes })) if needs_bytes > max_bytes => {
                    max_bytes = needs_bytes + HEADER_BYTES;
                    continue;
                }
                // One bad answer can be spurious.
                _ if strikes < 2 => {
                    strikes += 1;
                    continue;
                }
                Some((None, Tail::BadChecksum(_))) => offset + 1,
                Some(_) => self.end_of_damage(partition, offset).await?.min(offsets.end),
                None => client
                    .first_in_range(partition, offset + 1..offsets.end)
                    .await?
                    .unwrap_or(offsets.end),
            };
            (offset..next)
                .for_each(|offset| visit(partition, offset, Seen::Flawed(Finding::Unreadable)));
            (offset, strikes) = (next, 0);
        }
        Ok(())
    }

    pub(super) async fn end_of_damage(
        &self,
        partition: u32,
        offset: u64,
    ) -> Result<u64, ClientError> {
        first_readable(&self.cli.dial(), &self.settings.route.booblik_topic, partition, offset + 1)
            .await
    }

    fn show(&self, broker: Broker, partition: u32, batch: &Batch, end: u64, visit: Visit<'_>) {
        let content = self.settings.content();
        for (offset, record) in batch.records().take_while(|&(offset, _)| offset < end) {
            let opened = match broker {
                _ if broker == self.source && content.flaw(record).is_some() => None,
                Broker::Booblik if !self.settings.envelope => Some(Envelope::plain(record)),
                _ => Envelope::read(record),
            };
            visit(
                partition,
                offset,
                opened.map_or(Seen::Flawed(Finding::Bad), |record| self.reduce(&record)),
            );
        }
        PROGRESS.inc(batch.end().next.min(end).saturating_sub(batch.first()));
    }

    /// Timestamps are left out, since a topic may set its own.
    fn reduce(&self, record: &Envelope) -> Seen {
        let mut hasher = DefaultHasher::new();
        record.value.hash(&mut hasher);
        if self.settings.envelope {
            record.key.hash(&mut hasher);
            let own = record.headers.iter().filter(|(name, _)| !PROVENANCE.contains(name));
            own.for_each(|header| header.hash(&mut hasher));
        }
        let [topic, partition, offset] = PROVENANCE.map(|name| {
            str::from_utf8(record.headers.iter().rfind(|header| header.0 == name)?.1?).ok()
        });
        let origin = || Some((partition?.parse().ok()?, offset?.parse().ok()?));
        let origin = origin().filter(|_| topic == Some(&self.settings.route.booblik_topic));
        Seen::Record { hash: hasher.finish(), origin }
    }
}
