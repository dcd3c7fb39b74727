//! The process around a route: the log, signals, the HTTP server and the exit status.

use std::backtrace::Backtrace;
use std::process::ExitCode;

use indicatif::ProgressBar;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;
use tracing::{error, info, warn};

use super::cli::Cli;
use super::command_line::Command;
use super::monitor::Monitor;
use super::{commands, http, log};
use crate::core::{Error, Mode, Result, RunError};
use crate::pipeline::memory::MemoryBudget;
use crate::routes::Route;

/// Runs a command as this process's one job. `run` runs the route on its adapters.
pub fn main(
    command: &Command,
    cli: &Cli,
    run: impl AsyncFnOnce(Route<'_>) -> Result<(), RunError>,
) -> ExitCode {
    let progress = log::start(cli.log_level, cli.log_format);
    // A panic means a broken invariant, so the route must not go on, and must not unwind into code that
    // could store a position.
    std::panic::set_hook(Box::new(|panic| {
        let (reason, backtrace) = (panic.to_string(), Backtrace::capture().to_string());
        error!(reason, backtrace, "stopping on a fault in the relay itself; please report it");
        std::process::exit(101);
    }));
    // Each partition has a connection, and in exactly once also a client with a dozen descriptors.
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files }).ok();
    let job = async {
        match command {
            Command::Run => serve(cli, &progress, run).await.map(|()| true),
            // The script is printed while the command line is read, since it needs no settings.
            Command::Completions { .. } => Ok(true),
            Command::Check(output) => Ok(commands::check(cli, *output).await),
            Command::Offsets(offsets) => commands::offsets(cli, offsets).await,
            Command::Verify(verify) => commands::verify(cli, verify, &progress).await,
            Command::Health(output) => commands::health(cli, *output).await,
        }
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let result = runtime.map_err(Error::halt).and_then(|runtime| {
        let result = runtime.block_on(job);
        // Waiting for a hung disk or a closing Kafka client would overrun the shutdown deadline.
        runtime.shutdown_background();
        result
    });
    progress.finish_and_clear();
    match result.map_err(|error| error.to_string()) {
        Ok(is_good) => ExitCode::from(u8::from(!is_good)),
        Err(reason) => {
            if command.prints_json() {
                commands::print_failure(&reason);
            }
            error!(reason, "failed");
            ExitCode::FAILURE
        }
    }
}

async fn serve(
    cli: &Cli,
    progress: &ProgressBar,
    run: impl AsyncFnOnce(Route<'_>) -> Result<(), RunError>,
) -> Result<()> {
    let listen = |kind| {
        signal(kind).map_err(|error| Error::halt(error).context("cannot listen for signals"))
    };
    let (mut terminate, mut interrupt) =
        (listen(SignalKind::terminate())?, listen(SignalKind::interrupt())?);
    let (host, port) = (cli.http_host.as_str(), cli.http_port);
    let cannot_bind = |error| {
        Error::halt(format!("cannot serve HTTP on {host}:{port}: {error}"))
            .remedy("set HTTP_HOST or HTTP_PORT to a free address")
    };
    let listener = TcpListener::bind((host, port)).await.map_err(cannot_bind)?;

    let (settings, kafka) = (&cli.settings(), cli.kafka());
    let (from, to) = settings.mode.order(
        format!("{}/{}", settings.booblik_address, settings.topics.booblik_topic),
        format!("{}/{}", kafka.bootstrap, settings.topics.kafka_topic),
    );
    let [group, state_topic] = [Mode::ToBooblik, Mode::ExactlyOnce]
        .map(|mode| (settings.mode == mode).then_some(&settings.group));
    info!(version = env!("CARGO_PKG_VERSION"), from, to, group, state_topic, http = %listener.local_addr().map_err(cannot_bind)?, "starting");
    for warning in cli.idle_settings().into_iter().chain(kafka.client.warnings()) {
        warn!("{warning}");
    }
    if let ignored @ [_, ..] = &kafka.client.ignored[..] {
        info!(names = ignored.join(" "), "these client settings have no effect here");
    }
    let monitor = Monitor::new(cli, progress.clone()).map_err(Error::halt)?;
    let shutdown = CancellationToken::new();
    let signals = async {
        let mut next =
            async || tokio::select! { _ = terminate.recv() => (), _ = interrupt.recv() => () };
        next().await;
        info!("stopping; a second signal exits at once");
        shutdown.cancel();
        next().await;
    };
    let memory = &MemoryBudget::new(settings.window_bytes);
    let route = Route { settings, observer: &monitor, memory, shutdown: shutdown.clone() };
    let result = tokio::select! {
        () = signals => Err(Error::halt("stopped at once; nothing is lost, and the next start may repeat records")),
        never = http::serve(listener, &monitor) => match never {},
        result = run(route) => result.map_err(Error::halt),
    };
    let (relayed, skipped) = monitor.totals();
    info!(relayed, skipped, "stopped");
    result
}
