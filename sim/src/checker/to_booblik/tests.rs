//! Small histories, written out, with the findings that each must get.

use booblik_relay::core::error::RunError;
use booblik_relay::core::halt::{Cause, Halt, Loss};

use super::*;
use crate::checker::check;
use crate::history::message::Message;
use crate::history::{Entry, Records};
use crate::plan::guarantee::Guarantee::{self, BoundedDuplicates, NoInvention, NoLoss, Order};

/// Judges a list of steps, each a verb and its numbers. Kafka holds offsets 0, 1, 3 and 4, all with
/// one key that belongs in booblik's partition 1. With `has_tombstone`, offset 3 has no value.
fn findings(has_tombstone: bool, skips: bool, steps: &str) -> Vec<Guarantee> {
    let message = |offset: u64| Message {
        offset,
        key: Some(b"user-1".to_vec()),
        value: Some(offset.to_string().into_bytes()).filter(|_| !has_tombstone || offset != 3),
        ..Message::default()
    };
    let mut facts = vec![
        Fact::BooblikPartitions(3),
        Fact::Produced { partition: 0, messages: [0, 1, 3, 4].map(message).into(), end: 6 },
        Fact::Booted,
        Fact::Assigned([(0, vec![0]), (1, vec![])].into()),
        Fact::Committed { relay: Some(0), offsets: [(0, 0)].into() },
    ];
    let mut written = 0;
    for step in steps.split(", ") {
        let (verb, numbers) = step.split_once(' ').unwrap_or((step, "0"));
        let numbers: Vec<u64> = numbers.split(' ').map(|it| it.parse().unwrap()).collect();
        let commit =
            |relay| Fact::Committed { relay: Some(relay), offsets: [(0, numbers[0])].into() };
        let loss = |cause| Loss { offsets: numbers[0]..numbers[1], cause };
        facts.push(match verb {
            "write" | "misplace" => {
                let payloads = numbers.iter().map(|it| it.to_string().into_bytes()).collect();
                written += numbers.len() as u64;
                let first = written - numbers.len() as u64;
                Fact::Stored(Records { partition: (verb == "write").into(), first, payloads })
            }
            "cut" => Fact::Rewound { partition: 1, end: numbers[0] },
            "commit" => commit(0),
            "intrude" => commit(1),
            "expire" => Fact::Expired { partition: 0, start: numbers[0] },
            "skip-gap" => Fact::Skipped { partition: 0, loss: loss(Cause::Expired) },
            "skip-bad" => Fact::Skipped { partition: 0, loss: loss(Cause::NoValue) },
            "halt" => Fact::Halted { partition: 0, halt: Halt::Loss(loss(Cause::NoValue)) },
            "crash" => Fact::Crashed(None),
            "expelled" => Fact::Fault(Fault::SessionExpired),
            "lost" => Fact::Released(Release::Lost),
            "wait" => Fact::Logged(numbers[0].to_string()),
            "stop" => Fact::Stopping,
            "undrained" => Fact::Exited(Err(RunError::Undrained(1))),
            "second" => Fact::OfRelay(1, Box::new(Fact::Booted)),
            "boot" => Fact::Booted,
            "assign" => Fact::Assigned([(0, vec![0])].into()),
            "exit" => Fact::Exited(Ok(())),
            _ => panic!("{step}"),
        });
    }
    facts.push(Fact::Ended { unready: Vec::new() });
    let mut at_ms = 0;
    let entry = |fact| {
        at_ms += if let Fact::Logged(ms) = &fact { ms.parse().unwrap() } else { 0 };
        Entry { at_ms, fact }
    };
    let history: Vec<_> = facts.into_iter().map(entry).collect();
    let setup = Setup {
        window_records: 2,
        until_caught_up: steps.contains("second"),
        skip_gaps: skips,
        skip_bad_records: skips,
        to_booblik: Some(ToBooblik::default()),
        ..Setup::default()
    };
    check(&setup, &history).iter().map(|violation| violation.guarantee).collect()
}

#[test]
fn what_booblik_holds_and_the_group_commits() {
    for (steps, expected) in [
        ("write 0 1 3 4, commit 6", &[][..]),
        ("write 0 1, commit 4, write 3 4, commit 6", &[NoEarlyCheckpoint]),
        ("write 0 1 3 4, commit 7", &[NoEarlyCheckpoint, Progress]),
        ("write 0 1 3 4, commit 5", &[Progress]),
        ("write 0 1 3 4, commit 6, cut 3", &[NoLoss]),
        ("write 0 1 3 4, cut 3, write 4, commit 6", &[]),
        ("write 0 1 3 4 2, commit 6", &[NoInvention]),
        ("write 0 3 1 4, commit 6", &[Order]),
        ("write 0 1 3, misplace 4, commit 6", &[Order]),
        ("write 0 1 1 3 4, commit 6", &[BoundedDuplicates]),
        ("write 0 1, crash, write 0 1 3 4, commit 6", &[]),
        ("write 0 1 3, crash, write 0 1 3 4, commit 6", &[BoundedDuplicates]),
        // A fault excuses neither what was committed before it, nor a record twice, nor a repeat before it.
        ("write 0 1, commit 2, crash, write 1 3 4, commit 6", &[BoundedDuplicates]),
        ("write 0, crash, write 0 0 1 3 4, commit 6", &[BoundedDuplicates]),
        ("write 0 0 1, crash, write 3 4, commit 6", &[BoundedDuplicates]),
        ("write 0 1 3 4, commit 6, expelled, stop, undrained", &[]),
        ("write 0 1 3 4, commit 6, expelled, wait 60000, stop, undrained", &[Progress]),
        ("write 0 1, lost, write 0 1 3 4, commit 6", &[BoundedDuplicates]),
        ("write 0 1, expelled, lost, write 0 1 3 4, commit 6", &[]),
        ("write 0 1 3 4, commit 4, commit 1, commit 6", &[NoTruncatedReplay]),
        ("write 0 1 3 4, intrude 6", &[NoTruncatedReplay]),
        ("expire 3, write 3 4, commit 6", &[NoSilentSkip, NoLoss]),
        ("write 0 1 3 4, commit 6, exit", &[Progress]),
        // A second relay does not excuse one that exits before its own partitions have caught up.
        ("second, boot, assign, write 0 1 3 4, commit 6, exit", &[]),
        ("second, boot, assign, write 0 1, commit 2, exit, write 3 4, commit 6", &[Progress]),
    ] {
        assert_eq!(findings(false, false, steps), expected, "{steps}");
    }
}

#[test]
fn a_skip_or_a_halt_needs_its_cause_and_its_policy() {
    for (has_tombstone, skips, steps, expected) in [
        (false, true, "expire 3, skip-gap 0 3, write 3 4, commit 6", None),
        (false, false, "expire 3, skip-gap 0 3, write 3 4, commit 6", Some(NoLoss)),
        (false, true, "expire 1, skip-gap 0 3, write 3 4, commit 6", Some(NoLoss)),
        (true, true, "write 0 1 4, skip-bad 3 4, commit 6", None),
        (true, true, "write 0 1, skip-bad 3 5, commit 6", Some(NoLoss)),
        (true, false, "write 0 1, halt 3 4, commit 2", None),
        (true, false, "write 0 1, halt 3 4, commit 1", Some(Progress)),
        (true, true, "write 0 1, halt 3 4, commit 2", Some(Progress)),
        (false, false, "write 0 1, halt 3 4, commit 2", Some(Progress)),
    ] {
        assert_eq!(findings(has_tombstone, skips, steps).first().copied(), expected, "{steps}");
    }
}
