//! The `ruminate` command. It is public only so that the binary can call it.

mod bench;
mod chat;
mod doctor;
mod log;
mod model_args;
mod paths;
mod serve;
mod terminal;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::builder::{BoolishValueParser, OsStringValueParser, TypedValueParser, ValueParser};
use clap::{Arg, ArgAction, CommandFactory, FromArgMatches};

use terminal::{printable, table};

/// A local inference runtime for GLM reasoning models, built around their thinking modes and a prefix cache
#[derive(clap::Parser)]
#[command(
    name = "ruminate",
    version,
    max_term_width = 110,
    after_help = "Every flag also reads RUMINATE_<FLAG>, such as RUMINATE_CACHE_DIR."
)]
enum Command {
    /// Serve the OpenAI and Anthropic APIs
    Serve(Box<serve::Args>),
    /// Chat in the terminal
    Chat(chat::Args),
    /// Measure what each thinking mode costs over an agent session
    Bench(bench::Args),
    /// Check this machine's devices and kernels against the portable code
    Doctor(doctor::Args),
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
}

fn command() -> clap::Command {
    Command::command().mut_subcommands(|subcommand| subcommand.mut_args(with_variable))
}

/// Lets a flag be set from the environment, and read what may stand there.
fn with_variable(arg: Arg) -> Arg {
    let Some(flag) = arg.get_long() else { return arg };
    let variable = format!("RUMINATE_{}", flag.replace('-', "_").to_uppercase());
    let arg = arg.env(variable).hide_env(true);
    if matches!(arg.get_action(), ArgAction::SetTrue) {
        arg.value_parser(BoolishValueParser::new())
    } else if arg.get_value_parser().type_id() == ValueParser::path_buf().type_id() {
        arg.value_parser(OsStringValueParser::new().try_map(paths::path))
    } else {
        arg
    }
}

/// Runs the command line of this process.
pub fn main() -> ExitCode {
    let parsed = Command::from_arg_matches(&command().get_matches()).unwrap_or_else(|error| error.exit());
    let Err(error) = run(parsed) else { return ExitCode::SUCCESS };
    // As after `| head`.
    if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    eprintln!("error: {}", printable(&format!("{error:#}")).replace('\n', " "));
    ExitCode::FAILURE
}

fn run(parsed: Command) -> anyhow::Result<()> {
    const QUIET: &str = "prompts=off,requests=off";
    match parsed {
        Command::Serve(args) => {
            let _log = log::start_lossy(if args.log_prompts { "prompts=trace" } else { "prompts=off" });
            serve::run(*args)
        }
        Command::Chat(args) => {
            log::start(QUIET);
            chat::run(args)
        }
        Command::Bench(args) => {
            log::start(QUIET);
            bench::run(args)
        }
        Command::Doctor(args) => {
            log::start(&format!("{QUIET},ruminate::runtime=warn"));
            doctor::run(args)
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut command(), "ruminate", &mut script);
            Ok(io::stdout().write_all(&script)?)
        }
    }
}
