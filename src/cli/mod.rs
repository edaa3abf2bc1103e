//! The `ruminate` command. It is public only so that the binary can call it.
//!
//! `command_line` parses the arguments and picks one of `commands`. Those have `flags` and `shared` in common.

mod command_line;
mod commands;
mod flags;
mod shared;

use std::io;
use std::process::ExitCode;

use command_line::CommandLine;
use commands::{bench, chat, completions, doctor, launch, list, pull, rm, serve};
use shared::log;
use shared::terminal::printable;

/// Runs the command line of this process.
pub fn main() -> ExitCode {
    run().unwrap_or_else(|error| {
        // A reader that has seen enough, as `| head` has, is no failure.
        if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
            return ExitCode::SUCCESS;
        }
        eprintln!("error: {}", printable(&format!("{error:#}")).replace('\n', " "));
        ExitCode::FAILURE
    })
}

fn run() -> anyhow::Result<ExitCode> {
    const QUIET: &str = "prompts=off,requests=off";
    match CommandLine::read()? {
        CommandLine::Serve(args) => {
            let prompts = if args.log_prompts { "prompts=trace" } else { "prompts=off" };
            let _flush = log::start_lossy(prompts, args.log_format)?;
            serve::run(*args)?;
        }
        CommandLine::Chat(args) => {
            log::start_quiet(QUIET);
            chat::run(*args)?;
        }
        CommandLine::Launch(args) => {
            log::start_redirectable("prompts=off");
            return launch::run(*args);
        }
        CommandLine::Bench(args) => {
            log::start(QUIET);
            return bench::run(*args);
        }
        CommandLine::Pull(args) => {
            log::start(QUIET);
            pull::run(&args)?;
        }
        CommandLine::List => list::run()?,
        CommandLine::Rm(args) => rm::run(&args)?,
        CommandLine::Doctor(args) => {
            log::start(&format!("{QUIET},ruminate::runtime=warn"));
            doctor::run(&args)?;
        }
        CommandLine::Completions { shell } => completions::run(shell, CommandLine::definition())?,
    }
    Ok(ExitCode::SUCCESS)
}
