//! The log, on standard error.

mod queue;

use std::fs::File;
use std::io::{self, IsTerminal, stderr};
use std::sync::OnceLock;

use tracing_subscriber::EnvFilter;
use tracing_subscriber::fmt::MakeWriter;
use tracing_subscriber::fmt::writer::EitherWriter;

use super::progress::StderrAboveBars;
use queue::FlushGuard;

/// The hub's crates log each failed try, which we report in our own words.
const DEFAULT_LEVELS: &str = "warn,requests=info,loading=info,ruminate=info,hf_hub=off,xet=off";
const QUIET_LEVELS: &str = "warn,loading=info,hf_hub=off,xet=off";
const QUEUED_LINES: usize = 1024;

static LOG_FILE: OnceLock<File> = OnceLock::new();

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

/// For a command whose log is read in order with its output. `overrides` beat the user's levels.
pub fn start(overrides: &str) {
    install(DEFAULT_LEVELS, overrides, LogFormat::Text, stderr().is_terminal(), || StderrAboveBars);
}

/// As [`start`], but by default with only warnings and the progress of a slow load.
pub fn start_quiet(overrides: &str) {
    install(QUIET_LEVELS, overrides, LogFormat::Text, stderr().is_terminal(), || StderrAboveBars);
}

/// For a server: while nobody reads the log, lines are dropped, and no reply waits. Dropping the guard flushes it.
pub fn start_lossy(overrides: &str, format: LogFormat) -> io::Result<FlushGuard> {
    let (queue, guard) = queue::spawn(StderrAboveBars, QUEUED_LINES)?;
    install(DEFAULT_LEVELS, overrides, format, stderr().is_terminal(), move || queue.clone());
    Ok(guard)
}

/// For a command that will hand the terminal to another program, and [`redirect`] its log.
pub fn start_redirectable(overrides: &str) {
    install(DEFAULT_LEVELS, overrides, LogFormat::Text, false, || match LOG_FILE.get() {
        Some(file) => EitherWriter::A(file),
        None => EitherWriter::B(StderrAboveBars),
    });
}

pub fn redirect(file: File) {
    LOG_FILE.get_or_init(|| file);
}

fn install(
    default_levels: &str,
    overrides: &str,
    format: LogFormat,
    has_colours: bool,
    writer: impl for<'a> MakeWriter<'a> + Send + Sync + 'static,
) {
    let levels = std::env::var("RUMINATE_LOG").unwrap_or(default_levels.into());
    let log = tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::new(format!("{},{overrides}", levels.trim())))
        .with_target(false)
        .with_writer(writer)
        .with_ansi(has_colours)
        .log_internal_errors(false);
    match format {
        LogFormat::Text => log.init(),
        LogFormat::Json => log.json().flatten_event(true).init(),
    }
}
