//! Writes results as JUnit XML: a suite for each scenario, and a case for each guarantee.

use super::escape;
use super::results::{Case, Results};
use crate::checker::verdict::Outcome;

impl Results {
    pub fn junit(&self) -> String {
        // Without this, a test that could not be made would show as nothing worse than skipped.
        let error = self.error.iter().map(|error| {
            let case = format!(r#"<testcase classname="{}" name="setup"><error message="{}"/></testcase>"#, self.command, escape(error));
            format!("  <testsuite name=\"setup\" tests=\"1\" failures=\"0\" errors=\"1\">\n    {case}\n  </testsuite>\n")
        });
        let suites: String =
            self.scenarios.iter().map(|it| suite(self.command, it)).chain(error).collect();
        format!(
            "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites name=\"{}\">\n{suites}</testsuites>\n",
            self.command
        )
    }
}

fn suite(command: &str, case: &Case) -> String {
    let (name, count) = (escape(&case.name), |outcome| {
        case.verdicts.iter().filter(|it| it.outcome == outcome).count()
    });
    let mut lines = vec![format!(
        r#"  <testsuite name="{name}" tests="{}" failures="{}" errors="0" skipped="{}" time="{}">"#,
        case.verdicts.len(),
        count(Outcome::Broken),
        count(Outcome::NotRun),
        case.seconds
    )];
    for verdict in &case.verdicts {
        let message = escape(&verdict.to_string());
        let body = match verdict.outcome {
            Outcome::Kept if message.is_empty() => String::new(),
            Outcome::Kept => format!("<system-out>{message}</system-out>"),
            Outcome::NotRun => format!(r#"<skipped message="{message}"/>"#),
            Outcome::Broken => {
                let (story, repeat) =
                    (escape(&case.story), escape(case.repeat.as_deref().unwrap_or_default()));
                format!("<failure message=\"{message}\">{story}\nRepeat it: {repeat}</failure>")
            }
        };
        lines.push(format!(
            r#"    <testcase classname="{command}.{name}" name="{}">{body}</testcase>"#,
            verdict.guarantee
        ));
    }
    lines.join("\n") + "\n  </testsuite>\n"
}
