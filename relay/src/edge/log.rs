//! Standard error: log lines, and on a terminal a progress bar below them.

use std::io::{self, Write};
use std::sync::LazyLock;

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};

use super::cli::Cli;

pub(super) static PROGRESS: LazyLock<ProgressBar> = LazyLock::new(ProgressBar::hidden);

struct AboveTheBar;

impl Write for AboveTheBar {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        PROGRESS.suspend(|| io::stderr().write_all(line)).map(|()| line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub(super) fn start(cli: &Cli) {
    // A closed standard error must not stop the relay, and reporting it there would panic.
    let log = tracing_subscriber::fmt().with_writer(|| AboveTheBar).log_internal_errors(false);
    let log = log.with_target(false).with_max_level(cli.log_level);
    if cli.logs_json { log.json().flatten_event(true).init() } else { log.init() }
}

/// It is drawn only on a terminal.
pub(super) fn show_progress() {
    let style =
        ProgressStyle::with_template("{bar:30} {human_pos}/{human_len} records, {eta} left");
    PROGRESS.set_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
    PROGRESS.set_length(0);
    PROGRESS.set_draw_target(ProgressDrawTarget::stderr());
}
