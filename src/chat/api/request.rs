//! What a caller asks for.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use serde_json::{Map, Value};

use super::change::Change;
use super::effort::Effort;
use super::message::Message;
use super::tool::Tool;

/// What the model sees again of its earlier reasoning.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum ThinkingMode {
    /// `clear_thinking: true`: only the reasoning since the last user message.
    Interleaved,
    /// `clear_thinking: false`: all of it.
    Preserved,
}

impl ThinkingMode {
    /// The mode that this value of `clear_thinking` asks for.
    pub fn from_clear_thinking(clear: bool) -> Self {
        if clear { Self::Interleaved } else { Self::Preserved }
    }
}

/// Whether the model must call a tool.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ToolChoice {
    /// The model decides.
    #[default]
    Auto,
    /// The model sees the tools, but calls none.
    None,
    /// The model calls at least one tool.
    Required,
    /// The model calls this tool, once.
    Named(String),
    /// The model sees all the tools, so the prompt and its cache stay the same, but may call only some.
    Allowed {
        /// The tools that the model may call.
        names: Vec<String>,
        /// Whether the model must call at least one.
        required: bool,
    },
}

impl ToolChoice {
    pub(crate) fn requires_call(&self) -> bool {
        matches!(self, Self::Required | Self::Named(_) | Self::Allowed { required: true, .. })
    }

    pub(crate) fn forbids_calls(&self) -> bool {
        match self {
            Self::Allowed { names, .. } => names.is_empty(),
            _ => *self == Self::None,
        }
    }

    pub(crate) fn allows(&self, tool: &Tool) -> bool {
        match self {
            Self::Auto | Self::Required => true,
            Self::None => false,
            Self::Named(name) => name == tool.name(),
            Self::Allowed { names, .. } => names.iter().any(|name| name == tool.name()),
        }
    }
}

/// A form that the whole answer must have. The reasoning stays free.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Grammar {
    /// A regular expression, in the syntax of the `regex` crate.
    Regex(String),
    /// Exactly one of these texts.
    Choice(Vec<String>),
    /// A grammar in llguidance's dialect of Lark, with a rule `start`.
    Lark(String),
}

/// How tokens are chosen, and when to stop. What is `None` comes from the model's files, or else from its publisher.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Sampling {
    /// The most tokens to generate, reasoning included. It is clamped to what the context has left.
    pub max_tokens: Option<usize>,
    /// Divides the logits. Zero is greedy.
    pub temperature: Option<f32>,
    /// Keeps the likeliest tokens that together have this probability.
    pub top_p: Option<f32>,
    /// Keeps this many tokens. Zero keeps all.
    pub top_k: Option<usize>,
    /// Keeps tokens with at least this share of the likeliest one's probability.
    pub min_p: Option<f32>,
    /// Divides the logits of tokens in the prompt or the reply.
    pub repetition_penalty: Option<f32>,
    /// Subtracted once from the logit of each token in the reply.
    pub presence_penalty: f32,
    /// Subtracted for each time that a token is in the reply.
    pub frequency_penalty: f32,
    /// Token ids, and what to add to their logits.
    pub logit_bias: Vec<(u32, f32)>,
    /// Makes sampling repeatable.
    pub seed: Option<u64>,
    /// The answer ends before any of these. They do not apply to reasoning or tool calls.
    pub stop: Vec<String>,
    /// Goes on past the model's stop tokens.
    pub ignore_eos: bool,
    /// Reports each token's log-probability, and this many alternatives.
    pub logprobs: Option<usize>,
}

/// A whole history, and how to answer it.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ChatRequest {
    /// The conversation so far.
    pub messages: Vec<Message>,
    /// What the model may call, until a message [changes](Change) that.
    pub tools: Vec<Tool>,
    /// Whether the model must call a tool.
    pub tool_choice: ToolChoice,
    /// Ends the reply after its first call.
    pub single_tool_call: bool,
    /// Holds every call to its tool's schema, as if each tool were [strict](Tool::is_strict).
    pub strict_tools: bool,
    /// What the model sees of its earlier reasoning. The default is the runtime's, and else the model's own.
    pub mode: Option<ThinkingMode>,
    /// Whether to think before this reply. By default, yes.
    pub enable_thinking: Option<bool>,
    /// How hard to think.
    pub effort: Option<Effort>,
    /// Closes the reasoning after this many tokens. The answer follows.
    /// Without it, only reasoning that is caught in a loop is closed.
    pub thinking_budget: Option<usize>,
    /// A JSON Schema that the answer must satisfy. The reasoning stays free.
    pub response_schema: Option<Value>,
    /// Another form for the answer, in place of a JSON Schema.
    pub grammar: Option<Grammar>,
    /// Goes on with the last message, which must be the assistant's.
    pub continue_final_message: bool,
    /// Requests with different salts share nothing that is cached.
    pub cache_salt: Option<String>,
    /// Keeps a known conversation's first tools and system prompt, and appends each change to them where it first
    /// appeared. The default is the runtime's.
    pub append_changes: Option<bool>,
    /// More variables for the chat template.
    pub template_variables: Map<String, Value>,
    /// How tokens are chosen.
    pub sampling: Sampling,
    /// Ends the prompt with the last message. What the model then writes is not remembered as a reply.
    pub omit_generation_prompt: bool,
    /// Only computes the prompt, in the background, for a later request. The reply is empty.
    /// If the last message is the assistant's answer, that request is taken to add a user message.
    pub prewarm: bool,
    /// Set it from another thread to give up a request that still waits for its grammar to be compiled.
    /// A reply that has started is cancelled by dropping its stream.
    pub cancelled: Arc<AtomicBool>,
}

impl ChatRequest {
    /// A request with every setting at its default.
    pub fn new(messages: impl Into<Vec<Message>>) -> Self {
        Self { messages: messages.into(), ..Self::default() }
    }

    /// The same, in this thinking mode.
    pub fn with_mode(self, mode: ThinkingMode) -> Self {
        Self { mode: Some(mode), ..self }
    }

    /// The same, with these tools.
    pub fn with_tools(self, tools: impl Into<Vec<Tool>>) -> Self {
        Self { tools: tools.into(), ..self }
    }

    /// Whether the request needs a grammar. Compiling one can take seconds, and blocks the calling thread.
    pub fn needs_grammar(&self) -> bool {
        let is_strict =
            |tool: &Tool| self.tool_choice.allows(tool) && (self.strict_tools || tool.is_strict());
        self.response_schema.is_some()
            || self.grammar.is_some()
            || !matches!(self.tool_choice, ToolChoice::Auto | ToolChoice::None)
            || self.callable_tools().iter().any(is_strict)
    }

    /// The tools that the reply may call: `tools`, after the changes in the messages.
    pub fn callable_tools(&self) -> Vec<Tool> {
        tools_after(&self.tools, self.changes())
    }

    pub(crate) fn changes(&self) -> impl Iterator<Item = &Change> {
        self.messages.iter().filter_map(|message| message.change.as_deref())
    }

    /// Takes these changes into the request's own settings.
    pub(crate) fn absorb(&mut self, changes: &[Change]) {
        self.tools = tools_after(&self.tools, changes.iter());
        for change in changes {
            self.effort = change.effort.or(self.effort);
            self.enable_thinking = change.enable_thinking.or(self.enable_thinking);
        }
    }
}

fn tools_after<'a>(first: &'a [Tool], changes: impl Iterator<Item = &'a Change>) -> Vec<Tool> {
    let mut changes = changes.peekable();
    if changes.peek().is_none() {
        return first.to_vec();
    }
    // Each tool has the rank at which it was added, so that the order is the same in every request.
    let mut ranks = 0..;
    let mut ranked = |tool: &'a Tool| (tool.name(), (ranks.next(), tool));
    let mut tools: HashMap<&str, _> = first.iter().map(&mut ranked).collect();
    for change in changes {
        for name in &change.removed_tools {
            tools.remove(name.as_str());
        }
        tools.extend(change.added_tools.iter().map(&mut ranked));
    }
    let mut tools: Vec<_> = tools.into_values().collect();
    tools.sort_unstable_by_key(|&(rank, _)| rank);
    tools.into_iter().map(|(_, tool)| tool.clone()).collect()
}
