//! What stops each partition at its position: the halt of a running relay, or one that is to come.

use std::collections::BTreeMap;

use serde_json::Value;
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::peers::{Broker, Peers};
use super::scan::SILENCE;
use crate::decide::audit::Logs;
use crate::decide::batch::{Batch, HEADER_BYTES, Position, Tail};
use crate::decide::checkpoint::Positions;
use crate::decide::codec::{Bounds, Fetch};
use crate::decide::continuity::{Break, Look};
use crate::decide::event::{Cause, Halt, Loss, Rewind};
use crate::decide::topic_rules::TopicRules;
use crate::edge::http;
use crate::edge::kafka::now_ms;
use crate::pipeline::client::{Client, ClientError};
use crate::pipeline::ports::{Group, Reader};
use crate::pipeline::settings::{OnBadRecord, OnGap, OnRewind};

/// How far beyond each position to look for a bad record.
const AHEAD_BYTES: usize = 64 << 10;
/// The least that a batch of one record takes beside that record's content.
const KAFKA_FRAMING_BYTES: usize = 68;

pub(super) struct Obstacle {
    pub(super) text: String,
    /// If not, a policy passes over it.
    pub(super) halts: bool,
}

impl Peers<'_> {
    /// `positions` were read before `logs`, since a running relay may be moving them.
    pub(super) async fn obstacles(
        &self,
        positions: &Positions,
        logs: &Logs,
    ) -> Result<BTreeMap<u32, Obstacle>, String> {
        let found = if self.source == Broker::Kafka {
            self.halts_in_kafka(positions, logs).await?
        } else {
            let (mut client, rules, mut found) =
                (self.booblik().await?, self.rules().await, BTreeMap::new());
            for (&at, &position) in positions {
                let Some(&log) = logs.get(&at) else { continue };
                let halt = self.halt_in_booblik(&mut client, at, position, log, rules).await;
                found.extend(halt.map_err(|error| error.to_string())?.map(|halt| (at, halt)));
            }
            found
        };
        let obstacle = |(partition, halt): (u32, Halt)| {
            let halts = self.would_halt(&halt);
            let sequel =
                if halts { halt.remedy(partition) } else { "the policy will apply".to_owned() };
            (partition, Obstacle { text: format!("{halt}; {sequel}"), halts })
        };
        Ok(found
            .into_iter()
            .map(obstacle)
            .chain(self.running_halts().await.unwrap_or_default())
            .collect())
    }

    fn would_halt(&self, halt: &Halt) -> bool {
        let Halt::Loss(Loss { cause, .. }) = halt else {
            return self.settings.on_rewind == OnRewind::Halt;
        };
        match cause {
            _ if cause.is_gap() => self.settings.on_gap == OnGap::Halt,
            Cause::BatchOverLimit { .. } | Cause::WrongSize { .. } => true,
            Cause::Unreadable => self.settings.on_bad_record != OnBadRecord::Skip,
            _ => self.settings.on_bad_record == OnBadRecord::Halt,
        }
    }

    /// Only the relay itself knows of a refusal that no setting shows.
    async fn running_halts(&self) -> Option<Vec<(u32, Obstacle)>> {
        (self.cli.http_port != 0).then_some(())?;
        let stats: Value = serde_json::from_str(&http::ask(self.cli, "/stats").await.ok()?).ok()?;
        let (route, direction) = (&self.settings.route, self.settings.direction);
        let (from, to) = direction.order(&route.booblik_topic, &route.kafka_topic);
        let name = direction.order("BOOBLIK_TO_KAFKA", "KAFKA_TO_BOOBLIK").0;
        (stats["from"] == **from && stats["to"] == **to && stats["direction"] == name)
            .then_some(())?;
        let halt = |it: &Value| {
            let text = format!("the running relay has halted: {}", it["halted"].as_str()?);
            Some((it["partition"].as_u64()?.try_into().ok()?, Obstacle { text, halts: true }))
        };
        Some(stats["partitions"].as_array()?.iter().filter_map(halt).collect())
    }

    /// The gap or the rewind at a position, if the log's ends or the record before it show one.
    fn broken(&self, position: Position, log: Bounds, look: Look) -> Option<Halt> {
        let is_kafkas = self.source == Broker::Kafka;
        match look.diagnose(position, log) {
            Break::Rewound => Some(Halt::Rewind(Rewind {
                position: position.next,
                log: log.start..log.end,
                is_kafkas,
            })),
            Break::Trimmed => {
                let cause = if is_kafkas { Cause::Expired } else { Cause::Trimmed };
                Some(Halt::Loss(Loss { offsets: position.next..log.start, cause }))
            }
            Break::Hole => None,
        }
    }

    async fn halt_in_booblik(
        &self,
        client: &mut Client<TcpStream>,
        partition: u32,
        position: Position,
        log: Bounds,
        rules: TopicRules,
    ) -> Result<Option<Halt>, ClientError> {
        let look =
            Look { in_range: true, before: client.fingerprint(partition, position.next).await? };
        if let Some(halt) = self.broken(position, log, look) {
            return Ok(Some(halt));
        }
        let (mut offset, mut max_bytes, mut seen_bytes) = (position.next, AHEAD_BYTES, 0);
        while offset < log.end && seen_bytes < AHEAD_BYTES {
            let loss = |end, cause| Some(Halt::Loss(Loss { offsets: offset..end, cause }));
            let Some(head) =
                client.fetch(Fetch { partition, offset, max_bytes, wait_millis: 0 }).await?
            else {
                let end =
                    client.first_in_range(partition, offset..log.end).await?.unwrap_or(log.end);
                return Ok(loss(end, Cause::Hole).filter(|_| end > offset));
            };
            return Ok(match Batch::parse(offset, &client.read(head.record_bytes).await?) {
                (Some(batch), _) => match self.first_bad(&batch, rules) {
                    None => {
                        (offset, seen_bytes) = (batch.end().next, seen_bytes + batch.bytes());
                        continue;
                    }
                    halt => halt,
                },
                (None, Tail::Cut { needs_bytes }) if needs_bytes > max_bytes => {
                    max_bytes = needs_bytes + HEADER_BYTES;
                    continue;
                }
                (None, Tail::BadChecksum(_)) => loss(offset + 1, Cause::Corrupt),
                (None, Tail::WrongSize { size }) => loss(offset + 1, Cause::WrongSize { size }),
                (None, _) => loss(self.end_of_damage(partition, offset).await?, Cause::Unreadable),
            });
        }
        Ok(None)
    }

    async fn halts_in_kafka(
        &self,
        positions: &Positions,
        logs: &Logs,
    ) -> Result<BTreeMap<u32, Halt>, String> {
        let (described, mut found) = (self.kafka.describe().await?, BTreeMap::new());
        for (&at, &position) in positions {
            let Some(&log) = logs.get(&at) else { continue };
            let rewind = Halt::Rewind(Rewind {
                position: position.next,
                log: log.start..log.end,
                is_kafkas: true,
            });
            let mut halt = described.stale_topic(at).filter(|_| position.next > 0).map(|_| rewind);
            halt = halt.or_else(|| {
                self.broken(position, log, Look { in_range: true, before: position.before })
            });
            if halt.is_none() && position.next < log.end {
                let polled =
                    timeout(SILENCE, self.kafka.read(&[(at, position.next)].into()).poll()).await;
                let polled = polled.ok().and_then(Result::ok).unwrap_or_default();
                halt = polled
                    .batches
                    .iter()
                    .find_map(|(_, batch)| self.first_bad(batch, TopicRules::default()));
                halt =
                    halt.or(polled.unreadable.into_iter().next().map(|(_, loss)| Halt::Loss(loss)));
            }
            found.extend(halt.map(|halt| (at, halt)));
        }
        Ok(found)
    }

    fn first_bad(&self, batch: &Batch, rules: TopicRules) -> Option<Halt> {
        let (content, client) = (self.settings.content(), self.cli.kafka().client);
        let flaw = |record: &[u8]| {
            let opened = content.open(record).filter(|_| self.destination == Broker::Kafka)?;
            let bytes = opened.content_bytes();
            if client.max_request_bytes.is_some_and(|max_bytes| bytes > max_bytes) {
                return Some(Cause::OverRequestSize { bytes });
            }
            if !client.compresses()
                && rules
                    .max_message_bytes
                    .is_some_and(|max_bytes| bytes + KAFKA_FRAMING_BYTES > max_bytes)
            {
                return Some(Cause::TooLarge { bytes });
            }
            rules.flaw(&opened, now_ms()).filter(|_| self.settings.envelope)
        };
        batch.records().find_map(|(offset, record)| {
            let cause = content.flaw(record).or_else(|| flaw(record))?;
            Some(Halt::Loss(Loss { offsets: offset..offset + 1, cause }))
        })
    }
}
