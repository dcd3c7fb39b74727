//! `verify`: reads both sides, and reports what became of every source record.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, BufReader};

use serde_json::json;

use super::peers::{Broker, Peers};
use super::print;
use crate::decide::audit::{Audit, Finding, MAX_RANGES, Offsets, Scope};
use crate::decide::event::Origin;
use crate::decide::letter::Line;
use crate::edge::cli::Cli;
use crate::edge::log::{PROGRESS, show_progress};
use crate::edge::usage::Verify;
use crate::pipeline::audit::{SLICE_RECORDS, by_content, by_provenance};
use crate::pipeline::topic_store::Reach;

/// In the text, for each partition and finding.
const SHOWN_RANGES: usize = 10;

pub(in crate::edge) async fn verify(cli: &Cli, command: &Verify) -> Result<bool, String> {
    let (peers, kafka) = (&Peers::new(cli), cli.kafka());
    // In this order, so that beside a running relay the destination has all that the positions
    // cover, and the source all that the destination has.
    let stored = if command.to_end {
        None
    } else {
        Some(peers.positions(Reach::TrueEnd).await.map_err(|it| it.to_string())?)
    };
    if let Some((_, Origin::FirstStart)) = stored {
        return Err("no position is stored, so no record would be expected; check STATE_DIR, RELAY_STATE or KAFKA_GROUP, or add --to-end".to_owned());
    }
    let destination = peers.logs(peers.destination).await?;
    let logs = peers.logs(peers.source).await?;
    let is_exact = kafka.provenance_headers && peers.source == Broker::Booblik;
    let mut scope = Scope {
        unanchored: command.from.iter().map(|&(at, _)| at).filter(|_| !is_exact).collect(),
        positions: match stored {
            Some((positions, _)) => positions.iter().map(|(&at, it)| (at, it.next)).collect(),
            None => logs.iter().map(|(&at, log)| (at, log.end)).collect(),
        },
        dead_letters: dead_letters(peers).map_err(|error| {
            format!("cannot read the dead letters in {}: {error}", cli.letters_dir().display())
        })?,
        is_mirrored: kafka.mirror && peers.source == Broker::Booblik,
        is_compacted: peers.rules().await.is_compacted,
        source: logs.clone(),
        began: command.from.iter().copied().collect(),
        destination,
    };
    let is_beyond = |(at, next): &(&u32, &u64)| **next > logs.get(at).map_or(0, |log| log.end);
    if let Some((partition, next)) = scope.positions.iter().find(is_beyond) {
        return Err(format!(
            "the source no longer has partition {partition} up to its position, {next}; see `offsets show`, or add --to-end to verify what it has"
        ));
    }
    for (partition, &offset) in &scope.began {
        let log = scope
            .source
            .get_mut(partition)
            .ok_or(format!("--from names partition {partition}, which the source does not have"))?;
        log.start = offset.clamp(log.start, log.end);
    }

    show_progress();
    let sizes =
        scope.source.values().chain(scope.destination.values()).map(|log| log.end - log.start);
    PROGRESS.set_length(sizes.fold(0, u64::saturating_add));

    let audit = if is_exact {
        by_provenance(&scope, peers, SLICE_RECORDS).await?
    } else {
        by_content(&scope, peers).await?
    };
    PROGRESS.finish_and_clear();
    let is_whole = audit.total(Finding::Missing) + audit.total(Finding::Uncertain) == 0;
    // Kafka's reader notices this by itself.
    if !is_whole && peers.destination == Broker::Booblik {
        let now = peers.logs(Broker::Booblik).await?;
        if scope
            .destination
            .iter()
            .any(|(at, log)| now.get(at).is_some_and(|it| it.start != log.start))
        {
            return Err("booblik's retention overtook the reading; run it again".to_owned());
        }
    }
    let method = if is_exact { "provenance" } else { "content" };
    if command.output.json {
        print_json(&audit, method)
    } else {
        print_text(&audit, method)
    }
    Ok(is_whole)
}

/// The places of this route's dead letters.
fn dead_letters(peers: &Peers) -> io::Result<BTreeSet<(u32, u64)>> {
    let mut places = BTreeSet::new();
    let entries = match fs::read_dir(peers.cli.letters_dir()) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(places),
        entries => entries?,
    };
    for entry in entries {
        let path = entry?.path();
        if path.extension().is_some_and(|extension| extension == "jsonl") {
            for line in serde_json::Deserializer::from_reader(BufReader::new(File::open(&path)?))
                .into_iter::<Line>()
            {
                // The parser's own message could quote a payload.
                let line = line.map_err(|error| {
                    io::Error::other(format!(
                        "line {} of {} is no dead letter; mend or move the file",
                        error.line(),
                        path.display()
                    ))
                })?;
                places.extend(
                    line.is_of(peers.settings.direction, &peers.settings.route)
                        .then_some((line.partition, line.offset)),
                );
            }
        }
    }
    Ok(places)
}

fn print_json(audit: &Audit, method: &str) {
    let partitions = audit.partitions.iter().map(|(partition, found)| {
        let mut row = json!(found);
        row["partition"] = json!(partition);
        row
    });
    print(json!({
        "method": method,
        "missing": audit.total(Finding::Missing),
        "uncertain": audit.total(Finding::Uncertain),
        "duplicates": audit.partitions.values().map(|it| it.duplicates).sum::<u64>(),
        "foreign": audit.foreign,
        "untraceable": audit.untraceable,
        "partitions": partitions.collect::<Vec<_>>(),
    }));
}

fn print_text(audit: &Audit, method: &str) {
    for (partition, found) in &audit.partitions {
        print(format!(
            "partition {partition}: {} arrived, {} duplicates",
            found.arrived, found.duplicates
        ));
        for (finding, Offsets { count, ranges }) in &found.findings {
            let words = match finding {
                Finding::Missing => "MISSING",
                Finding::Uncertain => "UNCERTAIN",
                Finding::NotYetRelayed => "not yet relayed",
                Finding::DeadLettered => "stored as dead letters",
                Finding::Bad => "bad, and skipped",
                Finding::PastSourceRetention => "past the source's retention",
                Finding::PastDestinationRetention => "past the destination's retention",
                Finding::Unreadable => "unreadable in the source",
            };
            let range = |&(first, last): &(u64, u64)| {
                if first == last { first.to_string() } else { format!("{first} to {last}") }
            };
            let shown: Vec<_> = ranges.iter().take(SHOWN_RANGES).map(range).collect();
            let more = (ranges.len() > SHOWN_RANGES)
                .then(|| format!(" and more; --json lists up to {MAX_RANGES} ranges"));
            print(format!(
                "  {count} {words}: offsets {}{}",
                shown.join(", "),
                more.unwrap_or_default()
            ));
        }
    }
    print(format!("{} foreign records in the destination", audit.foreign));
    if audit.untraceable > 0 {
        print(format!(
            "{} more may come from a part of the source that is gone or was left out",
            audit.untraceable
        ));
    }
    let gone = [
        Finding::PastSourceRetention,
        Finding::PastDestinationRetention,
        Finding::Unreadable,
        Finding::Bad,
    ];
    let unchecked = gone.into_iter().fold(0_u64, |sum, it| sum.saturating_add(audit.total(it)));
    print(match (audit.total(Finding::Missing), audit.total(Finding::Uncertain)) {
        (0, 0) if unchecked == 0 => format!("Nothing is missing, by {method}."),
        (0, 0) => format!(
            "Nothing is missing of what could be compared, by {method}; {unchecked} records could not be."
        ),
        (0, count) => format!(
            "{count} records are UNCERTAIN: lost, or else deleted by the destination. Use --from to verify recent ones alone."
        ),
        (count, _) if audit.foreign > 0 && method == "provenance" => format!(
            "{count} records are MISSING, by {method}. If some were relayed without the headers, use --provenance-headers=off."
        ),
        (count, _) => format!(
            "{count} records are MISSING, by {method}. `booblik-relay offsets set` can relay again those that the source still has."
        ),
    });
}
