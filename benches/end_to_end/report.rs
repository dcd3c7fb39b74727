//! The medians of the runs, as Markdown tables and as a bar chart.

use std::path::PathBuf;

use crate::runs::Figures;
use crate::subject::Subject;
use crate::workload::{Kind, Workload};

pub(crate) struct Row {
    kafka: &'static str,
    workload: Workload,
    subject: String,
    pub(crate) runs: Vec<Figures>,
    /// A run lost a record or failed otherwise, so none counts.
    pub(crate) is_refused: bool,
}

type Figure = fn(&Figures) -> Option<f64>;
const RATE: Figure = |run| Some(run.records_per_second? / 1e6);
const CPU: (&str, Figure, usize) = ("CPU s per million", |run| run.cpu_seconds_per_million, 2);
const PEAK: (&str, Figure, usize) = ("peak MiB", |run| run.peak_mib, 0);

/// What the figures were taken on, and who the peers are.
pub(crate) fn heading(peers: &[String], is_quick: bool) -> String {
    let info = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let model = info.lines().find_map(|line| line.strip_prefix("model name")?.split_once(':'));
    let cores = std::thread::available_parallelism().map_or(0, usize::from);
    let mut lines = vec![format!(
        "On {cores} cores of {}.\n",
        model.map_or("an unnamed processor", |(_, name)| name.trim())
    )];
    lines.extend(is_quick.then(|| "A quick run: its figures mean nothing.\n".to_owned()));
    lines.extend(
        (1..)
            .zip(peers)
            .map(|(number, line)| format!("\n    peer {number}: {}\n", line.escape_debug())),
    );
    lines.concat()
}

impl Row {
    pub(crate) fn new(kafka: &'static str, workload: &Workload, subject: &Subject) -> Self {
        Self {
            kafka,
            workload: *workload,
            subject: subject.name(),
            runs: Vec::new(),
            is_refused: false,
        }
    }

    fn sorted(&self, figure: Figure) -> Vec<f64> {
        let mut values: Vec<_> = self.runs.iter().filter_map(figure).collect();
        values.sort_by(f64::total_cmp);
        values
    }

    fn median(&self, figure: Figure) -> Option<f64> {
        let values = self.sorted(figure);
        Some(f64::midpoint(*values.get(values.len() / 2)?, values[(values.len() - 1) / 2]))
    }

    fn cells(&self, columns: &[(&str, Figure, usize)]) -> Vec<String> {
        let cell = |&(_, figure, digits): &(_, _, usize)| {
            self.median(figure).map_or("no figures".to_owned(), |value| format!("{value:.digits$}"))
        };
        columns.iter().map(cell).collect()
    }
}

#[derive(Default)]
pub(crate) struct Report(pub(crate) Vec<Row>);

impl Report {
    /// The median rate, its range, and its ratios to the bare loop's and the usual relay's in the same runs.
    fn rate_cells(&self, row: &Row) -> Vec<String> {
        let (rates, rate) = (row.sorted(RATE), row.median(RATE));
        let ratio = |subject: Subject| {
            let key = (row.kafka, row.workload.name, &subject.name());
            let other =
                self.0.iter().find(|it| (it.kafka, it.workload.name, &it.subject) == key)?;
            Some(format!("{:.2}", rate? / other.median(RATE)?))
        };
        let range = rate
            .map(|rate| format!("{rate:.2} ({:.2} to {:.2})", rates[0], rates[rates.len() - 1]));
        [range, ratio(Subject::Bare), ratio(Subject::Relay(PathBuf::new()))]
            .map(Option::unwrap_or_default)
            .into()
    }

    fn table(&self, kinds: &[Kind], columns: &[(&str, Figure, usize)]) -> Option<String> {
        let has_rate = kinds.contains(&Kind::Drain);
        let mut head = vec!["Kafka", "workload", "what"];
        head.extend(["million records/s", "÷ bare", "÷ relay"].iter().filter(|_| has_rate));
        head.extend(columns.iter().map(|(title, ..)| title));
        let line = |row: &Row| {
            let names = [row.kafka, row.workload.name, &row.subject].map(str::to_owned).into();
            let rates = if has_rate { self.rate_cells(row) } else { Vec::new() };
            format!("| {} |\n", [names, rates, row.cells(columns)].concat().join(" | "))
        };
        let lines: String =
            self.0.iter().filter(|row| kinds.contains(&row.workload.kind)).map(line).collect();
        let rule = "| --- ".repeat(head.len());
        (!lines.is_empty()).then(|| format!("| {} |\n{rule}|\n{lines}", head.join(" | ")))
    }

    pub(crate) fn tables(&self) -> String {
        let tables = [
            self.table(&[Kind::Drain], &[CPU, PEAK]),
            self.table(
                &[Kind::Steady],
                &[("p50 ms", |run| run.p50_ms, 1), ("p99 ms", |run| run.p99_ms, 1), CPU, PEAK],
            ),
            self.table(
                &[Kind::Stalled, Kind::Idle],
                &[
                    ("% of a core", |run| run.waiting_cpu_percent, 1),
                    ("bytes to disk", |run| run.waiting_disk_bytes, 0),
                    ("threads", |run| run.threads, 0),
                    ("s to start and drain", |run| run.seconds, 1),
                    PEAK,
                ],
            ),
        ];
        tables.into_iter().flatten().collect::<Vec<_>>().join("\n")
    }

    /// The compared rates. Every label is the benchmark's own text, so none needs escaping.
    pub(crate) fn chart(&self) -> String {
        let compared = self.0.iter().filter(|row| row.workload.is_compared);
        let bars: Vec<_> = compared.filter_map(|row| Some((row, row.median(RATE)?))).collect();
        let longest = bars.iter().map(|(_, rate)| *rate).fold(0.0, f64::max);
        let (mut y, mut group, mut parts) = (30, String::new(), Vec::new());
        for (row, rate) in bars {
            let title = format!("{}, {}", row.workload.name, row.kafka);
            if title != group {
                y += 32;
                parts.push(format!(r#"<text x="12" y="{y}" font-weight="bold">{title}</text>"#));
                group = title;
            }
            y += 22;
            let (width, top, name) = (rate / longest * 440.0, y - 13, &row.subject);
            let colour = if name.contains("relay") { "#1f6feb" } else { "#9aa4af" };
            parts.push(format!(
                r#"<text x="12" y="{y}">{name}</text><rect x="130" y="{top}" width="{width:.0}" height="16" fill="{colour}"/><text x="{:.0}" y="{y}">{rate:.2}</text>"#,
                136.0 + width
            ));
        }
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" width="620" height="{}" font-family="sans-serif" font-size="14">
<rect width="100%" height="100%" fill="white"/>
<text x="12" y="28" font-size="16">Million records a second, draining a backlog (longer is better)</text>
{}
</svg>
"#,
            y + 18,
            parts.join("\n")
        )
    }
}
