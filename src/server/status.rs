//! What the server says about itself: health, models and metrics.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, State};
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use serde_json::{Value, json};

use super::app::App;
use super::error::{ApiError, Result};
use super::metrics::CONTENT_TYPE;
use crate::Info;

pub async fn health(State(app): State<Arc<App>>) -> Result<Json<Value>> {
    if !app.runtime()?.is_healthy() {
        let message = "the engine has stopped making steps; restart the server";
        return Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "engine_stopped", message));
    }
    Ok(Json(json!({"status": "ok"})))
}

pub async fn metrics(State(app): State<Arc<App>>) -> Result<impl IntoResponse> {
    let runtime = app.runtime()?;
    let page = app.metrics.encode(&runtime.stats(), runtime.info().page_tokens);
    Ok(([(header::CONTENT_TYPE, CONTENT_TYPE)], page))
}

/// OpenAI and Anthropic share the route, so the answer has the fields of both.
pub async fn models(State(app): State<Arc<App>>) -> Result<Json<Value>> {
    let info = app.runtime()?.info();
    let name = &info.model;
    let list = [model_json(name, info)];
    Ok(Json(json!({"object": "list", "data": list, "has_more": false, "first_id": name, "last_id": name})))
}

/// The one model answers to any name.
pub async fn model(State(app): State<Arc<App>>, Path(name): Path<String>) -> Result<Json<Value>> {
    Ok(Json(model_json(&name, app.runtime()?.info())))
}

fn model_json(name: &str, info: &Info) -> Value {
    json!({
        "id": name,
        "object": "model",
        "created": 0,
        "owned_by": "ruminate",
        "max_model_len": info.context_length,
        "type": "model",
        "display_name": info.model,
        "created_at": "1970-01-01T00:00:00Z",
        "lifecycle": "active",
        "max_input_tokens": info.context_length,
        "max_tokens": info.context_length,
    })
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
