//! A broken invariant ends the process before anything more is stored.

use std::process::Command;
use std::{env, fs, thread};

use booblik_relay::app::{command_line, process};

const TEST: &str = "invariants::a_panic_on_any_thread_ends_the_process_with_status_101";

/// The test starts itself again as the relay's process, with a route that breaks an invariant.
#[test]
fn a_panic_on_any_thread_ends_the_process_with_status_101() {
    if let Some(stored) = env::var_os("STORED_AFTER_THE_PANIC") {
        let flags = "--direction booblik-to-kafka --booblik-topic in --kafka-topic out --kafka-bootstrap 127.0.0.1:1 --http-port 0";
        let (command, cli) = command_line::read(flags.split(' ').map(Into::into));
        process::main(&command, &cli, async |_| {
            thread::spawn(|| panic!("a broken invariant")).join().ok();
            fs::write(stored, "a position").unwrap();
            Ok(())
        });
        return;
    }
    let dir = tempfile::tempdir().unwrap();
    let stored = dir.path().join("stored");
    let child = Command::new(env::current_exe().unwrap())
        .args(["--exact", TEST])
        .env("STORED_AFTER_THE_PANIC", &stored)
        .output()
        .unwrap();
    let log = String::from_utf8_lossy(&child.stderr);
    assert_eq!((child.status.code(), stored.exists()), (Some(101), false), "{log}");
    assert!(log.contains("a broken invariant") && log.contains("please report it"), "{log}");
}
