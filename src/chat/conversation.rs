//! A request made ready to render: its history in one form, named, dated, and with dropped reasoning noted.

use jiff::civil::DateTime;

use super::history::{
    chain, lift_inline_reasoning, lift_unopened_reasoning, sort_results, turn_start, visible_hash,
};
use super::ledger::{Ledger, Recollection};
use super::parser::THINK_CLOSE;
use super::template::Template;
use crate::cache::{Hash, derive};
use crate::{ChatRequest, Error, Message, Phase, Result, Role, ThinkingMode};

/// What holds where a request is silent.
#[derive(Clone, Copy)]
pub struct Defaults {
    pub mode: ThinkingMode,
    pub restore_reasoning: bool,
}

/// The hashes that name a message.
#[derive(Clone, Copy)]
pub struct Names {
    /// Of what the message says, without its reasoning.
    pub visible: Hash,
    /// Of the history that ends with it.
    pub history: Hash,
}

/// A request in the one form that is rendered.
#[derive(Clone)]
pub struct Conversation {
    pub request: ChatRequest,
    pub root: Hash,
    /// Names the empty history, in this chat format.
    start: Hash,
    pub mode: ThinkingMode,
    /// One for each message.
    pub names: Vec<Names>,
    /// Messages of ours whose reasoning the mode would keep, but which came back without it.
    pub dropped: Vec<usize>,
    /// The part of the last message that goes on, if one does.
    pub continues: Option<Phase>,
    /// What the template's clock reads. It stops at a conversation's first reply, or the prompt would change.
    pub date: DateTime,
}

impl Conversation {
    pub fn new(
        mut request: ChatRequest,
        root: Hash,
        template: &Template,
        ledger: &Ledger,
        defaults: Defaults,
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
            names: Vec::new(),
            dropped: Vec::new(),
            continues: None,
            date: jiff::ZonedDateTime::now().datetime(),
        };
        for mut message in messages {
            lift_inline_reasoning(&mut message);
            // In an answer of ours, a lone closing tag is a quotation.
            if template.format.thinks
                && message.content.contains(THINK_CLOSE)
                && ledger.recall(&conversation.names_with(&message).history) == Recollection::NotOurs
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

    /// The first message whose reasoning the mode keeps.
    pub fn kept_from(&self) -> usize {
        if self.mode == ThinkingMode::Preserved { 0 } else { turn_start(&self.request.messages) }
    }

    pub fn names_with(&self, next: &Message) -> Names {
        let before = self.names.last().map_or(&self.start, |names| &names.history);
        let visible = visible_hash(next);
        Names { visible, history: chain(before, &visible) }
    }

    pub fn push(&mut self, message: Message) {
        self.names.push(self.names_with(&message));
        self.request.messages.push(message);
    }

    fn recover_reasoning(&mut self, ledger: &Ledger, restores: bool) {
        for index in self.kept_from()..self.names.len() {
            let message = &mut self.request.messages[index];
            let history = &self.names[index].history;
            let is_bare = message.role == Role::Assistant && message.trimmed_reasoning().is_empty();
            if !is_bare || ledger.find(history, "").is_some() {
                continue;
            }
            match ledger.recall(history) {
                Recollection::NotOurs => {}
                Recollection::One(reasoning) if restores => message.reasoning = Some(reasoning),
                _ => self.dropped.push(index),
            }
        }
    }

    /// The latest reply decides, as two conversations may have begun alike on different days.
    fn recover_date(&mut self, ledger: &Ledger) {
        let messages = self.request.messages.iter().zip(&self.names);
        let replies = messages.filter(|(message, _)| message.role == Role::Assistant);
        if let Some(date) = replies.rev().find_map(|(_, names)| ledger.date(&names.history)) {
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
