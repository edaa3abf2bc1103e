//! A request made ready to render: its history normalised, hashed and dated, with dropped reasoning noted.

use std::collections::HashSet;
use std::sync::Arc;

use jiff::civil::DateTime;

use super::append::{Appended, append_changes};
use super::hash::MessageHashes;
use super::normalize::{
    absorb_leading_changes, lift_inline_reasoning, lift_unopened_reasoning, sort_results, turn_start,
};
use crate::cache::{Hash, derive};
use crate::chat::ledger::{KnownReasoning, Ledger};
use crate::chat::parser::THINK_CLOSE;
use crate::chat::template::Template;
use crate::{ChatRequest, Effort, Error, Message, Phase, Result, Role, ThinkingMode, ToolChoice};

/// The settings for a request that names none.
#[derive(Clone, Copy)]
pub struct ConversationDefaults {
    pub mode: ThinkingMode,
    pub restore_reasoning: bool,
    pub append_changes: bool,
}

/// Whether and how hard to think.
#[derive(Clone, Copy)]
pub struct ThinkingSettings {
    pub enable_thinking: Option<bool>,
    pub effort: Option<Effort>,
}

impl ThinkingSettings {
    pub fn of(request: &ChatRequest) -> Self {
        Self { enable_thinking: request.enable_thinking, effort: request.effort }
    }

    /// The template's `enable_thinking`. An effort turns thinking on, as OpenAI's clients have no other switch.
    pub fn switch(self, template: &Template) -> Option<bool> {
        let is_implied = template.format.dialect.thinks_on_request && self.effort.is_some();
        self.enable_thinking.or(is_implied.then_some(true))
    }
}

/// A request in the normal form that is rendered.
#[derive(Clone)]
pub struct Conversation {
    /// Its tools are those of the head. Its thinking settings are those of the reply, after all changes.
    pub request: ChatRequest,
    /// The thinking settings before any change, which the head states.
    pub first_thinking: ThinkingSettings,
    /// The names of the tools that changes have removed, and not added again.
    pub removed_tools: Arc<HashSet<String>>,
    /// Present if changes to the head are appended.
    pub appended: Option<Appended>,
    pub root: Hash,
    /// The hash of the empty history, in this chat format.
    start: Hash,
    pub mode: ThinkingMode,
    /// The hashes of each message.
    pub hashes: Vec<MessageHashes>,
    /// Messages of ours whose reasoning the mode would keep, but which came back without it.
    pub dropped: Vec<usize>,
    /// The part of the last message that the reply continues, if it does.
    pub continues: Option<Phase>,
    /// The template's clock. It stops at a conversation's first reply, or the prompt would change.
    pub date: DateTime,
}

impl Conversation {
    pub fn new(
        mut request: ChatRequest,
        root: Hash,
        template: &Template,
        ledger: &Ledger,
        defaults: ConversationDefaults,
    ) -> Result<Self> {
        check_messages(&request.messages)?;
        let has_closing_tag = request.messages.last().is_some_and(|last| last.content.contains(THINK_CLOSE));
        for (index, message) in request.messages.iter_mut().enumerate() {
            message.origin.get_or_insert(index);
        }
        let removed_by_client = names_removed_in(&request);
        absorb_leading_changes(&mut request);
        if template.format.dialect.sorts_results {
            sort_results(&mut request.messages);
        }
        let mut conversation = Self {
            mode: request.mode.unwrap_or(defaults.mode),
            first_thinking: ThinkingSettings::of(&request),
            removed_tools: Arc::default(),
            appended: None,
            request,
            root,
            start: derive(&root, template.identity.as_bytes()),
            hashes: Vec::new(),
            dropped: Vec::new(),
            continues: None,
            date: jiff::ZonedDateTime::now().datetime(),
        };
        for mut message in std::mem::take(&mut conversation.request.messages) {
            lift_inline_reasoning(&mut message);
            // In an answer of ours, a lone closing tag is a quotation.
            if template.format.thinks
                && message.content.contains(THINK_CLOSE)
                && !conversation.is_our_reply(&message, ledger)
            {
                lift_unopened_reasoning(&mut message);
            }
            conversation.push(message);
        }
        conversation.continues = continued_part(&conversation.request, has_closing_tag)?;
        if conversation.request.append_changes.unwrap_or(defaults.append_changes) {
            conversation.append_changes(template, ledger);
        }
        conversation.apply_changes(removed_by_client);
        conversation.recover_reasoning(ledger, defaults.restore_reasoning);
        if template.is_dated {
            conversation.recover_date(ledger);
        }
        Ok(conversation)
    }

    /// Whether a change is likely enough to come before the user's next message.
    pub fn expects_changes(&self) -> bool {
        self.appended.is_some() || self.request.changes().next().is_some()
    }

    /// Temporary messages before this index are hidden.
    pub fn temporary_from(&self) -> usize {
        self.request.messages.iter().rposition(is_input).unwrap_or(0)
    }

    /// Whether the next user message or tool result will hide a temporary message, and so change the prompt.
    pub fn next_message_hides_text(&self) -> bool {
        let shown = &self.request.messages[self.temporary_from()..];
        shown.iter().any(|message| message.is_temporary && !message.content.is_empty())
    }

    /// The index of the first message whose reasoning the mode keeps.
    pub fn kept_from(&self) -> usize {
        if self.mode == ThinkingMode::Preserved { 0 } else { turn_start(&self.request.messages) }
    }

    pub fn hashes_with(&self, next: &Message) -> MessageHashes {
        self.hashes.last().unwrap_or(&MessageHashes::start(self.start)).then(next)
    }

    pub fn push(&mut self, message: Message) {
        self.hashes.push(self.hashes_with(&message));
        self.request.messages.push(message);
    }

    fn is_our_reply(&self, next: &Message, ledger: &Ledger) -> bool {
        let hashes = self.hashes_with(next);
        ledger.is_ours(&hashes.history) || ledger.endings(&hashes.dialogue).is_some()
    }

    /// The history is hashed again as the model sees it, so its replies are replayed whatever head the client sent.
    fn append_changes(&mut self, template: &Template, ledger: &Ledger) {
        self.appended = Some(append_changes(&mut self.request, &self.hashes, &self.start, template, ledger));
        self.hashes.clear();
        for message in std::mem::take(&mut self.request.messages) {
            self.push(message);
        }
    }

    /// Makes the history's changes hold for the reply.
    fn apply_changes(&mut self, mut removed: HashSet<String>) {
        let request = &mut self.request;
        request.effort = request.changes().filter_map(|change| change.effort).last().or(request.effort);
        let switch = request.changes().filter_map(|change| change.enable_thinking).last();
        request.enable_thinking = switch.or(request.enable_thinking);

        removed.extend(names_removed_in(request));
        let callable = request.callable_tools();
        for tool in &callable {
            removed.remove(tool.name());
        }
        // The model still sees the definitions, and nothing would read its calls.
        if callable.is_empty() && !removed.is_empty() && request.tool_choice == ToolChoice::Auto {
            request.tool_choice = ToolChoice::None;
        }
        self.removed_tools = removed.into();
    }

    fn recover_reasoning(&mut self, ledger: &Ledger, restores: bool) {
        for index in self.kept_from()..self.hashes.len() {
            let message = &mut self.request.messages[index];
            let history = &self.hashes[index].history;
            let is_bare = message.role == Role::Assistant && message.trimmed_reasoning().is_empty();
            if !is_bare || ledger.find(history, "").is_some() {
                continue;
            }
            match ledger.known_reasoning(history) {
                KnownReasoning::NotOurs => {}
                KnownReasoning::One(reasoning) if restores => message.reasoning = Some(reasoning),
                _ => self.dropped.push(index),
            }
        }
    }

    /// The latest reply decides, as two conversations may have begun alike on different days.
    fn recover_date(&mut self, ledger: &Ledger) {
        let messages = self.request.messages.iter().zip(&self.hashes);
        let replies = messages.filter(|(message, _)| message.role == Role::Assistant);
        if let Some(date) = replies.rev().find_map(|(_, hashes)| ledger.date(&hashes.history)) {
            self.date = date;
        }
    }
}

fn is_input(message: &Message) -> bool {
    matches!(message.role, Role::User | Role::Tool)
}

fn check_messages(messages: &[Message]) -> Result<()> {
    let problem = if messages.is_empty() {
        "is empty; send at least one message"
    } else if messages.iter().any(|message| message.change.is_some() && message.role == Role::Assistant) {
        "has a change in an assistant message; put it in a system message"
    } else if messages.iter().any(|message| message.is_temporary && message.role != Role::System) {
        "has a temporary message that is no system message; only those can be temporary"
    } else if messages.iter().any(|message| !message.images.is_empty() && !is_input(message)) {
        "has an image in a system or assistant message; put it in a user's message or a tool's result"
    } else {
        return Ok(());
    };
    Err(Error::invalid("messages", problem))
}

fn names_removed_in(request: &ChatRequest) -> HashSet<String> {
    request.changes().flat_map(|change| change.removed_tools.iter().cloned()).collect()
}

fn continued_part(request: &ChatRequest, has_closing_tag: bool) -> Result<Option<Phase>> {
    let Some(last) = request.messages.last().filter(|_| request.continue_final_message) else {
        return Ok(None);
    };
    if last.role != Role::Assistant || !last.tool_calls.is_empty() {
        return Err(Error::invalid(
            "continue_final_message",
            "needs a last message from the assistant, without tool calls",
        ));
    }
    let is_thinking = last.content.is_empty() && last.reasoning.is_some() && !has_closing_tag;
    Ok(Some(if is_thinking { Phase::Reasoning } else { Phase::Answer }))
}
