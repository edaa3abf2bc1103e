//! `ruminate serve`.

use std::num::NonZeroUsize;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::net::TcpListener;
use tokio::sync::oneshot;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::model_args::ModelArgs;
use crate::Options;
use crate::server::{self, App, Settings};

/// How long streams get to take in their last event, once the engine has stopped.
const LAST_WORDS: Duration = Duration::from_secs(2);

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
    /// How long open replies may go on after SIGTERM
    #[arg(long, default_value_t = 5, value_name = "SECONDS")]
    shutdown_grace: u32,
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    settings: Settings,
    /// Replies that are written at once
    #[arg(long, default_value = Options::default().max_running.to_string(), value_name = "N")]
    max_running: NonZeroUsize,
    /// Replies that may wait beyond those; more get a 429
    #[arg(long, default_value_t = Options::default().max_queue, value_name = "N")]
    max_queue: usize,
}

pub fn run(args: Args) -> Result<()> {
    // Few threads, as the cores belong to the engine. The server bounds its own blocking ones.
    let executor = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(2)
        .thread_stack_size(16 << 20)
        .enable_all()
        .build()?;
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
    if !settings.access.is_loopback && settings.access.api_key.is_none() {
        tracing::warn!(
            "this address is not loopback and there is no `--api-key`: anyone who reaches it can use the model"
        );
    }

    let mut terminations = Terminations::listen()?;
    let app = Arc::new(App::new(settings));
    let (stop, stopped) = oneshot::channel::<()>();
    let server = tokio::spawn(server::serve(listener, app.clone(), async { stopped.await.unwrap_or(()) }));

    tracing::info!("loading the model; until it is ready, http://{address} answers 503");
    let options =
        Options { max_running: args.max_running.get(), max_queue: args.max_queue, ..args.model.options() };
    let loading = spawn_blocking(move || args.model.load(&options, "serve"));
    tokio::select! {
        runtime = loading => app.open(runtime??),
        () = terminations.next() => return Ok(()),
    }
    tracing::info!("listening on http://{address}");

    terminations.next().await;
    let grace = Duration::from_secs(args.shutdown_grace.into());
    tracing::info!("shutting down; open replies have {grace:?} to finish");
    drop(stop);
    let mut server = pin!(server);
    let has_drained = tokio::select! {
        _ = &mut server => true,
        _ = timeout(grace, terminations.next()) => false,
    };
    spawn_blocking(move || app.close()).await?;
    if !has_drained {
        timeout(LAST_WORDS, server).await.ok();
    }
    Ok(())
}

/// SIGTERM and Ctrl-C. One that comes while nobody waits is kept.
#[cfg(unix)]
struct Terminations {
    terminate: tokio::signal::unix::Signal,
    interrupt: tokio::signal::unix::Signal,
}

#[cfg(unix)]
impl Terminations {
    fn listen() -> std::io::Result<Self> {
        use tokio::signal::unix::{SignalKind, signal};
        Ok(Self { terminate: signal(SignalKind::terminate())?, interrupt: signal(SignalKind::interrupt())? })
    }

    async fn next(&mut self) {
        tokio::select! {
            _ = self.terminate.recv() => {}
            _ = self.interrupt.recv() => {}
        }
    }
}

#[cfg(not(unix))]
struct Terminations;

#[cfg(not(unix))]
impl Terminations {
    fn listen() -> std::io::Result<Self> {
        Ok(Self)
    }

    async fn next(&mut self) {
        tokio::signal::ctrl_c().await.ok();
    }
}
