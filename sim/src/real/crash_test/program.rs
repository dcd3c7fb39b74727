//! One run of the program under test, in a process group that cannot outlive the harness.
//!
//! The program leads the group, so that a wrapper such as `timeout` stays in it. Another member is a watchdog:
//! a shell that waits on a pipe from the harness, and kills the group when that pipe closes.
//! So the group ends even if the harness gets SIGKILL.

use std::io::{self, PipeWriter, Write};
use std::os::unix::process::CommandExt;
use std::process::{ChildStdin, Command, ExitStatus, Stdio};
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
    group: Pid,
    /// The group's id cannot pass to another group, since this member is not reaped until it is dropped.
    _watchdog: KillOnDrop,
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
        let (reader, writer) = io::pipe()?;
        let command = command(launch, writer)?;
        let ((on_start, started), (on_exit, exit)) = (oneshot::channel(), oneshot::channel());
        // Only the thread that has attached to a program can trace it.
        std::thread::Builder::new().spawn(move || {
            run(command, disk.as_deref(), on_start, |status| _ = on_exit.send(status))
        })?;
        let (group, mut gate) = started.await??;
        let mut watchdog = Command::new("/bin/sh");
        watchdog
            .args(["-c", "trap '' HUP INT TERM; read -r _; kill -KILL 0"])
            .process_group(group.as_raw_pid());
        watchdog.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        let watchdog = KillOnDrop(watchdog.spawn().context("cannot start /bin/sh")?);
        let output = Some(BufReader::new(Receiver::from_owned_fd(reader.into())?));
        let (line, exit) = (Vec::new(), Some(exit));
        writeln!(gate)?;
        Ok(Self {
            group,
            _watchdog: watchdog,
            output,
            line,
            exit,
            status: None,
            is_stopping: false,
            killed_at: None,
        })
    }

    /// A function that sends the group a signal.
    pub(super) fn signaller(&self, signal: Signal) -> impl FnOnce() + use<> {
        let group = self.group;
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

fn command(launch: &Launch, output: PipeWriter) -> io::Result<Command> {
    // The shell becomes the program once it has read a line. Until then, the tracer and the watchdog get ready.
    let mut command = Command::new("/bin/sh");
    command.args(["-c", r#"read -r _ && exec "$@" </dev/null"#, "sh"]);
    // The user's own settings could point the program at real brokers.
    for (name, _) in std::env::vars_os() {
        if ["RELAY_", "BOOBLIK_", "KAFKA_"].iter().any(|it| name.to_string_lossy().starts_with(it))
        {
            command.env_remove(name);
        }
    }
    command.args(&launch.words).envs(launch.variables.clone()).process_group(0);
    command.stdin(Stdio::piped()).stdout(output.try_clone()?).stderr(output);
    Ok(command)
}

/// Starts the shell, and waits for the program to end. `on_start` gets the group, and the shell's input.
fn run(
    mut command: Command,
    traced: Option<&Mutex<Disk>>,
    on_start: oneshot::Sender<anyhow::Result<(Pid, ChildStdin)>>,
    on_exit: impl FnOnce(ExitStatus),
) {
    let child = command.spawn().context("cannot start /bin/sh");
    // The command holds the writing end of the output, which has to close with the program.
    drop(command);
    let mut child = match child {
        Ok(child) => child,
        Err(error) => return drop(on_start.send(Err(error))),
    };
    let pid = Pid::from_child(&child);
    let mut started = child.stdin.take().map(|gate| (pid, gate)).context("the shell has no input");
    if let Some(disk) = traced {
        #[cfg(target_os = "linux")]
        if super::tracer::attach(pid).is_ok() {
            on_start.send(started).ok();
            return super::tracer::follow(pid, disk, on_exit);
        }
        started =
            Err(NotRun("a power cut needs Linux's ptrace, which this machine does not allow")
                .into());
    }
    on_start.send(started).ok();
    child.wait().map(on_exit).ok();
}
