//! The models that a server offers, of which one at most is in memory.
//!
//! A request picks one from the `catalog`, waits in the queue in `state`, and holds a lease for as long as it uses the
//! runtime. One thread, the `switcher`, loads and unloads.

mod catalog;
mod state;
mod switcher;

use std::sync::Arc;
use std::time::Duration;

use axum::http::StatusCode;

pub use catalog::{Catalog, short_name};
pub use state::{ModelLease, ModelsStatus};
use state::{Phase, SharedState};
use switcher::Switcher;

use crate::server::error::{ApiError, Result};
use crate::{Error, Options};

pub struct Models {
    pub catalog: Catalog,
    pub options: Options,
    idle_unload: Option<Duration>,
    shared: Arc<SharedState>,
}

impl Models {
    /// Nothing is loaded yet. Each model will get the same options.
    pub fn new(catalog: Catalog, options: Options, idle_unload: Option<Duration>) -> Self {
        let shared = Arc::new(SharedState::new(catalog.len()));
        Self { catalog, options, idle_unload, shared }
    }

    /// Loads the first model that can be loaded, calls `prepare`, and only then lets requests in.
    pub(super) fn open(&self, prepare: impl FnOnce()) -> crate::Result<()> {
        let switcher = Switcher {
            catalog: self.catalog.clone(),
            options: self.options.clone(),
            idle_unload: self.idle_unload,
            shared: self.shared.clone(),
        };
        switcher.load_first()?;
        prepare();
        switcher.spawn()
    }

    /// Fails with a 503 until the server has opened.
    pub(super) fn check_open(&self) -> Result<()> {
        let state = self.shared.lock();
        if state.phase != Phase::Starting {
            return Ok(());
        }
        let detail = state.progress.map(|progress| format!(" ({progress})")).unwrap_or_default();
        let message = format!("the model is still loading{detail}; try again shortly");
        Err(ApiError {
            progress: state.progress,
            ..ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "loading", message)
        })
    }

    /// Waits until the model is in memory. A name that is not listed, or none, means the one that was loaded last.
    pub(super) fn lease(&self, name: Option<&str>) -> impl Future<Output = Result<ModelLease>> + use<> {
        let model = name.and_then(|name| self.catalog.pick(name));
        let most_waiting = self.options.max_running.saturating_add(self.options.max_queue);
        let place = self.check_open().map(|()| self.shared.join_queue(model, most_waiting));
        async move {
            place?.wait().await.map_err(|error| match error {
                Error::Load(cause) => ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "load_failed", cause),
                error => error.into(),
            })
        }
    }

    /// The model that is in memory now. This neither loads one, nor counts as work.
    pub fn loaded(&self) -> Option<ModelLease> {
        self.shared.peek()
    }

    pub(super) fn status(&self) -> Result<ModelsStatus> {
        self.check_open()?;
        Ok(self.shared.status())
    }

    /// Ends the open replies and the waiting requests, and brings the disk cache up to date.
    pub fn close(&self) {
        self.shared.close();
    }
}

impl Drop for Models {
    fn drop(&mut self) {
        self.close();
    }
}
