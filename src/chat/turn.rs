//! One rendered request, and what must be done after its reply so that the next one is cheap.

use std::sync::Arc;

use super::history::{Conversation, ConversationDefaults};
use super::ledger::SampledReply;
use super::misses::{MissTracker, RequestTrace, TraceDiff, explain};
use super::prompt::{
    PromptEnd, Renderer, masked_reasoning, reasoning_opening, resume_points, thinking_at_start,
};
use crate::cache::Hash;
use crate::{AppendedChange, CacheMiss, ChatRequest, Message, Parser, Phase, Prompt, Result, Role, Thinking};

/// A runtime's chat side: its renderer, and what it remembers of earlier conversations.
pub struct ChatPipeline {
    pub renderer: Renderer,
    pub misses: MissTracker,
    pub prewarm: bool,
}

impl ChatPipeline {
    pub fn render(&self, request: ChatRequest, root: Hash) -> Result<(Conversation, Prompt)> {
        let renderer = &self.renderer;
        let defaults = ConversationDefaults {
            mode: renderer.mode,
            restore_reasoning: renderer.restore_reasoning,
            append_changes: renderer.append_changes,
        };
        let mut conversation =
            Conversation::new(request, root, &renderer.template, &renderer.ledger, defaults)?;
        let is_answer = |last: &Message| last.role == Role::Assistant && last.tool_calls.is_empty();
        let awaits_user =
            conversation.continues.is_none() && conversation.request.messages.last().is_some_and(is_answer);
        let end = if conversation.request.prewarm && awaits_user {
            conversation.push(Message::user(""));
            PromptEnd::BeforeLastText
        } else {
            PromptEnd::AsRequested
        };
        let prompt = renderer.render(&conversation, end)?;
        Ok((conversation, prompt))
    }
}

/// A request on its way to the engine, shared by its choices.
pub struct Turn {
    pub(super) chat: Arc<ChatPipeline>,
    pub(super) conversation: Conversation,
    pub prompt: Prompt,
    pub thinking: Thinking,
    phase: Phase,
    trace: RequestTrace,
    diff: Option<TraceDiff>,
}

impl Turn {
    pub fn new(chat: Arc<ChatPipeline>, request: ChatRequest, root: Hash) -> Result<Self> {
        let (conversation, prompt) = chat.render(request, root)?;
        let (phase, thinking) = thinking_at_start(&chat.renderer.template, &conversation, &prompt);
        let trace = RequestTrace::new(&chat.renderer.template, &conversation, &prompt);
        Ok(Self { diff: chat.misses.compare(&trace), chat, conversation, prompt, thinking, phase, trace })
    }

    pub fn request(&self) -> &ChatRequest {
        &self.conversation.request
    }

    pub fn parser(&self) -> Parser {
        let request = self.request();
        let last = request.messages.last();
        let has_begun = self.conversation.continues.is_some_and(|phase| {
            phase == Phase::Reasoning || last.is_some_and(|last| !last.content.is_empty())
        });
        let tools = request.callable_tools();
        let may_call = !tools.is_empty() && !request.tool_choice.forbids_calls();
        let format = &self.chat.renderer.template.format;
        let parser = Parser::new(self.phase).continuing(has_begun).showing_think_tags(!format.thinks);
        match format.syntax.filter(|_| may_call) {
            Some(syntax) => parser
                .with_calls(syntax, &tools)
                .refusing(self.conversation.removed_tools.clone())
                .with_python_words(format.dialect.python_words),
            None => parser,
        }
    }

    /// The texts that the reply must start with.
    pub fn reasoning_opening(&self) -> Vec<&str> {
        reasoning_opening(&self.chat.renderer.template, &self.conversation, &self.prompt)
    }

    pub fn masked_reasoning(&self) -> Vec<u32> {
        masked_reasoning(&self.chat.renderer.encoder, &self.conversation)
    }

    pub fn resume_points(&self) -> Vec<usize> {
        resume_points(&self.chat.renderer, &self.conversation, &self.prompt)
    }

    pub fn appended_changes(&self) -> Option<Vec<AppendedChange>> {
        self.conversation.appended.as_ref().map(|appended| appended.report.clone())
    }

    /// Explains and logs a miss. `cached` prompt tokens were not computed, and `matched` had KV, if that is more.
    pub fn explain_miss(&self, cached: usize, matched: usize) -> Option<CacheMiss> {
        let miss =
            explain(&self.conversation, &self.prompt, self.diff.as_ref(), cached, matched.max(cached))?;
        let CacheMiss { message_index, detail, .. } = &miss;
        let cause = serde_json::json!(miss.cause);
        tracing::info!(target: "requests", "cache miss at message {message_index}, {cause}: {detail}");
        Some(miss)
    }

    /// Records a reply, whose tokens with KV are `computed`. `exact` is what stands for the reply in a later
    /// prompt: tokens, plain text after them, and a closing marker.
    pub fn record(&self, reply: &Message, computed: &[u32], exact: Option<(&[u32], &str, &str)>) {
        let conversation = &self.conversation;
        if conversation.continues.is_some() || self.request().omit_generation_prompt {
            return;
        }
        let renderer = &self.chat.renderer;
        let hashes = conversation.hashes_with(reply);
        self.chat.misses.remember(self.trace.with_reply(reply, &hashes.visible, computed));
        if let Some(appended) = &conversation.appended {
            appended.chain.record(&conversation.root, &hashes, &renderer.ledger);
        }
        if renderer.template.is_dated {
            renderer.ledger.record_date(&conversation.root, &hashes.history, conversation.date);
        }
        if let Some((tokens, text, marker)) = exact {
            let closing = renderer.encoder.escape_markers(text) + marker;
            let sampled =
                SampledReply { opening: self.prompt.opening.clone(), tokens: tokens.to_vec(), closing };
            renderer.ledger.record(&conversation.root, &hashes.history, reply.trimmed_reasoning(), sampled);
        }
    }
}
