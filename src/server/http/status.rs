//! What the server says about itself: health, models, metrics, and what it is doing.

use std::sync::Arc;

use axum::extract::{Path, State};
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::{Extension, Json};
use serde_json::{Value, json};

use crate::server::app::App;
use crate::server::error::{ApiError, Result, progress_json};
use crate::server::models::ModelsStatus;
use crate::server::observe::metrics::CONTENT_TYPE;
use crate::server::settings::keys::Tenant;

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// A server that has no model in memory is healthy, as a request would load one.
pub async fn health(State(app): State<Arc<App>>) -> Result<Json<Value>> {
    app.models.check_open()?;
    if let Some(runtime) = app.models.loaded() {
        runtime.check_weights()?;
        runtime.check_devices()?;
        if !runtime.is_healthy() {
            let message = "the engine has stopped making steps; restart the server";
            return Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "engine_stopped", message));
        }
    }
    Ok(Json(json!({"status": "ok"})))
}

pub async fn version() -> Json<Value> {
    Json(json!({"version": VERSION}))
}

pub async fn metrics(State(app): State<Arc<App>>) -> Result<impl IntoResponse> {
    Ok(([(header::CONTENT_TYPE, CONTENT_TYPE)], app.metrics.encode(&app.models.status()?)))
}

/// The tenant's own requests, and the server's totals.
pub async fn live(State(app): State<Arc<App>>, Extension(tenant): Extension<Tenant>) -> Result<Json<Value>> {
    let status = app.models.status()?;
    let info = status.latest_info();
    let stats = &status.stats;
    let tokens = |pages: u64| pages * info.page_tokens as u64;
    let name = |index: usize| &app.models.catalog[index].name;
    let loading = |index| json!({"model": name(index), "progress": status.progress.map(progress_json)});
    Ok(Json(json!({
        "version": VERSION,
        "model": name(status.latest),
        "is_loaded": status.is_loaded,
        "loading": status.loading.map(loading),
        "models": all_models(&app, &status),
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
    let list = all_models(&app, &app.models.status()?);
    let first = &list[0]["id"];
    let last = &list[list.len() - 1]["id"];
    Ok(Json(json!({"object": "list", "data": list, "has_more": false, "first_id": first, "last_id": last})))
}

/// Describes the model that a request with this name would get.
pub async fn model(State(app): State<Arc<App>>, Path(name): Path<String>) -> Result<Json<Value>> {
    let status = app.models.status()?;
    Ok(Json(model_json(&app, &status, app.models.catalog.pick(&name).unwrap_or(status.latest))))
}

fn all_models(app: &App, status: &ModelsStatus) -> Vec<Value> {
    (0..app.models.catalog.len()).map(|index| model_json(app, status, index)).collect()
}

/// What only the model itself can say is null until it has been loaded once.
fn model_json(app: &App, status: &ModelsStatus, index: usize) -> Value {
    let listed = &app.models.catalog[index];
    let info = status.infos[index].as_ref();
    let context = info.map(|info| info.context_length).or(app.models.options.context_length);
    let thinking = info.map(|info| {
        json!({"thinks": info.thinks, "can_skip": info.can_skip_thinking, "has_modes": info.has_modes})
    });
    json!({
        "id": listed.name,
        "object": "model",
        "created": 0,
        "owned_by": "ruminate",
        "max_model_len": context,
        "type": "model",
        "display_name": listed.name,
        "created_at": "1970-01-01T00:00:00Z",
        "lifecycle": "active",
        "max_input_tokens": context,
        "max_tokens": context,
        "is_loaded": status.is_loaded && status.latest == index,
        "is_demo": listed.is_demo(),
        "thinking": thinking,
        "sees_images": info.map(|info| info.image_tokens.is_some()),
    })
}

pub async fn tokenizer(State(app): State<Arc<App>>) -> Result<Json<Value>> {
    let status = app.models.status()?;
    let info = status.latest_info();
    Ok(Json(json!({
        "bos_token": info.bos_token,
        "eos_token": info.eos_token,
        "chat_template": info.chat_template,
        "model_max_length": info.context_length,
    })))
}
