//! Runs one subject through one workload. A run has no figures if a record is seen to be missing,
//! repeated or changed. Every record is counted, and every record that Kafka still holds is read.

use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use anyhow::ensure;
use booblik_sim::brokers::booblik::{Broker, DEFAULT_SEGMENT_BYTES, Server};
use booblik_sim::history::message::Message;

use crate::kafka::{Committed, Kafka, PATIENCE};
use crate::payload::{self, STEADY_RATE};
use crate::subject::{Running, Subject};
use crate::workload::{Destination, Kind, STALLED_TOPIC, Workload};

const LOOK_INTERVAL: Duration = Duration::from_millis(5);
const STALL: Duration = Duration::from_secs(2);
/// How long a subject gets to start, or to make its last save.
const SETTLE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Default)]
pub(crate) struct Figures {
    pub(crate) records_per_second: Option<f64>,
    pub(crate) cpu_seconds_per_million: Option<f64>,
    pub(crate) peak_mib: Option<f64>,
    pub(crate) p50_ms: Option<f64>,
    pub(crate) p99_ms: Option<f64>,
    pub(crate) waiting_cpu_percent: Option<f64>,
    pub(crate) waiting_disk_bytes: Option<f64>,
    pub(crate) threads: Option<f64>,
    /// From the process's start until the last record has arrived.
    pub(crate) seconds: Option<f64>,
}

/// The records of a workload, made once for all its runs.
pub(crate) struct Backlog(Broker, Vec<String>);

impl Backlog {
    fn empty(workload: &Workload) -> Self {
        let broker = Broker::new(DEFAULT_SEGMENT_BYTES, None);
        let topics = workload.topic_names();
        for topic in &topics {
            broker.set_partitions(topic, workload.partitions.into());
        }
        if workload.has_stalled_route {
            broker.set_partitions(STALLED_TOPIC, 1);
            broker.with_log(STALLED_TOPIC, 0, |log| log.append(&vec![[0; 1000]; 50_000]));
        }
        Self(broker, topics)
    }

    pub(crate) fn new(workload: &Workload) -> Self {
        let (backlog, mut payload) = (Self::empty(workload), vec![b'.'; workload.bytes]);
        for number in (0..workload.records)
            .filter(|_| workload.kind != Kind::Steady && !workload.is_to_booblik)
        {
            payload::stamp(&mut payload, number, 0);
            let wrap = || {
                Message {
                    key: Some(payload::key(number)),
                    value: Some(payload.clone()),
                    timestamp_ms: 1,
                    ..Message::default()
                }
                .envelope()
            };
            backlog.append(
                workload,
                number,
                workload.is_wrapped().then(wrap).as_ref().unwrap_or(&payload),
            );
        }
        backlog
    }

    fn append(&self, workload: &Workload, number: u64, payload: &[u8]) {
        let partition = u32::try_from(number % u64::from(workload.partitions)).unwrap_or(0);
        let topic =
            usize::try_from(number / u64::from(workload.partitions)).unwrap_or(0) % self.1.len();
        self.0.with_log(&self.1[topic], partition, |log| log.append(&[payload]));
    }
}

pub(crate) fn run(
    workload: &Workload,
    backlog: &Backlog,
    subject: &Subject,
    kafka: &Kafka,
) -> anyhow::Result<Figures> {
    let fresh = Backlog::empty(workload);
    let source = if workload.kind == Kind::Steady { &fresh } else { backlog };
    let server = Server::start(source.0.clone(), "127.0.0.1:0")?;
    subject.start(workload, &server, kafka)?.explain(|running| {
        let committed = Committed(running.http_port, kafka);
        let counter: &dyn Destination =
            if matches!(subject, Subject::ExactlyOnce(_)) { &committed } else { kafka };
        let figures = match workload.kind {
            Kind::Drain | Kind::Stalled => drain(workload, running, counter)?,
            Kind::Steady => steady(workload, source, running, kafka)?,
            Kind::Idle => {
                let Figures { seconds, .. } = drain(workload, running, counter)?;
                Figures { seconds, ..idle(workload, running)? }
            }
        };
        recount(workload, counter)?;
        if workload.kind != Kind::Steady {
            kafka.read(workload, workload.records - kafka.dropped()?)?;
        }
        Ok(figures)
    })
}

/// Counts the records again. A repeat could have made up the first count, so the remaining records
/// get time to arrive.
pub(crate) fn recount(workload: &Workload, destination: &dyn Destination) -> anyhow::Result<()> {
    // A reader can see a commit before the relay has counted it.
    let began = Instant::now();
    while destination.count()? < workload.records && began.elapsed() < PATIENCE {
        sleep(Duration::from_millis(50));
    }
    sleep(Duration::from_millis(200));
    let (count, records) = (destination.count()?, workload.records);
    ensure!(count == records, "{count} records arrived, and {records} were written");
    Ok(())
}

/// The rate is from the first record's arrival to the last's, so that it leaves out the start.
pub(crate) fn drain(
    workload: &Workload,
    running: &mut Running,
    destination: &dyn Destination,
) -> anyhow::Result<Figures> {
    let (records, mut latest) = (workload.records, (Instant::now(), 0));
    let (began, mut before, mut frozen) = (latest.0, latest.0, None);
    while latest.1 < records {
        running.check_alive()?;
        ensure!(
            latest.0.elapsed() < PATIENCE,
            "{} of {records} records never arrived",
            records - latest.1
        );
        sleep(LOOK_INTERVAL);
        let count = destination.count()?;
        if count == 0 {
            before = Instant::now();
        } else if count > latest.1 {
            latest = (Instant::now(), count);
            if frozen.is_none() && workload.kind == Kind::Stalled {
                destination.freeze(true)?;
                sleep(SETTLE);
                frozen = Some(waiting(running, STALL)?);
                destination.freeze(false)?;
            }
        }
    }
    let (usage, seconds) = (running.usage()?, (latest.0 - before).as_secs_f64());
    Ok(Figures {
        records_per_second: Some(records as f64 / seconds),
        cpu_seconds_per_million: Some(usage.cpu_seconds / records as f64 * 1e6),
        peak_mib: Some(usage.peak_mib),
        seconds: Some((latest.0 - began).as_secs_f64()),
        ..frozen.unwrap_or_default()
    })
}

/// Measures latency under a steady load. Kafka shows a record to readers when it acknowledges the
/// record, so a reader times every subject alike.
fn steady(
    workload: &Workload,
    source: &Backlog,
    running: &Running,
    kafka: &Kafka,
) -> anyhow::Result<Figures> {
    let write = || {
        sleep(SETTLE);
        payload::steadily(workload.records, workload.bytes, |number, payload| {
            source.append(workload, number, payload)
        });
    };
    let mut delays = thread::scope(|scope| {
        scope.spawn(write);
        kafka.read(workload, workload.records)
    })?;
    // The first second is a warm-up, unless there is little else.
    delays.drain(..delays.len().div_ceil(5).min(STEADY_RATE.try_into()?));
    delays.sort_unstable();
    let (usage, at) =
        (running.usage()?, |percent| Some(delays[delays.len() * percent / 100] as f64 / 1000.0));
    Ok(Figures {
        cpu_seconds_per_million: Some(usage.cpu_seconds / workload.records as f64 * 1e6),
        peak_mib: Some(usage.peak_mib),
        p50_ms: at(50),
        p99_ms: at(99),
        ..Figures::default()
    })
}

fn idle(workload: &Workload, running: &Running) -> anyhow::Result<Figures> {
    sleep(SETTLE);
    waiting(running, Duration::from_secs_f64(workload.records as f64 / 300.0))
}

/// Measures what a subject uses while it has nothing to do.
fn waiting(running: &Running, time: Duration) -> anyhow::Result<Figures> {
    let before = running.usage()?;
    sleep(time);
    let after = running.usage()?;
    Ok(Figures {
        peak_mib: Some(after.peak_mib),
        threads: Some(after.threads),
        waiting_cpu_percent: Some(
            (after.cpu_seconds - before.cpu_seconds) / time.as_secs_f64() * 100.0,
        ),
        // If not even the first save was counted, as on tmpfs, the system counts no disk writes.
        waiting_disk_bytes: (before.disk_bytes > 0.0)
            .then_some(after.disk_bytes - before.disk_bytes),
        ..Figures::default()
    })
}
