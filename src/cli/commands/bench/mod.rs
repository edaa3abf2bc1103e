//! `ruminate bench`: compares the thinking modes, and tests a server's cache.
//!
//! Each kind of measurement is a folder: `playback` plays or counts a `session`, `depths` times the model by depth,
//! `cache_test` tries a cache, and `tasks` runs the user's commands. Each adds to the `report` as it goes, so that
//! Ctrl-C loses only the step that is under way. `output` writes that report.

mod args;
mod cache_test;
mod depths;
mod endpoint;
mod hooks;
mod output;
mod playback;
mod policy;
mod progress;
mod report;
mod saving;
mod session;
mod shell;
mod statistics;
mod tasks;

use std::io::Write;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::Result;
use parking_lot::Mutex;
use tokio::runtime::Handle;

use crate::cli::shared::signals::ShutdownSignals;
use crate::cli::shared::{executor, own_server};
use crate::server::App;
use crate::{Draft, Options};
pub use args::{Args, EXAMPLES};
use endpoint::Endpoint;
use hooks::counting::{self, Counter};
use hooks::draft_acceptance;
use playback::players::Player;
use playback::players::local::LocalPlayer;
use playback::players::remote::RemotePlayer;
use playback::{Costing, Playback};
use report::{Findings, Report, Subject};
use session::{Session, trace};
use shell::Shell;

/// The code that a shell gives a command that Ctrl-C has ended.
const INTERRUPTED: u8 = 130;

struct Bench {
    args: Args,
    findings: Mutex<Findings>,
    shell: Shell,
}

pub fn run(args: Args) -> Result<ExitCode> {
    if let Some(share) = args.draft_acceptance {
        draft_acceptance::run(args.model.name.get(), &args.model.options(), share, args.repeats())?;
        return Ok(ExitCode::SUCCESS);
    }
    args.check()?;
    let trace = args.trace.as_deref().map(trace::read).transpose()?;
    args.files.check(args.trace.as_deref())?;

    let bench = Arc::new(Bench { args, findings: Mutex::default(), shell: Shell::default() });
    let executor = executor::for_server()?;
    let outcome = executor.block_on(until_interrupted(bench.clone(), trace));
    executor.shutdown_background();

    // The lock comes first, so that a command that is killed here is not counted as failed.
    let findings = bench.findings.lock();
    bench.shell.close();
    let report = Report::new(&findings, matches!(outcome, Some(Ok(()))));

    let written = match outcome {
        Some(Err(error)) if report.is_empty() => return Err(error),
        _ => bench.args.files.write(&report),
    };
    let printed = std::io::stdout().write_all(output::text::render(&report).as_bytes());
    let code = outcome.transpose()?.map_or(INTERRUPTED.into(), |()| ExitCode::SUCCESS);
    written?;
    printed?;
    Ok(code)
}

/// `None` after a signal. The measuring thread then goes on until the process ends.
async fn until_interrupted(bench: Arc<Bench>, trace: Option<Session>) -> Option<Result<()>> {
    let mut signals = match ShutdownSignals::listen() {
        Ok(signals) => signals,
        Err(error) => return Some(Err(error.into())),
    };
    tokio::select! {
        outcome = tokio::task::spawn_blocking(move || bench.measure(trace)) => {
            Some(outcome.unwrap_or_else(|panic| Err(panic.into())))
        }
        _ = signals.next() => None,
    }
}

impl Bench {
    fn measure(&self, trace: Option<Session>) -> Result<()> {
        match &self.args.url {
            Some(url) => self.measure_server(url, trace),
            None => self.measure_model(trace),
        }
    }

    fn measure_server(&self, url: &str, trace: Option<Session>) -> Result<()> {
        let Self { args, findings, shell } = self;
        let model = Some(args.model.name.get()).filter(|&model| model != "demo");
        let endpoint = Endpoint::connect(url, args.api_key.first().map(String::as_str), model)?;
        findings.lock().subject = Subject::of_server(&endpoint);
        if !args.depths.is_empty() {
            depths::remote::measure(&endpoint, args, &mut |speeds| findings.lock().depths = speeds)?;
        } else if args.has_session() {
            self.play(&mut RemotePlayer::new(&endpoint, args), trace, Costing::Timed)?;
        }
        if args.cache_test {
            cache_test::run(&endpoint, args, shell, &mut |results| {
                findings.lock().cache_test = Some(results)
            })?;
        }
        Ok(())
    }

    fn measure_model(&self, trace: Option<Session>) -> Result<()> {
        let args = &self.args;
        args.model.warn_of_demo("bench");
        // The replies are scripted, so drafts would tell nothing of the model.
        let undrafted = Options { draft: Draft::Off, ..args.model.options() };
        if args.counts_only || !args.depths.is_empty() {
            self.count_and_predict(trace, &undrafted)?;
        } else if args.has_session() {
            let runtime = args.model.load(&undrafted)?;
            self.findings.lock().subject = Subject::of_model(runtime.info());
            self.play(&mut LocalPlayer::new(runtime, args.decode_tokens), trace, Costing::Timed)?;
        }
        if args.cache_test || !args.task.is_empty() {
            let (app, runtime) =
                own_server::open(args.server_settings()?, args.model.name.get(), args.model.options())?;
            self.findings.lock().subject = Subject::of_model(runtime.info());
            let outcome = self.measure_own_server(&app);
            app.models.close();
            outcome?;
        }
        Ok(())
    }

    fn count_and_predict(&self, trace: Option<Session>, options: &Options) -> Result<()> {
        let Self { args, findings, .. } = self;
        let Counter { runtime, context_length } = counting::load(args.model.name.get(), options)?;
        depths::check(&args.depths, context_length)?;
        findings.lock().subject = Subject::of_model(runtime.info());
        let mut player = LocalPlayer::new(runtime, args.decode_tokens);
        let session = self.play(&mut player, trace, Costing::Counted { context_length })?;
        drop(player);
        if !args.depths.is_empty() {
            let mut probe = depths::local::load(args, options, &session, context_length)?;
            findings.lock().subject = Subject::of_model(&probe.info);
            depths::local::measure(&mut probe, args, &mut |curve| {
                let mut findings = findings.lock();
                findings.depths = curve.speeds();
                findings.curve = Some(curve);
            })?;
        }
        Ok(())
    }

    fn measure_own_server(&self, app: &Arc<App>) -> Result<()> {
        let Self { args, findings, shell } = self;
        if args.cache_test {
            let root = Handle::current().block_on(own_server::listen(app.clone(), std::future::pending()))?;
            let endpoint = Endpoint::connect(&root, None, None)?;
            cache_test::run(&endpoint, args, shell, &mut |results| {
                findings.lock().cache_test = Some(results)
            })?;
        }
        if !args.task.is_empty() {
            tasks::run(app, args, shell, &mut |run| findings.lock().task_runs.push(run))?;
        }
        Ok(())
    }

    fn play(&self, player: &mut dyn Player, trace: Option<Session>, costing: Costing) -> Result<Session> {
        let args = &self.args;
        let session = trace.map_or_else(|| args.session.generate(|| player.tokens_per_word()), Ok)?;
        let playback = Playback::new(&session, player, &args.policies, costing)?;
        let policies = playback.policies.clone();
        self.findings.lock().playback = Some(playback);
        let repeats = if costing == Costing::Timed { args.repeats() } else { 1 };
        playback::play_all(player, &session, policies, repeats, &mut |step| {
            self.findings.lock().playback.as_mut().expect("it was just set").record(step);
        })?;
        Ok(session)
    }
}
