//! `crash-test`: runs anybody's relay between the simulated brokers, and judges it from outside.
//!
//! Each scenario has its own brokers, state directory and thread. `scenarios` lists them, `perform` carries out
//! their steps, and `scene` waits for the outcome. The `journal` hands every fact to the checker.
#![allow(
    clippy::disallowed_types,
    clippy::disallowed_methods,
    reason = "this runs real programs, by the real clock"
)]

mod disk;
mod journal;
mod link;
mod options;
mod perform;
mod program;
mod proxy;
mod real_topic;
mod scenarios;
mod scene;
mod stage;
mod state;
mod step;
#[cfg(target_os = "linux")]
mod tracer;

use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, anyhow, ensure};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use self::disk::Disk;
use self::journal::Journal;
pub use self::options::Options;
use self::real_topic::RealTopic;
pub use self::scenarios::Scenario;
use self::scene::{Scene, is_unstuck};
pub use self::stage::Direction;
use self::stage::{PARTITIONS, Stage};
use self::step::Step;
use crate::checker::verdict::{Outcome, Verdict};
use crate::history::Entry;
use crate::inject::bugs::BuggyWire;

/// Tracing slows a program down, above all while it starts, so it gets this many times the patience.
const TRACED_SLOWDOWN: u64 = 3;

/// The records with which each scenario begins. A position of three digits can be damaged into another.
const FIRST_RECORDS: [u64; 3] = [336; 3];

/// The error of a scenario that does not apply to this program or this machine. It fails no test.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct NotRun(&'static str);

/// What a scenario has shown.
#[derive(Default)]
pub struct Played {
    pub verdicts: Vec<Verdict>,
    pub arrived: u64,
    pub repeats: u64,
    pub history: Vec<Entry>,
    /// Why the test could not be made. The verdicts say that too.
    pub error: Option<String>,
}

impl Played {
    pub fn failed(options: &Options, error: String) -> Self {
        let verdicts =
            options.guarantees().into_iter().map(|it| Verdict::new(it, Outcome::NotRun, &error));
        Self { verdicts: verdicts.collect(), error: Some(error), ..Self::default() }
    }
}

/// Plays a scenario on the calling thread. The program has ended when this returns.
pub fn play(options: &Options, scenario: &Scenario, interrupt: &CancellationToken) -> Played {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let played =
        runtime.map_err(Into::into).and_then(|it| it.block_on(stage(options, scenario, interrupt)));
    played.unwrap_or_else(|error| Played::failed(options, format!("{error:#}")))
}

async fn stage(
    options: &Options,
    scenario: &Scenario,
    interrupt: &CancellationToken,
) -> Result<Played> {
    let dir = tempfile::Builder::new()
        .prefix("crash-test-")
        .tempdir()
        .context("cannot make a state directory; set TMPDIR")?;
    let state_dir = dir.path().canonicalize()?.join("state");
    std::fs::create_dir(&state_dir)?;
    let (sender, facts) = mpsc::unbounded_channel();
    let real = options.kafka.as_deref().map(|it| RealTopic::new(it, PARTITIONS)).transpose()?;
    let stage = Stage::new(options.direction, real, scenario.seed.unwrap_or(0), sender)
        .await
        .context("cannot listen on loopback")?;
    stage.cluster().tamper = BuggyWire::plant(options.wire_bug);
    let is_traced = scenario.steps.iter().any(|it| matches!(it, Step::PowerCut(..)));
    let mut scene = Scene {
        stage: &stage,
        facts,
        journal: Journal::new(options.rules),
        launch: options.launch(&stage, &state_dir),
        disk: is_traced
            .then(|| Disk::new(&state_dir))
            .transpose()?
            .map(|disk| Arc::new(Mutex::new(disk))),
        state_dir,
        patience_ms: u64::from(options.patience)
            * 1000
            * if is_traced { TRACED_SLOWDOWN } else { 1 },
        grace_ms: 0,
        outage_ms: u64::from(options.outage) * 1000,
        program: None,
        is_doomed: false,
        restarts: (0, 0),
        saved_before: (Vec::new(), Vec::new()),
    };
    let result = tokio::select! {
        biased;
        () = interrupt.cancelled() => Err(anyhow!("the test was interrupted")),
        result = act(&mut scene, &scenario.steps) => result,
        error = stage.serve() => Err(error).context("a broker cannot accept a connection"),
    };
    scene.kill().await;

    let (checker, history) = scene.journal.close();
    let (arrived, repeats) = (checker.arrived, checker.repeats);
    let verdicts = match result {
        Ok(()) => checker.verdicts(&options.guarantees()),
        Err(error) if error.is::<NotRun>() => {
            checker.verdicts_so_far(&options.guarantees(), &format!("{error:#}"))
        }
        Err(error) => return Err(error),
    };
    Ok(Played { verdicts, arrived, repeats, history, error: None })
}

async fn act(scene: &mut Scene<'_>, steps: &[Step]) -> Result<()> {
    scene.append(FIRST_RECORDS)?;
    scene.start().await?;
    let mut result = scene.catch_up().await;
    let state = if scene.program.is_some() { "is running" } else { "has exited" };
    ensure!(
        scene.journal.written_bytes > 0,
        "the program has relayed nothing, so check --direction and how it learns the brokers' addresses. It {state}{}",
        scene.journal.checker.last_words()
    );
    for &step in steps {
        if result.is_ok() {
            result = scene.perform(step).await;
        }
    }
    scene.finish(!is_unstuck(result)?).await
}
