//! The routes, and the way of a request from its body to its response.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use axum::extract::{Request, State};
use axum::http::{StatusCode, Uri};
use axum::middleware::{self, Next};
use axum::response::Response;
use axum::routing::{MethodRouter, delete, get, post};
use axum::{Extension, Router};

use super::{forget, status, upload};
use crate::server::app::App;
use crate::server::error::{ApiError, Result};
use crate::server::observe::request_log::{self, RequestLog};
use crate::server::page;
use crate::server::protocols::openai::{chat, completions, tokenize};
use crate::server::protocols::{anthropic, responses};
use crate::server::reply::action::RouteAction;
use crate::server::reply::writer::{self, json_response};
use crate::server::request::caller::Caller;
use crate::server::request::field::{BodyContext, JsonField};
use crate::server::request::warning::{Warning, log_warnings};
use crate::server::settings::keys::Tenant;

/// A route's reader of bodies. An adapter may block, so it runs off the async threads.
type Adapter = fn(&App, &JsonField) -> Result<RouteAction>;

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
        .route("/page/markdown", adapt(page::render))
        .route("/v1/models", get(status::models))
        .route("/v1/models/{*name}", get(status::model))
        .route("/v1/chat/completions", adapt(chat::create))
        .route("/v1/chat/completions/render", adapt(tokenize::render))
        .route("/v1/completions", adapt(completions::create))
        .route("/tokenize", adapt(tokenize::tokenize))
        .route("/detokenize", adapt(tokenize::detokenize))
        .route("/tokenizer_info", get(status::tokenizer))
        .route("/v1/messages", adapt(anthropic::create))
        .route("/v1/messages/count_tokens", adapt(anthropic::count_tokens))
        .route("/v1/responses", adapt(responses::create))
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

fn adapt(adapter: Adapter) -> MethodRouter<Arc<App>> {
    post(move |State(app), Extension(log), Extension(tenant), request: Request| async move {
        let uri = request.uri().clone();
        handle(app, log, tenant, adapter, request).await.unwrap_or_else(|error| error.respond(uri.path()))
    })
}

/// When the client hangs up, this future is dropped wherever it stands.
async fn handle(
    app: Arc<App>,
    log: Arc<RequestLog>,
    tenant: Tenant,
    adapter: Adapter,
    request: Request,
) -> Result<Response> {
    let (head, body) = request.into_parts();
    let body = upload::receive(body, &app.settings.limits).await?;
    let caller = Caller::new(tenant, &head.headers)?;
    let size = body.len();
    let arrival = app.arrivals.add(tenant);

    let shared = app.clone();
    let reading = arrival.during(move || read(&shared, adapter, &body, caller));
    let (action, warnings) = app.pools.choose(size, false).run(reading).await??;
    let (generation, delivery) = match action {
        RouteAction::Json(answer) => return Ok(json_response(answer)),
        RouteAction::Generate(generation, delivery) => (generation, delivery),
    };
    log_warnings(&warnings);

    let _cancel = generation.cancel_flag().map(SetOnDrop);
    let shared = app.clone();
    let pool = app.pools.choose(size, generation.needs_grammar());
    let (choices, watcher) = pool.run(arrival.during(move || generation.start(&shared))).await??;
    drop(arrival);
    app.open_requests.track(tenant, &log, &choices.streams, app.settings.keep_alive);
    writer::deliver(app, log, choices, watcher, delivery, warnings).await
}

fn read(app: &App, adapter: Adapter, body: &[u8], caller: Caller) -> Result<(RouteAction, Vec<Warning>)> {
    app.runtime()?;
    let (body, token_lists) = app.settings.limits.parse(body)?;
    let context = BodyContext::new(caller, token_lists);
    let action = adapter(app, &context.body(&body))?;
    Ok((action, context.into_warnings(&body)))
}

struct SetOnDrop(Arc<AtomicBool>);

impl Drop for SetOnDrop {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}
