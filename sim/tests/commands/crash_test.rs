//! The command line of `crash-test`: its exit statuses, its reports, and how it treats the program.

use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use booblik_sim::real::victim::KillOnDrop;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;

use crate::{SIM, broken, command, json_in, read, sim, sim_in};

#[test]
fn bad_usage_exits_2_and_names_the_remedy() {
    for (arguments, remedy) in [
        ("", "name the program after --"),
        ("--only tombstone -- true", "--list shows the names"),
        ("--env X -- true", "write NAME=VALUE"),
        ("--junit missing/a.xml -- true", "cannot write missing/a.xml"),
        ("--bug kept-budget", "needs the simulator"),
        ("--kafka localhost -- true", "as in 127.0.0.1:9092"),
        ("--kafka 127.0.0.1:1 -- true", "needs --direction kafka-to-booblik"),
    ] {
        let (status, output) = sim(&format!("crash-test {arguments}"));
        assert!(status == 2 && output.contains(remedy), "{arguments}: {output}");
    }
    let (status, results) = json_in(Path::new("."), "crash-test --json --only typo -- true");
    assert!(status == 2 && results["error"].as_str().unwrap().contains("no scenario"));
}

#[test]
fn a_program_that_relays_nothing_never_passes() {
    let dir = tempfile::tempdir().unwrap();
    for (program, reason) in [
        ("true", "It has exited"),
        ("sleep 600", "has relayed nothing"),
        ("./missing", "./missing: "),
    ] {
        let (status, results) = json_in(
            dir.path(),
            &format!("crash-test --patience 3 --json --junit a.xml -- {program}"),
        );
        assert_eq!((status, results["outcome"].as_str()), (2, Some("not-run")));
        assert!(results["error"].as_str().unwrap().contains(reason), "{results}");
        assert!(read(dir.path(), "a.xml").contains("<error message="));
    }
}

#[test]
fn a_program_is_not_blamed_for_the_time_that_tracing_costs() {
    let dir = tempfile::tempdir().unwrap();
    let script = format!("test -e started || sleep 4; touch started; exec {SIM} victim");
    let line = format!("crash-test --patience 3 --only power-cut -- sh -c '{script}'");
    let (status, output) = sim_in(dir.path(), &line);
    assert!(status == 0 && output.contains("1 passed"), "{output}");
}

#[test]
fn placeholders_are_filled_and_the_programs_output_stays_text() {
    let dir = tempfile::tempdir().unwrap();
    let script = r#"test "$1 $A" = "$STATE_DIR $BOOBLIK_HOST:$BOOBLIK_PORT" && printf "<b>&\033[1m\377 $RELAY_START.""#;
    let flags = "--only Clean_Run --env A={booblik} --junit a.xml --html a.html";
    let (_, output) =
        sim_in(dir.path(), &format!("crash-test {flags} -- sh -c '{script}' sh {{state}}"));
    assert!(output.contains("it last wrote: <b>& [1m\u{fffd} ."), "{output}");
    for report in ["a.xml", "a.html"].map(|name| read(dir.path(), name)) {
        assert!(
            report.contains("wrote: &lt;b&gt;&amp; [1m") && !report.contains("<b>"),
            "{report}"
        );
    }
}

#[test]
fn a_failure_has_its_offsets_in_each_report_and_a_command_that_repeats_it() {
    let dir = tempfile::tempdir().unwrap();
    let flags = "--only clean-run,rewound-log --env 'A=b c' --junit a.xml --html a.html";
    let (status, output) =
        sim_in(dir.path(), &format!("crash-test {flags} -- {SIM} victim --bug no-rewind-check"));
    let offsets = "p0 offsets 136 to 435 (300 in all)";
    assert!(
        status == 1 && output.contains(offsets) && output.contains("1 passed, 1 failed, 0 not run"),
        "{output}"
    );
    let (xml, page) = (read(dir.path(), "a.xml"), read(dir.path(), "a.html"));
    assert!(
        xml.contains(&format!(r#"name="no-silent-skip"><failure message="{offsets}"#)),
        "{xml}"
    );
    assert_eq!(
        (page.matches("<h2>Partition").count(), page.matches("<title>offsets 136 to 435").count()),
        (3, 1)
    );

    let repeat = output
        .lines()
        .find_map(|it| it.strip_prefix("  Repeat it: booblik-sim crash-test"))
        .unwrap();
    let (status, results) = json_in(dir.path(), &format!("crash-test --json {repeat}"));
    assert_eq!((status, results["scenarios"].as_array().unwrap().len()), (1, 1));
    assert_eq!(
        broken(&results)[0]["offsets"],
        json!([{"partition": 0, "first": 136, "last": 435}])
    );
}

#[test]
fn a_round_is_repeated_by_its_own_seed() {
    let play = |flags| {
        json_in(
            Path::new("."),
            &format!(
                "crash-test --json --only clean-run,kill-after-ack,leaders-move {flags} -- {SIM} victim"
            ),
        )
    };
    let ((status, all), (_, last)) = (play("--seed 4 --rounds 2"), play("--seed 5"));
    let (all, last) = (&all["scenarios"], &last["scenarios"][0]);
    assert_eq!((status, &all[1]["name"], &all[1]["story"]), (0, &last["name"], &last["story"]));
    assert_ne!(all[0]["story"], all[1]["story"]);
}

fn eventually(holds: impl Fn() -> bool) -> bool {
    (0..6000).any(|_| {
        std::thread::sleep(Duration::from_millis(10));
        holds()
    })
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "needs /proc")]
fn the_programs_children_end_however_the_harness_does() {
    for (signal, scenario, status) in [
        (Signal::INT, "clean-run", Some(2)),
        (Signal::TERM, "power-cut", Some(2)),
        (Signal::KILL, "clean-run", None),
    ] {
        let dir = tempfile::tempdir().unwrap();
        let script = r#"trap "" INT TERM HUP; sleep 100 & echo $! >new; mv new pid; wait"#;
        let mut command = command(
            dir.path(),
            &format!("crash-test --only {scenario} --patience 100 -- timeout 100 sh -c '{script}'"),
        );
        let mut harness = KillOnDrop(
            command
                .env("TMPDIR", dir.path())
                .stdout(Stdio::null())
                .stderr(Stdio::null())
                .spawn()
                .unwrap(),
        );
        assert!(eventually(|| dir.path().join("pid").exists()));
        // A zombie has no working directory.
        let is_alive =
            || std::fs::read_link(format!("/proc/{}/cwd", read(dir.path(), "pid").trim())).is_ok();
        assert!(is_alive());
        kill_process(Pid::from_child(&harness.0), signal).unwrap();
        assert_eq!(harness.0.wait().unwrap().code(), status);
        assert!(eventually(|| !is_alive()), "{signal:?}");
    }
}
