//! `--task`: runs the user's commands against the model in each mode, and keeps what each run did and cost.

pub mod results;
pub mod verdict;
mod watcher;

use std::process::Command;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;
use tokio::runtime::Handle;
use tokio::sync::oneshot;

use super::args::Args;
use super::policy::{BenchPolicy, MODES};
use super::progress::Progress;
use super::shell::{self, Ended, Shell};
use crate::cli::shared::{own_server, proxies};
use crate::server::App;
use watcher::{RunWatcher, Traffic};

/// The codes with which a shell says that it could not run a command.
const NOT_RUNNABLE: [i32; 2] = [126, 127];
/// So many of a failed run's last lines are shown.
const SHOWN_LINES: usize = 3;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Passed,
    Failed,
    TimedOut,
}

#[derive(Clone, Serialize)]
pub struct TaskRun {
    /// The number of the `--task`, from one.
    pub task: usize,
    pub command: String,
    pub seed: u64,
    pub mode: BenchPolicy,
    pub outcome: Outcome,
    pub seconds: f64,
    pub prewarm_tokens: u64,
    #[serde(flatten)]
    pub traffic: Traffic,
}

pub fn run(app: &Arc<App>, args: &Args, shell: &Shell, record: &mut dyn FnMut(TaskRun)) -> Result<()> {
    let mut modes = MODES.to_vec();
    modes.retain(|mode| args.policies.is_empty() || args.policies.contains(mode));
    let repeats = args.task_repeats();
    let mut progress = Progress::new(usize::from(repeats) * args.task.len() * modes.len(), "runs");
    for seed in (u64::from(args.first_seed)..).take(repeats.into()) {
        for task in 1..=args.task.len() {
            for &mode in &modes {
                let name = format!("task {task}, seed {seed}, {}", mode.label());
                progress.stage(&name);
                let (run, output) = run_once(app, args, shell, task, seed, mode)?;
                progress.say(&format!("{name}: {}", describe(&run, &output)));
                record(run);
                progress.advance();
            }
        }
        // The order alternates, so that neither a drift in the machine's speed nor going first favours a mode.
        modes.reverse();
    }
    Ok(())
}

/// Each run has a port and a cache of its own, so that nothing of another reaches it. Also returns its last output.
fn run_once(
    app: &Arc<App>,
    args: &Args,
    shell: &Shell,
    task: usize,
    seed: u64,
    mode: BenchPolicy,
) -> Result<(TaskRun, String)> {
    let runtime = app.models.loaded().context("the model has been unloaded")?;
    let watcher = Arc::new(RunWatcher::new(mode.mode(), seed));
    app.watch(watcher.clone());
    let (stop, stopped) = oneshot::channel::<()>();
    let listening = own_server::listen(app.clone(), async { stopped.await.unwrap_or(()) });
    let root = Handle::current().block_on(listening)?;

    let command = args.task[task - 1].clone();
    let prewarmed_before = runtime.stats().prewarm_tokens;
    let Ended { status, time, output } =
        shell.run(prepare(&command, &root, seed, mode), args.task_timeout)?;
    let prewarm_tokens = runtime.stats().prewarm_tokens - prewarmed_before;
    drop(stop);
    let traffic = watcher.finish(&runtime)?;
    ensure!(runtime.is_healthy(), "the engine has stopped, so the run does not count; see the log above");

    let outcome = match status {
        Some(status) if status.success() => Outcome::Passed,
        Some(status)
            if traffic.requests == 0 && status.code().is_some_and(|code| NOT_RUNNABLE.contains(&code)) =>
        {
            bail!("task {task} cannot be run ({}); check its `--task` command", output.trim())
        }
        Some(_) => Outcome::Failed,
        None => Outcome::TimedOut,
    };
    let seconds = time.as_secs_f64();
    Ok((TaskRun { task, command, seed, mode, outcome, seconds, prewarm_tokens, traffic }, output))
}

/// The command, with the variables that point a client at the server.
fn prepare(line: &str, root: &str, seed: u64, mode: BenchPolicy) -> Command {
    let mut command = shell::command(line);
    command.env("OPENAI_BASE_URL", format!("{root}/v1"));
    // Older clients know only this name, and would go to the hosted service.
    command.env("OPENAI_API_BASE", format!("{root}/v1"));
    command.env("ANTHROPIC_BASE_URL", root);
    // The SDKs do not start without a key. A client that ignores the address then spends none of the user's.
    command.env("OPENAI_API_KEY", "none");
    command.env("ANTHROPIC_API_KEY", "none");
    command.env_remove("ANTHROPIC_AUTH_TOKEN");
    command.env("RUMINATE_TASK_SEED", seed.to_string());
    command.env("RUMINATE_TASK_MODE", mode.label());
    command.envs(proxies::bypass(root, &proxies::environment()));
    command
}

fn describe(run: &TaskRun, output: &str) -> String {
    let outcome = match run.outcome {
        Outcome::Passed => return format!("passed in {:.1} s", run.seconds),
        Outcome::Failed => "failed",
        Outcome::TimedOut => "reached `--task-timeout`",
    };
    let lines: Vec<&str> = output.trim().lines().collect();
    let last = lines[lines.len().saturating_sub(SHOWN_LINES)..].iter().map(|line| format!("\n  {line:.300}"));
    format!("{outcome} in {:.1} s{}", run.seconds, last.collect::<String>())
}
