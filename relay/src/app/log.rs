//! Standard error: log lines, and on a terminal a progress bar below them.

use std::io::{self, Write};

use clap::ValueEnum;
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use tracing::Level;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(super) enum LogFormat {
    Text,
    Json,
}

struct AboveTheBar(ProgressBar);

impl Write for AboveTheBar {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.0.suspend(|| io::stderr().write_all(line)).map(|()| line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Starts the log, and returns the progress bar, which is hidden for now.
pub(super) fn start(level: Level, format: LogFormat) -> ProgressBar {
    let progress = ProgressBar::hidden();
    let bar = progress.clone();
    // A closed standard error must not stop the relay, and reporting it there would panic.
    let log = tracing_subscriber::fmt()
        .with_writer(move || AboveTheBar(bar.clone()))
        .log_internal_errors(false);
    let log = log.with_target(false).with_max_level(level);
    match format {
        LogFormat::Text => log.init(),
        LogFormat::Json => log.json().flatten_event(true).with_span_list(false).init(),
    }
    progress
}

/// The bar is drawn only on a terminal.
pub(super) fn show_progress(progress: &ProgressBar, length: u64) {
    let style =
        ProgressStyle::with_template("{bar:30} {human_pos}/{human_len} records, {eta} left");
    progress.set_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
    progress.set_length(length);
    progress.set_draw_target(ProgressDrawTarget::stderr());
}
