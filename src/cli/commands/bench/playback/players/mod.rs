//! What a session is played on, and what each request costs.

pub mod local;
pub mod remote;

use std::time::Duration;

use anyhow::Result;

use crate::cli::commands::bench::policy::BenchPolicy;
use crate::cli::commands::bench::session::Session;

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

impl RequestCost {
    pub fn context_tokens(&self) -> usize {
        self.prompt_tokens + self.generated_tokens
    }
}

/// An engine or a server that a session is played on.
pub trait Player {
    /// For the words of a made-up session.
    fn tokens_per_word(&self) -> Result<f64>;
    fn policies(&self) -> &'static [BenchPolicy];
    /// Starts a run that shares nothing with earlier ones.
    fn start(&mut self) -> Result<()>;
    /// Plays the request for the reply at `index`. Returns `None` if the context cannot hold it.
    fn play(&mut self, session: &Session, index: usize, policy: BenchPolicy) -> Result<Option<RequestCost>>;
}
