//! `broker` and `kafka`, as the author of a client meets them.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::Stdio;
use std::sync::mpsc::{Sender, channel};
use std::time::Duration;

use booblik_sim::real::victim::KillOnDrop;
use rdkafka::producer::{BaseProducer, BaseRecord, DeliveryResult, Producer, ProducerContext};
use rdkafka::{ClientConfig, ClientContext, Message};

use crate::{command, sim};

fn serve(arguments: &str) -> (KillOnDrop, String) {
    let mut command =
        command(Path::new("."), &format!("{arguments} --listen 127.0.0.1:0 --topics a"));
    let mut child = KillOnDrop(command.stdout(Stdio::piped()).spawn().unwrap());
    let line = BufReader::new(child.0.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    (child, line.strip_prefix("listening on ").unwrap().to_owned())
}

#[test]
fn bad_topics_and_faults_are_bad_usage() {
    for flags in [
        "a:0",
        "a:x",
        "a/b:1",
        "a:1,",
        "a --faults nothing",
        "a --every 2",
        "a --faults slow --every 0",
    ] {
        assert_eq!(sim(&format!("broker --listen 127.0.0.1:0 --topics {flags}")).0, 2, "{flags}");
    }
}

#[test]
fn boobliks_faults_take_turns() {
    let (_broker, address) =
        serve("broker --faults Unavailable,out-of-range,lost-request,cut-reply --every 2");
    // A fetch from offset 0 of the topic `a` has a reply of 22 bytes, and one of 10 if it fails.
    let fetch =
        hex::decode("0000001b000200010000000700016100000000000000000000000000000100").unwrap();
    let reply = |_| {
        let (mut stream, mut reply) = (TcpStream::connect(&address).unwrap(), Vec::new());
        stream.write_all(&fetch).and_then(|()| stream.shutdown(std::net::Shutdown::Write)).unwrap();
        stream.read_to_end(&mut reply).unwrap();
        (reply.len(), reply.get(9).copied().unwrap_or(0))
    };
    let good = (22, 0);
    assert_eq!(
        (0..10).map(reply).collect::<Vec<_>>(),
        [good, (10, 6), good, (10, 2), good, (0, 0), good, (11, 0), good, (10, 6)]
    );
}

struct Offsets(Sender<Option<i64>>);

impl ClientContext for Offsets {}

impl ProducerContext for Offsets {
    type DeliveryOpaque = ();

    fn delivery(&self, result: &DeliveryResult<'_>, (): ()) {
        self.0.send(result.as_ref().ok().map(Message::offset)).unwrap();
    }
}

#[test]
fn kafkas_faults_take_turns() {
    let (_broker, address) = serve("kafka --faults unavailable,written-and-refused --every 2");
    let (mut config, (sender, offsets)) = (ClientConfig::new(), channel());
    config.set("bootstrap.servers", address).set("retries", "0");
    let producer: BaseProducer<_> = config.create_with_context(Offsets(sender)).unwrap();
    for _ in 0..5 {
        producer.send(BaseRecord::<(), _>::to("a").payload("x")).unwrap();
        producer.flush(Duration::from_secs(60)).unwrap();
    }
    assert_eq!(offsets.try_iter().collect::<Vec<_>>(), [Some(0), None, Some(1), None, Some(3)]);
}
