//! The list of commands, and how this process's arguments become one of them.

use anyhow::{Result, ensure};
use clap::{CommandFactory, FromArgMatches};

use super::commands::{bench, chat, doctor, launch, pull, rm, serve};
use super::flags::sources::{self, FlagMatches};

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
pub enum CommandLine {
    /// Serve a chat page, and the OpenAI and Anthropic APIs
    #[command(after_help = serve::EXAMPLES)]
    Serve(Box<serve::Args>),
    /// Chat in the terminal, or ask one question
    #[command(after_help = chat::EXAMPLES)]
    Chat(Box<chat::Args>),
    /// Run a coding agent on a local model
    #[command(after_help = launch::EXAMPLES)]
    Launch(Box<launch::Args>),
    /// Compare the thinking modes on your task or an agent session, or test a server's cache
    #[command(after_help = bench::EXAMPLES)]
    Bench(Box<bench::Args>),
    /// Download a model from the Hugging Face hub
    #[command(after_help = pull::EXAMPLES)]
    Pull(pull::Args),
    /// List the downloaded models and their quantised copies
    List,
    /// Delete a downloaded model or a quantised copy
    Rm(rm::Args),
    /// Check that the kernels give right answers on this machine, or that a model fits
    #[command(after_help = doctor::EXAMPLES)]
    Doctor(Box<doctor::Args>),
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
}

impl CommandLine {
    pub fn definition() -> clap::Command {
        sources::add_to(Self::command())
    }

    /// Parses this process's arguments, environment and config file. Exits on `--help` and on a usage error.
    pub fn read() -> Result<Self> {
        let matches = sources::read(Self::definition())?;
        let mut parsed = Self::from_arg_matches(&matches.all).unwrap_or_else(|error| error.exit());
        parsed.resolve_spellings(&matches)?;
        Ok(parsed)
    }

    /// The model and the thinking mode have two spellings each. After this, a command sees one value for each.
    fn resolve_spellings(&mut self, matches: &FlagMatches) -> Result<()> {
        let has_model_flag = matches.is_typed("model");
        let (model, has_url) = match self {
            Self::Chat(args) => {
                let has_url = args.url.is_some();
                if args.question.is_none() {
                    args.question = args.model.name.take_question(has_model_flag || has_url);
                }
                (&mut args.model, has_url)
            }
            Self::Launch(args) => (&mut args.model, args.url.is_some()),
            // The server at bench's `--url` may have several models, so one may be named beside it.
            Self::Bench(args) => (&mut args.model, false),
            Self::Serve(args) => (&mut args.model, false),
            Self::Doctor(args) => (&mut args.model, false),
            Self::Pull(_) | Self::List | Self::Rm(_) | Self::Completions { .. } => return Ok(()),
        };
        model.name.resolve(has_model_flag, has_url)?;
        model.mode.resolve(matches)?;
        let has_several = has_model_flag && model.name.all().len() > 1;
        match self {
            Self::Serve(args) => args.model.name.extend(&mut args.further_models),
            _ => ensure!(!has_several, "only `serve` takes several models; give `--model` once"),
        }
        Ok(())
    }
}
