//! What an adapter makes of a request.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use super::protocol::Protocol;
use crate::server::app::App;
use crate::server::error::Result;
use crate::server::json::RawJson;
use crate::server::observe::watcher::ReplyWatcher;
use crate::server::request::field::JsonField;
use crate::{ChatRequest, Choices, CompletionRequest, Runtime, Sampling};

pub enum RouteAction {
    /// An answer that needs no generating.
    Json(RawJson),
    Generate(GenerationRequest, Delivery),
}

/// What the runtime is asked for.
pub enum GenerationRequest {
    /// The request, and its number of choices.
    Chat(Box<ChatRequest>, usize),
    Completion(Box<CompletionRequest>),
}

/// How the replies go out.
pub struct Delivery {
    pub protocol: Box<dyn Protocol>,
    pub is_streamed: bool,
}

impl RouteAction {
    pub fn generate(
        app: &App,
        runtime: &Runtime,
        body: &JsonField,
        generation: GenerationRequest,
        protocol: impl Protocol + 'static,
    ) -> Result<Self> {
        let (sampling, tokens) = generation.max_scored_tokens(runtime.context_length());
        app.settings.limits.check_logprobs(sampling, tokens)?;
        let is_streamed = body.get("stream").is_set()?;
        Ok(Self::Generate(generation, Delivery { protocol: Box::new(protocol), is_streamed }))
    }
}

impl GenerationRequest {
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
    pub fn start(self, app: &App, runtime: &Runtime) -> Result<(Choices, Option<ReplyWatcher>)> {
        Ok(match self {
            Self::Chat(mut request, count) => {
                let watcher = app.watcher.lock().clone();
                let watcher = watcher.and_then(|watcher| watcher.begin(runtime, &mut request));
                (runtime.chat_choices(*request, count)?, watcher)
            }
            Self::Completion(request) => (runtime.complete_choices(&request)?, None),
        })
    }

    fn max_scored_tokens(&self, context: usize) -> (&Sampling, usize) {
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
