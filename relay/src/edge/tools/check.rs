//! `check`: tries everything that can be tried without relaying, and changes nothing.

use std::collections::BTreeMap;
use std::path::Path;

use rustix::fs::{Access, access};
use serde_json::json;
use tokio::time::timeout;

use super::halts::Obstacle;
use super::peers::{Broker, Peers};
use super::print;
use super::scan::SILENCE;
use crate::decide::audit::Logs;
use crate::decide::batch::{Fingerprint, Position};
use crate::decide::event::{Origin, Warning};
use crate::edge::cli::Cli;
use crate::edge::disk::RealDisk;
use crate::edge::kafka::KafkaState;
use crate::edge::usage::Output;
use crate::pipeline::ports::{
    Disk, Group, Isolation, ReadBackError, ReadError, Reader, StateTopic,
};
use crate::pipeline::settings::{OnBadRecord, Start};
use crate::pipeline::topic_store::{Reach, partition_count};

#[derive(Default)]
struct Lines(Vec<(&'static str, String, String)>);

impl Lines {
    fn add(&mut self, what: &str, result: Result<String, String>) {
        let verdict = if result.is_ok() { "ok" } else { "FAIL" };
        self.0.push((verdict, what.to_owned(), result.unwrap_or_else(|reason| reason)));
    }

    fn note(&mut self, what: &str, text: String) {
        self.0.push(("note", what.to_owned(), text));
    }
}

pub(in crate::edge) async fn check(cli: &Cli, output: Output) -> bool {
    let (peers, mut lines) = (Peers::new(cli), Lines::default());
    let (route, kafka, dial) = (&peers.settings.route, cli.kafka(), cli.dial());
    let direction = peers.settings.direction.order("booblik to Kafka", "Kafka to booblik").0;
    lines.add(
        "settings",
        Ok(format!("{direction}, over {}", kafka.client.protocol().to_uppercase())),
    );
    for warning in cli.idle_settings().into_iter().chain(kafka.client.warnings()) {
        lines.note("settings", warning.to_owned());
    }
    if !kafka.client.ignored.is_empty() {
        lines.note(
            "settings",
            format!("these have no effect here: {}", kafka.client.ignored.join(" ")),
        );
    }

    let (booblik_logs, kafka_logs) =
        tokio::join!(peers.logs(Broker::Booblik), peers.logs(Broker::Kafka));
    let has = |logs: &Result<Logs, String>, address: &str, topic: &str| {
        logs.as_ref()
            .map(|logs| format!("{address} has {topic}, with {} partitions", logs.len()))
            .map_err(String::clone)
    };
    lines.add(
        "booblik",
        has(&booblik_logs, &format!("{}:{}", dial.host, dial.port), &route.booblik_topic),
    );
    lines.add("kafka", has(&kafka_logs, &kafka.bootstrap, &route.kafka_topic));
    match (&kafka_logs, peers.source) {
        (Ok(logs), Broker::Kafka) => lines.add("reading", read(&peers, logs).await),
        (Ok(_), Broker::Booblik) => {
            if !peers.settings.envelope && peers.rules().await.is_compacted {
                lines.add("writing", Err("a compacted topic refuses records without a key; relay into a topic that is not compacted".to_owned()));
            } else {
                lines.note(
                    "writing",
                    "the right to write to Kafka shows only with the first record".to_owned(),
                );
            }
        }
        (Err(_), _) => {}
    }

    match peers.store() {
        Some(store) if kafka_logs.is_ok() => {
            state_topic(store.topic, booblik_logs.map_or(0, |it| partition_count(&it)), &mut lines)
                .await
        }
        None if peers.source == Broker::Booblik => lines.add("state", writable(&cli.state_dir)),
        None => {
            if let Err(reason) = writable(&cli.state_dir) {
                lines.note("state", Warning::Unmarked(reason).to_string());
            }
        }
        Some(_) => {}
    }
    if peers.settings.on_bad_record == OnBadRecord::DeadLetter {
        lines.add("dead letters", writable(&cli.letters_dir()));
    }
    if peers.source == Broker::Booblik && !peers.settings.exactly_once || kafka_logs.is_ok() {
        positions(&peers, &mut lines).await;
    }

    let is_good = lines.0.iter().all(|(verdict, ..)| *verdict != "FAIL");
    if output.json {
        let each = lines.0.iter().map(|(verdict, what, text)| json!({"result": verdict.to_lowercase(), "check": what, "detail": text}));
        print(json!({"ok": is_good, "checks": each.collect::<Vec<_>>()}));
    } else {
        lines
            .0
            .iter()
            .for_each(|(verdict, what, text)| print(format!("{verdict:<5} {what}: {text}")));
    }
    is_good
}

async fn read(peers: &Peers<'_>, logs: &Logs) -> Result<String, String> {
    let starts: BTreeMap<_, _> =
        logs.iter().map(|(&partition, log)| (partition, log.start)).collect();
    match timeout(SILENCE, peers.kafka.read(&starts).poll()).await {
        Ok(Ok(_) | Err(ReadError::OutOfRange | ReadError::Diverged(_))) => {
            Ok("Kafka lets the relay read the topic".to_owned())
        }
        Ok(Err(ReadError::Failed(reason))) => Err(reason),
        Err(_) => {
            Err("Kafka answers no fetch; check the addresses that its brokers advertise".to_owned())
        }
    }
}

async fn state_topic(topic: &KafkaState, wanted: u32, lines: &mut Lines) {
    match topic.read_back(0, 0, 1, Isolation::ReadCommitted).await {
        Err(ReadBackError::Forbidden) => lines.note("transactions", Warning::WriteOnly.to_string()),
        Err(ReadBackError::Failed(reason)) => lines.add("transactions", Err(reason)),
        Ok(_) | Err(ReadBackError::Gone) => {
            lines.add("transactions", Ok("the relay can read its records back".to_owned()))
        }
    }
    let name = topic.name();
    match topic.partitions().await {
        Err(error) => lines.add("state", Err(error.to_string())),
        Ok(None) => {
            lines.note("state", format!("the relay will make the topic {name}, if Kafka allows it"))
        }
        Ok(Some(count)) => {
            let usable = topic.try_group().await;
            lines.add(
                "state",
                usable.map(|()| format!("{name} is compacted, with {count} partitions")),
            );
            if count < wanted {
                lines.note("state", format!("the relay will give it {wanted}, if Kafka allows it"));
            }
        }
    }
}

fn writable(dir: &Path) -> Result<String, String> {
    let nearest = dir.ancestors().find(|path| path.symlink_metadata().is_ok()).unwrap_or(dir);
    if !nearest.is_dir() {
        return Err(format!("{} is no directory; set STATE_DIR", nearest.display()));
    }
    let user = RealDisk::default().user();
    access(nearest, Access::WRITE_OK | Access::EXEC_OK).map_err(|error| {
        format!(
            "{user} cannot write to {}: {error}; allow that, or set STATE_DIR",
            nearest.display()
        )
    })?;
    Ok(format!("{user} can {} {}", if nearest == dir { "write to" } else { "make" }, dir.display()))
}

async fn positions(peers: &Peers<'_>, lines: &mut Lines) {
    let (mut positions, origin) = match peers.positions(Reach::TrueEnd).await {
        Ok(found) => found,
        Err(error) => return lines.add("positions", Err(error.to_string())),
    };
    let whence = match origin {
        Origin::Checkpoint if peers.settings.exactly_once => "the checkpoint will be taken over",
        Origin::Checkpoint => "the checkpoint opens",
        Origin::Group => "the group has offsets",
        Origin::StateTopic => "the state topic has them",
        Origin::Imported => "the original relay's .offset files will be taken over",
        Origin::FirstStart => "none is stored, so RELAY_START applies",
    };
    let mut start = peers.settings.start;
    match peers.earlier_start().await {
        Ok(Some(warning)) if origin == Origin::FirstStart => {
            start = Start::Earliest;
            lines.note("positions", warning.to_string());
        }
        _ => lines.add("positions", Ok(whence.to_owned())),
    }
    // A broker that does not answer has its line already.
    let Ok(logs) = peers.logs(peers.source).await else { return };
    if origin == Origin::FirstStart && start == Start::Earliest {
        positions
            .extend(logs.iter().map(|(&at, log)| {
                (at, Position { next: log.start, before: Fingerprint::Unknown })
            }));
    }
    let obstacles = peers.obstacles(&positions, &logs).await;
    let obstacles = obstacles.inspect_err(|reason| {
        lines.note("next records", format!("they could not be looked at: {reason}"))
    });
    for (partition, Obstacle { text, halts }) in obstacles.unwrap_or_default() {
        let what = format!("partition {partition}");
        if halts { lines.add(&what, Err(text)) } else { lines.note(&what, text) }
    }
}
