//! Collects a request's messages, whatever their protocol.

use serde_json::Value;

use super::changes::{PendingChange, is_changing_message};
use super::content;
use super::field::JsonField;
use crate::server::error::{ApiError, Result};
use crate::{Message, Role, ToolCall};

#[derive(Default)]
pub struct HistoryBuilder {
    pub messages: Vec<Message>,
    follows_tool: bool,
    /// The refusal of what the user has attached to the newest message.
    attachment_error: Option<ApiError>,
}

impl HistoryBuilder {
    /// Appends what the client's message number `origin` became. `content` is that message's field.
    pub fn push(&mut self, origin: usize, mut message: Message, content: &JsonField) {
        if message.role != Role::System {
            // Where a tool's result must be text, agents send its image in a user message just after it.
            let is_from_user = message.role == Role::User && !self.follows_tool;
            self.attachment_error = is_from_user.then(|| content::attachment_error(content)).flatten();
            self.follows_tool = message.role == Role::Tool;
        }
        message.origin = Some(origin);
        self.messages.push(message);
    }

    /// Appends a message with the role system, and gives its change if it has one.
    pub fn push_system<'a>(
        &mut self,
        origin: usize,
        field: &JsonField<'a>,
        separator: &str,
    ) -> Result<Option<PendingChange<'a>>> {
        let content = field.get("content");
        let mut parts = content.one_or_more();
        parts.retain(|part| !content::is_tool_change(part));
        let text = content::system_text(&parts, separator)?;
        let is_temporary = is_temporary(field)?;
        let is_changing = is_changing_message(field);
        if text.is_some() || is_changing {
            let mut message = Message::system(text.unwrap_or_default());
            message.is_temporary = is_temporary;
            self.push(origin, message, &content);
        }
        Ok(is_changing.then(|| self.change_in_last(field)))
    }

    /// Says that the last message gets the change in this field.
    pub fn change_in_last<'a>(&self, field: &JsonField<'a>) -> PendingChange<'a> {
        PendingChange { message: self.messages.len() - 1, field: field.clone() }
    }

    /// Starts with the instructions that a protocol gives apart from its messages.
    pub fn with_instructions(instructions: &JsonField) -> Result<Self> {
        let mut history = Self::default();
        if let Some(text) = content::system_text(&instructions.one_or_more(), content::PARAGRAPH)?
            .filter(|text| !text.is_empty())
        {
            history.push(0, Message::system(text), instructions);
        }
        Ok(history)
    }

    /// A user who has just attached what the model cannot read is told so. Later on it is only a note.
    pub fn finish(self) -> Result<Vec<Message>> {
        self.attachment_error.map_or(Ok(self.messages), Err)
    }
}

pub fn role(field: &JsonField) -> Result<Role> {
    match field.required_text()?.trim().to_lowercase().as_str() {
        "system" | "developer" => Ok(Role::System),
        "user" => Ok(Role::User),
        "assistant" => Ok(Role::Assistant),
        "tool" | "function" | "observation" => Ok(Role::Tool),
        _ => Err(field.invalid("must be system, developer, user, assistant or tool")),
    }
}

/// Reads a message's `clear_at`.
pub fn is_temporary(message: &JsonField) -> Result<bool> {
    let clear_at = message.get("clear_at");
    match clear_at.keyword()?.as_deref() {
        None | Some("never") => Ok(false),
        Some("next_user_message") if role(&message.get("role"))? == Role::System => Ok(true),
        Some("next_user_message") => Err(clear_at.invalid("is only for a message with the role system")),
        Some(_) => Err(clear_at.invalid("must be never or next_user_message")),
    }
}

/// A message with this content, or none if it was only a billing line.
pub fn content_message(role: Role, content: &JsonField, separator: &str) -> Result<Option<Message>> {
    match role {
        Role::System => Ok(content::system_text(&content.one_or_more(), separator)?.map(Message::system)),
        _ => content::message(role, content, separator).map(Some),
    }
}

/// Makes a tool's message the result of a call. A failure is marked in its text, as no chat format has a field for that.
pub fn into_result(mut output: Message, call_id: &str, has_failed: bool) -> Message {
    const FAILED: &str = "[the tool failed]\n";
    if has_failed {
        output.content.insert_str(0, FAILED);
        for placed in &mut output.images {
            placed.offset += FAILED.len();
        }
    }
    output.tool_call_id = Some(call_id.to_owned());
    output
}

/// `arguments` is the text of an object, or the object itself.
pub fn tool_call(id: &JsonField, name: &str, arguments: &Value) -> Result<ToolCall> {
    let arguments = arguments.as_str().map_or_else(|| arguments.to_string(), str::to_owned);
    Ok(ToolCall::new(id.text_or_empty()?, name, arguments))
}
