//! What a request says outside its body.

use axum::http::HeaderMap;

use crate::ThinkingMode;
use crate::server::error::{ApiError, Result};
use crate::server::settings::defaults::{self, MODE_HEADER};
use crate::server::settings::keys::Tenant;

/// Anthropic's older way to ask for `eager_input_streaming` on every tool. A date follows.
const EAGER_STREAMING_BETA: &str = "fine-grained-tool-streaming";

#[derive(Clone, Copy, Default)]
pub struct Caller {
    pub tenant: Tenant,
    pub mode: Option<ThinkingMode>,
    /// Whether the client takes a call's arguments as they are written.
    pub streams_calls: bool,
}

impl Caller {
    pub fn new(tenant: Tenant, headers: &HeaderMap) -> Result<Self> {
        let mode = headers.get(MODE_HEADER).map(|name| defaults::mode(name.to_str().unwrap_or_default()));
        let mut betas = headers.get_all("anthropic-beta").iter().filter_map(|list| list.to_str().ok());
        Ok(Self {
            tenant,
            mode: mode.transpose().map_err(|problem| ApiError::invalid(MODE_HEADER, problem))?,
            streams_calls: betas.any(|list| list.contains(EAGER_STREAMING_BETA)),
        })
    }
}
