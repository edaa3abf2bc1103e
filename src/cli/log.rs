//! The log, on standard error.

use std::io::{IsTerminal, stderr};

use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::EnvFilter;
use tracing_subscriber::fmt::MakeWriter;

const DEFAULT_LEVELS: &str = "warn,requests=info,ruminate=info";
const QUEUED_LINES: usize = 1024;

/// For a command whose log is read in order with its output. `overrides` beat the user's levels.
pub fn start(overrides: &str) {
    install(overrides, stderr);
}

/// For a server: while nobody reads the log, lines are dropped, and no reply waits. Dropping the guard flushes it.
pub fn start_lossy(overrides: &str) -> WorkerGuard {
    let queue = NonBlockingBuilder::default().lossy(true).buffered_lines_limit(QUEUED_LINES);
    let (writer, guard) = queue.finish(stderr());
    install(overrides, writer);
    guard
}

fn install(overrides: &str, writer: impl for<'a> MakeWriter<'a> + Send + Sync + 'static) {
    let levels = std::env::var("RUMINATE_LOG").unwrap_or(DEFAULT_LEVELS.into());
    tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::new(format!("{},{overrides}", levels.trim())))
        .with_target(false)
        .with_writer(writer)
        .with_ansi(stderr().is_terminal())
        .log_internal_errors(false)
        .init();
}
