//! The parts of a conversation.

use serde_json::{Map, Value};

use super::change::Change;
use crate::images::Image;

/// Who wrote a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Role {
    /// Instructions. They are rendered where they stand.
    System,
    /// The user, whose message starts a new turn.
    User,
    /// The model.
    Assistant,
    /// The result of a tool call.
    Tool,
}

/// One message of a history. Send a reply's message back as it came, and it is not prefilled again.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Message {
    /// Who wrote the message.
    pub role: Role,
    /// The visible text, without reasoning or calls.
    pub content: String,
    /// The images in a user's message or a tool's result, in their order.
    pub images: Vec<MessageImage>,
    /// What the assistant thought first.
    pub reasoning: Option<String>,
    /// What the assistant asked to have run.
    pub tool_calls: Vec<ToolCall>,
    /// The call that a tool message answers.
    pub tool_call_id: Option<String>,
    /// The index that a cache miss reports for this message, where the caller has split or merged its own.
    pub origin: Option<usize>,
    /// The settings that change here. The prompt states them after the text. An assistant's message has none.
    pub change: Option<Box<Change>>,
    /// Whether this system message's text is hidden once a user message or a tool result follows it.
    pub is_temporary: bool,
}

impl From<Change> for Message {
    /// A system message that only changes settings.
    fn from(change: Change) -> Self {
        Self { change: Some(Box::new(change)), ..Self::system("") }
    }
}

impl Message {
    /// A message of text only.
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        Self {
            role,
            content: content.into(),
            images: Vec::new(),
            reasoning: None,
            tool_calls: Vec::new(),
            tool_call_id: None,
            origin: None,
            change: None,
            is_temporary: false,
        }
    }

    /// A system message.
    pub fn system(content: impl Into<String>) -> Self {
        Self::new(Role::System, content)
    }

    /// A user message.
    pub fn user(content: impl Into<String>) -> Self {
        Self::new(Role::User, content)
    }

    /// An assistant message.
    pub fn assistant(content: impl Into<String>) -> Self {
        Self::new(Role::Assistant, content)
    }

    /// The result of the call with this id.
    pub fn tool_result(call_id: impl Into<String>, content: impl Into<String>) -> Self {
        Self { tool_call_id: Some(call_id.into()), ..Self::new(Role::Tool, content) }
    }

    /// This message with an image after its text so far.
    pub fn with_image(mut self, image: Image) -> Self {
        self.push_image(image);
        self
    }

    /// Adds an image after the text so far.
    pub fn push_image(&mut self, image: Image) {
        self.images.push(MessageImage { offset: self.content.len(), image });
    }

    /// This message with more text, after its images so far.
    pub fn with_text(mut self, text: &str) -> Self {
        self.content += text;
        self
    }

    /// The content in its order: each image with the text before it, and then the text that is left.
    pub fn parts(&self) -> impl Iterator<Item = (&str, Option<&Image>)> {
        let mut start = 0;
        self.images.iter().map(Some).chain([None]).map(move |placed| {
            let offset = placed.map_or(usize::MAX, |placed| placed.offset);
            let end = self.content.floor_char_boundary(offset).max(start);
            let text = &self.content[std::mem::replace(&mut start, end)..end];
            (text, placed.map(|placed| &placed.image))
        })
    }

    /// The reasoning as it is compared: without the whitespace that clients and templates trim.
    pub(crate) fn trimmed_reasoning(&self) -> &str {
        self.reasoning.as_deref().unwrap_or_default().trim()
    }
}

/// An image, and its place in a message.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct MessageImage {
    /// The bytes of the message's text that come before the image.
    pub offset: usize,
    /// The image.
    pub image: Image,
}

/// The model's request to run a tool.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ToolCall {
    /// The id that the tool's result refers to.
    pub id: String,
    /// The tool's name.
    pub name: String,
    /// The arguments, as the text of a JSON object.
    pub arguments: String,
}

impl ToolCall {
    /// A call, as a history records it.
    pub fn new(id: impl Into<String>, name: impl Into<String>, arguments: impl Into<String>) -> Self {
        Self { id: id.into(), name: name.into(), arguments: arguments.into() }
    }

    /// The parsed arguments. Text that is no JSON object becomes one value, so that the conversation can go on.
    pub(crate) fn argument_map(&self) -> Map<String, Value> {
        match serde_json::from_str(&self.arguments) {
            Ok(Value::Object(map)) => map,
            _ if matches!(self.arguments.trim(), "" | "null") => Map::new(),
            _ => Map::from_iter([("arguments".to_owned(), self.arguments.as_str().into())]),
        }
    }
}
