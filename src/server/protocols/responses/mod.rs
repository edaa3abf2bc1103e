//! OpenAI's `/v1/responses`.

mod compaction;
mod input;
mod items;
mod output;

use std::sync::Arc;

use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use axum::response::Response;
use axum::{Extension, Json};
use serde_json::{Value, json};

use crate::server::app::App;
use crate::server::error::{ApiError, Result};
use crate::server::json::raw;
use crate::server::models::ModelLease;
use crate::server::reply::action::{GenerationRequest, RouteAction};
use crate::server::reply::writer::json_response;
use crate::server::request::field::JsonField;
use crate::server::settings::keys::Tenant;
use crate::server::store::StoreOwner;
use output::ResponsesProtocol;

pub fn create(app: &App, model: &ModelLease, body: &JsonField) -> Result<RouteAction> {
    let mut input = input::read(app, body)?;
    compaction::keep_tools(app, model, body, &mut input.parsed.request)?;
    let responses = ResponsesProtocol::new(app, model, body, &mut input)?;
    RouteAction::generate(
        app,
        model,
        body,
        GenerationRequest::Chat(Box::new(input.parsed.request), 1),
        responses,
    )
}

pub fn count_tokens(app: &App, model: &ModelLease, body: &JsonField) -> Result<RouteAction> {
    let tokens = input::read(app, body)?.parsed.count_tokens(model)?;
    Ok(RouteAction::Json(raw(&json!({"object": "response.input_tokens", "input_tokens": tokens}))))
}

#[derive(serde::Deserialize)]
pub struct SaltQuery {
    cache_salt: Option<String>,
}

impl SaltQuery {
    fn owner(&self, tenant: Tenant) -> StoreOwner {
        StoreOwner::new(tenant.salt(self.cache_salt.as_deref()).as_deref())
    }
}

fn not_stored() -> ApiError {
    let message = "no such response is stored; one that was made with a `cache_salt` needs it in the query";
    ApiError::new(StatusCode::NOT_FOUND, "not_found", message)
}

pub async fn retrieve(
    State(app): State<Arc<App>>,
    Path(id): Path<String>,
    Extension(tenant): Extension<Tenant>,
    salt: Query<SaltQuery>,
) -> Result<Response> {
    app.store.body(salt.owner(tenant), &id).map(json_response).ok_or_else(not_stored)
}

pub async fn delete(
    State(app): State<Arc<App>>,
    Path(id): Path<String>,
    Extension(tenant): Extension<Tenant>,
    salt: Query<SaltQuery>,
) -> Result<Json<Value>> {
    if !app.store.delete(salt.owner(tenant), &id) {
        return Err(not_stored());
    }
    Ok(Json(json!({"id": id, "object": "response", "deleted": true})))
}
