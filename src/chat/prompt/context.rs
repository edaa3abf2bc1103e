//! Builds the variables that a template is given: the messages, the tools and the thinking switches.

use std::sync::Arc;

use serde_json::{Value, json};

use super::call_text;
use super::layout::{PARAGRAPH, Placement, lay_out};
use super::placeholders::{Placeholder, Placeholders};
use super::renderer::{PromptEnd, Renderer};
use crate::chat::history::{Conversation, ThinkingSettings};
use crate::chat::ledger::SampledReply;
use crate::chat::parser::{THINK_CLOSE, THINK_OPEN};
use crate::chat::template::{ChatDialect, is_space};
use crate::{CallSyntax, Message, Phase, Role, ThinkingMode};

impl Renderer {
    /// The template's messages, and for each the index that its sender knows it by.
    pub fn template_messages(
        &self,
        conversation: &Conversation,
        end: PromptEnd,
        placeholders: &mut Placeholders,
    ) -> (Vec<Value>, Vec<usize>) {
        let request = &conversation.request;
        let format = &self.template.format;
        let thinks = self.head_thinking(conversation).enable_thinking != Some(false);
        let kept_from = conversation.kept_from();
        let shown = shown_reasoning(&request.messages, kept_from, &format.dialect, thinks);
        let layout = lay_out(&self.template, &self.encoder, conversation, placeholders);
        let last_question =
            layout.iter().rposition(|&(placement, _)| placement == Placement::Own(Role::User));
        let turn_start = last_question.map_or(0, |index| index + 1);
        let mut messages: Vec<Value> = Vec::new();
        let mut origins = Vec::new();
        for (index, ((placement, mut content), reasoning)) in layout.into_iter().zip(shown).enumerate() {
            let message = &request.messages[index];
            match placement {
                Placement::Hidden => continue,
                Placement::Own(_) => origins.push(message.origin.unwrap_or(index)),
                Placement::Joined => {}
            }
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
            let mut reasoning = reasoning.map(|text| self.encoder.escape_markers(text));
            match continues {
                Some(Phase::Reasoning) => {
                    *reasoning.get_or_insert_default() += &placeholders.add(Placeholder::End)
                }
                Some(_) => content += &placeholders.add(Placeholder::End),
                None if is_last && end == PromptEnd::BeforeLastText => {
                    content = placeholders.add(Placeholder::End)
                }
                // Templates read switches in the leading system message, which starts the prompt anyway.
                None if messages.is_empty() && message.role == Role::System => {}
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
            if let Placement::Own(role) = placement {
                let mut json = self.message_json(message, content, reasoning);
                json["role"] = json!(role);
                messages.push(json);
            } else if let Some(Value::String(before)) = messages.last_mut().map(|last| &mut last["content"]) {
                before.extend([PARAGRAPH, &content]);
            }
        }
        (messages, origins)
    }

    /// The thinking settings that the template is given. They stay the first ones wherever a later change can be
    /// stated in its place.
    pub fn head_thinking(&self, conversation: &Conversation) -> ThinkingSettings {
        let first = conversation.first_thinking;
        let last = ThinkingSettings::of(&conversation.request);
        let template = &self.template;
        let is_late = template.has_effort_levels && !template.states_effort_first;
        ThinkingSettings {
            enable_thinking: if template.assistant_tag.is_some() { first } else { last }.switch(template),
            effort: if is_late { last.effort } else { first.effort },
        }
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
        if message.images.first().is_some_and(|first| first.offset == 0) {
            json["starts_with_image"] = true.into();
        }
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
        let thinking = self.head_thinking(conversation);
        if let Some(enabled) = thinking.enable_thinking {
            context["enable_thinking"] = enabled.into();
        }
        if let Some(effort) = thinking.effort {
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
    // The placeholder follows leading whitespace, so that a template still trims that.
    let text = content.trim_start_matches(is_space);
    if role != Role::Assistant && !text.is_empty() {
        content.insert_str(content.len() - text.len(), &placeholders.add(Placeholder::Offset(index)));
    }
}
