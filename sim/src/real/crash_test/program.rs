//! One run of the program under test, in a process group that cannot outlive the harness.
//!
//! The group's first member is a watchdog: a shell that waits on a pipe from the harness, and kills the group
//! when that pipe closes. So the group ends even if the harness gets SIGKILL.

use std::io::{self, PipeWriter};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitStatus, Stdio};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Context;
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::net::unix::pipe::Receiver;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep_until};

use super::NotRun;
use super::disk::Disk;
use crate::real::victim::KillOnDrop;

/// A longer line of output is read in pieces.
const MAX_LINE_BYTES: usize = 4096;
/// How long a killed program may take to end, and to close its output.
const DEATH: Duration = Duration::from_secs(10);

/// A command's words and variables, with their placeholders filled in.
pub(super) struct Launch {
    pub(super) words: Vec<String>,
    pub(super) variables: Vec<(String, String)>,
}

pub(super) enum Output {
    Line(String),
    /// The program has ended, and all its output has been read. It has no status if it would not die.
    End(Option<ExitStatus>),
}

pub(super) struct Program {
    watchdog: KillOnDrop,
    output: Option<BufReader<Receiver>>,
    line: Vec<u8>,
    exit: Option<oneshot::Receiver<ExitStatus>>,
    status: Option<ExitStatus>,
    is_stopping: bool,
    killed_at: Option<Instant>,
}

impl Program {
    /// Starts the program. With a disk, the program is traced.
    pub(super) async fn start(
        launch: &Launch,
        disk: Option<Arc<Mutex<Disk>>>,
    ) -> anyhow::Result<Self> {
        let mut watchdog = Command::new("/bin/sh");
        watchdog.args(["-c", "trap '' HUP INT TERM; read -r _; kill -KILL 0"]).process_group(0);
        watchdog.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        let watchdog = KillOnDrop(watchdog.spawn().context("cannot start /bin/sh")?);
        let (group, (reader, writer)) = (Pid::from_child(&watchdog.0), io::pipe()?);
        let command = command(launch, disk.is_some(), group, writer)?;

        let ((on_start, started), (on_exit, exit)) = (oneshot::channel(), oneshot::channel());
        // Only the thread that has attached to a program can trace it.
        std::thread::Builder::new().spawn(move || {
            run(command, disk.as_deref().map(|disk| (group, disk)), on_start, |status| {
                _ = on_exit.send(status)
            })
        })?;
        let output = Some(BufReader::new(Receiver::from_owned_fd(reader.into())?));
        let (line, exit) = (Vec::new(), Some(exit));
        let program = Self {
            watchdog,
            output,
            line,
            exit,
            status: None,
            is_stopping: false,
            killed_at: None,
        };
        started.await??;
        Ok(program)
    }

    /// A function that sends the group a signal.
    pub(super) fn signaller(&self, signal: Signal) -> impl FnOnce() + use<> {
        // The id cannot pass to another group, since the watchdog is not reaped until this value is dropped.
        let group = Pid::from_child(&self.watchdog.0);
        move || _ = kill_process_group(group, signal)
    }

    pub(super) fn terminate(&mut self) {
        self.is_stopping = true;
        self.signaller(Signal::TERM)();
    }

    pub(super) fn kill(&mut self) {
        self.killed_at.get_or_insert(Instant::now());
        self.signaller(Signal::KILL)();
    }

    /// Waits for the next line of standard output or standard error. This is safe to cancel.
    pub(super) async fn next(&mut self) -> Output {
        while self.output.is_some() || self.exit.is_some() {
            let (line, room) = (&mut self.line, MAX_LINE_BYTES as u64);
            let read = async {
                self.output
                    .as_mut()?
                    .take(room - line.len() as u64)
                    .read_until(b'\n', line)
                    .await
                    .ok()
                    .or(Some(0))
            };
            tokio::select! {
                biased;
                Some(()) = async { sleep_until(self.killed_at? + DEATH).await; Some(()) } => break,
                Some(status) = async { Some(self.exit.as_mut()?.await) } => {
                    (self.status, self.exit) = (status.ok(), None);
                    // A shell ends at SIGTERM at once, while the program that it has started may still be saving.
                    if !self.is_stopping {
                        self.kill();
                    }
                }
                Some(_) = read => match std::mem::take(&mut self.line) {
                    line if line.is_empty() => self.output = None,
                    line => return Output::Line(String::from_utf8_lossy(&line).trim_end().replace(char::is_control, " ")),
                },
            }
        }
        Output::End(self.status)
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        self.kill();
    }
}

fn command(
    launch: &Launch,
    is_traced: bool,
    group: Pid,
    output: PipeWriter,
) -> anyhow::Result<Command> {
    // The shell gives the tracer time to attach, and becomes the program when its input ends.
    let shell = ["/bin/sh", "-c", r#"read -r _; exec "$@" </dev/null"#, "sh"];
    let mut words =
        shell.into_iter().filter(|_| is_traced).chain(launch.words.iter().map(String::as_str));
    let mut command = Command::new(words.next().context("there is no command")?);
    // The user's own settings could point the program at real brokers.
    for (name, _) in std::env::vars_os() {
        if ["RELAY_", "BOOBLIK_", "KAFKA_"].iter().any(|it| name.to_string_lossy().starts_with(it))
        {
            command.env_remove(name);
        }
    }
    command.args(words).envs(launch.variables.clone()).process_group(group.as_raw_pid());
    command
        .stdin(if is_traced { Stdio::piped() } else { Stdio::null() })
        .stdout(output.try_clone()?)
        .stderr(output);
    Ok(command)
}

/// Starts the program, and waits for it to end.
fn run(
    mut command: Command,
    traced: Option<(Pid, &Mutex<Disk>)>,
    on_start: oneshot::Sender<anyhow::Result<()>>,
    on_exit: impl FnOnce(ExitStatus),
) {
    let name = command.get_program().to_owned();
    let child = command.spawn().with_context(|| format!("cannot start {}", name.display()));
    // The command holds the writing end of the output, which has to close with the program.
    drop(command);
    let mut child = match child {
        Ok(child) => child,
        Err(error) => return drop(on_start.send(Err(error))),
    };
    let mut started = Ok(());
    if let Some((group, disk)) = traced {
        #[cfg(target_os = "linux")]
        match super::tracer::attach(Pid::from_child(&child)) {
            Ok(()) => {
                drop((on_start.send(Ok(())), child.stdin.take()));
                return super::tracer::follow(Pid::from_child(&child), group, disk, on_exit);
            }
            Err(error) => started = Err(error),
        }
        started = started.and(Err(io::ErrorKind::Unsupported.into()));
        child.kill().ok();
    }
    on_start
        .send(
            started.context(NotRun(
                "a power cut needs Linux's ptrace, which this machine does not allow",
            )),
        )
        .ok();
    child.wait().map(on_exit).ok();
}
