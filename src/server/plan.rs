//! What an adapter makes of a request.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use super::app::App;
use super::error::Result;
use super::field::Field;
use super::json::Raw;
use super::protocol::Protocol;
use crate::{ChatRequest, Choices, CompletionRequest, Sampling};

pub enum Plan {
    /// An answer that needs no model.
    Json(Raw),
    Replies(Work, Delivery),
}

pub enum Work {
    /// With the number of choices.
    Chat(Box<ChatRequest>, usize),
    Completion(Box<CompletionRequest>),
}

pub struct Delivery {
    pub protocol: Box<dyn Protocol>,
    pub is_streamed: bool,
}

impl Plan {
    pub fn replies(app: &App, body: &Field, work: Work, protocol: impl Protocol + 'static) -> Result<Self> {
        let (sampling, tokens) = work.most_scored_tokens(app.runtime()?.context_length());
        app.settings.limits.check_logprobs(sampling, tokens)?;
        let is_streamed = body.get("stream").is_set()?;
        Ok(Self::Replies(work, Delivery { protocol: Box::new(protocol), is_streamed }))
    }
}

impl Work {
    pub fn needs_grammar(&self) -> bool {
        matches!(self, Self::Chat(request, _) if request.needs_grammar())
    }

    pub fn cancel_flag(&self) -> Option<Arc<AtomicBool>> {
        match self {
            Self::Chat(request, _) => Some(request.cancelled.clone()),
            Self::Completion(_) => None,
        }
    }

    /// Blocks while the prompt is rendered and any grammar is compiled.
    pub fn start(self, app: &App) -> Result<Choices> {
        let runtime = app.runtime()?;
        Ok(match self {
            Self::Chat(request, count) => runtime.chat_choices(*request, count)?,
            Self::Completion(request) => runtime.complete_choices(&request)?,
        })
    }

    fn most_scored_tokens(&self, context: usize) -> (&Sampling, usize) {
        let longest = |sampling: &Sampling| sampling.max_tokens.unwrap_or(context).min(context);
        match self {
            Self::Chat(request, count) => (&request.sampling, count * longest(&request.sampling)),
            Self::Completion(request) => {
                let echoed = |prompt: &Vec<u32>| if request.scores_prompt { prompt.len() } else { 0 };
                let each = request.prompts.iter().map(|prompt| echoed(prompt) + longest(&request.sampling));
                (&request.sampling, request.choices * each.sum::<usize>())
            }
        }
    }
}
