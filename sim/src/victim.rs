//! The real relay as a child process that parks at a crash point, to be killed there.

use std::cell::Cell;
use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;
use std::process::{Child, Command, ExitCode, Stdio};
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, ensure};
use booblik_relay::decide::route::Direction;
use booblik_relay::edge::disk::RealDisk;
use booblik_relay::edge::{app, usage};
use booblik_relay::pipeline::letter_store::FileLetters;
use booblik_relay::pipeline::ports::{MemberPorts, Ports, ReplicaPorts};
use booblik_relay::pipeline::{self, member, replica};

use crate::bugs::{self, Bug, LyingGroup, LyingStore, LyingTopic};
use crate::edges::{Edge, Gate};
use crate::plan::Mode;
use crate::witness::{Witness, testify};

/// The line that the child prints when it has reached its crash point.
pub const PARKED: &str = "parked";
const DEADLINE: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, clap::Args)]
pub struct Victim {
    /// The crash point to park at
    #[arg(long)]
    pub park_at: Option<Edge>,
    /// How often to pass it first
    #[arg(long, default_value_t = 0)]
    pub skip: u32,
    #[arg(long)]
    pub bug: Option<Bug>,
    /// Write a history of the ports to standard error, among the log
    #[arg(long)]
    pub testify: bool,
    /// The relay's own arguments
    #[arg(last = true)]
    pub relay: Vec<OsString>,
}

impl Victim {
    /// The child's `main`: the shipped relay's, with the edge wrapper around its real adapters.
    pub fn main(self) -> ExitCode {
        let (command, cli) = usage::read(self.relay.into_iter());
        let mode = match cli.settings() {
            settings if settings.direction == Direction::KafkaToBooblik => Mode::ToBooblik,
            settings if settings.exactly_once => Mode::ExactlyOnce,
            _ => Mode::ToKafka,
        };
        if let Some(misfit) = self.bug.and_then(|bug| bug.misfit(mode)) {
            eprintln!("error: {misfit}");
            return ExitCode::from(2);
        }
        let passes = Cell::new(0);
        let gate = Gate::new(move |edge| {
            if Some(edge) == self.park_at && passes.replace(passes.get() + 1) == self.skip {
                println!("{PARKED}");
                // This blocks the pipeline's only thread. Input ends only if the parent has died.
                io::stdin().read_to_end(&mut Vec::new()).ok();
                std::process::exit(1);
            }
            true
        });
        let witness = Witness::new(move |fact| {
            // A history with a hole would mislead its checker.
            if self.testify && testify(io::stderr(), fact).is_err() {
                std::process::abort();
            }
        });
        let (bug, dial) = (self.bug, gate.wrap(cli.dial()));
        app::main(&command, &cli, async |cli, settings, observer, stop| {
            let (dir, route) = (cli.state_dir.clone(), settings.route.clone());
            let (observer, Ports { sink, mark, .. }) = (&witness.watch(observer), app::ports(cli));
            let letters = FileLetters::new(
                bugs::letters_disk(bug, RealDisk::private()),
                cli.letters_dir(),
                settings,
            );
            let mark = bugs::plant(bug, mark);
            if mode == Mode::ToBooblik {
                let MemberPorts { group, sink, .. } = app::member_ports(cli, dial);
                let (group, sink) =
                    (gate.wrap(LyingGroup::new(bug, group)), gate.wrap(bugs::plant(bug, sink)));
                member::run(settings, MemberPorts { group, sink, letters, mark }, observer, stop)
                    .await
            } else if mode == Mode::ExactlyOnce {
                let ReplicaPorts { topic, files, .. } = app::replica_ports(cli);
                let topic = LyingTopic::new(bug, gate.wrap(topic), settings.seed);
                replica::run(
                    settings,
                    ReplicaPorts { dial, topic, files, letters, mark },
                    observer,
                    stop,
                )
                .await
            } else {
                let store =
                    witness.watch(LyingStore::new(bug, gate.wrap(RealDisk::default()), dir, route));
                let sink = gate.wrap(bugs::plant(bug, witness.watch(sink)));
                pipeline::run(settings, Ports { dial, sink, store, letters, mark }, observer, stop)
                    .await
            }
        })
    }

    /// The command for the child, from a `program` that has booblik-sim's `victim` command.
    pub fn command(&self, program: &Path) -> Command {
        let mut command = Command::new(program);
        // The user's own RELAY_ variables must not reach it.
        command.env_clear().args(["victim", "--skip", &self.skip.to_string()]);
        command
            .args(self.park_at.map(|edge| format!("--park-at={edge}")))
            .args(self.bug.map(|bug| format!("--bug={bug}")))
            .args(self.testify.then_some("--testify"));
        command.arg("--").args(&self.relay).stdin(Stdio::piped());
        command
    }

    /// Runs the child. It is sent SIGKILL once it has parked; without a crash point it must exit
    /// with success.
    pub fn run(&self, program: &Path) -> anyhow::Result<()> {
        let child = self.command(program).stdout(Stdio::piped()).spawn();
        let mut child = Killed(child.context("cannot start the relay")?);

        let (output, (sender, receiver)) =
            (child.0.stdout.take().context("the relay has no output")?, mpsc::channel());
        std::thread::Builder::new().spawn(move || {
            sender.send(BufReader::new(output).lines().next().and_then(Result::ok))
        })?;
        let line = receiver
            .recv_timeout(DEADLINE)
            .context("the relay neither parked nor ended in 60 s")?;
        if let Some(edge) = self.park_at {
            ensure!(line.as_deref() == Some(PARKED), "the relay ended before it reached {edge}");
        } else {
            let status = child.0.wait()?;
            ensure!(status.success(), "the relay ended with {status}");
        }
        Ok(())
    }
}

/// A child that gets SIGKILL when it is dropped.
pub struct Killed(pub Child);

impl Drop for Killed {
    fn drop(&mut self) {
        self.0.kill().ok();
        self.0.wait().ok();
    }
}
