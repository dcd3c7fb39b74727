//! Which partition of the destination gets each record.

use tokio::time::Instant;

use super::config::ProducerConfig;
use super::outbox::{Place, Target};
use crate::core::sticky_partitioner::StickyPartitioner;
use crate::core::window::Chunk;
use crate::kafka::topic::Topic;

pub(super) struct Partitioner {
    /// The topic's partition count when the producer was made. Mirroring by a later count would break
    /// the order of records.
    pub(super) first_count: u32,
    sticky: StickyPartitioner,
    began: Instant,
}

impl Partitioner {
    pub(super) fn new(topic: &Topic, seed: u64) -> Self {
        Self {
            first_count: topic.partitions,
            sticky: StickyPartitioner::new(seed),
            began: Instant::now(),
        }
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
        let with_leader: Vec<_> = topic.leaders.keys().map(|it| it.cast_signed()).collect();
        let picked = self.sticky.pick(&with_leader, chunk.batch.bytes(), self.began.elapsed());
        // While no partition has a leader, one is as good as another.
        let keyless = picked.map_or(mirrored, i32::cast_unsigned);
        if !config.format.is_envelope {
            return vec![(chunk, (Target::Destination, keyless))];
        }
        chunk.runs(|_, record| {
            let key = config.format.open(record).key;
            (Target::Destination, key.map_or(keyless, |key| by_key(key, topic.partitions)))
        })
    }
}

/// The partition that Java's producer chooses for a key.
fn by_key(key: &[u8], partitions: u32) -> u32 {
    (murmur2::murmur2(key, murmur2::KAFKA_SEED) & 0x7FFF_FFFF) % partitions
}
