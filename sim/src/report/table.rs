//! Shows the results of `crash-test` to people: a table of verdicts, and then what each one has to say.

use super::results::{Case, Results};
use super::timeline::Timeline;
use super::{escape, timeline};
use crate::checker::verdict::Outcome;

impl Case {
    /// Why the scenario has failed, has stopped with cause or has not run, a line each.
    fn remarks(&self) -> Vec<String> {
        if self.outcome == Outcome::NotRun {
            return self.verdicts.iter().take(1).map(|it| format!("not run: {it}")).collect();
        }
        let telling = self
            .verdicts
            .iter()
            .filter(|it| it.outcome != Outcome::NotRun && !it.detail.is_empty());
        telling.map(|it| format!("{} is {}: {it}", it.guarantee, it.outcome)).collect()
    }
}

impl Results {
    /// The heading, and a row for each scenario.
    fn rows(&self) -> Vec<Vec<String>> {
        let guarantees = self
            .scenarios
            .iter()
            .take(1)
            .flat_map(|it| &it.verdicts)
            .map(|it| it.guarantee.to_string());
        let heading = ["scenario".to_owned()]
            .into_iter()
            .chain(guarantees)
            .chain(["arrived", "repeats"].map(str::to_owned));
        let row = |case: &Case| {
            let is_idle = |outcome| outcome == Outcome::NotRun && case.outcome != Outcome::NotRun;
            let cells = case.verdicts.iter().map(|it| {
                if is_idle(it.outcome) { "-".to_owned() } else { it.outcome.to_string() }
            });
            let counts = [case.arrived, case.repeats].map(|it| it.unwrap_or(0).to_string());
            [case.name.clone()].into_iter().chain(cells).chain(counts).collect()
        };
        [heading.collect()].into_iter().chain(self.scenarios.iter().map(row)).collect()
    }

    fn summary(&self) -> String {
        let count = |outcome| self.scenarios.iter().filter(|it| it.outcome == outcome).count();
        let counts = format!(
            "Scenarios: {} passed, {} failed, {} not run.",
            count(Outcome::Kept),
            count(Outcome::Broken),
            count(Outcome::NotRun)
        );
        self.error
            .iter()
            .fold(counts, |counts, error| format!("{counts} The test could not be made: {error}"))
    }

    /// The scenarios that have something to say, with the failures last. The summary has a reason that many share.
    fn remarkable(&self) -> Vec<&Case> {
        let shares_error =
            |case: &Case| case.verdicts.iter().all(|it| Some(&it.detail) == self.error.as_ref());
        let mut cases: Vec<_> = self
            .scenarios
            .iter()
            .filter(|it| !it.remarks().is_empty() && !shares_error(it))
            .collect();
        cases.sort_by_key(|it| it.outcome);
        cases
    }

    pub fn table(&self) -> String {
        let rows = self.rows();
        let width = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or(0);
        let line = |row: &Vec<String>| {
            let cells =
                row.iter().enumerate().map(|(column, cell)| format!("{cell:<0$}", width(column)));
            cells.collect::<Vec<_>>().join("  ").trim_end().to_owned()
        };
        let mut lines: Vec<_> = rows.iter().map(line).chain([DASH.to_owned()]).collect();
        for case in self.remarkable() {
            lines.push(format!("\n{}: {}", case.name, case.story));
            let repeat = case.repeat.iter().map(|it| format!("Repeat it: {it}"));
            lines.extend(case.remarks().into_iter().chain(repeat).map(|it| format!("  {it}")));
        }
        format!("{}\n\n{}", lines.join("\n"), self.summary())
    }

    /// One self-contained page. `timeline` draws a scenario that has failed.
    pub fn page<'a>(
        &self,
        tested: &str,
        timeline: impl Fn(&Case) -> Option<Timeline<'a>>,
    ) -> String {
        let class = |outcome| if outcome == Outcome::Kept { "verdict" } else { "verdict broken" };
        let mut parts = vec![
            format!("<p><code>{}</code></p>", escape(tested)),
            format!(r#"<p class="{}">{}</p>"#, class(self.outcome), escape(&self.summary())),
            r#"<div class="wide"><table>"#.to_owned(),
        ];
        for (index, row) in self.rows().iter().enumerate() {
            let cell = |text: &String| match text.as_str() {
                _ if index == 0 => format!("<th>{text}</th>"),
                "BROKEN" => format!(
                    r##"<td class="broken"><a href="#{}">{text}</a></td>"##,
                    escape(&row[0])
                ),
                _ => format!("<td>{}</td>", escape(text)),
            };
            parts.push(format!("<tr>{}</tr>", row.iter().map(cell).collect::<String>()));
        }
        parts.push(format!(r#"</table></div><p class="note">{DASH}</p>"#));
        let mut cases = self.remarkable();
        cases.sort_by_key(|it| std::cmp::Reverse(it.outcome));
        for case in cases {
            parts.push(format!(
                r#"<h2 class="scenario" id="{0}">{0}</h2><p>{1}</p>"#,
                escape(&case.name),
                escape(&case.story)
            ));
            parts.extend(case.remarks().iter().map(|it| {
                let is_broken =
                    case.broken().any(|broken| it.starts_with(&broken.guarantee.to_string()));
                format!(
                    r#"<p class="{}">{}</p>"#,
                    class(if is_broken { Outcome::Broken } else { Outcome::Kept }),
                    escape(it)
                )
            }));
            parts.extend(
                case.repeat
                    .iter()
                    .map(|it| format!("<p>Repeat it: <code>{}</code></p>", escape(it))),
            );
            parts.extend(timeline(case).map(|it| it.html()));
        }
        timeline::document("Crash test", &parts)
    }
}

const DASH: &str = "A dash marks a guarantee that the scenario does not put to the test.";
