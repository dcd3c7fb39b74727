//! `booblik-sim` as a user runs it.
#![allow(clippy::unwrap_used)]

use std::process::Command;

/// The exit status, and standard output followed by standard error.
fn sim(arguments: &str) -> (i32, String) {
    let output = Command::new(env!("CARGO_BIN_EXE_booblik-sim"))
        .args(arguments.split(' '))
        .env("RELAY_START", "latest")
        .output()
        .unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
    )
}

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
fn a_bad_topic_list_is_bad_usage() {
    for topics in ["a:0", "a:x", "a/b:1", "a:1,"] {
        assert_eq!(sim(&format!("broker --listen 127.0.0.1:0 --topics {topics}")).0, 2, "{topics}");
    }
}
