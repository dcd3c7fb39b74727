//! Which booblik partition gets a record. A key decides as it does in booblik's own clients.

use clap::ValueEnum;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum KeyHash {
    #[default]
    #[value(alias = "fnv-1a")]
    Fnv1a,
    /// `Arrays.hashCode`, which booblik's clients used before 0.3.0.
    Java,
}

impl KeyHash {
    pub fn of(self, key: &[u8]) -> i64 {
        let fnv = |hash: u32, &byte: &u8| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193);
        let java =
            |hash: i32, byte: &u8| hash.wrapping_mul(31).wrapping_add(byte.cast_signed().into());
        match self {
            Self::Fnv1a => key.iter().fold(0x811C_9DC5, fnv).into(),
            Self::Java => key.iter().fold(1, java).into(),
        }
    }
}

#[derive(Debug, Default)]
pub struct KeyPartitioner {
    partitions: Vec<u32>,
    turn: Option<i64>,
}

impl KeyPartitioner {
    pub fn new(partitions: Vec<u32>) -> Self {
        Self { partitions, turn: None }
    }

    /// Records without a key take turns. The first record's offset picks the first partition, so that
    /// many short runs do not all begin at partition 0.
    pub fn pick(&mut self, key_hash: Option<i64>, offset: u64) -> u32 {
        let number = key_hash.unwrap_or_else(|| {
            *self.turn.insert(self.turn.map_or(offset.cast_signed(), |turn| turn.wrapping_add(1)))
        });
        let index = || {
            let count = self.partitions.len().try_into().ok()?;
            usize::try_from(number.checked_rem_euclid(count)?).ok()
        };
        index().map_or(0, |index| self.partitions[index])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hashes_are_those_of_boobliks_clients() {
        for (key, fnv, java) in [
            (&b"user-1"[..], 4_115_888_500, 51_471_856),
            (&[0x80], 2_232_128_415, -97),
            (b"", 2_166_136_261, 1),
        ] {
            assert_eq!((KeyHash::Fnv1a.of(key), KeyHash::Java.of(key)), (fnv, java), "{key:?}");
        }
    }

    #[test]
    fn a_remainder_is_never_negative_and_keyless_records_take_turns() {
        let mut partitioner = KeyPartitioner::new(vec![0, 1, 2]);
        let hashes = [Some(-97), None, Some(4_115_888_500), None, None, None];
        assert_eq!(hashes.map(|hash| partitioner.pick(hash, 8)), [2, 2, 1, 0, 1, 2]);
    }
}
