//! The process around the pipeline: logging, signals, the routes and the exit status.

use std::pin::Pin;
use std::process::ExitCode;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Notify;
use tracing::{error, info, warn};

use super::cli::Cli;
use super::disk::RealDisk;
use super::kafka::{KafkaGroup, KafkaSink, KafkaState};
use super::monitor::Monitor;
use super::tcp::TcpDial;
use super::usage::Command;
use super::{http, log, tools};
use crate::decide::route::Direction;
use crate::pipeline::file_store::FileOffsetStore;
use crate::pipeline::letter_store::FileLetters;
use crate::pipeline::ports::{Dial, MemberPorts, Observer, Ports, ReplicaPorts};
use crate::pipeline::settings::Settings;
use crate::pipeline::start_mark::FileMark;
use crate::pipeline::writer::BooblikSink;
use crate::pipeline::{self, RunError, member, replica};

/// None of them touches anything until it is used.
pub fn ports(
    cli: &Cli,
) -> Ports<TcpDial, KafkaSink, FileOffsetStore<RealDisk>, FileLetters<RealDisk>, FileMark<RealDisk>>
{
    let settings = cli.settings();
    Ports {
        dial: cli.dial(),
        sink: KafkaSink::new(cli.kafka(), &settings),
        letters: FileLetters::new(RealDisk::private(), cli.letters_dir(), &settings),
        mark: FileMark::new(RealDisk::default(), cli.state_dir.clone(), &settings),
        store: FileOffsetStore::new(RealDisk::default(), cli.state_dir.clone(), settings.route),
    }
}

pub fn replica_ports(
    cli: &Cli,
) -> ReplicaPorts<
    TcpDial,
    KafkaState,
    FileOffsetStore<RealDisk>,
    FileLetters<RealDisk>,
    FileMark<RealDisk>,
> {
    let Ports { dial, store: files, letters, mark, .. } = ports(cli);
    let topic = KafkaState::new(cli.kafka(), &cli.settings(), cli.state_topic());
    ReplicaPorts { dial, topic, files, letters, mark }
}

pub fn member_ports<D: Dial>(
    cli: &Cli,
    dial: D,
) -> MemberPorts<KafkaGroup, BooblikSink<D>, FileLetters<RealDisk>, FileMark<RealDisk>> {
    let (settings, Ports { letters, mark, .. }) = (cli.settings(), ports(cli));
    MemberPorts {
        group: KafkaGroup::new(cli.kafka(), &settings),
        sink: BooblikSink::new(dial, &settings, cli.booblik_ack, cli.key_hash),
        letters,
        mark,
    }
}

pub type Stop<'a> = Pin<Box<dyn Future<Output = ()> + 'a>>;

/// The relay on the real ports of its mode.
pub async fn relay(
    cli: &Cli,
    settings: &Settings,
    observer: &dyn Observer,
    stop: Stop<'_>,
) -> Result<(), RunError> {
    match settings.direction {
        Direction::KafkaToBooblik => {
            member::run(settings, member_ports(cli, cli.dial()), observer, stop).await
        }
        _ if settings.exactly_once => {
            replica::run(settings, replica_ports(cli), observer, stop).await
        }
        Direction::BooblikToKafka => pipeline::run(settings, ports(cli), observer, stop).await,
    }
}

/// Runs a command as this process's one job. `relay` is [`relay`], or that with its ports wrapped.
pub fn main(
    command: &Command,
    cli: &Cli,
    relay: impl AsyncFnOnce(&Cli, &Settings, &dyn Observer, Stop<'_>) -> Result<(), RunError>,
) -> ExitCode {
    log::start(cli);
    // Each partition has a connection, and as a replica's also a client with a dozen descriptors.
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files }).ok();
    let job = async {
        match command {
            Command::Run => serve(cli, relay).await.map(|()| true),
            // Printed while the command line is read, since it needs no settings.
            Command::Completions { .. } => Ok(true),
            Command::Check(output) => Ok(tools::check(cli, *output).await),
            Command::Offsets(offsets) => tools::offsets(cli, offsets).await,
            Command::Verify(verify) => tools::verify(cli, verify).await,
            Command::Health(output) => tools::health(cli, *output).await,
        }
    };
    let result = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .map_err(|error| error.to_string())
        .and_then(|runtime| {
            let result = runtime.block_on(job);
            // Waiting for a hung disk or a closing Kafka client would overrun the shutdown deadline.
            runtime.shutdown_background();
            result
        });
    log::PROGRESS.finish_and_clear();
    match result {
        Ok(is_good) => ExitCode::from(u8::from(!is_good)),
        Err(reason) => {
            if command.prints_json() {
                tools::print_failure(&reason);
            }
            error!(reason, "failed");
            ExitCode::FAILURE
        }
    }
}

async fn serve(
    cli: &Cli,
    relay: impl AsyncFnOnce(&Cli, &Settings, &dyn Observer, Stop<'_>) -> Result<(), RunError>,
) -> Result<(), String> {
    let listen = |kind| signal(kind).map_err(|error| format!("cannot listen for signals: {error}"));
    let (mut terminate, mut interrupt) =
        (listen(SignalKind::terminate())?, listen(SignalKind::interrupt())?);
    let (host, port) = (cli.http_host.as_str(), cli.http_port);
    let cannot_bind = |error| {
        format!(
            "cannot serve HTTP on {host}:{port}: {error}; set HTTP_HOST or HTTP_PORT to a free address"
        )
    };
    let listener = TcpListener::bind((host, port)).await.map_err(cannot_bind)?;

    let (settings, booblik, kafka) = (cli.settings(), cli.dial(), cli.kafka());
    let (from, to) = settings.direction.order(
        format!("{}:{}/{}", booblik.host, booblik.port, settings.route.booblik_topic),
        format!("{}/{}", kafka.bootstrap, settings.route.kafka_topic),
    );
    let group = (settings.direction == Direction::KafkaToBooblik).then_some(&kafka.group);
    let state_topic = settings.exactly_once.then(|| cli.state_topic());
    info!(version = env!("CARGO_PKG_VERSION"), from, to, group, state_topic, http = %listener.local_addr().map_err(cannot_bind)?, "starting");
    for warning in cli.idle_settings().into_iter().chain(kafka.client.warnings()) {
        warn!("{warning}");
    }
    if let ignored @ [_, ..] = &kafka.client.ignored[..] {
        info!(names = ignored.join(" "), "these client settings have no effect here");
    }
    let monitor = Monitor::new(cli.name.clone(), settings.clone(), cli.show_last_record)
        .map_err(|error| error.to_string())?;
    let stop = Notify::new();
    let signals = async {
        let mut next =
            async || tokio::select! { _ = terminate.recv() => (), _ = interrupt.recv() => () };
        next().await;
        info!("stopping; a second signal exits at once");
        stop.notify_one();
        next().await;
    };
    let relay = relay(cli, &settings, &monitor, Box::pin(stop.notified()));
    let result = tokio::select! {
        () = signals => Err("stopped at once; nothing is lost, and the next start may repeat records".to_owned()),
        never = http::serve(listener, &monitor) => match never {},
        result = relay => result.map_err(|error| error.to_string()),
    };
    let (relayed, skipped) = monitor.totals();
    info!(relayed, skipped, "stopped");
    result
}
