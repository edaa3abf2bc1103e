//! What a session is played on, under which policies, and what each request costs.

use std::time::Duration;

use anyhow::Result;

use super::session::Session;
use crate::ThinkingMode;

/// Of one request.
#[derive(Clone, Copy, Default)]
pub struct Cost {
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub generated_tokens: usize,
    pub prewarm_tokens: usize,
    pub kv_bytes: Option<usize>,
    pub first_token: Duration,
    pub decode_speed: Option<f64>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Policy {
    Preserved,
    Interleaved,
    InterleavedCold,
    NoCache,
}

impl Policy {
    pub fn mode(self) -> ThinkingMode {
        ThinkingMode::from_clear_thinking(self != Self::Preserved)
    }

    pub fn label(self) -> &'static str {
        match self {
            Self::Preserved => "preserved",
            Self::Interleaved => "interleaved",
            Self::InterleavedCold => "interleaved, no pre-warm",
            Self::NoCache => "interleaved, no cache",
        }
    }
}

/// What a session is played on.
pub trait Player {
    fn subject(&self) -> String;
    fn policies(&self) -> &'static [Policy];
    /// Starts a run that shares nothing with earlier ones.
    fn start(&mut self, session: &Session) -> Result<()>;
    /// Has the reply at `index` written. `None` if the context cannot hold it.
    fn play(&mut self, session: &Session, index: usize, policy: Policy) -> Result<Option<Cost>>;
}
