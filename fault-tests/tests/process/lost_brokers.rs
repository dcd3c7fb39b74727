//! When Kafka's metadata lists no broker, librdkafka forgets all of them. It then mostly starts again from
//! `KAFKA_BOOTSTRAP`, but a race between its threads can make it miss that for good.

use std::thread::sleep;
use std::time::Duration;

use booblik_sim::brokers::booblik::Log;
use booblik_sim::brokers::kafka::{Server, Topic};
use fault_tests::{Relay, until};

use crate::rig::Rig;

/// With these, librdkafka always loses the race, and soon.
const SETTINGS: &str =
    "-X metadata.recovery.strategy=none -X topic.metadata.refresh.interval.ms=200";

#[test]
fn every_client_of_a_group_finds_kafka_again_after_it_has_listed_no_broker() {
    let kafka = Server::start(vec![Topic::new("out", 3)], 1, "127.0.0.1:0").unwrap();
    let (rig, bootstrap) = (Rig::new(), kafka.bootstrap());
    let copies = ["eager", "cooperative"];
    for topic in copies {
        rig.broker.set_partitions(topic, 1);
    }
    // A cooperative member is the relay's own code, but librdkafka reads its offsets.
    rig.write_routes(&format!(
        "[routes.back]\ndirection = 'kafka-to-booblik'\nkafka-bootstrap = '{bootstrap}'
         kafka-topic = 'out'\nbooblik-topic = 'cooperative'\nkafka-group = 'cooperative'"
    ));
    let start = |flags| {
        Relay::spawn(rig.command(&format!("{flags} {SETTINGS}")).env("KAFKA_BOOTSTRAP", &bootstrap))
    };
    let relays = [
        start("--state kafka"),
        start("--direction kafka-to-booblik --booblik-topic eager"),
        Relay::spawn(&mut rig.with_routes(SETTINGS)),
    ];
    let copy = |record: &str| {
        rig.log(0, |log| log.append(&[record]).unwrap());
        let has_it = |log: &mut Log| log.payloads(0).any(|it| it == record.as_bytes());
        let arrived = || copies.map(|topic| rig.broker.with_log(topic, 0, has_it).unwrap());
        let logs = || relays.each_ref().map(Relay::log).join("\n");
        until(
            || format!("{:?}:\n{}", arrived(), logs()),
            || (arrived() == [true; 2]).then_some(()),
        );
    };
    copy("before");

    kafka.change(|it| it.faults.lists_no_broker = true);
    sleep(Duration::from_secs(2));
    kafka.change(|it| {
        it.faults.lists_no_broker = false;
        it.expire_members();
    });
    for relay in &relays {
        relay.logs("partitions released");
    }
    copy("after");
}
