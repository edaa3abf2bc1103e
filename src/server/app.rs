//! What all requests share.

use std::sync::Arc;

use parking_lot::Mutex;

use super::blocking::BlockingPools;
use super::models::Models;
use super::observe::arrivals::Arrivals;
use super::observe::metrics::ServerMetrics;
use super::observe::request_log::OpenRequests;
use super::observe::watcher::ChatWatcher;
use super::settings::ServerSettings;
use super::store::ResponseStore;

pub struct App {
    pub settings: ServerSettings,
    pub models: Models,
    pub(super) watcher: Mutex<Option<Arc<dyn ChatWatcher>>>,
    pub(super) arrivals: Arrivals,
    pub(super) open_requests: OpenRequests,
    pub(super) pools: BlockingPools,
    pub(super) metrics: ServerMetrics,
    pub(super) store: Arc<ResponseStore>,
}

impl App {
    pub fn new(settings: ServerSettings, models: Models) -> Self {
        let store = Arc::new(ResponseStore::new(settings.response_store.0 as usize));
        Self {
            settings,
            models,
            watcher: Mutex::default(),
            arrivals: Arrivals::default(),
            open_requests: OpenRequests::default(),
            pools: BlockingPools::default(),
            metrics: ServerMetrics::default(),
            store,
        }
    }

    /// Blocks while the first model loads. Until then, requests get a 503.
    pub fn open(&self) -> crate::Result<()> {
        self.models.open(|| {
            self.settings.defaults.log();
            if let Some(folder) = &self.models.options.cache_dir {
                self.store.persist_in(folder);
            }
        })
    }

    /// Shows all later chats to this watcher, in place of any other.
    pub fn watch(&self, watcher: Arc<dyn ChatWatcher>) {
        *self.watcher.lock() = Some(watcher);
    }
}
