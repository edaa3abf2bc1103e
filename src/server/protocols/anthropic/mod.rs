//! Anthropic's `/v1/messages`.

mod input;
mod output;

use serde_json::json;

use crate::server::app::App;
use crate::server::error::Result;
use crate::server::json::raw;
use crate::server::models::ModelLease;
use crate::server::reply::action::{GenerationRequest, RouteAction};
use crate::server::request::field::JsonField;
use output::MessagesProtocol;

pub fn create(app: &App, model: &ModelLease, body: &JsonField) -> Result<RouteAction> {
    let mut parsed = input::read(app, body)?;
    parsed.request.prewarm |= parsed.request.sampling.max_tokens == Some(0);
    let protocol = MessagesProtocol::new(model.name(), &parsed);
    RouteAction::generate(app, model, body, GenerationRequest::Chat(Box::new(parsed.request), 1), protocol)
}

pub fn count_tokens(app: &App, model: &ModelLease, body: &JsonField) -> Result<RouteAction> {
    let tokens = input::read(app, body)?.count_tokens(model)?;
    Ok(RouteAction::Json(raw(&json!({"input_tokens": tokens}))))
}
