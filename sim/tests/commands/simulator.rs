//! The demo, and the simulator's commands.

use crate::{broken, json_in, read, sim, sim_in};

/// The number after `label`, on the line that starts with it.
fn figure(output: &str, label: &str) -> u64 {
    let line = output.lines().find_map(|line| line.trim().strip_prefix(label));
    line.and_then(|rest| rest.split_whitespace().next()).unwrap().parse().unwrap()
}

#[test]
fn the_demo_repeats_records_and_loses_none() {
    let (status, output) = sim("demo");
    assert_eq!(
        (status, figure(&output, "arrived"), figure(&output, "lost")),
        (0, 30_000, 0),
        "{output}"
    );
    assert!((1..=2000).contains(&figure(&output, "repeated")), "{output}");
}

#[test]
fn the_demo_counts_a_loss_and_fails() {
    let (status, output) = sim("demo --bug drop-under-backpressure");
    assert_eq!(
        (status, figure(&output, "arrived") + figure(&output, "lost")),
        (1, 30_000),
        "{output}"
    );
    assert!(figure(&output, "lost") > 0);
}

#[test]
fn a_failing_run_prints_a_command_that_replays_the_same_violation() {
    let dir = tempfile::tempdir().unwrap();
    let (status, output) = sim_in(dir.path(), "run --seeds 0..1000 --bug NO_DIRECTORY_FSYNC");
    let violation =
        output.lines().find(|line| line.starts_with("no-truncated-replay is broken")).unwrap();
    let command =
        output.lines().find_map(|line| line.strip_prefix("Replay it: booblik-sim ")).unwrap();
    let (replayed, trace) = sim_in(dir.path(), command);
    assert_eq!((status, replayed, trace.contains(violation)), (1, 1, true), "{trace}");
    assert!(read(dir.path(), "timeline.html").contains(violation));
}

#[test]
fn a_passing_run_counts_its_seeds_and_faults() {
    let (status, output) = sim("run --seeds 10..30");
    assert_eq!((status, figure(&output, "Every guarantee held in")), (0, 20));
    assert!(output.contains("power-cut") && output.contains("after-flush"), "{output}");
}

#[test]
fn a_trace_is_the_same_in_every_process() {
    for seed in 0..10 {
        let arguments = format!("replay --seed {seed}");
        let first = sim(&arguments);
        assert!(
            first.0 == 0 && first.1.contains("all faults healed") && first == sim(&arguments),
            "seed {seed}"
        );
    }
}

#[test]
fn bugs_are_listed_with_the_name_first() {
    let (_, output) = sim("bugs");
    assert!(output.lines().count() >= 10);
    for name in output.lines().filter_map(|line| line.split(' ').next()) {
        assert!(sim(&format!("replay --seed 0 --bug {name}")).0 < 2, "{name}");
    }
}

#[test]
fn bad_seeds_bugs_and_plans_are_bad_usage() {
    for arguments in [
        "run --seeds 5..5",
        "run --seeds 9",
        "run --bug nothing",
        "replay",
        "replay missing.json",
        "replay Cargo.toml",
    ] {
        assert_eq!(sim(arguments).0, 2, "{arguments}");
    }
}

#[test]
fn run_and_explore_report_as_json_and_junit() {
    let dir = tempfile::tempdir().unwrap();
    let (status, results) = json_in(dir.path(), "run --seeds 0..2 --json --junit a.xml");
    assert_eq!(
        (status, results["outcome"].as_str(), read(dir.path(), "a.xml").contains("<failure")),
        (0, Some("kept"), false)
    );
    for command in ["run", "explore --singles"] {
        let (status, results) = json_in(
            dir.path(),
            &format!("{command} --bug checkpoint-before-flush --json --junit a.xml"),
        );
        assert_eq!(
            (status, broken(&results)[0]["guarantee"].as_str()),
            (1, Some("no-early-checkpoint"))
        );
        assert!(read(dir.path(), "a.xml").contains(r#"name="no-early-checkpoint"><failure"#));
    }
}
