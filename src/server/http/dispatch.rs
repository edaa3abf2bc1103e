//! The way of a request from its body, through the wait for its model, to its response.
//!
//! When the client hangs up, the future is dropped wherever it stands.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use axum::Extension;
use axum::extract::{Request, State};
use axum::response::Response;
use axum::routing::{MethodRouter, post};
use serde_json::Value;
use tokio::time::timeout;

use super::upload;
use crate::server::app::App;
use crate::server::error::Result;
use crate::server::json::TokenLists;
use crate::server::models::ModelLease;
use crate::server::observe::arrivals::Arrival;
use crate::server::observe::request_log::RequestLog;
use crate::server::reply::action::RouteAction;
use crate::server::reply::early::{self, StreamDialect};
use crate::server::reply::writer::{self, json_response};
use crate::server::request::caller::Caller;
use crate::server::request::field::{BodyContext, JsonField};
use crate::server::request::warning::log_warnings;
use crate::server::settings::keys::Tenant;

/// A route's reader of bodies. An adapter may block, so it runs off the async threads.
type Adapter = fn(&App, &ModelLease, &JsonField) -> Result<RouteAction>;

pub fn adapt(adapter: Adapter) -> MethodRouter<Arc<App>> {
    route(adapter, None)
}

/// For a route whose replies may be streamed.
pub fn adapt_streaming(adapter: Adapter, dialect: StreamDialect) -> MethodRouter<Arc<App>> {
    route(adapter, Some(dialect))
}

fn route(adapter: Adapter, dialect: Option<StreamDialect>) -> MethodRouter<Arc<App>> {
    post(move |State(app), Extension(log), Extension(tenant), request: Request| async move {
        let uri = request.uri().clone();
        let response =
            async { ReceivedRequest::new(app, log, tenant, adapter, request).await?.serve(dialect).await };
        response.await.unwrap_or_else(|error| error.respond(uri.path()))
    })
}

struct ReceivedRequest {
    app: Arc<App>,
    log: Arc<RequestLog>,
    adapter: Adapter,
    caller: Caller,
    arrival: Arrival,
    size: usize,
    body: Value,
    token_lists: TokenLists,
}

impl ReceivedRequest {
    async fn new(
        app: Arc<App>,
        log: Arc<RequestLog>,
        tenant: Tenant,
        adapter: Adapter,
        request: Request,
    ) -> Result<Self> {
        let (head, body) = request.into_parts();
        let limits = app.settings.limits;
        let bytes = upload::receive(body, &limits).await?;
        let caller = Caller::new(tenant, &head.headers)?;
        app.models.check_open()?;
        let size = bytes.len();
        let arrival = app.arrivals.add(tenant);
        let (body, token_lists) = app.pools.choose(size, false).run(move || limits.parse(&bytes)).await??;
        Ok(Self { app, log, adapter, caller, arrival, size, body, token_lists })
    }

    async fn serve(self, dialect: Option<StreamDialect>) -> Result<Response> {
        let mut lease = Box::pin(self.app.models.lease(self.body["model"].as_str()));
        let Some(dialect) = dialect.filter(|_| self.body["stream"] == true) else {
            return self.answer(lease.await?).await;
        };
        let interval = self.app.settings.keep_alive;
        match timeout(interval, &mut lease).await {
            Ok(model) => self.answer(model?).await,
            Err(_) => {
                let log = self.log.clone();
                Ok(early::stream(dialect, interval, log, async move { self.answer(lease.await?).await }))
            }
        }
    }

    async fn answer(self, model: ModelLease) -> Result<Response> {
        let Self { app, log, adapter, caller, arrival, size, body, token_lists } = self;
        let (shared, leased) = (app.clone(), model.clone());
        let read = move || -> Result<_> {
            let context =
                BodyContext::new(caller, token_lists).reading_images(leased.info().image_tokens.is_some());
            let action = adapter(&shared, &leased, &context.body(&body))?;
            Ok((action, context.into_warnings(&body)))
        };
        let (action, warnings) = app.pools.choose(size, false).run(arrival.during(read)).await??;
        let (generation, delivery) = match action {
            RouteAction::Json(answer) => return Ok(json_response(answer)),
            RouteAction::Generate(generation, delivery) => (generation, delivery),
        };
        log_warnings(&warnings);

        let _cancel = generation.cancel_flag().map(SetOnDrop);
        let (shared, leased) = (app.clone(), model.clone());
        let pool = app.pools.choose(size, generation.needs_grammar());
        let (choices, watcher) =
            pool.run(arrival.during(move || generation.start(&shared, &leased))).await??;
        drop(arrival);
        app.open_requests.track(caller.tenant, &log, &choices.streams, app.settings.keep_alive);
        writer::deliver(app, log, model, choices, watcher, delivery, warnings).await
    }
}

struct SetOnDrop(Arc<AtomicBool>);

impl Drop for SetOnDrop {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}
