//! The routes, and the way of a request from its body to its response.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use axum::Router;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::{StatusCode, Uri};
use axum::middleware::{self, Next};
use axum::response::Response;
use axum::routing::{MethodRouter, get, post};

use super::app::App;
use super::error::{ApiError, Result};
use super::field::{Field, Notes, Warning, log_warnings};
use super::plan::Plan;
use super::respond::{self, json_response};
use super::{anthropic, chat, completions, responses, status, tokens, upload};

/// Reads a request. It may block, so it runs off the async threads.
type Adapter = fn(&App, &Field) -> Result<Plan>;

pub fn router(app: Arc<App>) -> Router {
    let refuse = |status, code, hint: &'static str| {
        move |uri: Uri| async move {
            ApiError::new(status, code, format_args!("{:?} {hint}", uri.path())).respond(uri.path())
        }
    };
    Router::new()
        .route("/health", get(status::health))
        .route("/metrics", get(status::metrics))
        .route("/v1/models", get(status::models))
        .route("/v1/models/{*name}", get(status::model))
        .route("/v1/chat/completions", adapt(chat::create))
        .route("/v1/chat/completions/render", adapt(tokens::render))
        .route("/v1/completions", adapt(completions::create))
        .route("/tokenize", adapt(tokens::tokenize))
        .route("/detokenize", adapt(tokens::detokenize))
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
        .layer(middleware::from_fn_with_state(app.clone(), guard))
        .layer(app.settings.access.cors())
        .with_state(app)
}

async fn guard(State(app): State<Arc<App>>, request: Request, next: Next) -> Response {
    match app.settings.access.check(request.headers()) {
        Err(error) if request.uri().path() != "/health" => error.respond(request.uri().path()),
        _ => next.run(request).await,
    }
}

fn adapt(adapter: Adapter) -> MethodRouter<Arc<App>> {
    post(move |State(app): State<Arc<App>>, uri: Uri, body: Body| async move {
        handle(app, adapter, body).await.unwrap_or_else(|error| error.respond(uri.path()))
    })
}

/// When the client hangs up, this future is dropped wherever it stands.
async fn handle(app: Arc<App>, adapter: Adapter, body: Body) -> Result<Response> {
    let body = upload::receive(body, &app.settings.limits).await?;
    let size = body.len();

    let shared = app.clone();
    let (plan, warnings) = app.lanes.choose(size, false).run(move || read(&shared, adapter, &body)).await??;
    let (work, delivery) = match plan {
        Plan::Json(answer) => return Ok(json_response(answer)),
        Plan::Replies(work, delivery) => (work, delivery),
    };
    log_warnings(&warnings);

    let _cancel = work.cancel_flag().map(SetOnDrop);
    let shared = app.clone();
    let choices = app.lanes.choose(size, work.needs_grammar()).run(move || work.start(&shared)).await??;
    respond::deliver(app, choices, delivery, warnings).await
}

fn read(app: &App, adapter: Adapter, body: &[u8]) -> Result<(Plan, Vec<Warning>)> {
    app.runtime()?;
    let body = app.settings.limits.parse(body)?;
    let notes = Notes::default();
    let plan = adapter(app, &notes.body(&body))?;
    Ok((plan, notes.into_warnings(&body)))
}

struct SetOnDrop(Arc<AtomicBool>);

impl Drop for SetOnDrop {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}
