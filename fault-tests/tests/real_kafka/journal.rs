//! Turns a scene's journal, and what Kafka holds at the end, into a history for the checker.
//!
//! The journal holds the facts of the test and of the port recorder, in the order in which they
//! were written. The relay's log lines stand between them for a reader, and nothing is taken from
//! those. The shipped binary has no recorder, so its facts come from its checkpoint before and
//! after the run, and from Kafka's timestamps.

use booblik_relay::core::position::{Position, Positions};
use booblik_sim::history::{Entry, Fact, Records};
use booblik_sim::real::read_back::Arrival;

/// A placeholder for whatever Kafka got from the current incarnation, which is known only at the
/// end.
const UNSEEN_SENDS: &str = "sent without a recorder";

/// The facts of an incarnation that had no recorder, except for how it ended. An incarnation that
/// left no checkpoint counts as never started.
pub(crate) fn from_outside(before: Option<Positions>, after: Option<Positions>) -> Vec<Fact> {
    let save = |to: Positions| [Fact::SaveBegan(to.clone()), Fact::SaveCompleted(to)];
    let mut facts = Vec::new();
    if let Some(after) = &after {
        facts.push(Fact::Loaded(before.clone().unwrap_or_default()));
        facts.extend(save(
            before.unwrap_or_else(|| after.keys().map(|&at| (at, Position::bare(0))).collect()),
        ));
    }
    facts.push(Fact::Logged(UNSEEN_SENDS.to_owned()));
    facts.extend(after.into_iter().flat_map(save));
    facts
}

/// Builds the history. Nobody sees when Kafka writes a record, so all those writes come last, in
/// Kafka's order.
pub(crate) fn history(journal: &str, arrivals: &[Arrival]) -> Vec<Entry> {
    let mut history: Vec<Entry> = Vec::new();
    let (mut at_ms, mut booted_ms, mut is_torn) = (0, 0, false);
    for line in journal.lines().filter(|line| !line.is_empty()) {
        let fact = if line.starts_with('{') {
            let Ok(entry) = serde_json::from_str::<Entry>(line) else {
                is_torn = true;
                continue;
            };
            at_ms = entry.at_ms;
            entry.fact
        } else {
            Fact::Logged(line.to_owned())
        };
        match &fact {
            Fact::Booted => booted_ms = at_ms,
            Fact::Crashed(_) => is_torn = false,
            Fact::Exited(_) => assert!(!is_torn, "a fact is garbled, and no SIGKILL explains it"),
            Fact::Logged(text) if text == UNSEEN_SENDS => {
                // No relay sends in the millisecond of its start, in which the previous relay may
                // have died.
                let is_its =
                    |arrival: &&Arrival| (booted_ms + 1..=at_ms).contains(&arrival.sent_ms);
                let sends = arrivals.iter().filter(is_its).map(source);
                let facts =
                    sends.flat_map(|sent| [Fact::Sent(sent.clone()), Fact::Acknowledged(sent)]);
                history.extend(facts.map(|fact| Entry { at_ms, fact }));
            }
            _ => {}
        }
        history.push(Entry { at_ms, fact });
    }
    let landings = arrivals.iter().map(source).map(Fact::Landed);
    let end = Fact::Ended { unready: Vec::new() };
    history.extend(landings.chain([end]).map(|fact| Entry { at_ms, fact }));
    let first_ms = history.iter().map(|entry| entry.at_ms).min().unwrap();
    for entry in &mut history {
        entry.at_ms -= first_ms;
    }
    history
}

/// The place in booblik that a payload claims. The checker compares it with what was there.
pub(crate) fn source(arrival: &Arrival) -> Records {
    let place = || {
        let text = str::from_utf8(&arrival.payload).ok()?;
        let (partition, offset) = text.trim_end_matches('.').split_once(':')?;
        Some((partition.parse().ok()?, offset.parse().ok()?))
    };
    let (partition, first) = place().unwrap_or((u32::MAX, 0));
    Records { partition, first, payloads: vec![arrival.payload.clone()] }
}
