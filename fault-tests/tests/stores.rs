//! The files of the state directory, on a real disk.
#![allow(clippy::unwrap_used)]

use std::fs;

use booblik_relay::app::cli::Cli;
use booblik_relay::app::command_line;
use booblik_relay::core::{ErrorKind, Origin, Position, Positions};
use booblik_relay::ports::{Adapters, Handover, OffsetStore, StartMark};
use tempfile::TempDir;

fn with_state_dir(test: impl AsyncFnOnce(&Cli)) {
    let dir = TempDir::new().unwrap();
    let flags = "--direction booblik-to-kafka --booblik-topic t --kafka-topic t --kafka-bootstrap 127.0.0.1:1 --state-dir";
    let (_, cli) = command_line::read(flags.split(' ').map(Into::into).chain([dir.path().into()]));
    tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(test(&cli));
}

#[test]
fn positions_are_neither_loaded_nor_handed_over_while_a_relay_owns_them() {
    with_state_dir(async |cli| {
        let (mut owner, positions) =
            (cli.wiring().checkpoint(), Positions::from([(0, Position::bare(7))]));
        owner.load().await.unwrap();
        owner.save(&positions).await.unwrap();
        for refused in
            [cli.wiring().checkpoint().load().await, cli.wiring().handover().hand_over().await]
        {
            let text = refused.unwrap_err().to_string();
            assert!(text.starts_with("another relay holds") && text.contains("t.lock"), "{text}");
        }
        drop(owner);
        let expected = Ok((positions, Origin::Checkpoint));
        assert_eq!(cli.wiring().handover().hand_over().await, expected);

        // A replica may be unable to take the lock for other reasons, as on a read-only mount.
        fs::remove_file(cli.state_dir.join("t.lock")).unwrap();
        fs::create_dir(cli.state_dir.join("t.lock")).unwrap();
        assert_eq!(cli.wiring().handover().hand_over().await, expected);
    });
}

#[test]
fn a_damaged_checkpoint_is_copied_aside_and_an_overlong_offset_file_is_not_cut_short() {
    with_state_dir(async |cli| {
        let file = |name| cli.state_dir.join(name);
        let padding = " ".repeat(booblik_relay::format::offset_file::MAX_FILE_BYTES - 1);
        fs::write(file("t-0.offset"), format!("{padding}1")).unwrap();
        assert_eq!(cli.wiring().checkpoint().peek().await.unwrap().0[&0].next, 1);
        fs::write(file("t-0.offset"), padding + "12").unwrap();
        assert_eq!(cli.wiring().checkpoint().peek().await.unwrap_err().kind, ErrorKind::Damaged);

        fs::write(file("t.checkpoint"), "garbled").unwrap();
        cli.wiring().checkpoint().keep_damaged().await.unwrap();
        assert_eq!(fs::read(file("t.checkpoint.damaged")).unwrap(), b"garbled");
    });
}

#[test]
fn a_start_mark_keeps_the_last_topic_id_and_says_when_it_cannot_be_written() {
    with_state_dir(async |cli| {
        let mark = cli.wiring().start_mark();
        assert_eq!(mark.read().await, None);
        for topic_id in [None, Some(7), Some(u128::MAX)] {
            mark.write(topic_id).await.unwrap();
            assert_eq!(mark.read().await, Some(topic_id));
        }
        let name = fs::read_dir(&cli.state_dir).unwrap().next().unwrap().unwrap().path();
        fs::create_dir(format!("{}~", name.display())).unwrap();
        assert!(mark.write(Some(8)).await.is_err());
    });
}
