//! `ruminate bench`: plays one agent session under each policy, and compares what it cost.

mod hooks;
mod players;
mod results;
mod session;

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressStyle};

use crate::cli::flags::ModelArgs;
use crate::{Draft, Options, Role};
use hooks::draft_acceptance;
use players::local::LocalPlayer;
use players::remote::{RemoteOptions, RemotePlayer};
use players::{BenchPolicy, Player};
use results::{Results, RunCosts, chart, tables};
use session::generated::SessionArgs;
use session::{Session, trace};

pub const EXAMPLES: &str = "\
Examples:
  # On a made-up session
  ruminate bench model.gguf --repeat 3 --svg chart.svg
  # On your own
  ruminate bench model.gguf --trace session.json
  # On another server
  ruminate bench --url 127.0.0.1:8081";

#[derive(clap::Args)]
pub struct Args {
    /// Play your own session: OpenAI messages as JSON or JSONL
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Measure this OpenAI-compatible server, in place of loading a model
    #[arg(long)]
    url: Option<String>,
    /// That server's key. Of several, as in a server's `--config`, the first is used
    #[arg(long, value_name = "KEY", value_parser = crate::server::settings::keys::KeyParser)]
    api_key: Vec<String>,
    /// How long to wait before each user message, so that the server at --url can pre-warm
    #[arg(long, default_value_t = 0, value_name = "SECONDS")]
    pause: u32,
    /// Play the session this many times, for medians and spread; it takes 3 to name a cheaper mode
    #[arg(long, default_value_t = 1, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    repeat: u16,
    /// Tokens of each reply that are decoded one by one, to time decoding; the rest are appended at once
    #[arg(long, default_value_t = 16, value_name = "N", value_parser = clap::value_parser!(u32).range(2..))]
    decode_tokens: u32,
    /// In place of a session, time the model's draft layer against --draft off, with this share of drafts accepted
    #[arg(long, value_name = "SHARE", value_parser = draft_acceptance::parse_share, conflicts_with_all = ["url", "trace", "json", "svg"])]
    draft_acceptance: Option<f64>,
    /// Write the results as JSON
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Write a chart of cost against turn
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
    #[command(flatten)]
    session: SessionArgs,
    #[command(flatten)]
    pub model: ModelArgs,
}

pub fn run(args: Args) -> Result<()> {
    if let Some(share) = args.draft_acceptance {
        return draft_acceptance::run(args.model.name.get(), &args.model.options(), share, args.repeat);
    }
    let session = args.trace.as_deref().map_or_else(|| Ok(args.session.generate()), trace::read)?;
    // A path that cannot be written fails now, and not after minutes of work.
    for path in args.json.iter().chain(&args.svg) {
        File::options().append(true).create(true).open(path).with_context(|| cannot_write(path))?;
    }
    let mut player = open_player(&args)?;
    let runs = play_every_policy(&mut *player, &session, args.repeat)?;
    let results = Results::new(player.subject(), &session, &runs)?;
    if let Some(path) = &args.json {
        fs::write(path, serde_json::to_string_pretty(&results)? + "\n")
            .with_context(|| cannot_write(path))?;
    }
    if let Some(path) = &args.svg {
        fs::write(path, chart::draw(&results)?).with_context(|| cannot_write(path))?;
    }
    Ok(std::io::stdout().write_all(tables::render(&results).as_bytes())?)
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}

fn open_player(args: &Args) -> Result<Box<dyn Player>> {
    if let Some(url) = &args.url {
        let options = RemoteOptions {
            api_key: args.api_key.first().map(String::as_str),
            model: Some(args.model.name.get()).filter(|&model| model != "demo"),
            decode_tokens: args.decode_tokens,
            pause: Duration::from_secs(args.pause.into()),
        };
        return Ok(Box::new(RemotePlayer::connect(url, &options)?));
    }
    // The replies are scripted, so drafts would tell nothing of the model.
    let options = Options { draft: Draft::Off, ..args.model.options() };
    let runtime = args.model.load(&options, "bench")?;
    Ok(Box::new(LocalPlayer::new(runtime, args.decode_tokens as usize)))
}

fn play_every_policy(
    player: &mut dyn Player,
    session: &Session,
    repeats: u16,
) -> Result<Vec<(BenchPolicy, RunCosts)>> {
    let requests = session.messages.iter().filter(|message| message.role == Role::Assistant).count();
    let progress = ProgressBar::new((requests * player.policies().len() * usize::from(repeats)) as u64);
    progress.set_style(ProgressStyle::with_template("{msg:26} {wide_bar} {pos}/{len} requests, {elapsed}")?);
    let mut runs = Vec::new();
    let mut order = player.policies().to_vec();
    for _ in 0..repeats {
        for &policy in &order {
            progress.set_message(policy.label());
            runs.push((policy, play(player, session, policy, &progress)?));
        }
        // The order alternates, so that neither a drift in the machine's speed nor going first favours a policy.
        order.reverse();
    }
    progress.finish_and_clear();
    Ok(runs)
}

fn play(
    player: &mut dyn Player,
    session: &Session,
    policy: BenchPolicy,
    progress: &ProgressBar,
) -> Result<RunCosts> {
    player.start(session)?;
    let mut run = RunCosts::new();
    for replies in session.turns() {
        let costs =
            replies.iter().map(|&index| player.play(session, index, policy).inspect(|_| progress.inc(1)));
        let Some(turn) = costs.collect::<Result<Option<Vec<_>>>>()? else { break };
        run.push(turn);
    }
    Ok(run)
}
