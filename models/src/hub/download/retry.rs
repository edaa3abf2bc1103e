//! Tells why a request to the hub failed, and decides when to try it again.

use std::error::Error;
use std::time::{Duration, SystemTime};

use reqwest::header::HeaderMap;
use reqwest::{Response, StatusCode};

const FIRST_BACKOFF: Duration = Duration::from_millis(250);
const MAX_BACKOFF: Duration = Duration::from_secs(60);
/// The hub counts requests in windows of five minutes.
const MAX_RATE_LIMIT_WAIT: Duration = Duration::from_secs(15 * 60);
const MAX_RATE_LIMIT_WAITS: u32 = 10;

#[derive(Debug, thiserror::Error)]
pub enum HubError {
    /// No answer came, or only part of one.
    #[error("{0}")]
    Network(String),
    /// Another try may succeed.
    #[error("{0}")]
    Busy(StatusCode),
    /// The server has said when to come back.
    #[error("it takes no more requests for {} s", .0.as_secs())]
    RateLimited(Duration),
    #[error("access is denied")]
    Denied(StatusCode),
    /// The token is refused, and so is a request without it. The field names the token's source.
    #[error("access is denied, as the token in {0} has lapsed or is wrong")]
    TokenExpired(String),
    #[error("{0}")]
    Permanent(String),
}

impl HubError {
    /// Names the innermost cause, as the outer ones may quote a signed address.
    pub fn network(mut error: &(dyn Error + 'static)) -> Self {
        while let Some(source) = error.source() {
            error = source;
        }
        Self::Network(error.to_string())
    }

    pub fn from_status(status: StatusCode, headers: &HeaderMap) -> Self {
        match status.as_u16() {
            401 | 403 => Self::Denied(status),
            429 | 503 => requested_wait(headers).map_or(Self::Busy(status), Self::RateLimited),
            408 | 500.. => Self::Busy(status),
            _ => Self::Permanent(status.to_string()),
        }
    }

    /// The fix to suggest, or `None` if there is nothing to say but "try again".
    pub fn fix(&self) -> Option<&'static str> {
        match self {
            Self::Denied(_) => Some(
                "check the name; if the model is gated or private, ask for access on its page, and set HF_TOKEN",
            ),
            Self::TokenExpired(_) => {
                Some("check the name, and renew the token with `hf auth login` or in HF_TOKEN")
            }
            Self::RateLimited(_) => Some("run the command again then; the limits are higher with HF_TOKEN"),
            _ => None,
        }
    }
}

pub fn error_for_status(response: reqwest::Result<Response>) -> Result<Response, HubError> {
    let response = response.map_err(|error| HubError::network(&error.without_url()))?;
    if response.status().as_u16() >= 400 {
        return Err(HubError::from_status(response.status(), response.headers()));
    }
    Ok(response)
}

/// The wait in `Retry-After`, or else in `RateLimit: "api";r=0;t=55`, in which `t` counts seconds.
fn requested_wait(headers: &HeaderMap) -> Option<Duration> {
    let text = |name| headers.get(name)?.to_str().ok().map(str::trim);
    let seconds = |text: &str| Duration::try_from_secs_f64(text.parse().ok()?).ok();
    let until = |text| {
        let date = httpdate::parse_http_date(text).ok()?;
        Some(date.duration_since(SystemTime::now()).unwrap_or_default())
    };
    let reset = |limit: &str| {
        let field = |name| limit.split(';').find_map(|field| field.trim().strip_prefix(name));
        let is_spent = field("r=").is_none_or(|remaining| remaining == "0");
        seconds(field("t=").filter(|_| is_spent)?)
    };
    let retry_after = text("retry-after").and_then(|text| seconds(text).or_else(|| until(text)));
    retry_after.or_else(|| text("ratelimit")?.split(',').filter_map(reset).max())
}

/// How many more tries in a row may fail.
#[derive(Clone, Copy)]
pub struct Retries {
    pub network: u32,
    pub busy: u32,
}

impl Retries {
    /// Tries again while the failure may pass: after the wait that the server asks for, or pauses that double.
    pub fn run<T>(self, mut attempt: impl FnMut() -> Result<T, HubError>) -> Result<T, HubError> {
        let mut failures = 0;
        let mut waits = 0;
        loop {
            let failure = match attempt() {
                Ok(value) => return Ok(value),
                Err(failure) => failure,
            };
            let may_retry = match failure {
                HubError::Network(_) => failures < self.network,
                HubError::Busy(_) => failures < self.busy,
                HubError::RateLimited(wait) => waits < MAX_RATE_LIMIT_WAITS && wait <= MAX_RATE_LIMIT_WAIT,
                _ => false,
            };
            if !may_retry {
                return Err(failure);
            }
            let pause = if let HubError::RateLimited(wait) = failure {
                waits += 1;
                // The server has rounded its seconds.
                wait + Duration::from_secs(1)
            } else {
                failures += 1;
                FIRST_BACKOFF.saturating_mul(2u32.saturating_pow(failures - 1)).min(MAX_BACKOFF)
            };
            if pause.as_secs() > 0 {
                tracing::warn!("the hub failed ({failure}); trying again in {} s", pause.as_secs());
            }
            std::thread::sleep(pause);
        }
    }
}
