//! Runs a subject, the program under measurement, as a process, and reads from Linux what it has
//! used.

use std::fs;
use std::net::TcpListener;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, anyhow, bail, ensure};
use booblik_sim::brokers::booblik::Server;
use booblik_sim::real::cluster::free_port;
use booblik_sim::real::victim::KillOnDrop;
use rustix::process::{Pid, Signal, kill_process_group};
use tempfile::{NamedTempFile, TempDir};

use crate::kafka::Kafka;
use crate::workload::{STALLED_TOPIC, TOPIC, Workload};

pub(crate) enum Subject {
    Relay(PathBuf),
    /// The relay with `RELAY_PRODUCER=librdkafka`.
    Librdkafka(PathBuf),
    /// The relay with `RELAY_STATE=kafka`, which the mock cluster cannot serve.
    ExactlyOnce(PathBuf),
    Bare,
    /// Another relay to compare with, given by its number and its command.
    Peer(usize, String),
}

pub(crate) struct Running {
    child: KillOnDrop,
    log: NamedTempFile,
    pub(crate) http_port: u16,
    _state: TempDir,
    _dead: TcpListener,
}

/// What a process has used since it started.
pub(crate) struct Usage {
    pub(crate) cpu_seconds: f64,
    pub(crate) peak_mib: f64,
    pub(crate) disk_bytes: f64,
    pub(crate) threads: f64,
}

impl Subject {
    pub(crate) fn name(&self) -> String {
        match self {
            Self::Relay(_) => "booblik-relay".to_owned(),
            Self::ExactlyOnce(_) => "relay, exactly once".to_owned(),
            Self::Librdkafka(_) => "relay, librdkafka".to_owned(),
            Self::Bare => "bare loop".to_owned(),
            Self::Peer(number, _) => format!("peer {number}"),
        }
    }

    pub(crate) fn start(
        &self,
        workload: &Workload,
        booblik: &Server,
        kafka: &Kafka,
    ) -> anyhow::Result<Running> {
        // A peer runs in its own process group, so it needs another way to end when the benchmark
        // does.
        let mut command = Command::new("setpriv");
        command.args(["--pdeathsig", "KILL"]).process_group(0);
        // The user's own settings reach only a peer.
        for (name, _) in std::env::vars_os()
            .filter(|(name, _)| name != "PATH" && !matches!(self, Self::Peer(..)))
        {
            command.env_remove(name);
        }
        match self {
            Self::Relay(program) => command.arg(program),
            Self::ExactlyOnce(program) => command.arg(program).env("RELAY_STATE", "kafka"),
            Self::Librdkafka(program) => command.arg(program).env("RELAY_PRODUCER", "librdkafka"),
            Self::Bare => command.arg(std::env::current_exe()?).arg("bare"),
            Self::Peer(_, line) => command.args(["sh", "-c", &format!("exec env {line}")]),
        };
        let http_port = free_port()?;
        // The state directory is under `target`, because `/tmp` is often not a disk.
        let (state, log) =
            (tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?, NamedTempFile::new()?);
        command.env("STATE_DIR", state.path()).envs(workload.variables.iter().copied()).envs([
            (
                "RELAY_DIRECTION",
                if workload.is_to_booblik { "kafka-to-booblik" } else { "booblik-to-kafka" },
            ),
            ("KAFKA_GROUP", &kafka.topic),
            ("BOOBLIK_HOST", "127.0.0.1"),
            ("BOOBLIK_PORT", &booblik.address().port().to_string()),
            ("BOOBLIK_TOPIC", TOPIC),
            ("KAFKA_BOOTSTRAP", &kafka.bootstrap),
            ("KAFKA_TOPIC", &kafka.topic),
            ("HTTP_HOST", "127.0.0.1"),
            ("HTTP_PORT", &http_port.to_string()),
        ]);
        // This listener takes connections, and never answers.
        let dead = TcpListener::bind("127.0.0.1:0")?;
        if workload.has_routes() {
            let file = state.path().join("relay.toml");
            let routes =
                format!("[routes.all]\ntopics = '{TOPIC}.*'\nkafka-topic = '{}'\n", kafka.topic);
            let stalled = format!(
                "[routes.stalled]\nbooblik-topic = '{STALLED_TOPIC}'\nkafka-bootstrap = '{}'\n",
                dead.local_addr()?
            );
            fs::write(&file, routes + if workload.has_stalled_route { &stalled } else { "" })?;
            command.env("RELAY_CONFIG", file);
        }
        command
            .stdin(Stdio::piped())
            .stdout(log.as_file().try_clone()?)
            .stderr(log.as_file().try_clone()?);
        Ok(Running {
            child: KillOnDrop(command.spawn()?),
            log,
            http_port,
            _state: state,
            _dead: dead,
        })
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        kill_process_group(Pid::from_child(&self.child.0), Signal::KILL).ok();
    }
}

impl Running {
    pub(crate) fn check_alive(&mut self) -> anyhow::Result<()> {
        match self.child.0.try_wait()? {
            Some(status) => bail!("it ended by itself, with {status}"),
            None => Ok(()),
        }
    }

    /// Runs a measurement, and adds the end of the subject's output to any error.
    pub(crate) fn explain<T>(
        mut self,
        measure: impl FnOnce(&mut Self) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        measure(&mut self)
            .map_err(|error| anyhow!("{error:#}. Its output ends:\n{}", self.last_words()))
    }

    fn last_words(&self) -> String {
        let log = fs::read(&self.log).unwrap_or_default();
        let end = String::from_utf8_lossy(&log[log.len().saturating_sub(2000)..]);
        end.replace(|c: char| c.is_control() && c != '\n', " ")
    }

    pub(crate) fn usage(&self) -> anyhow::Result<Usage> {
        let children =
            fs::read_to_string(format!("/proc/{0}/task/{0}/children", self.child.0.id()));
        ensure!(
            children.unwrap_or_default().is_empty(),
            "it has child processes, which would not be measured; end its script with `exec`"
        );
        let number = |file: &str, after: &str, index: usize| -> anyhow::Result<f64> {
            let text = fs::read_to_string(format!("/proc/{}/{file}", self.child.0.id()))?;
            let word =
                text.rsplit_once(after).and_then(|(_, rest)| rest.split_whitespace().nth(index));
            Ok(word.with_context(|| format!("/proc has no {after:?} for it"))?.parse()?)
        };
        let ticks = number("stat", ")", 11)? + number("stat", ")", 12)?;
        Ok(Usage {
            cpu_seconds: ticks / rustix::param::clock_ticks_per_second() as f64,
            peak_mib: number("status", "VmHWM:", 0)? / 1024.0,
            threads: number("status", "Threads:", 0)?,
            disk_bytes: number("io", "\nwrite_bytes:", 0)?,
        })
    }
}
