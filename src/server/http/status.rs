//! What the server says about itself: health, models, metrics, and what it is doing.

use std::sync::Arc;

use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::{Extension, Json};
use serde_json::{Value, json};

use crate::server::app::App;
use crate::server::error::{ApiError, Result};
use crate::server::observe::metrics::CONTENT_TYPE;
use crate::server::settings::keys::Tenant;

pub async fn health(State(app): State<Arc<App>>) -> Result<Json<Value>> {
    app.runtime()?.check_weights()?;
    app.runtime()?.check_devices()?;
    if !app.runtime()?.is_healthy() {
        let message = "the engine has stopped making steps; restart the server";
        return Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "engine_stopped", message));
    }
    Ok(Json(json!({"status": "ok"})))
}

pub async fn version() -> Json<Value> {
    Json(json!({"version": env!("CARGO_PKG_VERSION")}))
}

pub async fn metrics(State(app): State<Arc<App>>) -> Result<impl IntoResponse> {
    let runtime = app.runtime()?;
    let page = app.metrics.encode(&runtime.stats(), runtime.info().page_tokens);
    Ok(([(header::CONTENT_TYPE, CONTENT_TYPE)], page))
}

/// The tenant's own requests, and the server's totals.
pub async fn live(State(app): State<Arc<App>>, Extension(tenant): Extension<Tenant>) -> Result<Json<Value>> {
    let runtime = app.runtime()?;
    let info = runtime.info();
    let stats = runtime.stats();
    let tokens = |pages: u64| pages * info.page_tokens as u64;
    Ok(Json(json!({
        "model": app.model_name()?,
        "device": info.device,
        "context_length": info.context_length,
        "mode": info.mode,
        "requests": app.open_requests.list(tenant),
        "pending_prewarms": stats.pending_prewarms,
        "memory": {
            "held_tokens": tokens(stats.held_pages),
            "cached_tokens": tokens(stats.cached_pages),
            "free_tokens": tokens(stats.free_pages),
            "token_bytes": info.token_bytes,
        },
        "disk": info.cache_disk_bytes.map(|most| json!({"bytes": stats.disk_bytes, "most_bytes": most})),
    })))
}

/// OpenAI and Anthropic share the route, so the answer has the fields of both.
pub async fn models(State(app): State<Arc<App>>) -> Result<Json<Value>> {
    let name = app.model_name()?;
    let list = [model_json(&app)?];
    Ok(Json(json!({"object": "list", "data": list, "has_more": false, "first_id": name, "last_id": name})))
}

/// The one model answers to any name.
pub async fn model(State(app): State<Arc<App>>) -> Result<Json<Value>> {
    Ok(Json(model_json(&app)?))
}

fn model_json(app: &App) -> Result<Value> {
    let name = app.model_name()?;
    let info = app.runtime()?.info();
    Ok(json!({
        "id": name,
        "object": "model",
        "created": 0,
        "owned_by": "ruminate",
        "max_model_len": info.context_length,
        "type": "model",
        "display_name": name,
        "created_at": "1970-01-01T00:00:00Z",
        "lifecycle": "active",
        "max_input_tokens": info.context_length,
        "max_tokens": info.context_length,
    }))
}

pub async fn tokenizer(State(app): State<Arc<App>>) -> Result<Json<Value>> {
    let info = app.runtime()?.info();
    Ok(Json(json!({
        "bos_token": info.bos_token,
        "eos_token": info.eos_token,
        "chat_template": info.chat_template,
        "model_max_length": info.context_length,
    })))
}
