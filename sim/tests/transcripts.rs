//! The simulated broker against exchanges recorded from the real one, byte for byte.
#![allow(clippy::unwrap_used, clippy::panic)]

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use booblik_sim::brokers::booblik::{Broker, DEFAULT_SEGMENT_BYTES, Server};
use serde_json::Value;

fn play(scenario: &Value) {
    let number = |value: &Value| value.as_u64().map(|number| usize::try_from(number).unwrap());
    let segment_bytes = number(&scenario["broker"]["settings"]["BOOBLIK_SEGMENT_CAPACITY_BYTES"]);
    let broker = Broker::new(segment_bytes.unwrap_or(DEFAULT_SEGMENT_BYTES), None);
    for topic in scenario["broker"]["topics"].as_array().unwrap() {
        broker
            .set_partitions(topic["name"].as_str().unwrap(), number(&topic["partitions"]).unwrap());
    }
    let server = Server::start(broker, "127.0.0.1:0").unwrap();
    let mut stream = TcpStream::connect(server.address()).unwrap();
    stream.set_nodelay(true).unwrap();

    for (index, step) in scenario["steps"].as_array().unwrap().iter().enumerate() {
        let place = format!("{}, step {index}", scenario["name"]);
        stream.write_all(&hex::decode(step["send"].as_str().unwrap()).unwrap()).unwrap();
        let expected = step["expect"].as_str();
        stream
            .set_read_timeout(Some(Duration::from_millis(if expected.is_some() {
                10_000
            } else {
                50
            })))
            .unwrap();
        match expected {
            None => assert_eq!(
                stream.read(&mut [0]).map_err(|error| error.kind()),
                Err(ErrorKind::WouldBlock),
                "{place}"
            ),
            Some("closed") => assert_eq!(stream.read(&mut [0]).ok(), Some(0), "{place}"),
            Some(expected) => {
                let mut reply = vec![0; expected.len() / 2];
                stream.read_exact(&mut reply).unwrap_or_else(|error| panic!("{place}: {error}"));
                assert_eq!(hex::encode(reply), expected, "{place}");
            }
        }
    }
}

#[test]
fn the_simulated_broker_answers_every_recorded_exchange() {
    let scenarios: Vec<Value> =
        serde_json::from_str(include_str!("fixtures/booblik-transcripts.json")).unwrap();
    assert_eq!(scenarios.len(), 24);
    scenarios.iter().for_each(play);
}
