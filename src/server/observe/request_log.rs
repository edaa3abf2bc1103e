//! Follows each request from its arrival to its end, for the log and the live view.
//!
//! Invariant: a `RequestLog` writes its line when it is dropped, so no way out of a request goes unlogged. It holds
//! counts and codes, and nothing of a prompt or a reply.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use axum::extract::Request;
use axum::http::{HeaderValue, StatusCode};
use axum::middleware::Next;
use axum::response::Response;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::task::AbortHandle;

use crate::server::error::LoggedError;
use crate::server::settings::defaults::mode_name;
use crate::server::settings::keys::Tenant;
use crate::{Progress, ProgressWatch, ReplyStream, ThinkingMode, Usage};

/// nginx's status for a client that left before it was answered.
const CLIENT_CLOSED_REQUEST: u16 = 499;
/// Paths that monitors and the page poll. While they succeed or the model loads, they are logged at the debug level.
const POLLED_PATHS: [&str; 4] = ["/health", "/metrics", "/status", "/page/"];

/// The requests that have replies in the engine.
#[derive(Default)]
pub struct OpenRequests(Mutex<Vec<(Tenant, Weak<RequestLog>)>>);

impl OpenRequests {
    /// Lists a request as open. Until its first token, its prompt's progress is logged every `interval`.
    pub fn track(&self, tenant: Tenant, log: &Arc<RequestLog>, replies: &[ReplyStream], interval: Duration) {
        let reporter = tokio::spawn(report_prefill(Arc::downgrade(log), interval));
        let mut state = log.state.lock();
        state.replies = replies.iter().map(ReplyStream::watch).collect();
        state.reporter = Some(reporter.abort_handle());
        drop(state);

        let mut open = self.0.lock();
        open.retain(|(_, log)| log.strong_count() > 0);
        open.push((tenant, Arc::downgrade(log)));
    }

    /// The tenant's open requests, oldest first.
    pub fn list(&self, tenant: Tenant) -> Vec<Value> {
        let own = |(owner, log): &(Tenant, Weak<RequestLog>)| (*owner == tenant).then(|| log.upgrade())?;
        let open: Vec<Arc<RequestLog>> = self.0.lock().iter().filter_map(own).collect();
        open.iter().map(|log| log.to_json()).collect()
    }
}

pub struct RequestLog {
    id: String,
    route: String,
    is_polled: bool,
    arrived: Instant,
    state: Mutex<RequestState>,
}

#[derive(Default)]
struct RequestState {
    status: Option<StatusCode>,
    error: Option<LoggedError>,
    replies: Vec<ProgressWatch>,
    finished_replies: usize,
    first_finished: Option<FinishedReply>,
    reporter: Option<AbortHandle>,
}

struct FinishedReply {
    reason: &'static str,
    mode: ThinkingMode,
    usage: Usage,
}

/// The middleware that opens a `RequestLog` for each request. A handler finds it among the request's extensions.
pub async fn log_request(mut request: Request, next: Next) -> Response {
    let path = request.uri().path();
    let log = Arc::new(RequestLog {
        id: format!("req_{:012x}", fastrand::u64(..1 << 48)),
        route: format!("{:.16} {path:.200}", request.method().as_str()),
        is_polled: POLLED_PATHS.iter().any(|polled| path.starts_with(polled)),
        arrived: Instant::now(),
        state: Mutex::default(),
    });
    request.extensions_mut().insert(log.clone());
    let mut response = next.run(request).await;
    log.state.lock().status = Some(response.status());
    if let Some(error) = response.extensions_mut().remove() {
        log.fail(error);
    }
    let id = HeaderValue::from_str(&log.id).expect("an id is ASCII");
    response.headers_mut().insert("x-request-id", id);
    response
}

async fn report_prefill(log: Weak<RequestLog>, interval: Duration) {
    let mut reported = None;
    loop {
        tokio::time::sleep(interval).await;
        let Some(log) = log.upgrade() else { return };
        let progress = log.state.lock().progress();
        if progress.generated_tokens > 0 {
            return;
        }
        if reported.replace(progress) == Some(progress) {
            continue;
        }
        tracing::info!(
            target: "requests",
            id = %log.id,
            prompt = progress.prompt_tokens,
            cached = progress.cached_tokens,
            computed = progress.computed_tokens,
            seconds = rounded(log.arrived.elapsed().as_secs_f64(), 1),
            "{}",
            if progress.has_started { "prefilling" } else { "waiting" },
        );
    }
}

impl RequestLog {
    pub fn fail(&self, error: LoggedError) {
        self.state.lock().error = Some(error);
    }

    /// `reason` is the one that the client was told.
    pub fn finish(&self, reason: &'static str, mode: ThinkingMode, usage: Usage) {
        let mut state = self.state.lock();
        state.finished_replies += 1;
        state.first_finished.get_or_insert(FinishedReply { reason, mode, usage });
    }

    fn to_json(&self) -> Value {
        let progress = self.state.lock().progress();
        let phase = match progress {
            Progress { has_started: false, .. } => "waiting",
            Progress { generated_tokens: 0, .. } => "prefilling",
            _ => "generating",
        };
        json!({
            "id": self.id,
            "route": self.route,
            "state": phase,
            "seconds": rounded(self.arrived.elapsed().as_secs_f64(), 1),
            "prompt_tokens": progress.prompt_tokens,
            "cached_tokens": progress.cached_tokens,
            "computed_tokens": progress.computed_tokens,
            "generated_tokens": progress.generated_tokens,
        })
    }
}

impl Drop for RequestLog {
    fn drop(&mut self) {
        let state = self.state.get_mut();
        if let Some(reporter) = &state.reporter {
            reporter.abort();
        }
        let id = &self.id;
        let route = self.route.as_str();
        let status = state.status.map_or(CLIENT_CLOSED_REQUEST, |status| status.as_u16());
        if self.is_polled && state.error.as_ref().is_none_or(|error| error.code == "loading") {
            tracing::debug!(target: "requests", %id, route, status, "request");
            return;
        }
        let progress = (!state.replies.is_empty()).then(|| state.progress());
        let first_finished = state.first_finished.as_ref();
        tracing::info!(
            target: "requests",
            %id,
            route,
            status,
            cause = state.cause().map(tracing::field::display),
            detail = state.error.as_ref().map(|error| error.detail.as_str()),
            mode = first_finished.map(|reply| tracing::field::display(mode_name(reply.mode))),
            prompt = progress.map(|progress| progress.prompt_tokens),
            cached = progress.map(|progress| progress.cached_tokens),
            computed = progress.map(|progress| progress.computed_tokens),
            generated = progress.map(|progress| progress.generated_tokens),
            prefill_speed = first_finished.and_then(|reply| prefill_speed(&reply.usage)),
            decode_speed = first_finished.and_then(|reply| decode_speed(&reply.usage)),
            seconds = rounded(self.arrived.elapsed().as_secs_f64(), 3),
            "request",
        );
    }
}

impl RequestState {
    /// The progress of all the request's replies, summed.
    fn progress(&self) -> Progress {
        let mut sum = Progress::default();
        for reply in self.replies.iter().map(ProgressWatch::get) {
            sum.has_started |= reply.has_started;
            sum.prompt_tokens += reply.prompt_tokens;
            sum.cached_tokens += reply.cached_tokens;
            sum.computed_tokens += reply.computed_tokens;
            sum.generated_tokens += reply.generated_tokens;
        }
        sum
    }

    /// Why the request ended, if its status does not say it all.
    fn cause(&self) -> Option<&'static str> {
        if let Some(error) = &self.error {
            return Some(error.code);
        }
        if self.status.is_none() || self.finished_replies < self.replies.len() {
            return Some("cancelled");
        }
        self.first_finished.as_ref().map(|reply| reply.reason)
    }
}

fn prefill_speed(usage: &Usage) -> Option<f64> {
    speed(usage.computed_tokens(), usage.prefill_time)
}

/// The first token comes with the prefill.
fn decode_speed(usage: &Usage) -> Option<f64> {
    speed(usage.completion_tokens.saturating_sub(1), usage.generation_time)
}

fn speed(tokens: usize, time: Duration) -> Option<f64> {
    (tokens > 0 && !time.is_zero()).then(|| rounded(tokens as f64 / time.as_secs_f64(), 1))
}

fn rounded(value: f64, digits: i32) -> f64 {
    let scale = 10f64.powi(digits);
    (value * scale).round() / scale
}
