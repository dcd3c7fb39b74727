//! The process around the pipeline: logging, signals, the routes and the exit status.

use std::process::ExitCode;

use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Notify;
use tracing::{error, info, warn};

use super::cli::Cli;
use super::disk::RealDisk;

use super::kafka::{KafkaGroup, KafkaSink};
use super::monitor::Monitor;
use super::tcp::TcpDial;
use super::usage::Command;
use super::{http, log, tools};
use crate::decide::route::Direction;
use crate::pipeline::file_store::FileOffsetStore;
use crate::pipeline::letter_store::FileLetters;
use crate::pipeline::ports::{DeadLetters, Dial, Group, MemberPorts, OffsetStore, Ports, Sink};
use crate::pipeline::writer::BooblikSink;
use crate::pipeline::{self, member};

/// None of them touches anything until it is used.
pub fn ports(
    cli: &Cli,
) -> Ports<TcpDial, KafkaSink, FileOffsetStore<RealDisk>, FileLetters<RealDisk>> {
    let settings = cli.settings();
    Ports {
        dial: cli.dial(),
        sink: KafkaSink::new(cli.kafka(), &settings),
        letters: FileLetters::new(RealDisk, cli.letters_dir(), &settings),
        store: FileOffsetStore::new(RealDisk, cli.state_dir.clone(), settings.route),
    }
}

pub fn member_ports<D: Dial>(
    cli: &Cli,
    dial: D,
) -> MemberPorts<KafkaGroup, BooblikSink<D>, FileLetters<RealDisk>> {
    let settings = cli.settings();
    MemberPorts {
        group: KafkaGroup::new(cli.kafka(), &settings),
        sink: BooblikSink::new(dial, &settings, cli.booblik_ack, cli.key_hash),
        letters: FileLetters::new(RealDisk, cli.letters_dir(), &settings),
    }
}

/// Runs a command as this process's one job. The relay itself runs on the ports of its direction.
pub fn main(
    command: &Command,
    cli: &Cli,
    to_kafka: Ports<impl Dial, impl Sink, impl OffsetStore, impl DeadLetters>,
    to_booblik: MemberPorts<impl Group, impl Sink, impl DeadLetters>,
) -> ExitCode {
    log::start(cli);
    let job = async {
        match command {
            Command::Run | Command::Completions { .. } => {
                serve(cli, to_kafka, to_booblik).await.map(|()| true)
            }
            Command::Check(output) => Ok(tools::check(cli, *output).await),
            Command::Offsets(offsets) => tools::offsets(cli, offsets).await,
            Command::Verify(verify) => tools::verify(cli, verify).await,
            Command::Health => http::ask_health(&cli.http_host, cli.http_port).await.map(|()| true),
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
            error!(reason, "failed");
            ExitCode::FAILURE
        }
    }
}

async fn serve(
    cli: &Cli,
    to_kafka: Ports<impl Dial, impl Sink, impl OffsetStore, impl DeadLetters>,
    to_booblik: MemberPorts<impl Group, impl Sink, impl DeadLetters>,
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

    let (settings, booblik) = (cli.settings(), cli.dial());
    let (from, to) = settings.direction.order(
        format!("{}:{}/{}", booblik.host, booblik.port, settings.route.booblik_topic),
        format!("{}/{}", cli.kafka().bootstrap, settings.route.kafka_topic),
    );
    let group = (settings.direction == Direction::KafkaToBooblik).then(|| cli.kafka().group);
    info!(version = env!("CARGO_PKG_VERSION"), from, to, group, http = %listener.local_addr().map_err(cannot_bind)?, "starting");
    if cli.has_idle_settings() {
        warn!(
            "RELAY_PARTITIONING and RELAY_PROVENANCE_HEADERS have no effect from Kafka to booblik"
        );
    }
    if let Some(warning) = cli.kafka().client.warning() {
        warn!("{warning}");
    }
    if let ignored @ [_, ..] = &cli.kafka().client.ignored[..] {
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
    let relay = async {
        match settings.direction {
            Direction::BooblikToKafka => {
                pipeline::run(&settings, to_kafka, &monitor, stop.notified()).await
            }
            Direction::KafkaToBooblik => {
                member::run(&settings, to_booblik, &monitor, stop.notified()).await
            }
        }
    };
    let result = tokio::select! {
        () = signals => Err("stopped at once; nothing is lost, and the next start may repeat records".to_owned()),
        never = http::serve(listener, &monitor) => match never {},
        result = relay => result.map_err(|error| error.to_string()),
    };
    let (relayed, skipped) = monitor.totals();
    info!(relayed, skipped, "stopped");
    result
}
