//! The `demo` command. It kills the real relay between flush and checkpoint, restarts it, and
//! counts what arrived.

use std::collections::BTreeSet;
use std::ffi::OsString;

use anyhow::Context;
use rdkafka::mocking::MockCluster;

use super::read_back::read_topic;
use super::victim::Victim;
use crate::brokers::booblik::{Broker, DEFAULT_SEGMENT_BYTES, Server};
use crate::plan::bug::Bug;
use crate::plan::crash_point::CrashPoint;

const TOPIC: &str = "orders";
const PARTITIONS: u8 = 3;
const RECORDS_EACH: u32 = 10_000;
/// The window is small, so that the relay saves several times before it is killed.
const WINDOW_RECORDS: u32 = 2_000;
const FLUSHES_BEFORE_KILL: u32 = 24;

/// Runs the demo and prints each step. Returns whether Kafka got every record that was written, and
/// nothing else.
pub fn run(bug: Option<Bug>, print: fn(String) -> std::io::Result<()>) -> anyhow::Result<bool> {
    let broker = Broker::new(DEFAULT_SEGMENT_BYTES, None);
    broker.set_partitions(TOPIC, PARTITIONS.into());
    let mut written = BTreeSet::new();
    for partition in 0..PARTITIONS {
        let payloads: Vec<_> = (0..RECORDS_EACH)
            .map(|number| format!("order {partition}-{number}").into_bytes())
            .collect();
        broker.with_log(TOPIC, partition.into(), |log| log.append(&payloads));
        written.extend(payloads);
    }
    let booblik = Server::start(broker, "127.0.0.1:0").context("cannot listen on loopback")?;
    let kafka = MockCluster::new(1)?;
    kafka.create_topic(TOPIC, PARTITIONS.into(), 1)?;
    let (bootstrap, state) = (
        kafka.bootstrap_servers(),
        tempfile::tempdir().context("cannot make a temporary directory")?,
    );
    print(format!(
        "1. Wrote {} records to {PARTITIONS} partitions of a simulated booblik broker.",
        written.len()
    ))?;

    let flags = format!(
        "--direction booblik-to-kafka --booblik-port {} --booblik-topic {TOPIC} --kafka-bootstrap {bootstrap} --kafka-topic {TOPIC} \
         --window-records {WINDOW_RECORDS} --until-caught-up --http-port 0 --log-level warn --state-dir",
        booblik.address().port()
    );
    let relay: Vec<_> = flags.split(' ').map(OsString::from).chain([state.path().into()]).collect();
    let (program, victim) = (
        std::env::current_exe()?,
        Victim { park_at: None, skip: FLUSHES_BEFORE_KILL, bug, journal: false, relay },
    );
    print(
        "2. Started the real relay as a child process, into librdkafka's mock Kafka cluster."
            .to_owned(),
    )?;
    Victim { park_at: Some(CrashPoint::AfterFlush), ..victim.clone() }.run(&program)?;

    let checkpoint = std::fs::read_to_string(state.path().join(format!("{TOPIC}.checkpoint")))
        .unwrap_or_default();
    let covered: u64 = checkpoint
        .lines()
        .filter_map(|line| line.split(" next ").nth(1)?.split(' ').next()?.parse::<u64>().ok())
        .sum();
    let held = read_topic(&bootstrap, TOPIC)?.len();
    print("3. Killed it with SIGKILL between flush and checkpoint.".to_owned())?;
    print(format!("   Kafka held {held} records, and the checkpoint covered {covered}."))?;

    victim.run(&program)?;
    print("4. Started it again, let it catch up, and read Kafka back.\n".to_owned())?;
    let arrivals = read_topic(&bootstrap, TOPIC)?;
    let total = arrivals.len();
    let distinct: BTreeSet<_> = arrivals.into_iter().map(|arrival| arrival.payload).collect();
    let (lost, invented) =
        (written.difference(&distinct).count(), distinct.difference(&written).count());
    print(format!("   written  {:>6}", written.len()))?;
    print(format!("   arrived  {:>6}", written.intersection(&distinct).count()))?;
    print(format!(
        "   repeated {:>6}   (a crash may repeat the window, here {WINDOW_RECORDS})",
        total - distinct.len()
    ))?;
    print(format!("   lost     {lost:>6}"))?;
    if invented > 0 {
        print(format!("   invented {invented:>6}"))?;
    }
    Ok(lost == 0 && invented == 0)
}
