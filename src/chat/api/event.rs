//! What a request gets back: events while its reply is written, and the whole reply at the end.

use std::time::Duration;

use crate::{AppendedChange, CacheMiss, Message, ThinkingMode};

/// A piece of a reply.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Event {
    /// More of the reasoning.
    Reasoning(String),
    /// More of the answer.
    Content(String),
    /// A tool call begins.
    #[non_exhaustive]
    CallStart {
        /// The id that the tool's result refers to.
        id: String,
        /// The tool's whole name.
        name: String,
    },
    /// More of that call's arguments. The pieces join into a JSON object.
    CallArguments(String),
    /// That call is complete, and may be run.
    CallEnd,
    /// That call was cut off, or is broken beyond repair: do not run it. Its JSON stays unclosed, and what
    /// the model wrote for it follows as content.
    CallBroken,
    /// One token's probability, if asked for.
    Logprob(TokenLogprob),
    /// The last event: the whole reply, and what it cost.
    Done(Box<Reply>),
}

/// A token's probability as the model gave it, before any sampling setting.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct TokenLogprob {
    /// The token's id.
    pub token: u32,
    /// The token's bytes, which may be part of a character.
    pub bytes: Vec<u8>,
    /// The natural logarithm of the token's probability.
    pub logprob: f32,
    /// The likeliest tokens in its place, best first.
    pub alternatives: Vec<TokenLogprob>,
}

/// A finished reply.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Reply {
    /// The message to append to the history. It holds complete calls only.
    pub message: Message,
    /// Why the reply ended.
    pub finish: Finish,
    /// The reply's token counts and times.
    pub usage: Usage,
    /// The thinking settings that were in effect.
    pub thinking: Thinking,
    /// Why a known conversation had to be prefilled again, if it had.
    pub cache_miss: Option<CacheMiss>,
    /// Where the prompt differs from the request, if [changes are appended](crate::ChatRequest::append_changes).
    pub appended_changes: Option<Vec<AppendedChange>>,
    /// How many calls were cut off or broken beyond repair. Their text is in the message's content.
    pub broken_calls: usize,
    /// Why calls were refused: their tool was removed, or they broke a keyword of its schema.
    pub violations: Vec<String>,
    /// The keywords of the request's schemas that cannot be checked, each with its place.
    pub passed_over: Vec<String>,
}

/// Why a reply ended.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Finish {
    /// The model ended its turn.
    Stop,
    /// The answer reached this stop string.
    StopString(String),
    /// The model waits for the results of its calls.
    ToolCalls,
    /// The reply reached `max_tokens` or the end of the context.
    Length,
}

/// What a reply cost.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Usage {
    /// The length of the prompt.
    pub prompt_tokens: usize,
    /// The part of the prompt that was not computed for this request.
    pub cached_tokens: usize,
    /// The tokens that were generated.
    pub completion_tokens: usize,
    /// The generated tokens that are reasoning.
    pub reasoning_tokens: usize,
    /// How long the request waited before its first step.
    pub queue_time: Duration,
    /// The time from leaving the queue to the first token.
    pub prefill_time: Duration,
    /// The time from the first token to the last.
    pub generation_time: Duration,
    /// Tokens a second over the steps that decoded, if there were any.
    pub decode_speed: Option<f64>,
    /// The tokens that speculative decoding drafted, and the model checked.
    pub draft_tokens: usize,
    /// The drafted tokens that were accepted.
    pub accepted_draft_tokens: usize,
}

impl Usage {
    /// The part of the prompt that was computed for this request.
    pub fn computed_tokens(&self) -> usize {
        self.prompt_tokens - self.cached_tokens
    }
}

/// The thinking settings of a reply.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct Thinking {
    /// Whether the model was free to think.
    pub enabled: bool,
    /// What the model saw of its earlier reasoning.
    pub mode: ThinkingMode,
    /// A warning, if the chat format could not do as asked, or if the reasoning looped or led to no answer.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub note: Option<String>,
}
