//! Renders a run as a text trace, and as one self-contained HTML page with a timeline for each
//! partition.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::escape;
use crate::checker::Violation;
use crate::checker::verdict::{Offsets, Verdict};
use crate::history::{Entry, Fact, Fault, seconds};
use crate::plan::Plan;

const LEFT: u64 = 44;
const WIDTH: u64 = 1020;
const TOP: u64 = 48;
const HEIGHT: u64 = 170;
/// A chart's lines, in the order in which they are drawn. The names are the style sheet's classes.
const LINES: [&str; 4] = ["log", "fetched", "acknowledged", "checkpointed"];

/// A line for each entry, with each violation under the entry that shows it.
pub fn trace(history: &[Entry], violations: &[Violation]) -> String {
    lines(history, violations, false)
}

/// `crash-test` names its facts as for a relay into Kafka. With `is_swapped`, the brokers change places.
fn lines(history: &[Entry], violations: &[Violation], is_swapped: bool) -> String {
    let lines = history.iter().enumerate().flat_map(|(index, entry)| {
        let shown = violations.iter().filter(move |violation| violation.entry == index);
        let (who, what) = entry.fact.describe();
        let who = match who {
            "booblik" if is_swapped => "kafka",
            "kafka" if is_swapped => "booblik",
            who => who,
        };
        std::iter::once(format!("{:>7}  {who:<7}  {what}\n", seconds(entry.at_ms)))
            .chain(shown.map(|violation| format!("    >>>  {violation}\n")))
    });
    lines.collect()
}

/// What is drawn for one partition. Each point is a time and an offset.
#[derive(Default)]
struct Chart {
    log: Vec<(u64, u64)>,
    fetched: Vec<(u64, u64)>,
    acknowledged: Vec<(u64, u64)>,
    checkpointed: Vec<(u64, u64)>,
    /// The time and the offsets of each run of repeats.
    repeats: Vec<(u64, Range<u64>)>,
}

impl Chart {
    fn repeat(&mut self, at_ms: u64, offset: u64) {
        match self.repeats.last_mut() {
            Some((last_ms, run)) if (*last_ms, run.end) == (at_ms, offset) => run.end += 1,
            _ => self.repeats.push((at_ms, offset..offset + 1)),
        }
    }

    /// The points of each line, in the order of [`LINES`].
    fn lines(&self) -> [&[(u64, u64)]; 4] {
        [&self.log, &self.fetched, &self.acknowledged, &self.checkpointed]
    }
}

#[derive(Default)]
struct Charts(BTreeMap<u32, Chart>);

impl Charts {
    fn of(&mut self, partition: u32) -> &mut Chart {
        self.0.entry(partition).or_default()
    }
}

/// From outside nobody sees an acknowledgement arrive, so that line follows the records as they land.
fn charts(history: &[Entry], is_outside: bool) -> BTreeMap<u32, Chart> {
    let (mut charts, mut landed) = (Charts::default(), BTreeSet::new());
    let mut produced = BTreeMap::new();
    for &Entry { at_ms, ref fact } in history {
        match fact.untagged().0 {
            Fact::Produced { partition, messages, end } => {
                charts.of(*partition).log.push((at_ms, *end));
                for it in messages {
                    produced.extend(
                        [true, false]
                            .map(|envelope| (it.payload(envelope), (*partition, it.offset))),
                    );
                }
            }
            Fact::Stored(records) => {
                let repeats = records.payloads.iter().filter(|payload| !landed.insert(*payload));
                for &(partition, offset) in repeats.filter_map(|payload| produced.get(payload)) {
                    charts.of(partition).repeat(at_ms, offset);
                }
            }
            Fact::BooblikAcked { partition, offsets } => {
                charts.of(*partition).acknowledged.push((at_ms, offsets.end))
            }
            Fact::Committed { offsets, .. } => {
                for (&partition, &next) in offsets {
                    charts.of(partition).checkpointed.push((at_ms, next));
                }
            }
            // From Kafka to booblik, a rewind concerns the destination, and the chart shows the
            // source.
            Fact::Rewound { .. } if !produced.is_empty() => {}
            Fact::Appended(records) => {
                charts.of(records.partition).log.push((at_ms, records.offsets().end))
            }
            Fact::Rewound { partition, end } => charts.of(*partition).log.push((at_ms, *end)),
            Fact::Fetched { partition, offsets } => {
                charts.of(*partition).fetched.push((at_ms, offsets.end))
            }
            Fact::Replaying { partition, .. } => {
                charts.of(*partition).acknowledged.push((at_ms, 0))
            }
            // Acknowledgements come in any order, so the line follows the highest.
            Fact::Acknowledged(records) => {
                let line = &mut charts.of(records.partition).acknowledged;
                line.push((
                    at_ms,
                    line.last().map_or(0, |point| point.1).max(records.offsets().end),
                ));
            }
            Fact::SaveCompleted(positions)
            | Fact::StateStored { positions, .. }
            | Fact::Loaded(positions) => {
                for (partition, chart) in &mut charts.0 {
                    let point =
                        (at_ms, positions.get(partition).map_or(0, |position| position.next));
                    chart.checkpointed.push(point);
                    // A new process knows only what it has loaded.
                    if matches!(fact, Fact::Loaded(_)) && !is_outside {
                        chart.fetched.push(point);
                        chart.acknowledged.push(point);
                    }
                }
            }
            Fact::Landed(records) => {
                let repeats = records
                    .offsets()
                    .zip(&records.payloads)
                    .filter(|(_, payload)| !landed.insert(*payload));
                let chart = charts.of(records.partition);
                repeats.for_each(|(offset, _)| chart.repeat(at_ms, offset));
                if is_outside {
                    chart.acknowledged.push((at_ms, records.offsets().end));
                }
            }
            _ => {}
        }
    }
    charts.0
}

/// The faults to mark at each moment. Reordered acknowledgements are left out, because they are too
/// frequent.
fn marks(history: &[Entry]) -> BTreeMap<u64, Vec<String>> {
    let mut marks = BTreeMap::<_, Vec<_>>::new();
    for Entry { at_ms, fact } in history {
        if matches!(fact.untagged().0, Fact::Crashed(Some(_)) | Fact::Fault(_))
            && *fact != Fact::Fault(Fault::ReorderedAck)
        {
            marks.entry(*at_ms).or_default().push(fact.describe().1);
        }
    }
    marks
}

/// Estimates the horizontal extent of the label for a mark at `x`. A label lies to the right of its
/// mark, unless the page ends there.
fn span(x: u64, text: &str) -> Range<u64> {
    let width = 7 * text.len() as u64;
    if x + width > LEFT + WIDTH { x.saturating_sub(width)..x } else { x..x + width }
}

fn label(class: &str, x: u64, y: u64, text: &str) -> String {
    let (anchor, x) = if span(x, text).start < x { ("end", x - 4) } else { ("start", x + 4) };
    format!(
        r#"<text class="{class}" x="{x}" y="{y}" text-anchor="{anchor}">{}</text>"#,
        escape(text)
    )
}

/// Draws one partition's chart. Every moment at which something happened gets the same width, so
/// long waits take no room.
fn draw(
    chart: &Chart,
    moments: &[u64],
    marks: &BTreeMap<u64, Vec<String>>,
    violations: &[Violation],
    blamed: &[&Offsets],
) -> String {
    let x = |at_ms: u64| {
        LEFT + WIDTH * moments.partition_point(|&moment| moment < at_ms) as u64
            / moments.len().max(1) as u64
    };
    let highest =
        chart.lines().into_iter().flatten().map(|&(_, offset)| offset).max().unwrap_or(0).max(1);
    let y = |offset: u64| TOP + HEIGHT - HEIGHT * offset.min(highest) / highest;
    let (bottom, mut parts) = (TOP + HEIGHT, Vec::new());
    for Offsets { first, last, .. } in blamed {
        let (top, height) = (y(last + 1), (y(*first) - y(last + 1)).max(2));
        parts.push(format!(r#"<rect class="blamed" x="{LEFT}" y="{top}" width="{WIDTH}" height="{height}"><title>offsets {first} to {last}</title></rect>"#));
    }

    for offset in (0..=highest).step_by(usize::try_from(highest.div_ceil(5)).unwrap_or(1)) {
        let y = y(offset);
        parts.push(format!(r#"<path class="grid" d="M{LEFT} {y}h{WIDTH}"/><text x="{}" y="{}" text-anchor="end">{offset}</text>"#, LEFT - 8, y + 4));
    }
    for &at_ms in moments.iter().step_by(moments.len().div_ceil(12).max(1)) {
        parts.push(format!(
            r#"<text x="{}" y="{}" text-anchor="middle">{} s</text>"#,
            x(at_ms),
            bottom + 18,
            seconds(at_ms)
        ));
    }
    for (class, points) in LINES.iter().zip(chart.lines()) {
        let steps: Vec<_> =
            points.iter().map(|&(at_ms, offset)| format!("H{}V{}", x(at_ms), y(offset))).collect();
        parts.push(format!(
            r#"<path class="{class}" d="M{LEFT} {bottom}{}H{}"/>"#,
            steps.concat(),
            LEFT + WIDTH
        ));
    }
    for (at_ms, Range { start, end }) in &chart.repeats {
        let (x, from, to) = (x(*at_ms), y(*start) + 1, y(*end));
        parts.push(format!(r#"<path class="repeated" d="M{x} {from}V{to}"><title>offsets {start}..{end} arrived again</title></path>"#));
    }
    // A label goes into the first of three rows that has room, and every mark has a tooltip.
    let mut rows_free_from = [0; 3];
    for (&at_ms, faults) in marks {
        let (x, text) = (x(at_ms), faults.join(", "));
        let span = span(x, &text);
        let free = (0..).zip(&mut rows_free_from).find(|(_, from)| **from <= span.start);
        let row = free.map(|(row, free_from)| {
            *free_from = span.end;
            12 + 13 * row
        });
        parts.extend(row.map(|y| label("label", x, y, &text)));
        parts.push(format!(
            r#"<path class="fault" d="M{x} {}V{bottom}"><title>{}</title></path>"#,
            row.map_or(TOP, |y| y - 9),
            escape(&text)
        ));
    }
    for (row, violation) in (1..).zip(violations) {
        let (x, y) = (x(violation.at_ms), bottom + 20 + 13 * row);
        parts.push(format!(r#"<path class="violation" d="M{x} {TOP}V{bottom}M{x} {y}v-10"/>"#));
        parts.push(label("alarm", x, y, &format!("{} broken", violation.guarantee)));
    }
    format!(
        "<svg class=\"chart\" role=\"img\" aria-label=\"offsets over time\" viewBox=\"0 0 1080 {}\">\n{}\n</svg>",
        bottom + 26 + 13 * violations.len() as u64,
        parts.join("\n")
    )
}

/// A history to draw.
pub struct Timeline<'a> {
    history: &'a [Entry],
    violations: Vec<Violation>,
    /// The offsets that the verdicts name.
    blamed: Vec<Offsets>,
    is_to_booblik: bool,
    is_outside: bool,
}

impl<'a> Timeline<'a> {
    /// The timeline of a scenario of `crash-test`.
    pub fn outside(history: &'a [Entry], broken: &[&Verdict], is_to_booblik: bool) -> Self {
        let violation = |it: &&Verdict| Violation {
            guarantee: it.guarantee,
            entry: history.partition_point(|entry| entry.at_ms <= it.at_ms).saturating_sub(1),
            at_ms: it.at_ms,
            detail: it.to_string(),
        };
        let blamed = broken.iter().flat_map(|it| it.offsets.clone()).collect();
        Self {
            history,
            violations: broken.iter().map(violation).collect(),
            blamed,
            is_to_booblik,
            is_outside: true,
        }
    }

    /// The legend, a chart for each partition, and the trace.
    pub(super) fn html(&self) -> String {
        let Self { history, ref violations, is_to_booblik, is_outside, .. } = *self;
        let mut moments: Vec<_> = history.iter().map(|entry| entry.at_ms).collect();
        moments.dedup();
        let key = |class| {
            let meaning = match class {
                "log" if is_to_booblik => "end of Kafka's log",
                "log" => "end of booblik's log",
                "acknowledged" if is_outside => "arrived",
                "checkpointed" if is_outside => "seen to be saved",
                "blamed" => "offsets in the verdict",
                _ => class,
            };
            format!(r#"<span><svg><path class="{class}" d="M0 6h26"/></svg>{meaning}</span>"#)
        };
        let classes = LINES
            .into_iter()
            .chain(["repeated", "fault", "violation"])
            .chain(is_outside.then_some("blamed"));
        let mut parts = vec![
            format!(r#"<p class="legend">{}</p>"#, classes.map(key).collect::<String>()),
            r#"<p class="note">Offsets over time. Idle time is squeezed out. Point at a mark for its details.</p>"#.to_owned(),
        ];
        let marks = marks(history);
        for (partition, chart) in charts(history, is_outside) {
            let blamed: Vec<_> =
                self.blamed.iter().filter(|it| it.partition == partition).collect();
            parts.push(format!(
                "<h2>Partition {partition}</h2>\n{}",
                draw(&chart, &moments, &marks, violations, &blamed)
            ));
        }
        parts.push(details("Trace", &lines(history, violations, is_outside && is_to_booblik)));
        parts.join("\n")
    }
}

fn details(name: &str, text: &str) -> String {
    format!("<details><summary>{name}</summary><pre>{}</pre></details>", escape(text))
}

pub(super) fn document(title: &str, parts: &[String]) -> String {
    format!(
        "<!doctype html>\n<html lang=\"en\"><meta charset=\"utf-8\"><meta name=\"viewport\" content=\"width=device-width\">\n\
         <title>{title}</title>\n<style>\n{}</style>\n<h1>{title}</h1>\n{}\n</html>\n",
        include_str!("timeline.css"),
        parts.join("\n")
    )
}

/// The page of one simulated run.
pub fn page(plan: &Plan, history: &[Entry], violations: &[Violation]) -> String {
    let title = plan.bug.map_or(format!("Seed {}", plan.seed), |bug| {
        format!("Seed {}, with the planted bug {bug}", plan.seed)
    });
    let broken =
        |it: &Violation| format!(r#"<p class="verdict broken">{}</p>"#, escape(&it.to_string()));
    let mut parts: Vec<_> = violations.iter().map(broken).collect();
    parts.extend(
        violations
            .is_empty()
            .then(|| r#"<p class="verdict">Every guarantee holds.</p>"#.to_owned()),
    );
    let (violations, is_to_booblik) = (violations.to_vec(), plan.setup.to_booblik.is_some());
    parts.push(
        Timeline { history, violations, blamed: Vec::new(), is_to_booblik, is_outside: false }
            .html(),
    );
    parts.push(details("Plan", &plan.to_json()));
    document(&title, &parts)
}
