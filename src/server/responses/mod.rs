//! OpenAI's `/v1/responses`.

mod compaction;
mod input;
mod items;
mod output;

use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use axum::response::Response;
use serde_json::{Value, json};

use super::app::App;
use super::error::{ApiError, Result};
use super::field::Field;
use super::json::raw;
use super::plan::{Plan, Work};
use super::respond::json_response;
use super::store::{Entry, Tenant};
use output::Responses;

pub fn create(app: &App, body: &Field) -> Result<Plan> {
    let mut input = input::read(app, body)?;
    compaction::keep_tools(app, body, &mut input.reading.request)?;
    let responses = Responses::new(app, body, &mut input)?;
    Plan::replies(app, body, Work::Chat(Box::new(input.reading.request), 1), responses)
}

pub fn count_tokens(app: &App, body: &Field) -> Result<Plan> {
    let tokens = input::read(app, body)?.reading.count_tokens(app)?;
    Ok(Plan::Json(raw(&json!({"object": "response.input_tokens", "input_tokens": tokens}))))
}

#[derive(serde::Deserialize)]
pub struct Owner {
    cache_salt: Option<String>,
}

impl Owner {
    fn find(&self, app: &App, id: &str) -> Option<Arc<Entry>> {
        app.store.get(Tenant::new(self.cache_salt.as_deref()), id)
    }
}

fn not_stored() -> ApiError {
    let message = "no such response is stored; one that was made with a `cache_salt` needs it in the query";
    ApiError::new(StatusCode::NOT_FOUND, "not_found", message)
}

pub async fn retrieve(
    State(app): State<Arc<App>>,
    Path(id): Path<String>,
    owner: Query<Owner>,
) -> Result<Response> {
    match owner.find(&app, &id).as_deref() {
        Some(Entry::Response { body, .. }) => Ok(json_response(body.clone())),
        _ => Err(not_stored()),
    }
}

pub async fn delete(
    State(app): State<Arc<App>>,
    Path(id): Path<String>,
    owner: Query<Owner>,
) -> Result<Json<Value>> {
    let entry = owner.find(&app, &id);
    let Some(Entry::Response { item_ids, .. }) = entry.as_deref() else { return Err(not_stored()) };
    for id in item_ids.iter().chain([&id]) {
        app.store.remove(id);
    }
    Ok(Json(json!({"id": id, "object": "response", "deleted": true})))
}
