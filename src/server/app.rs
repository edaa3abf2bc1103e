//! The server's settings, and what its requests share.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use axum::http::StatusCode;
use bytesize::ByteSize;

use super::access::Access;
use super::error::{ApiError, Result};
use super::field::Field;
use super::lanes::Lanes;
use super::limits::Limits;
use super::metrics::Metrics;
use super::store::Store;
use super::units;
use crate::Runtime;

const MAX_MODEL_NAME_BYTES: usize = 256;

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Replies")]
pub struct Settings {
    /// Hold every call to its tool's schema, as if each tool had `strict: true`
    #[arg(long)]
    pub strict_tools: bool,
    /// Stream a call only once it is whole, for clients that would complete and run a broken one
    #[arg(long)]
    pub hold_calls: bool,
    /// How long a stream may be silent before it gets a keep-alive
    #[arg(long, default_value = "5", value_name = "SECONDS", value_parser = units::seconds)]
    pub keep_alive: Duration,
    /// The memory for responses that later requests refer to; 0B stores none
    #[arg(long, default_value = "128MB", value_name = "SIZE", value_parser = units::size)]
    pub response_store: ByteSize,
    #[command(flatten)]
    pub access: Access,
    #[command(flatten)]
    pub limits: Limits,
}

pub struct App {
    pub settings: Settings,
    /// Empty while the model loads.
    runtime: OnceLock<Runtime>,
    pub(super) lanes: Lanes,
    pub(super) metrics: Metrics,
    pub(super) store: Arc<Store>,
}

impl App {
    pub fn new(settings: Settings) -> Self {
        let store = Arc::new(Store::new(settings.response_store.0 as usize));
        Self {
            settings,
            runtime: OnceLock::new(),
            lanes: Lanes::default(),
            metrics: Metrics::default(),
            store,
        }
    }

    /// Until this is called, requests get a 503.
    pub fn open(&self, runtime: Runtime) {
        self.runtime.get_or_init(|| runtime);
    }

    /// Ends the open replies, and brings the disk cache up to date.
    pub fn close(&self) {
        if let Some(runtime) = self.runtime.get() {
            runtime.shut_down();
        }
    }

    pub(super) fn runtime(&self) -> Result<&Runtime> {
        let message = "the model is still loading; try again shortly";
        self.runtime.get().ok_or_else(|| ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "loading", message))
    }

    /// Any name is served by the one model, and is given back as it came.
    pub(super) fn model_name(&self, body: &Field) -> Result<String> {
        let asked = body.value["model"].as_str().filter(|name| name.len() <= MAX_MODEL_NAME_BYTES);
        Ok(asked.unwrap_or(&self.runtime()?.info().model).to_owned())
    }
}
