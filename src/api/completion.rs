//! Requests for raw prompts, and the replies to a request with several choices.

use crate::images::Image;
use crate::{ReplyStream, Sampling};

/// Raw prompts to continue, with no template and no parsing.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CompletionRequest {
    /// The tokens of each prompt.
    pub prompts: Vec<Vec<u32>>,
    /// The images that each prompt's runs of placeholder tokens stand for, in order.
    pub images: Vec<Image>,
    /// The replies to each prompt.
    pub choices: usize,
    /// How tokens are chosen.
    pub sampling: Sampling,
    /// Also gives the log-probability of each prompt token but the first. The prompt is computed even if cached.
    pub scores_prompt: bool,
    /// Requests with different salts share nothing that is cached.
    pub cache_salt: Option<String>,
}

impl Default for CompletionRequest {
    fn default() -> Self {
        Self {
            prompts: Vec::new(),
            images: Vec::new(),
            choices: 1,
            sampling: Sampling::default(),
            scores_prompt: false,
            cache_salt: None,
        }
    }
}

impl CompletionRequest {
    /// One reply to one prompt.
    pub fn new(prompt: impl Into<Vec<u32>>) -> Self {
        Self { prompts: vec![prompt.into()], ..Self::default() }
    }
}

/// The replies to one request, which have all been queued.
#[non_exhaustive]
pub struct Choices {
    /// The length of the request's prompt, or of all its prompts together.
    pub prompt_tokens: usize,
    /// The choices of the first prompt, then those of the next.
    pub streams: Vec<ReplyStream>,
}
