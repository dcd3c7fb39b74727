//! Replicas that come, go, die and stand still while records flow.

use std::fs;
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use booblik_sim::plan::crash_point::CrashPoint;
use booblik_sim::real::victim::PARKED;
use fault_tests::{Relay, meanwhile, until};
use rustix::process::Signal;
use tempfile::NamedTempFile;

use super::{assignment, reach};
use crate::scene::Scene;
use crate::shared_kafka;

/// Shortens the session, because many takeovers would otherwise take minutes.
pub(super) fn hasty(mut command: Command) -> Command {
    command.args(["-X", "session.timeout.ms=2000", "-X", "heartbeat.interval.ms=200"]);
    command
}

fn stop(replica: Relay) -> String {
    replica.signal(Signal::TERM);
    replica.exits(0)
}

/// Runs a replica until it has come to a crash point, and leaves it standing there.
fn park(scene: &Scene, point: CrashPoint) -> Relay {
    let output = NamedTempFile::new().unwrap();
    let mut command = hasty(scene.replica_of(scene.victim(Some(point), 3, false)));
    let replica = Relay::spawn(command.stdout(output.reopen().unwrap()));
    let is_parked = || fs::read_to_string(&output).unwrap().contains(PARKED).then_some(());
    until(|| format!("{point} after:\n{}", replica.log()), is_parked);
    replica
}

#[test]
#[ignore = "needs real Kafka: run ci/kafka-tests"]
fn three_replicas_killed_paused_and_rescaled_thirty_times_deliver_each_record_once() {
    let scene = Scene::new(shared_kafka(), true, &[]);
    let start = || Relay::spawn(&mut hasty(scene.replica_command()));
    let mut rng = fastrand::Rng::with_seed(8);
    let mut points = [
        CrashPoint::AfterFlush,
        CrashPoint::BeforePosition,
        CrashPoint::AfterPosition,
        CrashPoint::BeforeCommit,
        CrashPoint::AfterCommit,
    ]
    .into_iter();
    let mut replicas = vec![start(), start(), start()];
    let work = || {
        for disruption in 0..30 {
            reach(&replicas, &scene.ends());
            sleep(Duration::from_millis(rng.u64(..100)));
            let chosen = replicas.swap_remove(rng.usize(..replicas.len()));
            match disruption % 6 {
                0 | 3 => drop(chosen),
                1 | 4 => {
                    // The stopped replica wakes after the others have taken over, or while they do.
                    chosen.signal(Signal::STOP);
                    if disruption % 6 == 1 {
                        reach(&replicas, &scene.ends())
                    } else {
                        sleep(Duration::from_millis(rng.u64(1800..2600)))
                    }
                    chosen.signal(Signal::CONT);
                    replicas.push(chosen);
                }
                2 => {
                    stop(chosen);
                    stop(replicas.swap_remove(0));
                    reach(&replicas, &scene.ends());
                }
                _ => {
                    stop(chosen);
                    drop(park(&scene, points.next().unwrap()));
                }
            }
            replicas.resize_with(3, start);
        }
    };
    meanwhile(|| scene.append_to_all(5, 0), work);
    assert!(scene.finish(replicas) > 0, "no kill found a transaction open");
}

#[test]
#[ignore = "needs real Kafka: run ci/kafka-tests"]
fn adding_and_stopping_replicas_aborts_nothing_and_needs_no_disk() {
    let scene = Scene::new(shared_kafka(), false, &[]);
    let mut replicas = Vec::new();
    scene.under_load(|| {
        for count in [1, 2, 3, 2, 1] {
            replicas.drain(..replicas.len().saturating_sub(count)).for_each(|it| drop(stop(it)));
            replicas.resize_with(count, || scene.replica());
            reach(&replicas, &scene.ends());
            for replica in &replicas {
                let has_series = |at| {
                    replica
                        .metric(&format!("lag_records{{partition=\"{at}\",topic=\"in\"}}"))
                        .is_some()
                };
                let is_so = || {
                    (0..3)
                        .all(|at| has_series(at) == assignment(replica).contains_key(&at))
                        .then_some(())
                };
                until(|| replica.get("/metrics").1, is_so);
                replica.becomes_ready();
            }
        }
    });
    assert_eq!((scene.finish(replicas), fs::read_dir(&scene.state).unwrap().count()), (0, 0));
}

#[test]
#[ignore = "needs real Kafka: run ci/kafka-tests"]
fn by_default_another_takes_over_from_a_paused_and_from_a_killed_replica() {
    let scene = Scene::new(shared_kafka(), true, &[]);
    let mut replicas = vec![scene.replica(), scene.replica()];
    let work = || {
        for signal in [Signal::STOP, Signal::KILL] {
            reach(&replicas, &scene.ends());
            let (gone, since) = (replicas.remove(0), Instant::now());
            gone.signal(signal);
            sleep(Duration::from_millis(500));
            reach(&replicas, &scene.ends());
            println!("after {signal:?}, the other had caught up in {:.1?}", since.elapsed());
            if signal == Signal::STOP {
                gone.signal(Signal::CONT);
                gone.logs("did not hear from this replica");
                replicas.push(gone);
            }
        }
    };
    meanwhile(|| scene.append_to_all(5, 0), work);
    scene.finish(replicas);
}
