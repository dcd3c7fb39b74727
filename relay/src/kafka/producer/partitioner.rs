//! Which partition of the destination gets each record.

use std::cell::Cell;
use std::rc::Rc;

use tokio::time::Instant;

use super::config::ProducerConfig;
use super::outbox::{Place, Target};
use crate::core::sticky_partitioner::StickyPartitioner;
use crate::core::window::Chunk;
use crate::kafka::topic::Topic;

pub(super) struct Partitioner {
    /// The topic's partition count when the producer was made. Mirroring by a later count would break
    /// the order of records.
    first_count: u32,
    sticky: StickyPartitioner,
    began: Instant,
    /// A transactional producer has the route's count of transactions, and its open one's turn.
    turns: Option<(Rc<Cell<u64>>, Option<u64>)>,
}

impl Partitioner {
    pub(super) fn new(topic: &Topic, seed: u64, turn: Option<Rc<Cell<u64>>>) -> Self {
        Self {
            first_count: topic.partitions,
            sticky: StickyPartitioner::new(seed),
            began: Instant::now(),
            turns: turn.map(|count| (count, None)),
        }
    }

    pub(super) fn committed(&mut self) {
        self.turns.iter_mut().for_each(|(_, own)| *own = None);
    }

    /// A transaction keeps its records without a key in one partition, and transactions that are open
    /// together take different ones. That spares Kafka markers, and spares readers the wait behind others.
    fn keyless(&mut self, topic: &Topic, bytes: usize) -> Option<u32> {
        let Some((count, own)) = &mut self.turns else {
            let with_leader: Vec<_> = topic.leaders.keys().map(|it| it.cast_signed()).collect();
            return self
                .sticky
                .pick(&with_leader, bytes, self.began.elapsed())
                .map(i32::cast_unsigned);
        };
        let turn = *own.get_or_insert_with(|| count.replace(count.get().wrapping_add(1)));
        let index = turn.checked_rem(topic.leaders.len() as u64)?;
        topic.leaders.keys().nth(index.try_into().ok()?).copied()
    }

    pub(super) fn split(
        &mut self,
        config: &ProducerConfig,
        topic: &Topic,
        chunk: Chunk,
    ) -> Vec<(Chunk, Place)> {
        let mirrored = chunk.partition % self.first_count;
        if config.mirror {
            return vec![(chunk, (Target::Destination, mirrored))];
        }

        // While no partition has a leader, one is as good as another.
        let keyless = self.keyless(topic, chunk.batch.bytes()).unwrap_or(mirrored);
        if !config.format.has_keys() {
            return vec![(chunk, (Target::Destination, keyless))];
        }
        chunk.runs(|_, record| {
            let key = config.format.key(&config.format.open(record));
            (Target::Destination, key.map_or(keyless, |key| by_key(&key, topic.partitions)))
        })
    }
}

/// The partition that Java's producer chooses for a key.
fn by_key(key: &[u8], partitions: u32) -> u32 {
    (murmur2::murmur2(key, murmur2::KAFKA_SEED) & 0x7FFF_FFFF) % partitions
}
