//! `ruminate serve`: listens, loads the model, and shuts down in order on a signal or a lost GPU.

mod temporary_cache;

use std::num::NonZeroUsize;
use std::pin::pin;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::net::TcpListener;
use tokio::sync::oneshot;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use crate::cli::flags::{ModelArgs, paths};
use crate::cli::shared::log::LogFormat;
use crate::cli::shared::signals::ShutdownSignals;
use crate::cli::shared::{executor, own_server};
use crate::server::settings::units;
use crate::server::{self, App, ServerSettings};
use crate::{Error, Options};
use temporary_cache::TemporaryCache;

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
  # Two models in turn, and none in memory after five idle minutes
  ruminate serve small.gguf large.gguf --cache-dir ~/.cache/ruminate --idle-unload 300
  # For other machines too
  ruminate serve model.gguf --host 0.0.0.0 --api-key SECRET";

#[derive(clap::Args)]
pub struct Args {
    /// Further models. One is in memory at a time, and a request's `model` picks it
    #[arg(index = 2, value_name = "MODEL", value_parser = paths::expand_text)]
    pub further_models: Vec<String>,
    /// Give the model's memory back after so long without work; the next request loads it again [default: never]
    #[arg(long, value_name = "SECONDS", value_parser = units::seconds)]
    idle_unload: Option<Duration>,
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
    let models = args.model.name.all();
    ensure!(
        args.settings.model_name.len() <= models.len(),
        "there are more `--model-name`s than models; give one for each, in their order"
    );
    let mut options =
        Options { max_running: args.max_running.get(), max_queue: args.max_queue, ..args.model.options() };
    temporary_cache::remove_leftovers();
    let mut _temporary = None;
    if options.cache_dir.is_none() && args.idle_unload.is_some() {
        let cache = TemporaryCache::create().context("`--idle-unload` needs a folder; give `--cache-dir`")?;
        tracing::info!("conversations are kept in {} until the server stops", cache.path().display());
        options.cache_dir = Some(cache.path().to_owned());
        _temporary = Some(cache);
    } else if options.cache_dir.is_none() && models.len() > 1 {
        tracing::warn!("a switch of models empties the cache; `--cache-dir` keeps it");
    }
    args.model.check_cache_flags(&options);

    let executor = executor::for_server()?;
    let result = executor.block_on(serve(args, options));
    executor.shutdown_background();
    result
}

async fn serve(args: Args, options: Options) -> Result<()> {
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
    let app = own_server::prepare(settings, args.model.name.all(), options, args.idle_unload)?;
    let (stop, stopped) = oneshot::channel::<()>();
    let server = tokio::spawn(server::serve(listener, app.clone(), async { stopped.await.unwrap_or(()) }));

    tracing::info!("loading the model; until it is ready, http://{address} answers 503");
    let opening = app.clone();
    tokio::select! {
        opened = spawn_blocking(move || opening.open()) => opened??,
        _ = signals.next() => return Ok(()),
    }
    args.model.warn_of_demo("serve");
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
    spawn_blocking(move || app.models.close()).await?;
    if !has_drained {
        timeout(LAST_EVENT_TIMEOUT, server).await.ok();
    }
    outcome
}

/// Only a new process can use a GPU that was lost, so the server exits for its supervisor to start one.
async fn device_loss(app: &App) -> Error {
    loop {
        tokio::time::sleep(DEVICE_POLL).await;
        if let Some(Err(lost)) = app.models.loaded().map(|runtime| runtime.check_devices()) {
            return lost;
        }
    }
}
