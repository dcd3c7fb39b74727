//! The two topics a relay joins, and the rules for their names.
//!
//! A valid name has no space, slash or control character, so it is safe in a file name, in the
//! checkpoint's text and in a log line.

use serde::{Deserialize, Serialize};

use super::{Error, Result};

/// How the default name of every state topic begins.
pub const STATE_TOPIC_PREFIX: &str = "booblik-relay.";
const MAX_NAME_CHARS: usize = 249;
/// File systems allow 255 bytes, and the longest suffix is `.checkpoint.damaged`.
const MAX_STEM_BYTES: usize = 230;

/// The two systems that a route joins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, Serialize, Deserialize)]
pub enum Peer {
    #[strum(to_string = "booblik")]
    Booblik,
    Kafka,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Topics {
    pub booblik_topic: String,
    pub kafka_topic: String,
}

impl Topics {
    /// The name of a state file. A topic name can outgrow a file name; it is then cut and
    /// marked with its checksum after a `~`, which no topic name contains.
    pub fn file_name(&self, extension: &str) -> String {
        let topic = &self.booblik_topic;
        if topic.len() <= MAX_STEM_BYTES {
            return format!("{topic}.{extension}");
        }
        let head: String = topic.chars().take(64).collect();
        format!("{head}~{:08x}.{extension}", crc32c::crc32c(topic.as_bytes()))
    }

    /// The default name of the route's state topic. Users have stored positions under it, so it must
    /// never change. The checksum tells apart routes whose names read alike once they are joined, cut
    /// or made fit for Kafka.
    pub fn state_topic(&self) -> String {
        let fit = |name: &str| -> String {
            name.chars().take(100).map(|c| if c.is_ascii() { c } else { '-' }).collect()
        };
        let Self { booblik_topic: from, kafka_topic: to } = self;
        let checksum = crc32c::crc32c(format!("{from} {to}").as_bytes());
        format!("{STATE_TOPIC_PREFIX}{}.{}.{checksum:08x}", fit(from), fit(to))
    }
}

pub fn check_booblik_topic(name: &str) -> Result<()> {
    // The broker judges UTF-16 units one by one, so it refuses letters that take two.
    let valid = is_name(name, |c| c.is_alphanumeric() && c.len_utf16() == 1);
    valid
        .then_some(())
        .ok_or(Error::usage("a booblik topic is 1 to 249 letters, digits, '.', '_' or '-'"))
}

pub fn check_kafka_topic(name: &str) -> Result<()> {
    let valid = is_name(name, |c| c.is_ascii_alphanumeric()) && name != "." && name != "..";
    valid.then_some(()).ok_or(Error::usage(
        "a Kafka topic is 1 to 249 ASCII letters, digits, '.', '_' or '-', and not '.' or '..'",
    ))
}

fn is_name(name: &str, is_letter: fn(char) -> bool) -> bool {
    (1..=MAX_NAME_CHARS).contains(&name.chars().count())
        && name.chars().all(|c| is_letter(c) || "._-".contains(c))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn file(topic: &str) -> String {
        Topics { booblik_topic: topic.into(), kafka_topic: "k".into() }.file_name("checkpoint")
    }

    #[test]
    fn each_broker_has_its_own_rule_for_names() {
        let (longest, too_long) = ("a".repeat(249), "a".repeat(250));
        for (name, booblik, kafka) in [
            ("orders.v1_a-b", true, true),
            (&longest, true, true),
            ("заказы", true, false),
            (".", true, false),
            ("..", true, false),
            ("", false, false),
            ("a/b", false, false),
            ("a b", false, false),
            ("𝒳", false, false),
            (&too_long, false, false),
        ] {
            assert_eq!(check_booblik_topic(name).is_ok(), booblik, "{name}");
            assert_eq!(check_kafka_topic(name).is_ok(), kafka, "{name}");
        }
    }

    #[test]
    fn the_state_topics_name_is_fixed_valid_and_distinct() {
        let name = |from: &str, to: &str| {
            Topics { booblik_topic: from.into(), kafka_topic: to.into() }.state_topic()
        };
        assert_eq!(name("orders", "orders-copy"), "booblik-relay.orders.orders-copy.620f167f");
        assert_eq!(check_kafka_topic(&name(&"語".repeat(249), &"a".repeat(249))), Ok(()));
        assert_ne!(name("a.b", "c"), name("a", "b.c"));
        assert_ne!(name("заказы", "c"), name("товары", "c"));
    }

    #[test]
    fn file_names_are_fixed_short_enough_and_distinct() {
        assert_eq!(file(".."), "...checkpoint");
        assert_eq!(file(&"a".repeat(230)), "a".repeat(230) + ".checkpoint");
        assert_eq!(file(&"a".repeat(231)), "a".repeat(64) + "~94fedd23.checkpoint");
        assert!(file(&"語".repeat(249)).len() + ".damaged".len() <= 255);
        assert_ne!(file(&"語".repeat(249)), file(&"語".repeat(248)));
    }
}
