//! A request made ready to render: its history normalised, hashed and dated, with dropped reasoning noted.

use jiff::civil::DateTime;

use super::hash::{chain, visible_hash};
use super::normalize::{lift_inline_reasoning, lift_unopened_reasoning, sort_results, turn_start};
use crate::cache::{Hash, derive};
use crate::chat::ledger::{KnownReasoning, Ledger};
use crate::chat::parser::THINK_CLOSE;
use crate::chat::template::Template;
use crate::{ChatRequest, Error, Message, Phase, Result, Role, ThinkingMode};

/// The settings for a request that names none.
#[derive(Clone, Copy)]
pub struct ConversationDefaults {
    pub mode: ThinkingMode,
    pub restore_reasoning: bool,
}

/// The hashes that identify a message.
#[derive(Clone, Copy)]
pub struct MessageHashes {
    /// The hash of what the message says, without its reasoning.
    pub visible: Hash,
    /// The hash of the history that ends with the message.
    pub history: Hash,
}

/// A request in the normal form that is rendered.
#[derive(Clone)]
pub struct Conversation {
    pub request: ChatRequest,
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
        let mut messages = std::mem::take(&mut request.messages);
        let Some(last) = messages.last() else {
            return Err(Error::invalid("messages", "is empty; send at least one message"));
        };
        let has_closing_tag = last.content.contains(THINK_CLOSE);
        if template.format.dialect.sorts_results {
            sort_results(&mut messages);
        }
        let mut conversation = Self {
            mode: request.mode.unwrap_or(defaults.mode),
            request,
            root,
            start: derive(&root, template.identity.as_bytes()),
            hashes: Vec::new(),
            dropped: Vec::new(),
            continues: None,
            date: jiff::ZonedDateTime::now().datetime(),
        };
        for mut message in messages {
            lift_inline_reasoning(&mut message);
            // In an answer of ours, a lone closing tag is a quotation.
            if template.format.thinks
                && message.content.contains(THINK_CLOSE)
                && ledger.known_reasoning(&conversation.hashes_with(&message).history)
                    == KnownReasoning::NotOurs
            {
                lift_unopened_reasoning(&mut message);
            }
            conversation.push(message);
        }
        conversation.continues = continued_part(&conversation.request, has_closing_tag)?;
        conversation.recover_reasoning(ledger, defaults.restore_reasoning);
        if template.is_dated {
            conversation.recover_date(ledger);
        }
        Ok(conversation)
    }

    /// The index of the first message whose reasoning the mode keeps.
    pub fn kept_from(&self) -> usize {
        if self.mode == ThinkingMode::Preserved { 0 } else { turn_start(&self.request.messages) }
    }

    pub fn hashes_with(&self, next: &Message) -> MessageHashes {
        let before = self.hashes.last().map_or(&self.start, |hashes| &hashes.history);
        let visible = visible_hash(next);
        MessageHashes { visible, history: chain(before, &visible) }
    }

    pub fn push(&mut self, message: Message) {
        self.hashes.push(self.hashes_with(&message));
        self.request.messages.push(message);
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
