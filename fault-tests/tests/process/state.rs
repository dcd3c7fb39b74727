//! The state directory, on a real file system.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::process::CommandExt;
use std::process::Command;

use fault_tests::{Relay, assert_says, payloads, until};
use rustix::process::{Signal, geteuid};

use crate::rig::{RELAY, Rig};

#[test]
fn the_original_relays_files_are_imported_once_and_left_untouched() {
    let rig = Rig::new();
    (0..3).for_each(|partition| rig.append(partition, 20));
    let files = [
        ("in-0.offset", "12"),
        ("in-0.offset.tmp", "1"),
        ("in-1.offset", "\u{feff}20\r\n"),
        ("other-2.offset", "junk"),
    ];
    for (name, text) in files {
        fs::write(rig.file(name), text).unwrap();
    }
    assert_says(&rig.catch_up("", 0), &[".offset files", "0:12 1:20"]);
    assert_says(&rig.catch_up("", 0), &["the checkpoint", "0:20 1:20 2:20"]);
    assert_eq!(rig.arrived(), [payloads(0, 12..20), payloads(2, 0..20)].concat());
    for (name, text) in files {
        assert_eq!(fs::read_to_string(rig.file(name)).unwrap(), text);
    }
    assert!(!fs::read_to_string(rig.file("in.checkpoint")).unwrap().contains("unknown"));
}

#[test]
fn an_empty_or_garbled_offset_file_is_refused() {
    let rig = Rig::new();
    rig.append(0, 5);
    for text in ["", "\0\0", "1x", &format!("{:<256}2", 1)] {
        fs::write(rig.file("in-1.offset"), text).unwrap();
        assert_says(&rig.catch_up("", 1), &["in-1.offset", "empty or garbled"]);
    }
    assert_eq!((rig.arrived().len(), rig.file("in.checkpoint").exists()), (0, false));
}

#[test]
fn a_damaged_checkpoint_is_refused_and_the_command_it_names_repairs_it() {
    let rig = Rig::new();
    rig.append(0, 12);
    rig.catch_up("", 0);
    let good = fs::read_to_string(rig.file("in.checkpoint")).unwrap();
    let mut log = String::new();
    for bad in [
        String::new(),
        "\0".repeat(good.len()),
        good[..good.len() / 2].to_owned(),
        good.replace("next 12", "next 1"),
    ] {
        fs::write(rig.file("in.checkpoint"), &bad).unwrap();
        log = rig.catch_up("", 1);
        assert_says(&log, &["in.checkpoint is damaged"]);
        assert_eq!(fs::read_to_string(rig.file("in.checkpoint")).unwrap(), bad);
    }
    assert_eq!(rig.arrived().len(), 12);
    rig.obey(&log);
    rig.catch_up("", 0);
    assert_eq!((rig.arrived().len(), rig.file("in.checkpoint.damaged").exists()), (24, true));
}

#[test]
fn a_good_checkpoint_beside_an_empty_temporary_file_is_used() {
    let rig = Rig::new();
    rig.append(0, 12);
    rig.catch_up("", 0);
    fs::write(rig.file("in.tmp"), "").unwrap();
    rig.catch_up("", 0);
    assert_eq!(rig.arrived(), payloads(0, 0..12));
}

#[test]
fn a_checkpoint_for_another_kafka_topic_or_a_link_to_nothing_is_no_first_start() {
    let rig = Rig::new();
    rig.catch_up("", 0);
    assert_says(
        &rig.catch_up("--kafka-topic elsewhere", 1),
        &["was made for", "out", "its own STATE_DIR"],
    );
    fs::remove_file(rig.file("in.checkpoint")).unwrap();
    symlink(rig.file("unmounted/in.checkpoint"), rig.file("in.checkpoint")).unwrap();
    assert_says(&rig.catch_up("", 1), &["link to nothing"]);
}

#[test]
fn a_second_relay_is_kept_off_the_checkpoint_until_the_first_is_killed() {
    let rig = Rig::new();
    let first = rig.start("");
    first.becomes_ready();
    assert_says(&rig.catch_up("", 1), &["another relay holds", "in.lock"]);
    drop(first);
    rig.catch_up("", 0);
}

#[test]
fn a_directory_that_refuses_writes_is_named_with_the_user_before_anything_is_sent() {
    let rig = Rig::new();
    rig.catch_up("", 0);
    rig.append(0, 5);
    // The checkpoint can be read and the lock taken, so only a save shows the problem.
    fs::set_permissions(rig.file("in.lock"), fs::Permissions::from_mode(0o666)).unwrap();
    fs::set_permissions(rig.file("in.checkpoint"), fs::Permissions::from_mode(0o644)).unwrap();
    // Root may write anywhere, so under root the test runs the relay as the user `nobody`, from a
    // directory which that user can reach.
    let uid = if geteuid().is_root() { 65534 } else { geteuid().as_raw() };
    assert!(Command::new("cp").arg(RELAY).arg(rig.file("relay")).status().unwrap().success());
    fs::set_permissions(rig.state.path(), fs::Permissions::from_mode(0o555)).unwrap();
    let mut command = Command::new(rig.file("relay"));
    command
        .env_clear()
        .envs(rig.command("").get_envs().map(|(name, value)| (name, value.unwrap())))
        .uid(uid);

    let log = Relay::spawn(&mut command).exits(1);
    fs::set_permissions(rig.state.path(), fs::Permissions::from_mode(0o755)).unwrap();
    assert_says(&log, &[rig.state.path().to_str().unwrap(), &format!("as uid {uid}"), "STATE_DIR"]);
    assert_eq!(rig.arrived().len(), 0);
}

#[test]
fn a_missing_directory_is_made_and_a_file_in_its_place_is_refused() {
    let rig = Rig::new();
    rig.catch_up(&format!("--state-dir {}", rig.file("a/b").display()), 0);
    let log = rig.catch_up(&format!("--state-dir {}", rig.file("a/b/in.checkpoint").display()), 1);
    assert_says(&log, &["cannot create", "must be a directory"]);
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "needs /dev/full")]
fn a_full_disk_keeps_the_old_position_stops_at_the_window_and_resumes_with_space() {
    let rig = Rig::new();
    rig.append(0, 10);
    let relay = rig.start("--window-records 100");
    relay.checkpoints(&[10, 0, 0]);
    let old = fs::read(rig.file("in.checkpoint")).unwrap();
    symlink("/dev/full", rig.file("in.tmp")).unwrap();
    rig.append(0, 1000);
    relay.becomes_unready("No space left");
    until(|| relay.stats().to_string(), || (relay.stats()["relayed"] == 110).then_some(()));
    assert_eq!((rig.arrived().len(), fs::read(rig.file("in.checkpoint")).unwrap()), (110, old));

    fs::remove_file(rig.file("in.tmp")).unwrap();
    relay.checkpoints(&[1010, 0, 0]);
    relay.becomes_ready();
    relay.signal(Signal::TERM);
    relay.exits(0);
    assert_eq!(rig.arrived(), payloads(0, 0..1010));
}

#[test]
fn a_lost_checkpoint_is_told_from_a_first_start_by_the_start_mark() {
    let rig = Rig::new();
    rig.append(0, 5);
    assert_says(&rig.catch_up("--start latest", 0), &["latest passes over 5 offsets"]);
    rig.append(0, 5);
    fs::remove_file(rig.file("in.checkpoint")).unwrap();
    // The sample of version 1 stands in for the mark that the relay left.
    let mark = fs::read_dir(&rig.state).unwrap().map(|it| it.unwrap().path());
    let mark: Vec<_> = mark.filter(|it| it.extension().is_some_and(|it| it == "started")).collect();
    assert_eq!(mark, [rig.file("in.67d2d021.started")]);
    fs::write(&mark[0], include_str!("../fixtures/v1.started")).unwrap();
    assert_says(&rig.catch_up("--start latest", 1), &["has run before", "offsets set"]);
    assert_says(&rig.ask("offsets set 1=0 --start latest --yes", 1), &["name all 3"]);
    assert_says(&rig.catch_up("", 0), &["stored position is lost", "RELAY_STATE=kafka"]);
    assert_eq!(rig.arrived().len(), 10);
}
