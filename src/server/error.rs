//! Errors on the wire, in OpenAI's shape or Anthropic's.

use std::fmt::Display;

use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use serde_json::{Value, json};
use tracing::Level;

use crate::{Error, LoadProgress};

pub const IMAGE_NOT_SUPPORTED: &str = "image_not_supported";

pub type Result<T> = std::result::Result<T, ApiError>;

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct ApiError {
    pub status: StatusCode,
    pub message: String,
    pub param: Option<String>,
    pub code: &'static str,
    /// How far the load has got that the request was refused for.
    pub progress: Option<LoadProgress>,
}

/// What the log may say of an error.
#[derive(Clone)]
pub struct LoggedError {
    pub code: &'static str,
    pub detail: String,
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        match &error {
            Error::InvalidRequest { param, problem, .. } => Self::invalid(param, problem),
            Error::PromptTooLong { .. } => Self {
                param: Some("messages".into()),
                ..Self::new(StatusCode::BAD_REQUEST, "context_length_exceeded", error)
            },
            Error::Busy => Self::new(StatusCode::TOO_MANY_REQUESTS, "rate_limit_exceeded", error),
            Error::Stopped => Self::new(StatusCode::SERVICE_UNAVAILABLE, "engine_stopped", error),
            Error::ModelChanged(_) => Self::new(StatusCode::SERVICE_UNAVAILABLE, "model_changed", error),
            Error::DeviceLost(_) => Self::new(StatusCode::SERVICE_UNAVAILABLE, "device_lost", error),
            _ => Self::internal(error),
        }
    }
}

impl ApiError {
    pub fn new(status: StatusCode, code: &'static str, message: impl ToString) -> Self {
        Self { status, code, message: message.to_string(), param: None, progress: None }
    }

    pub fn invalid(param: &str, problem: impl Display) -> Self {
        let message = format!("`{param}` {problem}");
        Self { param: Some(param.into()), ..Self::new(StatusCode::BAD_REQUEST, "invalid_request", message) }
    }

    pub fn internal(cause: impl ToString) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "server_error", cause)
    }

    /// What is wrong with a field may quote the prompt, so only the field is named, unless prompts are logged.
    pub fn for_log(&self) -> LoggedError {
        let is_private =
            self.code != "context_length_exceeded" && !tracing::enabled!(target: "prompts", Level::TRACE);
        let detail = self.param.as_ref().filter(|_| is_private).unwrap_or(&self.message);
        LoggedError { code: self.code, detail: format!("{detail:.300}") }
    }

    /// The error's `type`, by the names that both protocols use or understand.
    fn kind(&self) -> &'static str {
        match self.status.as_u16() {
            401 => "authentication_error",
            403 => "permission_error",
            404 => "not_found_error",
            413 => "request_too_large",
            429 => "rate_limit_error",
            500.. => "api_error",
            _ => "invalid_request_error",
        }
    }

    pub fn openai(&self) -> Value {
        let mut error =
            json!({"message": self.message, "type": self.kind(), "param": self.param, "code": self.code});
        if let Some(progress) = self.progress {
            error["progress"] = progress_json(progress);
        }
        json!({"error": error})
    }

    pub fn anthropic(&self) -> Value {
        // For exactly these words Claude Code drops the image. For any others it sends it again in every request.
        let is_image = self.code == IMAGE_NOT_SUPPORTED;
        let message = if is_image { "ruminate does not support image input." } else { &self.message };
        json!({"type": "error", "error": {"type": self.kind(), "message": message}})
    }

    /// The response, in the shape that a client of `path` expects.
    pub fn respond(&self, path: &str) -> Response {
        let body = if path.starts_with("/v1/messages") { self.anthropic() } else { self.openai() };
        let mut response = (self.status, Extension(self.for_log()), Json(body)).into_response();
        if matches!(self.status, StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE) {
            response.headers_mut().insert(header::RETRY_AFTER, HeaderValue::from_static("1"));
        }
        response
    }
}

pub fn progress_json(progress: LoadProgress) -> Value {
    json!({"text": progress.to_string(), "done_bytes": progress.done_bytes, "total_bytes": progress.total_bytes})
}

/// OpenAI's shape, for the routes that have no other.
impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        self.respond("")
    }
}
