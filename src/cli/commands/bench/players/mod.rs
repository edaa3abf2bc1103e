//! What a session is played on, under which policies, and what each request costs.

pub mod local;
pub mod remote;

use std::time::Duration;

use anyhow::Result;

use super::session::Session;
use crate::ThinkingMode;

#[derive(Clone, Copy, Default)]
pub struct RequestCost {
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub generated_tokens: usize,
    pub prewarm_tokens: usize,
    pub kv_bytes: Option<usize>,
    pub first_token: Duration,
    pub decode_speed: Option<f64>,
}

/// A thinking mode, and how much of the cache it may use.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum BenchPolicy {
    Preserved,
    Interleaved,
    InterleavedCold,
    NoCache,
}

impl BenchPolicy {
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

/// An engine or a server that a session is played on.
pub trait Player {
    /// The model and where it runs, for the title of the results.
    fn subject(&self) -> String;
    fn policies(&self) -> &'static [BenchPolicy];
    /// Starts a run that shares nothing with earlier ones.
    fn start(&mut self, session: &Session) -> Result<()>;
    /// Plays the request for the reply at `index`. Returns `None` if the context cannot hold it.
    fn play(&mut self, session: &Session, index: usize, policy: BenchPolicy) -> Result<Option<RequestCost>>;
}
