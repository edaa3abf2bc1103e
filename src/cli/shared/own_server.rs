//! The server that a command runs in its own process.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::net::TcpListener;

use crate::Options;
use crate::server::{self, App, Catalog, ModelLease, Models, Recorder, ServerSettings};

/// A server that waits for its model. It fails now if it could not record, as loading may take minutes.
pub fn prepare(
    settings: ServerSettings,
    models: &[String],
    options: Options,
    idle_unload: Option<Duration>,
) -> Result<Arc<App>> {
    let catalog = Catalog::new(models, &settings.model_name).map_err(anyhow::Error::msg)?;
    let app = App::new(settings, Models::new(catalog, options, idle_unload));
    if let Some(folder) = &app.settings.record {
        let recorder = Recorder::new(folder).with_context(|| {
            format!("cannot write in {}; name another `--record` folder", folder.display())
        })?;
        tracing::info!("every conversation is recorded in {}", folder.display());
        app.watch(Arc::new(recorder));
    }
    Ok(Arc::new(app))
}

/// Loads a server that has one model, and keeps it in memory.
pub fn open(settings: ServerSettings, model: &str, options: Options) -> Result<(Arc<App>, ModelLease)> {
    let app = prepare(settings, &[model.to_owned()], options, None)?;
    app.open()?;
    let model = app.models.loaded().context("the model has been unloaded")?;
    Ok((app, model))
}

/// Serves on a free port of loopback until `stop` is ready, and returns the address.
pub async fn listen(app: Arc<App>, stop: impl Future<Output = ()> + Send + 'static) -> Result<String> {
    let listener = TcpListener::bind("127.0.0.1:0").await.context("cannot listen on loopback")?;
    let root = format!("http://{}", listener.local_addr()?);
    tokio::spawn(server::serve(listener, app, stop));
    Ok(root)
}
