//! What all requests share.

use std::sync::{Arc, OnceLock};

use axum::http::StatusCode;
use parking_lot::Mutex;

use super::blocking::BlockingPools;
use super::error::{ApiError, Result};
use super::observe::arrivals::Arrivals;
use super::observe::metrics::ServerMetrics;
use super::observe::request_log::OpenRequests;
use super::observe::watcher::ChatWatcher;
use super::settings::ServerSettings;
use super::store::ResponseStore;
use crate::Runtime;

pub struct App {
    pub settings: ServerSettings,
    /// Empty while the model loads.
    runtime: OnceLock<Runtime>,
    pub(super) watcher: Mutex<Option<Arc<dyn ChatWatcher>>>,
    pub(super) arrivals: Arrivals,
    pub(super) open_requests: OpenRequests,
    pub(super) pools: BlockingPools,
    pub(super) metrics: ServerMetrics,
    pub(super) store: Arc<ResponseStore>,
}

impl App {
    pub fn new(settings: ServerSettings) -> Self {
        let store = Arc::new(ResponseStore::new(settings.response_store.0 as usize));
        Self {
            settings,
            runtime: OnceLock::new(),
            watcher: Mutex::default(),
            arrivals: Arrivals::default(),
            open_requests: OpenRequests::default(),
            pools: BlockingPools::default(),
            metrics: ServerMetrics::default(),
            store,
        }
    }

    /// Starts serving the model. Until then, requests get a 503.
    pub fn open(&self, runtime: Runtime) {
        self.settings.defaults.log();
        if let Some(folder) = &runtime.info().cache_dir {
            self.store.persist_in(folder);
        }
        self.runtime.get_or_init(|| runtime);
    }

    /// Shows all later chats to this watcher, in place of any other.
    pub fn watch(&self, watcher: Arc<dyn ChatWatcher>) {
        *self.watcher.lock() = Some(watcher);
    }

    /// Ends the open replies, and brings the disk cache up to date.
    pub fn close(&self) {
        if let Some(runtime) = self.runtime.get() {
            runtime.shut_down();
        }
    }

    pub fn runtime(&self) -> Result<&Runtime> {
        let message = "the model is still loading; try again shortly";
        self.runtime.get().ok_or_else(|| ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "loading", message))
    }

    /// A request may name any model. Its reply names the one that wrote it.
    pub(super) fn model_name(&self) -> Result<&str> {
        Ok(self.settings.model_name.as_ref().unwrap_or(&self.runtime()?.info().model))
    }
}
