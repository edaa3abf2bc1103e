//! Receives a request's body, within a size and a time.

use std::time::Duration;

use axum::body::{Body, BodyDataStream, HttpBody};
use axum::http::StatusCode;
use futures_util::StreamExt;
use tokio::time::{Instant, timeout, timeout_at};

use crate::server::error::{ApiError, Result};
use crate::server::settings::limits::Limits;

/// A slower upload is taken for a stalled one, or a byte a minute would hold a connection for ever.
const MIN_BYTES_PER_SECOND: f64 = 10_000.0;
const DISCARD_TIME: Duration = Duration::from_secs(10);

pub async fn receive(body: Body, limits: &Limits) -> Result<Vec<u8>> {
    let max_bytes = limits.max_request_size.0;
    let mut is_too_large = body.size_hint().lower() > max_bytes;
    let mut chunks = body.into_data_stream();
    let mut bytes = Vec::new();
    let started = Instant::now();
    while !is_too_large {
        let earned = Duration::from_secs_f64(bytes.len() as f64 / MIN_BYTES_PER_SECOND);
        let deadline = Instant::now().min(started + earned) + limits.io_timeout;
        let Some(chunk) = timeout_at(deadline, chunks.next()).await.map_err(|_| stalled())? else {
            return Ok(bytes);
        };
        let chunk =
            chunk.map_err(|error| ApiError::invalid("body", format_args!("cannot be read: {error}")))?;
        bytes.extend_from_slice(&chunk);
        is_too_large = bytes.len() as u64 > max_bytes;
    }
    tokio::spawn(timeout(DISCARD_TIME, discard(chunks)));
    let size = limits.max_request_size.display().si();
    let message = format!("the request is larger than {size}; send less, or raise `--max-request-size`");
    Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", message))
}

fn stalled() -> ApiError {
    let message = "the request's body stopped arriving; send it again, or raise `--io-timeout`";
    ApiError::new(StatusCode::REQUEST_TIMEOUT, "request_timeout", message)
}

/// Many clients read no answer until they have sent their whole body, and would see only a reset.
async fn discard(mut chunks: BodyDataStream) {
    while let Some(Ok(_)) = chunks.next().await {}
}
