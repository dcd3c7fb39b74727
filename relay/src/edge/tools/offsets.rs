//! `offsets show`, `set` and `reset`.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::json;

use super::peers::{Broker, Peers};
use super::{cell, print, print_table};
use crate::decide::audit::Logs;
use crate::decide::batch::{Fingerprint, Position};
use crate::decide::checkpoint::Positions;
use crate::decide::event::Origin;
use crate::edge::app;
use crate::edge::cli::Cli;
use crate::edge::disk::RealDisk;
use crate::edge::kafka::KafkaState;
use crate::edge::usage::{Change, Offsets, Output, Target};
use crate::pipeline::client::ClientError;
use crate::pipeline::file_store::FileOffsetStore;
use crate::pipeline::ports::{Group, OffsetStore, StoreError};
use crate::pipeline::settings::Start;
use crate::pipeline::topic_store::{Reach, TopicStore, partition_count};

pub(in crate::edge) async fn offsets(cli: &Cli, command: &Offsets) -> Result<bool, String> {
    let peers = &Peers::new(cli);
    match *command {
        Offsets::Show(output) => show(peers, output).await,
        Offsets::Set { ref targets, change: how } => change(peers, targets, None, how).await,
        Offsets::Reset { to, change: how } => change(peers, &[], Some(to), how).await,
    }
}

/// The positions are shown even if booblik does not answer.
async fn show(peers: &Peers<'_>, output: Output) -> Result<bool, String> {
    let (positions, _) =
        peers.positions(Reach::Visible).await.map_err(|error| error.to_string())?;
    let source = async {
        let logs = peers.logs(peers.source).await?;
        Ok::<_, String>((peers.obstacles(&positions, &logs).await?, logs))
    };
    let ((obstacles, logs), error) = match source.await {
        Ok(found) => (found, None),
        Err(reason) => (Default::default(), Some(reason)),
    };
    let partitions: BTreeSet<_> = positions.keys().chain(logs.keys()).collect();
    let rows = partitions.into_iter().map(|partition| {
        let (position, log) = (positions.get(partition).map(|it| it.next), logs.get(partition));
        let lag = position.zip(log).and_then(|(position, log)| log.end.checked_sub(position));
        let numbers = [position, log.map(|it| it.start), log.map(|it| it.end), lag];
        (partition, numbers, obstacles.get(partition).map(|it| it.text.clone()))
    });
    if output.json {
        let rows = rows.map(|(partition, [position, start, end, lag], problem)| {
            json!({"partition": partition, "position": position, "start": start, "end": end, "lag": lag, "problem": problem})
        });
        let mut all = json!({"partitions": rows.collect::<Vec<_>>()});
        if let Some(reason) = &error {
            all["error"] = json!(reason);
        }
        print(all);
    } else {
        let rows = rows.map(|(partition, numbers, problem)| {
            let [position, start, end, lag] = numbers.map(cell);
            [partition.to_string(), position, start, end, lag, problem.unwrap_or_default()]
        });
        print_table(["partition", "position", "start", "end", "lag", ""], rows);
    }
    Ok(error.inspect(|reason| tracing::error!(reason, "failed")).is_none())
}

/// `all_to` is for the partitions that have no target of their own.
async fn change(
    peers: &Peers<'_>,
    targets: &[(u32, Target)],
    all_to: Option<Start>,
    how: Change,
) -> Result<bool, String> {
    let mut store = app::ports(peers.cli).store;
    // Loading takes the lock, and keeps it until the save. Kafka refuses a change while its group has members.
    let stored = if how.yes && peers.source == Broker::Booblik && !peers.settings.exactly_once {
        match store.load().await {
            Ok(found @ (_, Origin::FirstStart)) => peers.earlier_start().await.map(|_| found),
            found => found,
        }
    } else {
        peers.positions(Reach::Visible).await
    };
    let (old, origin) = match stored {
        Ok((positions, origin)) => (positions, Some(origin)),
        Err(StoreError::Damaged(_)) => (Positions::new(), None),
        Err(error) => return Err(error.to_string()),
    };
    // In this order, so that offsets of a topic that is made again meanwhile are not stamped as its own.
    let (topic_id, logs) = (peers.topic_id().await?, peers.logs(peers.source).await?);
    // A partition that was left without a position would be taken for a new one, and read whole.
    let is_first = origin == Some(Origin::FirstStart);
    let is_owed_whole = is_first && matches!(peers.earlier_start().await, Ok(Some(_)));
    let rest = all_to.or(is_first.then_some(if is_owed_whole {
        Start::Earliest
    } else {
        peers.settings.start
    }));
    let moves = plan(&logs, targets, rest)?;
    if origin.is_none() && moves.len() < logs.len() {
        return Err(format!(
            "the stored positions are damaged, lost or another route's, so name all {} partitions, or use `offsets reset`",
            logs.len()
        ));
    }

    if how.yes {
        let new = positions_at(peers, &moves).await?;
        let all: Positions = old.clone().into_iter().chain(new.clone()).collect();
        let saved = if peers.source == Broker::Kafka {
            peers
                .kafka
                .commit(&new, &peers.settings.stamp(topic_id))
                .await
                .map_err(StoreError::from)
        } else if let Some(topic) = peers.store() {
            // What was not named goes by the start, unless a replica has moved it meanwhile.
            let is_named = |at| all_to.is_some() || targets.iter().any(|&(named, _)| named == at);
            let named = new.into_iter().filter(|&(at, _)| is_named(at)).collect();
            save_to_topic(&topic, &store, origin, &logs, &all, &named).await
        } else {
            save_to_file(&mut store, origin, &all).await
        };
        saved.map_err(|error| error.to_string())?;
    }
    describe(&old, &moves, how);
    Ok(how.yes)
}

/// In booblik each gets the fingerprint of the record before it.
async fn positions_at(peers: &Peers<'_>, moves: &BTreeMap<u32, u64>) -> Result<Positions, String> {
    let mut new: Positions = moves.iter().map(|(&at, &next)| (at, Position::bare(next))).collect();
    if peers.source == Broker::Booblik {
        let mut booblik = peers.booblik().await?;
        for (&partition, position) in &mut new {
            position.before = match booblik.fingerprint(partition, position.next).await {
                // Asking for a record after a damaged size can have this effect.
                Err(ClientError::Closed) => {
                    booblik = peers.booblik().await?;
                    Fingerprint::Unknown
                }
                before => before.map_err(|it| it.to_string())?,
            };
        }
    }
    Ok(new)
}

/// Here and below, positions without an origin were damaged.
async fn save_to_file(
    files: &mut FileOffsetStore<RealDisk>,
    origin: Option<Origin>,
    all: &Positions,
) -> Result<(), StoreError> {
    if origin.is_none() {
        files.keep_damaged().await?;
    }
    files.save(all).await
}

async fn save_to_topic(
    topic: &TopicStore<'_, KafkaState>,
    files: &FileOffsetStore<RealDisk>,
    origin: Option<Origin>,
    logs: &Logs,
    all: &Positions,
    named: &Positions,
) -> Result<(), StoreError> {
    if matches!(origin, Some(Origin::Checkpoint | Origin::Imported)) {
        files.hand_over().await?;
    }
    topic.prepare(partition_count(logs), true).await?;
    if origin != Some(Origin::StateTopic) {
        topic.set_start(all).await?;
    }
    topic.set(named).await
}

fn plan(
    logs: &Logs,
    targets: &[(u32, Target)],
    rest: Option<Start>,
) -> Result<BTreeMap<u32, u64>, String> {
    let named: BTreeMap<_, _> = targets.iter().copied().collect();
    if named.len() < targets.len() {
        return Err("a partition is named twice; name each once".to_owned());
    }
    let others = rest.into_iter().flat_map(|to| logs.keys().map(move |&at| (at, Target::End(to))));
    let resolve = |(partition, target)| {
        let log = logs
            .get(&partition)
            .ok_or(format!("the topic has no partition {partition}; `offsets show` lists them"))?;
        match target {
            Target::End(Start::Earliest) => Ok((partition, log.start)),
            Target::End(Start::Latest) => Ok((partition, log.end)),
            Target::Offset(offset) if (log.start..=log.end).contains(&offset) => {
                Ok((partition, offset))
            }
            Target::Offset(offset) => Err(format!(
                "partition {partition} has no offset {offset}; use one from {} to {}",
                log.start, log.end
            )),
        }
    };
    others.chain(named).map(resolve).collect()
}

fn describe(old: &Positions, moves: &BTreeMap<u32, u64>, how: Change) {
    let rows =
        moves.iter().map(|(partition, &to)| (partition, old.get(partition).map(|it| it.next), to));
    if how.output.json {
        let rows = rows
            .map(|(partition, from, to)| json!({"partition": partition, "from": from, "to": to}));
        print(json!({"changed": how.yes, "partitions": rows.collect::<Vec<_>>()}));
    } else {
        let rows = rows.map(|(partition, from, to)| {
            let effect = match from {
                Some(from) if to > from => {
                    format!("passes over {} offsets, which are never relayed", to - from)
                }
                Some(from) if to < from => format!("relays {} offsets again", from - to),
                Some(_) => "stays".to_owned(),
                None => "starts there".to_owned(),
            };
            [partition.to_string(), cell(from), to.to_string(), effect]
        });
        print_table(["partition", "from", "to", "effect"], rows);
        print(if how.yes { "Stored." } else { "Nothing has changed. Add --yes to store this." });
    }
}
