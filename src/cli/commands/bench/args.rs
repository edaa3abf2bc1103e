//! The flags of `ruminate bench`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::{Args as _, FromArgMatches, value_parser};

use super::hooks::draft_acceptance;
use super::policy::{BenchPolicy, MODES};
use super::session::generated::SessionArgs;
use super::statistics::MIN_DECISIVE_PAIRS;
use crate::cli::flags::ModelArgs;
use crate::server::ServerSettings;
use crate::server::settings::defaults::RequestDefaults;
use crate::server::settings::keys::KeyParser;
use crate::server::settings::units;

const MAX_DEPTHS: usize = 64;

pub const EXAMPLES: &str = "\
Examples:
  # Which mode does your task better? It passes if it exits with 0
  ruminate bench model.gguf --task 'python my_eval.py' --repeat 10
  # What each mode costs on a made-up session, or on one that `serve --record` wrote
  ruminate bench model.gguf --repeat 3 --svg chart.svg
  ruminate bench model.gguf --trace session.jsonl
  # Predict an agent's day of 120,000 tokens, without playing it
  ruminate bench model.gguf --preset agent-day --depths 0,32000,128000
  # Test any server's cache
  ruminate bench --url 127.0.0.1:8081 --cache-test --markdown results.md";

#[derive(clap::Args)]
pub struct Args {
    /// Measure this OpenAI-compatible server, in place of loading a model
    #[arg(long)]
    pub url: Option<String>,
    /// That server's key. Of several, as in a server's `--config`, the first is used
    #[arg(long, value_name = "KEY", value_parser = KeyParser)]
    pub api_key: Vec<String>,
    /// How long to wait before a user message, so that a server can pre-warm [default: 0, or for --cache-test twice
    /// the time that the turn took]
    #[arg(long, value_name = "SECONDS")]
    pause: Option<u32>,
    /// Measure this many times; it takes 3 to name a cheaper mode [default: 1, or 3 for --depths, or 6 for --task]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..))]
    pub repeat: Option<u16>,
    /// In place of a session, time the model's draft layer against --draft off, with this share of drafts accepted
    #[arg(
        long,
        value_name = "SHARE",
        value_parser = draft_acceptance::parse_share,
        conflicts_with_all = ["url", "trace", "json", "svg", "markdown", "task", "cache_test", "depths", "counts_only"]
    )]
    pub draft_acceptance: Option<f64>,
    #[command(flatten)]
    pub files: OutputFiles,

    /// Run this shell command in each mode, with OPENAI_BASE_URL and ANTHROPIC_BASE_URL set. It passes if it exits
    /// with 0. The flag may repeat
    #[arg(long, value_name = "COMMAND", help_heading = "Your own task")]
    pub task: Vec<String>,
    /// End a command after this long, and count it as failed
    #[arg(long, default_value = "1800", value_name = "SECONDS", value_parser = units::seconds, help_heading = "Your own task")]
    pub task_timeout: Duration,
    /// The first repeat's seed; each later one adds 1
    #[arg(long, default_value_t = 1, value_name = "N", help_heading = "Your own task")]
    pub first_seed: u32,
    #[command(flatten, next_help_heading = "For a task's requests that name none")]
    defaults: RequestDefaults,

    /// Count the tokens that are computed needlessly after each event that tries a cache
    #[arg(long, help_heading = "Cache test")]
    pub cache_test: bool,
    /// A shell command that stops the server at --url, starts it again in the background, and returns
    #[arg(long, value_name = "COMMAND", help_heading = "Cache test")]
    pub restart_command: Option<String>,

    /// Play your own session: OpenAI messages as JSON or JSONL, or a file from `serve --record`
    #[arg(long, value_name = "FILE", conflicts_with = "preset", help_heading = "Session")]
    pub trace: Option<PathBuf>,
    /// Play only these [default: all, but no_cache only on a short session]
    #[arg(long, value_name = "A,B", value_delimiter = ',', ignore_case = true, help_heading = "Session")]
    pub policies: Vec<BenchPolicy>,
    /// Count the session's tokens, and neither load the weights nor compute anything
    #[arg(long, help_heading = "Session")]
    pub counts_only: bool,
    /// Measure the speed at these lengths of context, and predict the session's cost in place of playing it
    #[arg(long, value_name = "N,N", value_delimiter = ',', value_parser = parse_depth, help_heading = "Session")]
    pub depths: Vec<usize>,
    /// Tokens of each reply that are decoded one by one, to time decoding; the rest are appended at once
    #[arg(long, default_value_t = 16, value_name = "N", value_parser = value_parser!(u32).range(2..), help_heading = "Session")]
    pub decode_tokens: u32,
    #[command(flatten)]
    pub session: SessionArgs,
    #[command(flatten)]
    pub model: ModelArgs,
}

#[derive(clap::Args)]
pub struct OutputFiles {
    /// Write the results as JSON
    #[arg(long, value_name = "FILE")]
    pub json: Option<PathBuf>,
    /// Write the tables as Markdown, with the machine, the model, the versions and the command
    #[arg(long, value_name = "FILE")]
    pub markdown: Option<PathBuf>,
    /// Write a chart of cost against turn, and of speed against depth
    #[arg(long, value_name = "FILE")]
    pub svg: Option<PathBuf>,
}

fn parse_depth(text: &str) -> Result<usize, &'static str> {
    let text = text.trim();
    // As a list, 8,000 would be the depths 8 and 0.
    let is_group_of_digits = text.len() == 3 && text.starts_with('0');
    let depth = text.parse::<u32>().ok().filter(|_| !is_group_of_digits);
    depth.map(|depth| depth as usize).ok_or("write numbers of tokens in plain digits, such as 0,8192,32768")
}

impl Args {
    /// Refuses the flags that do not go together, before anything is loaded.
    pub fn check(&self) -> Result<()> {
        if self.url.is_some() {
            let fix = "name a model in place of `--url`";
            ensure!(self.task.is_empty(), "`--task` needs its own server, to set modes and seeds; {fix}");
            ensure!(!self.counts_only, "`--counts-only` needs the model's tokenizer; {fix}");
            let predicts = !self.depths.is_empty() && (self.trace.is_some() || self.session.has_preset());
            ensure!(!predicts, "a prediction from `--depths` needs the model's tokenizer; {fix}");
        }
        ensure!(
            self.restart_command.is_none() || (self.cache_test && self.url.is_some()),
            "`--restart-command` restarts the server of a cache test; add `--cache-test` and `--url`"
        );
        ensure!(
            self.task.is_empty() || self.policies.iter().all(|policy| MODES.contains(policy)),
            "the `--policies` of a task are preserved and interleaved; for no pre-warm, add `--no-prewarm`"
        );
        let mut commands = self.task.iter().chain(&self.restart_command);
        ensure!(
            commands.all(|command| !command.trim().is_empty()),
            "a command is blank; write one, or leave out its flag"
        );
        ensure!(self.depths.len() <= MAX_DEPTHS, "`--depths` lists too many; the most is {MAX_DEPTHS}");
        ensure!(
            self.files.svg.is_none() || self.has_session(),
            "`--svg` charts a session or `--depths`, and neither is measured here; use `--markdown` or `--json`"
        );
        Ok(())
    }

    /// Whether a session is played or counted. Beside a task or the cache test, it must be asked for.
    pub fn has_session(&self) -> bool {
        let is_asked_for =
            self.trace.is_some() || self.session.has_preset() || self.counts_only || !self.depths.is_empty();
        is_asked_for || (self.task.is_empty() && !self.cache_test)
    }

    pub fn repeats(&self) -> u16 {
        self.repeat.unwrap_or(1)
    }

    pub fn task_repeats(&self) -> u16 {
        self.repeat.unwrap_or(MIN_DECISIVE_PAIRS)
    }

    pub fn pause(&self) -> Option<Duration> {
        self.pause.map(|seconds| Duration::from_secs(seconds.into()))
    }

    /// The settings of the benchmark's own server, which are `serve`'s defaults.
    pub fn server_settings(&self) -> Result<ServerSettings> {
        let defaults = ServerSettings::augment_args(clap::Command::new("")).try_get_matches_from([""])?;
        let mut settings = ServerSettings::from_arg_matches(&defaults)?;
        settings.defaults = self.defaults;
        settings.access.is_loopback = true;
        Ok(settings)
    }
}
