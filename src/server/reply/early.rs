//! A stream that begins before its model is in memory, so that it can carry keep-alives meanwhile.
//!
//! Its status has been sent by then, so a refusal arrives as the protocol's error event.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::stream::{self, StreamExt};
use serde_json::{Value, json};
use tokio::time::timeout;

use super::protocol::new_id;
use crate::server::error::{ApiError, Result};
use crate::server::json::merged;
use crate::server::observe::request_log::RequestLog;

#[derive(Clone, Copy)]
pub enum StreamDialect {
    OpenAi,
    Anthropic,
    Responses,
}

impl StreamDialect {
    /// The clients of Responses refuse any event before `response.created`, which needs the model.
    fn keep_alive(self) -> String {
        match self {
            Self::Anthropic => typed_event(&json!({"type": "ping"})),
            Self::OpenAi | Self::Responses => ":\n\n".into(),
        }
    }

    fn failure(self, error: &ApiError) -> String {
        match self {
            Self::OpenAi => format!("data: {}\n\ndata: [DONE]\n\n", error.openai()),
            Self::Anthropic => typed_event(&error.anthropic()),
            Self::Responses => {
                let cause = json!({"code": error.code, "message": error.message});
                let fields = json!({"type": "error", "sequence_number": 0, "param": error.param});
                let response = json!({"id": new_id("resp_"), "object": "response", "status": "failed", "output": [], "error": cause});
                typed_event(&merged(merged(fields, cause), error.openai()))
                    + &typed_event(
                        &json!({"type": "response.failed", "sequence_number": 1, "response": response}),
                    )
            }
        }
    }
}

fn typed_event(data: &Value) -> String {
    format!("event: {}\ndata: {data}\n\n", data["type"].as_str().unwrap_or_default())
}

/// Sends a keep-alive now and at every `interval`, until the reply's own stream follows.
pub fn stream(
    dialect: StreamDialect,
    interval: Duration,
    log: Arc<RequestLog>,
    reply: impl Future<Output = Result<Response>> + Send + 'static,
) -> Response {
    let parts = stream::unfold(Some((Box::pin(reply), log)), move |waiting| async move {
        let (mut reply, log) = waiting?;
        Some(match timeout(interval, &mut reply).await {
            Err(_) => (Body::from(dialect.keep_alive()), Some((reply, log))),
            Ok(Ok(response)) => (response.into_body(), None),
            Ok(Err(error)) => {
                log.fail(error.for_log());
                (Body::from(dialect.failure(&error)), None)
            }
        })
    });
    let first = stream::iter([Ok(Bytes::from(dialect.keep_alive()))]);
    let body = Body::from_stream(first.chain(parts.flat_map(Body::into_data_stream)));
    ([(header::CONTENT_TYPE, "text/event-stream"), (header::CACHE_CONTROL, "no-cache")], body).into_response()
}
