//! Builds the variables that a template is given: the messages, the tools and the thinking switches.

use std::sync::Arc;

use serde_json::{Value, json};

use super::call_text;
use super::placeholders::{Placeholder, Placeholders};
use super::renderer::{PromptEnd, Renderer};
use crate::chat::history::Conversation;
use crate::chat::ledger::SampledReply;
use crate::chat::parser::{THINK_CLOSE, THINK_OPEN};
use crate::chat::template::{ChatDialect, is_space};
use crate::{CallSyntax, Message, Phase, Role, ThinkingMode};

impl Renderer {
    /// The role under which the template shows each message. One that it would drop is shown as the user's.
    fn shown_roles(&self, messages: &[Message]) -> Vec<Role> {
        let template = &self.template;
        let leading = messages.iter().take_while(|message| message.role == Role::System).count();
        let role = |(index, message): (usize, &Message)| match message.role {
            Role::System if index < leading && template.shows_first_system => Role::System,
            Role::System if !template.shows_later_system => Role::User,
            Role::Tool if !template.shows_results => Role::User,
            role => role,
        };
        messages.iter().enumerate().map(role).collect()
    }

    pub fn template_messages(
        &self,
        conversation: &Conversation,
        end: PromptEnd,
        placeholders: &mut Placeholders,
    ) -> Vec<Value> {
        let request = &conversation.request;
        let format = &self.template.format;
        let thinks = request.enable_thinking != Some(false);
        let kept_from = conversation.kept_from();
        let shown = shown_reasoning(&request.messages, kept_from, &format.dialect, thinks);
        let roles = self.shown_roles(&request.messages);
        let turn_start = roles.iter().rposition(|&role| role == Role::User).map_or(0, |index| index + 1);
        let mut messages = Vec::new();
        for (index, (message, reasoning)) in request.messages.iter().zip(shown).enumerate() {
            let is_last = index + 1 == request.messages.len();
            let continues = conversation.continues.filter(|_| is_last);
            let is_as_sampled = index >= kept_from || !format.thinks && message.reasoning.is_none();
            if is_as_sampled
                && continues.is_none()
                && let Some(sampled) = self.sampled(conversation, index)
            {
                let content = placeholders.add(Placeholder::Replay(sampled));
                messages.push(json!({"role": message.role, "content": content}));
                continue;
            }
            let mut content = self.encoder.escape_markers(&message.content);
            let mut reasoning = reasoning.map(|text| self.encoder.escape_markers(text));
            match continues {
                Some(Phase::Reasoning) => {
                    *reasoning.get_or_insert_default() += &placeholders.add(Placeholder::End)
                }
                Some(_) => content += &placeholders.add(Placeholder::End),
                None if is_last && end == PromptEnd::BeforeLastText => {
                    content = placeholders.add(Placeholder::End)
                }
                None => mark_start(&mut content, message.role, index, placeholders),
            }
            if format.thinks
                && !self.shows_reasoning(conversation.mode, index < turn_start)
                && let Some(reasoning) = reasoning.take_if(|reasoning| !reasoning.is_empty())
            {
                let open = placeholders.add(Placeholder::Paste(format!("{THINK_OPEN}\n")));
                let close = placeholders.add(Placeholder::Paste(format!("{THINK_CLOSE}\n")));
                content = [open, reasoning, close, content].concat();
            }
            let mut json = self.message_json(message, content, reasoning);
            json["role"] = json!(roles[index]);
            messages.push(json);
        }
        if !self.template.shows_later_system {
            join_leading_system(&mut messages);
        }
        messages
    }

    fn shows_reasoning(&self, mode: ThinkingMode, is_past_turn: bool) -> bool {
        if is_past_turn {
            self.template.shows_past_reasoning && mode == ThinkingMode::Preserved
        } else {
            self.template.shows_running_reasoning
        }
    }

    /// The tokens that this message was sampled as, if it is a reply of ours that can be replayed.
    fn sampled(&self, conversation: &Conversation, index: usize) -> Option<Arc<SampledReply>> {
        let message = &conversation.request.messages[index];
        if !self.replay || self.template.assistant_tag.is_none() || message.role != Role::Assistant {
            return None;
        }
        self.ledger.find(&conversation.hashes[index].history, message.trimmed_reasoning())
    }

    pub fn message_json(&self, message: &Message, mut content: String, reasoning: Option<String>) -> Value {
        let mut json = json!({"role": message.role});
        if !message.tool_calls.is_empty() && !self.template.shows_calls {
            let syntax = self.template.format.syntax.unwrap_or(CallSyntax::Json);
            let gap = if message.content.trim().is_empty() { "" } else { "\n" };
            content.extend([gap, &call_text::write(&message.tool_calls, syntax, &self.encoder)]);
        }
        json["content"] = content.into();
        if let Some(reasoning) = reasoning {
            json["reasoning_content"] = reasoning.into();
        }
        if !message.tool_calls.is_empty() && self.template.shows_calls {
            let calls = message.tool_calls.iter().map(|call| {
                let function = json!({"name": call.name, "arguments": call.argument_map()});
                let call = json!({"id": call.id, "type": "function", "function": function});
                self.encoder.escape_markers_in_json(&call)
            });
            json["tool_calls"] = calls.collect();
        }
        if let Some(id) = &message.tool_call_id {
            json["tool_call_id"] = self.encoder.escape_markers(id).into();
        }
        json
    }

    pub fn context(
        &self,
        conversation: &Conversation,
        messages: Vec<Value>,
        add_generation_prompt: bool,
    ) -> Value {
        let request = &conversation.request;
        let mut context = self.encoder.escape_markers_in_json(&request.template_variables.clone().into());
        context["messages"] = messages.into();
        let tools = request.tools.iter().filter(|tool| tool.is_listed());
        let tools: Vec<Value> =
            tools.map(|tool| self.encoder.escape_markers_in_json(tool.definition())).collect();
        context["tools"] = Value::Null;
        if !tools.is_empty() {
            context[self.template.tools_variable] = tools.into();
        }
        context["add_generation_prompt"] = add_generation_prompt.into();
        context["clear_thinking"] = (conversation.mode == ThinkingMode::Interleaved).into();
        context["preserve_thinking"] = (conversation.mode == ThinkingMode::Preserved).into();
        if let Some(enabled) = self.template.thinking_switch(request) {
            context["enable_thinking"] = enabled.into();
        }
        if let Some(effort) = request.effort {
            context["reasoning_effort"] = self.template.effort_level(effort).into();
        }
        context
    }
}

/// The reasoning that a template is to be given for each message. Messages before `kept_from` get none.
fn shown_reasoning<'a>(
    messages: &'a [Message],
    kept_from: usize,
    dialect: &ChatDialect,
    thinks: bool,
) -> Vec<Option<&'a str>> {
    let mut shown = Vec::with_capacity(messages.len());
    for turn in messages.chunk_by(|_, next| next.role != Role::User) {
        let is_last = shown.len() + turn.len() == messages.len();
        let has_thought =
            turn[0].role == Role::User && turn.iter().any(|message| message.reasoning.is_some());
        let filler = (dialect.fills_reasoning && if is_last { thinks } else { has_thought }).then_some("");
        for message in turn {
            let is_kept = message.role == Role::Assistant && shown.len() >= kept_from;
            shown.push(message.reasoning.as_deref().or(filler).filter(|_| is_kept));
        }
    }
    shown
}

/// Marks where a caller's text starts, for miss reports.
fn mark_start(content: &mut String, role: Role, index: usize, placeholders: &mut Placeholders) {
    // Templates read switches in the leading system message, which starts the prompt anyway.
    let is_leading_system = index == 0 && role == Role::System;
    // The placeholder follows leading whitespace, so that a template still trims that.
    let text = content.trim_start_matches(is_space);
    if role != Role::Assistant && !is_leading_system && !text.is_empty() {
        content.insert_str(content.len() - text.len(), &placeholders.add(Placeholder::Offset(index)));
    }
}

fn join_leading_system(messages: &mut Vec<Value>) {
    let count = messages.iter().take_while(|message| message["role"] == "system").count();
    if count > 1 {
        let texts: Vec<&str> =
            messages[..count].iter().filter_map(|message| message["content"].as_str()).collect();
        messages[0]["content"] = texts.join("\n\n").into();
        messages.drain(1..count);
    }
}
