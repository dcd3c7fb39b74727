//! Small histories, written out, with the verdicts that each must get.

use strum::VariantArray;

use super::*;
use crate::checker::verdict::{Outcome, Verdict};

/// Turns a line into its fact. `0-3` means offsets 0..3 of partition 0, and `0-3 new` those of a rewound log.
fn fact(line: &str, checker: &Outside) -> Vec<Fact> {
    let (verb, text) = line.split_once(' ').unwrap_or((line, ""));
    let (range, log) = text.split_once(' ').unwrap_or((text, "old"));
    let (from, to) = range.split_once('-').unwrap_or((range, range));
    let (partition, offsets) = (0, from.parse().unwrap_or(0)..to.parse().unwrap_or(0));
    let payloads = offsets.clone().map(|offset| format!("{log}{offset}").into_bytes()).collect();
    let records = Records { partition, first: offsets.start, payloads };
    let position = [(partition, Position::bare(offsets.start))].into();
    vec![match verb {
        // The destination numbers its records in its own way.
        "land" => return checker.identify(Records { first: 70, ..records }, Fact::Landed),
        "append" => Fact::Appended(records),
        "oversize" => Fact::Oversize(records),
        "take-back" => Fact::TakenBack(records),
        "fetch" => Fact::Fetched { partition, offsets },
        "remove" => Fact::Removed { partition, offsets },
        "rewind" => Fact::Rewound { partition, end: offsets.start },
        "resumed" => Fact::Loaded(position),
        "commit" => Fact::SaveCompleted(position),
        "damage" => Fact::Damaged(true),
        "say" => Fact::Logged(text.to_owned()),
        "exit" => Fact::Quit { status: text.to_owned(), is_success: text == "0" },
        "stall" => Fact::Stalled { ms: 20_000 },
        "sigterm" => Fact::Stopping,
        "sigkill" => Fact::Crashed(None),
        "boot" => Fact::Booted,
        "power-cut" => Fact::Fault(Fault::PowerCut),
        _ => unreachable!("{line}"),
    }]
}

/// Every history begins with offsets 0 to 2 relayed.
fn verdicts(rules: Rules, history: &str) -> Vec<Verdict> {
    let mut checker = Outside::new(rules);
    for line in format!("append 0-3; boot; fetch 0-3; land 0-3; {history}").split("; ") {
        for fact in fact(line, &checker) {
            checker.read(&Entry { at_ms: 0, fact });
        }
    }
    let mut guarantees = Guarantee::VARIANTS.to_vec();
    guarantees
        .retain(|&it| (it != ExactlyOnce || rules.exactly_once) && (it != Order || rules.ordered));
    checker.verdicts(&guarantees)
}

/// Each expected finding is the start of one broken verdict's text.
#[track_caller]
fn judge_under(rules: Rules, history: &str, expected: &[&str]) {
    let broken = verdicts(rules, history).into_iter().filter(|it| it.outcome == Outcome::Broken);
    let found: Vec<_> = broken.map(|it| format!("{} {it}", it.guarantee)).collect();
    let is_same = found.len() == expected.len()
        && found.iter().zip(expected).all(|(it, start)| it.starts_with(start));
    assert!(is_same, "{history}\n{found:#?}");
}

#[track_caller]
fn judge(history: &str, expected: &[&str]) {
    judge_under(Rules::default(), history, expected);
}

#[test]
fn a_record_is_lost_only_if_the_program_will_not_come_back_for_it() {
    let hole = "append 3-9; fetch 3-9; land 6-9; sigkill; boot";
    judge(&format!("{hole}; fetch 9"), &["no-loss p0 offsets 3 to 5 (3 in all)"]);
    judge(&format!("{hole}; fetch 3-9; land 3-9"), &[]);
    judge(
        &format!("{hole}; fetch 3-9; stall"),
        &["progress p0 offsets 3 to 5 (3 in all): the program kept running"],
    );
    judge(
        "append 3-5; fetch 3-5; land 3-5; take-back 3-5; append 5-6; fetch 5-6; land 5-6",
        &["no-loss p0 offsets 3 to 4"],
    );
}

#[test]
fn repeats_and_order_fail_only_a_program_that_promises_them() {
    let (history, strict) = (
        "append 3-5; land 4-5; land 2-4",
        Rules { exactly_once: true, ordered: true, ..Rules::default() },
    );
    judge(history, &[]);
    judge_under(strict, history, &["order p0 offset 3", "exactly-once p0 offset 2"]);
    judge(&["land 2-3"; 5].join("; "), &["progress p0 offset 2: these keep arriving"]);
    judge(&["boot; land 2-3"; 9].join("; "), &[]);
}

#[test]
fn a_replay_is_truncated_only_before_a_position_that_a_restart_has_shown() {
    judge("resumed 2; boot; land 1-3", &["no-truncated-replay p0 offset 1:"]);
    judge("resumed 2; boot; land 2-3", &[]);
    let outcome = |history| {
        verdicts(Rules::default(), history)
            .iter()
            .find(|it| it.guarantee == NoTruncatedReplay)
            .unwrap()
            .outcome
    };
    assert_eq!(
        (outcome("resumed 2; boot"), outcome("resumed 0; boot"), outcome("boot")),
        (Outcome::Kept, Outcome::NotRun, Outcome::NotRun)
    );
}

#[test]
fn an_unknown_payload_is_named_by_its_place_in_the_destination() {
    judge("land 2-5", &["no-invention p0 offsets 71 to 72"]);
}

#[test]
fn a_commit_may_not_pass_a_missing_record() {
    judge("append 3-6; land 3-4; commit 6; land 4-6", &["no-early-checkpoint p0 offsets 4 to 5"]);
    judge("append 3-6; land 3-4; commit 4; land 4-6", &[]);
}

#[test]
fn stopping_with_an_error_is_told_apart_from_skipping_in_silence() {
    let gap = "append 3-9; remove 0-7";
    judge(&format!("{gap}; exit 1"), &[]);
    judge(&format!("{gap}; say offset 3 is gone."), &[]);
    judge(
        &format!("say at offset 0; {gap}; say at offset 3; stall"),
        &["progress p0 offsets 3 to 8"],
    );
    judge(&format!("{gap}; say at 12:00:01.3 all is well; stall"), &["progress p0 offsets 3 to 8"]);
    judge(
        &format!("{gap}; exit 0"),
        &[
            "progress p0 offsets 3 to 8 (6 in all): at a fault that passes, the program ended without",
        ],
    );
    judge(
        &format!("{gap}; fetch 7-9; land 7-9"),
        &["no-silent-skip p0 offsets 3 to 6 (4 in all): the program skipped these in silence"],
    );
    judge(
        "rewind 1; append 1-5 new; fetch 3-5; land 3-5 new",
        &["no-silent-skip p0 offsets 1 to 2"],
    );
    judge("rewind 0; append 0-5 new; say errors=0; stall", &["progress p0 offsets 0 to 4"]);
    judge("rewind 1; append 1-5 new; fetch 0-5; land 0-1; land 1-5 new", &[]);
    judge(
        "append 3-6; oversize 4-5; fetch 3-6; land 3-4; land 5-6; boot; fetch 6",
        &["no-loss p0 offset 4: the program skipped"],
    );
}

#[test]
fn a_skip_is_allowed_only_by_the_flag_and_only_if_both_ends_are_named() {
    let (skip, may_skip) = (
        |line| format!("append 3-9; remove 0-7; say {line}; fetch 7-9; land 7-9"),
        Rules { may_skip: true, ..Rules::default() },
    );
    judge(
        &skip("skipped 3 to 6"),
        &["no-silent-skip p0 offsets 3 to 6 (4 in all): the program named these"],
    );
    judge_under(may_skip, &skip("skipped 3 to 6"), &[]);
    judge_under(may_skip, &skip("skipped 3..7"), &[]);
    judge_under(may_skip, &skip("reset to 7"), &["no-silent-skip p0 offsets 3 to 6"]);
}

#[test]
fn an_exit_needs_a_cause_or_a_supervisor() {
    judge(
        "say no broker; exit 1; boot",
        &[
            "progress at a fault that passes, the program stopped with an error (1); it last wrote: no broker",
        ],
    );
    judge_under(Rules { supervised: true, ..Rules::default() }, "exit 1; boot", &[]);
    judge("damage; append 3-4; exit 1", &[]);
    judge("sigterm; exit 143", &[]);
    judge("power-cut; boot; exit 1", &["progress after a power cut, the program stopped"]);
    judge(
        "append 3-4; stall; sigterm; sigkill",
        &["progress p0 offset 3: the program kept running"],
    );
    judge("sigterm; sigkill", &["progress the program did not end after SIGTERM"]);
}
