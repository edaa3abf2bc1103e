//! The `ruminate` command. It is public only so that the binary can call it.

mod bench;
mod chat;
mod client;
mod doctor;
mod downloads;
mod launch;
mod log;
mod model_args;
mod paths;
mod serve;
mod settings;
mod signals;
mod terminal;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches};

use settings::Parsed;
use terminal::{printable, table};

const EXAMPLES: &str = "\
Examples:
  # A built-in toy model, with a chat page at http://127.0.0.1:8080
  ruminate serve
  # A real model that fits a laptop, downloaded on first use
  ruminate serve HuggingFaceTB/SmolLM3-3B --quantize q4_k
  # One answer from that server
  ruminate chat --url 127.0.0.1:8080 \"Why is the sky blue?\"
  # A coding agent on it
  ruminate launch opencode --url 127.0.0.1:8080

`ruminate COMMAND --help` lists a command's flags. Each can also be set as RUMINATE_<FLAG>, such as \
RUMINATE_CACHE_DIR, or in the file that --config names.";

/// Runs reasoning models such as GLM on your own machine, where a request waits only for its new tokens
#[derive(clap::Parser)]
#[command(name = "ruminate", version, max_term_width = 110, after_help = EXAMPLES)]
enum Command {
    /// Serve a chat page, and the OpenAI and Anthropic APIs
    #[command(after_help = serve::EXAMPLES)]
    Serve(Box<serve::Args>),
    /// Chat in the terminal, or ask one question
    #[command(after_help = chat::EXAMPLES)]
    Chat(Box<chat::Args>),
    /// Run a coding agent on a local model
    #[command(after_help = launch::EXAMPLES)]
    Launch(Box<launch::Args>),
    /// Measure what each thinking mode costs over an agent session
    #[command(after_help = bench::EXAMPLES)]
    Bench(Box<bench::Args>),
    /// Download a model from the Hugging Face hub
    #[command(after_help = downloads::PULL_EXAMPLES)]
    Pull(downloads::PullArgs),
    /// List the downloaded models
    List,
    /// Delete a downloaded model
    Rm(downloads::RemoveArgs),
    /// Check that this machine's processors compute right answers, or that a model fits
    #[command(after_help = doctor::EXAMPLES)]
    Doctor(Box<doctor::Args>),
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
}

fn command() -> clap::Command {
    settings::with_sources(Command::command())
}

/// Runs the command line of this process.
pub fn main() -> ExitCode {
    run().unwrap_or_else(|error| {
        // As after `| head`.
        if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
            return ExitCode::SUCCESS;
        }
        eprintln!("error: {}", printable(&format!("{error:#}")).replace('\n', " "));
        ExitCode::FAILURE
    })
}

fn run() -> anyhow::Result<ExitCode> {
    const QUIET: &str = "prompts=off,requests=off";
    let Parsed { matches, has_model_flag } = settings::parse(command())?;
    match Command::from_arg_matches(&matches).unwrap_or_else(|error| error.exit()) {
        Command::Serve(mut args) => {
            args.model.settle(has_model_flag, false)?;
            let prompts = if args.log_prompts { "prompts=trace" } else { "prompts=off" };
            let _log = log::start_lossy(prompts, args.log_format);
            serve::run(*args)?;
        }
        Command::Chat(mut args) => {
            args.settle(has_model_flag)?;
            log::start(QUIET);
            chat::run(*args)?;
        }
        Command::Launch(mut args) => {
            args.settle(has_model_flag)?;
            log::start_divertible("prompts=off");
            return launch::run(*args);
        }
        Command::Bench(mut args) => {
            args.settle(has_model_flag)?;
            log::start(QUIET);
            bench::run(*args)?;
        }
        Command::Pull(args) => {
            log::start(QUIET);
            downloads::pull(&args)?;
        }
        Command::List => downloads::list()?,
        Command::Rm(args) => downloads::remove(&args)?,
        Command::Doctor(args) => {
            log::start(&format!("{QUIET},ruminate::runtime=warn"));
            doctor::run(*args, has_model_flag)?;
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut command(), "ruminate", &mut script);
            io::stdout().write_all(&script)?;
        }
    }
    Ok(ExitCode::SUCCESS)
}
