//! What the members tell each other through the coordinator. The outer form is that of every Kafka consumer, so
//! that brokers and their tools understand it. The claims travel in its user data, as JSON.

use bytes::{BufMut, Bytes};
use kafka_protocol::messages::consumer_protocol_assignment::TopicPartition;
use kafka_protocol::messages::{
    ConsumerProtocolAssignment, ConsumerProtocolSubscription, TopicName,
};
use kafka_protocol::protocol::{Decodable, Encodable};

use crate::core::MAX_PARTITIONS;
use crate::core::assignor::{Claim, Claims, Partitions};
use crate::kafka::decode::decode;

/// The assignor's name. Relays of different releases meet in one group, so another form needs another name.
pub(super) const ASSIGNOR: &str = "booblik-relay-sticky-1";

/// `request` differs each time, since Kafka rebalances only for a member that has something new to say.
pub(super) fn subscription(claims: &Claims, request: u64) -> Bytes {
    let each: Vec<_> =
        claims.values().map(|it| (it.partitions, &it.owned, &it.releasing)).collect();
    let user_data = serde_json::json!([request, each]).to_string();
    let topics = claims.keys().map(|topic| topic.clone().into()).collect();
    write(
        &ConsumerProtocolSubscription::default()
            .with_topics(topics)
            .with_user_data(Some(user_data.into())),
    )
}

pub(super) fn claims(subscription: &Bytes) -> Option<Claims> {
    let ConsumerProtocolSubscription { topics, user_data, .. } = read(subscription)?;
    let (_, each): (u64, Vec<(u32, _, _)>) = serde_json::from_slice(&user_data?).ok()?;
    let claim = |(partitions, owned, releasing): (u32, _, _)| Claim {
        partitions: partitions.min(MAX_PARTITIONS),
        owned,
        releasing,
    };
    Some(topics.iter().map(ToString::to_string).zip(each.into_iter().map(claim)).collect())
}

/// The user data keeps Kafka 4 from converting the group to its newer protocol, which would ignore the claims.
pub(super) fn assignment(partitions: Partitions) -> Bytes {
    let topics =
        partitions.into_iter().filter(|(_, given)| !given.is_empty()).map(|(topic, given)| {
            TopicPartition::default()
                .with_topic(TopicName(topic.into()))
                .with_partitions(given.into_iter().map(u32::cast_signed).collect())
        });
    write(
        &ConsumerProtocolAssignment::default()
            .with_assigned_partitions(topics.collect())
            .with_user_data(Some(ASSIGNOR.into())),
    )
}

pub(super) fn partitions(assignment: &Bytes) -> Option<Partitions> {
    let topics = read::<ConsumerProtocolAssignment>(assignment)?.assigned_partitions.into_iter();
    let valid = |all: Vec<i32>| {
        all.into_iter().map(i32::cast_unsigned).filter(|&at| at < MAX_PARTITIONS).collect()
    };
    Some(topics.map(|it| (it.topic.to_string(), valid(it.partitions))).collect())
}

fn write(message: &impl Encodable) -> Bytes {
    let mut bytes = Vec::new();
    bytes.put_i16(0);
    // Only a name that is longer than any topic's could fail.
    message.encode(&mut bytes, 0).ok();
    bytes.into()
}

/// Every later version begins as version 0 does.
fn read<T: Decodable>(bytes: &Bytes) -> Option<T> {
    decode(bytes.slice_ref(bytes.get(2..)?), 0).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_subscription_keeps_its_form_and_no_damage_to_it_panics() {
        let own = Claims::from([(
            "t".to_owned(),
            Claim { partitions: 3, owned: [0].into(), releasing: [2].into() },
        )]);
        let bytes = subscription(&own, 7);
        assert_eq!(bytes, b"\0\0\0\0\0\x01\0\x01t\0\0\0\x11[7,[[3,[0],[2]]]]"[..]);
        assert_eq!(claims(&bytes), Some(own));
        for at in 0..bytes.len() {
            assert_eq!(claims(&bytes.slice(..at)), None);
            for byte in [0x7F, 0xFF, b'9'] {
                let damaged = Bytes::from([&bytes[..at], &[byte], &bytes[at + 1..]].concat());
                assert!(claims(&damaged).into_iter().flatten().all(|(_, it)| it.partitions <= 9));
                partitions(&damaged);
            }
        }
    }
}
