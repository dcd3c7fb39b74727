//! What can happen to the relay's process and to its state directory.

use std::fs;
use std::io::ErrorKind;
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use booblik_sim::plan::Mode;
use booblik_sim::plan::bug::Bug;
use booblik_sim::plan::crash_point::CrashPoint;
use booblik_sim::plan::guarantee::Guarantee::{NoEarlyCheckpoint, NoLoss};
use fault_tests::{Relay, assert_says, until};

use crate::scene::{Scene, WINDOW_RECORDS};
use crate::{own_kafka, shared_kafka};

#[test]
#[ignore = "needs real Kafka: run ci/kafka-tests"]
fn a_kill_at_each_crash_point_loses_nothing() {
    let scene = Scene::new(shared_kafka(), true, &[]);
    let is_listing =
        |point: &CrashPoint| matches!(point, CrashPoint::BeforeList | CrashPoint::AfterList);
    let is_recurring = |point: &CrashPoint| {
        matches!(
            point,
            CrashPoint::AfterFetch
                | CrashPoint::BeforeSend
                | CrashPoint::MidSend
                | CrashPoint::AfterFlush
        ) || *point >= CrashPoint::BeforeCreate
    };
    let points = || CrashPoint::all(Mode::ToKafka).into_iter();
    scene.under_load(|| {
        // Only a start without a checkpoint lists the directory.
        for point in points().filter(is_listing).chain(points().filter(|point| !is_listing(point)))
        {
            scene.crash_at(point, 0, |_| {});
        }
        // Crash again while records flow. A reply takes several reads, and a start takes many
        // replies.
        for point in points().filter(is_recurring) {
            scene.crash_at(point, if point == CrashPoint::AfterFetch { 400 } else { 8 }, |_| {});
        }
    });
    assert_ne!(scene.recorded().finish(), []);
}

#[test]
#[ignore = "needs real Kafka: run ci/kafka-tests"]
fn a_kill_after_a_flush_repeats_exactly_the_flushed_records_until_the_save_is_renamed() {
    let kafka = shared_kafka();
    let flushed: Vec<_> = (100..350).map(|offset| (1, offset)).collect();
    // Before the 250 records, the victim makes one flush of one record, and two saves.
    for (point, skip, repeats) in [
        (CrashPoint::AfterFlush, 1, &flushed[..]),
        (CrashPoint::AfterWrite, 2, &flushed),
        (CrashPoint::AfterFsync, 2, &flushed),
        (CrashPoint::AfterRename, 2, &[]),
    ] {
        let scene = Scene::new(kafka.clone(), false, &[]);
        scene.append(1, 99, 0);
        scene.recorded().finish();
        scene.append(1, 1, 0);
        scene.crash_at(point, skip, |incarnation| {
            incarnation.checkpoints(&[0, 100, 0]);
            scene.append(1, 250, 0);
        });
        assert_eq!(scene.arrivals().len(), 350, "{point}");
        scene.append(1, 50, 0);
        assert_eq!(scene.shipped().finish(), repeats, "{point}");
    }
}

#[test]
#[ignore = "needs real Kafka: run ci/kafka-tests"]
fn the_shipped_binary_survives_fifty_kills_at_random_moments() {
    let (scene, mut rng) = (Scene::new(shared_kafka(), true, &[]), fastrand::Rng::with_seed(4));
    scene.under_load(|| {
        for _ in 0..50 {
            let incarnation = scene.shipped();
            // Most moments are counted from the first acknowledgement, and the others fall into the start.
            let is_in_flow = rng.u8(0..5) > 0;
            if is_in_flow {
                incarnation.relays(1);
            }
            sleep(Duration::from_micros(rng.u64(0..if is_in_flow { 150_000 } else { 30_000 })));
            incarnation.kill();
        }
    });
    assert_ne!(scene.shipped().finish(), [], "no kill fell between a flush and its checkpoint");
}

#[test]
#[ignore = "needs real Kafka: run ci/kafka-tests"]
fn sigterm_under_load_repeats_nothing() {
    let scene = Scene::new(shared_kafka(), false, &[]);
    scene.under_load(|| {
        for _ in 0..8 {
            let incarnation = scene.shipped();
            incarnation.relays(1000);
            incarnation.stop();
        }
    });
    assert_eq!(scene.shipped().finish(), []);
}

#[test]
#[ignore = "needs real Kafka: run ci/kafka-tests"]
fn a_second_relay_on_the_state_directory_sends_nothing_and_takes_over_after_a_kill() {
    let scene = Scene::new(shared_kafka(), true, &[]);
    scene.under_load(|| {
        let first = scene.shipped();
        for _ in 0..3 {
            first.relays(500);
            let log = Relay::spawn(&mut scene.shipped_command()).exits(1);
            assert_says(&log, &["another relay holds", "in.lock"]);
        }
        first.kill();
    });
    scene.shipped().finish();
}

#[test]
#[ignore = "needs real Kafka and a mount namespace: run ci/kafka-tests"]
fn a_full_state_disk_stops_the_sending_at_the_window_until_it_has_space() {
    let scene = Scene::new(shared_kafka(), true, &[]);
    // The relay gets a file system of 64 KiB that only it sees, and that ends with it.
    let (relay, mut command) = (scene.recorded_command(), Command::new("unshare"));
    command.args(["--map-root-user", "--mount", "sh", "-c"]);
    command.args([r#"mount -t tmpfs -o size=64k state "$STATE_DIR" && exec "$@""#, "-"]);
    command.arg(relay.get_program()).args(relay.get_args());
    command.env_clear().env("PATH", "/usr/bin:/bin");
    command.envs(relay.get_envs().map(|(name, value)| (name, value.unwrap())));
    scene.append_to_all(10, 0);
    let incarnation = scene.boot(&mut command, true);
    incarnation.catches_up();

    let dir = format!("/proc/{}/root{}", incarnation.id(), scene.state.path().display());
    let (filler, checkpoint) = (format!("{dir}/filler"), format!("{dir}/in.checkpoint"));
    let old = fs::read(&checkpoint).unwrap();
    assert_eq!(fs::write(&filler, vec![1; 1 << 17]).unwrap_err().kind(), ErrorKind::StorageFull);
    scene.append_to_all(5000, 0);
    incarnation.becomes_unready("No space left");
    let sent = 30 + u64::from(WINDOW_RECORDS);
    until(|| incarnation.stats().to_string(), || (incarnation.relayed() == sent).then_some(()));
    assert_eq!((scene.arrivals().len() as u64, fs::read(&checkpoint).unwrap()), (sent, old));

    fs::remove_file(filler).unwrap();
    assert_eq!(incarnation.finish(), []);
}

/// This test relies on nothing that the relay reports: the checker sees only the checkpoint file
/// and Kafka.
#[test]
#[ignore = "needs real Kafka: run ci/kafka-tests"]
fn a_planted_checkpoint_before_flush_really_loses_records_and_is_caught() {
    let mut scene = Scene::new(own_kafka(1), true, &[]);
    scene.bug = Some(Bug::CheckpointBeforeFlush);
    let incarnation = scene.shipped();
    incarnation.becomes_ready();
    scene.kafka.nodes[0].kill().unwrap();
    scene.append_to_all(300, 0);
    incarnation.checkpoints(&[300, 300, 300]);
    incarnation.kill();
    scene.kafka.nodes[0].revive().unwrap();
    scene.kafka.wait_for_leaders(&scene.topic).unwrap();

    scene.bug = None;
    let incarnation = scene.shipped();
    incarnation.catches_up();
    incarnation.stop();
    let violations = scene.violations(&scene.arrivals());
    let broken: Vec<_> = violations.iter().map(|violation| violation.guarantee).collect();
    assert_eq!(broken, [NoEarlyCheckpoint, NoLoss]);
}
