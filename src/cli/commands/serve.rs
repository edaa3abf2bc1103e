//! `ruminate serve`: listens, loads the model, and shuts down in order on a signal or a lost GPU.

use std::num::NonZeroUsize;
use std::pin::pin;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::net::TcpListener;
use tokio::sync::oneshot;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use crate::cli::flags::ModelArgs;
use crate::cli::shared::log::LogFormat;
use crate::cli::shared::signals::ShutdownSignals;
use crate::cli::shared::{executor, own_server};
use crate::server::{self, App, ServerSettings};
use crate::{Error, Options};

/// How long streams get to take in their last event, once the engine has stopped.
const LAST_EVENT_TIMEOUT: Duration = Duration::from_secs(2);
const DEVICE_POLL: Duration = Duration::from_millis(250);

pub const EXAMPLES: &str = "\
Examples:
  # A built-in toy model, with no download
  ruminate serve
  # A real model that fits a laptop
  ruminate serve HuggingFaceTB/SmolLM3-3B --quantize q4_k
  # Remember conversations across restarts
  ruminate serve model.gguf --cache-dir ~/.cache/ruminate
  # For other machines too
  ruminate serve model.gguf --host 0.0.0.0 --api-key SECRET";

#[derive(clap::Args)]
pub struct Args {
    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The port to listen on; 0 takes a free one
    #[arg(long, default_value_t = 8080)]
    port: u16,
    /// Write each prompt to the log
    #[arg(long)]
    pub log_prompts: bool,
    /// json writes each line of the log as an object
    #[arg(long, default_value = "text", value_name = "FORMAT", ignore_case = true)]
    pub log_format: LogFormat,
    /// How long open replies may go on after SIGTERM or Ctrl-C
    #[arg(long, default_value_t = 5, value_name = "SECONDS")]
    shutdown_grace: u32,
    #[command(flatten)]
    pub model: ModelArgs,
    #[command(flatten)]
    settings: ServerSettings,
    /// The most replies that are generated at once
    #[arg(long, default_value = Options::default().max_running.to_string(), value_name = "N")]
    max_running: NonZeroUsize,
    /// Replies that may wait beyond those; more get a 429
    #[arg(long, default_value_t = Options::default().max_queue, value_name = "N")]
    max_queue: usize,
}

pub fn run(args: Args) -> Result<()> {
    let executor = executor::for_server()?;
    let result = executor.block_on(serve(args));
    executor.shutdown_background();
    result
}

async fn serve(args: Args) -> Result<()> {
    let host = args.host.trim();
    let listener = TcpListener::bind((host, args.port)).await.with_context(|| {
        format!("cannot listen on {host}:{}; choose another `--host` or `--port`", args.port)
    })?;
    let address = listener.local_addr()?;
    let mut settings = args.settings;
    settings.access.is_loopback = address.ip().is_loopback();
    settings.access.allowed_host.push(host.to_lowercase());
    if !settings.access.is_loopback && settings.access.api_key.is_empty() {
        tracing::warn!(
            "this address is not loopback and there is no `--api-key`: anyone who reaches it can use the model"
        );
    }

    let mut signals = ShutdownSignals::listen()?;
    let app = own_server::prepare(settings)?;
    let (stop, stopped) = oneshot::channel::<()>();
    let server = tokio::spawn(server::serve(listener, app.clone(), async { stopped.await.unwrap_or(()) }));

    tracing::info!("loading the model; until it is ready, http://{address} answers 503");
    let options =
        Options { max_running: args.max_running.get(), max_queue: args.max_queue, ..args.model.options() };
    let loading = spawn_blocking(move || args.model.load(&options, "serve"));
    tokio::select! {
        runtime = loading => app.open(runtime??),
        _ = signals.next() => return Ok(()),
    }
    tracing::info!("listening on http://{address}");
    tracing::info!("open that address in a browser to chat; the API is under /v1");

    let outcome = tokio::select! {
        _ = signals.next() => Ok(()),
        lost = device_loss(&app) => Err(lost.into()),
    };
    let grace = Duration::from_secs(args.shutdown_grace.into());
    tracing::info!("shutting down; open replies have {grace:?} to finish");
    drop(stop);
    let mut server = pin!(server);
    let has_drained = tokio::select! {
        _ = &mut server => true,
        _ = timeout(grace, signals.next()) => false,
    };
    spawn_blocking(move || app.close()).await?;
    if !has_drained {
        timeout(LAST_EVENT_TIMEOUT, server).await.ok();
    }
    outcome
}

/// Only a new process can use a GPU that was lost, so the server exits for its supervisor to start one.
async fn device_loss(app: &App) -> Error {
    loop {
        tokio::time::sleep(DEVICE_POLL).await;
        if let Ok(Err(lost)) = app.runtime().map(|runtime| runtime.check_devices()) {
            return lost;
        }
    }
}
