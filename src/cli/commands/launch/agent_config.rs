//! What an agent needs to know of the server, and the form in which it is told.

use crate::ThinkingMode;
use crate::server::models::short_name;

/// A key in the environment stays out of the process list.
pub const KEY_VARIABLE: &str = "RUMINATE_API_KEY";
/// A long history can take a CPU most of an hour to prefill.
pub const TIMEOUT_MS: u64 = 3_600_000;
/// Agents keep this much of the context free for a reply, so a reply also gets at most a quarter of the context.
const MAX_REPLY_TOKENS: u64 = 32_000;

/// The server, as an agent needs to know it.
pub struct Endpoint {
    /// The address without `/v1`.
    pub root: String,
    pub model: String,
    pub context_tokens: u64,
    pub sees_images: bool,
    pub mode: ThinkingMode,
}

impl Endpoint {
    pub fn short_model(&self) -> String {
        short_name(&self.model)
    }

    pub fn reply_tokens(&self) -> u64 {
        MAX_REPLY_TOKENS.min(self.context_tokens / 4)
    }
}

pub struct AgentConfig {
    pub flags: Vec<String>,
    pub variables: Vec<(String, String)>,
}

impl AgentConfig {
    pub fn with_variables<const N: usize>(variables: [(&str, String); N]) -> Self {
        Self { flags: Vec::new(), variables: variables.map(|(name, value)| (name.to_owned(), value)).into() }
    }
}
