//! The table of routes.

use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::{StatusCode, Uri};
use axum::middleware::{self, Next};
use axum::response::Response;
use axum::routing::{delete, get, post};

use super::dispatch::{adapt, adapt_streaming};
use super::{forget, markdown, status};
use crate::server::app::App;
use crate::server::error::ApiError;
use crate::server::observe::request_log;
use crate::server::page;
use crate::server::protocols::openai::{chat, completions, tokenize};
use crate::server::protocols::{anthropic, responses};
use crate::server::reply::early::StreamDialect;

pub fn router(app: Arc<App>) -> Router {
    let refuse = |status, code, hint: &'static str| {
        move |uri: Uri| async move {
            ApiError::new(status, code, format_args!("{:?} {hint}", uri.path())).respond(uri.path())
        }
    };
    Router::new()
        .route("/health", get(status::health))
        .route("/version", get(status::version))
        .route("/metrics", get(status::metrics))
        .route("/status", get(status::live))
        .route("/cache", delete(forget::forget))
        .route("/page/markdown", post(markdown::render))
        .route("/v1/models", get(status::models))
        .route("/v1/models/{*name}", get(status::model))
        .route("/v1/chat/completions", adapt_streaming(chat::create, StreamDialect::OpenAi))
        .route("/v1/chat/completions/render", adapt(tokenize::render))
        .route("/v1/completions", adapt_streaming(completions::create, StreamDialect::OpenAi))
        .route("/tokenize", adapt(tokenize::tokenize))
        .route("/detokenize", adapt(tokenize::detokenize))
        .route("/tokenizer_info", get(status::tokenizer))
        .route("/v1/messages", adapt_streaming(anthropic::create, StreamDialect::Anthropic))
        .route("/v1/messages/count_tokens", adapt(anthropic::count_tokens))
        .route("/v1/responses", adapt_streaming(responses::create, StreamDialect::Responses))
        .route("/v1/responses/input_tokens", adapt(responses::count_tokens))
        .route("/v1/responses/{id}", get(responses::retrieve).delete(responses::delete))
        .fallback(refuse(
            StatusCode::NOT_FOUND,
            "not_found",
            "is no route; chat is at /v1/chat/completions, /v1/responses and /v1/messages",
        ))
        .method_not_allowed_fallback(refuse(
            StatusCode::METHOD_NOT_ALLOWED,
            "method_not_allowed",
            "does not take this method; see the Allow header",
        ))
        .layer(middleware::from_fn_with_state(app.clone(), check_access))
        .merge(page::files())
        .layer(app.settings.access.cors())
        .layer(middleware::from_fn(request_log::log_request))
        .with_state(app)
}

async fn check_access(State(app): State<Arc<App>>, mut request: Request, next: Next) -> Response {
    match app.settings.access.check(request.headers()) {
        Ok(tenant) => _ = request.extensions_mut().insert(tenant),
        Err(_) if request.uri().path() == "/health" => {}
        Err(error) => return error.respond(request.uri().path()),
    }
    next.run(request).await
}
