//! Changes in the middle of a conversation.

use super::effort::Effort;
use super::tool::Tool;

/// New settings, which hold from their message on. The prompt states them there, so all before stays cached.
///
/// ```
/// use ruminate::{Change, ChatRequest, Message, Options, Runtime, Tool};
///
/// let runtime = Runtime::load("demo", &Options::default())?;
/// let clock = Tool::new("get_time", "Current time", serde_json::json!({"type": "object"}));
/// let history = [Message::user("What time is it?"), Message::from(Change::adding([clock]))];
/// let prompt = runtime.render(ChatRequest::new(history))?.text;
/// assert!(prompt.find("What time is it?") < prompt.find("get_time"));
/// # Ok::<(), ruminate::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Change {
    /// The names of tools that can no longer be called. They are removed before any is added.
    pub removed_tools: Vec<String>,
    /// Tools that can now be called. Each replaces any tool of its name.
    pub added_tools: Vec<Tool>,
    /// How hard to think.
    pub effort: Option<Effort>,
    /// Whether to think.
    pub enable_thinking: Option<bool>,
}

impl Change {
    /// A change that adds these tools.
    pub fn adding(tools: impl Into<Vec<Tool>>) -> Self {
        Self { added_tools: tools.into(), ..Self::default() }
    }

    /// A change that removes the tools with these names.
    pub fn removing(names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { removed_tools: names.into_iter().map(Into::into).collect(), ..Self::default() }
    }
}

/// A place where [`ChatRequest::append_changes`](crate::ChatRequest::append_changes) made the prompt differ from
/// the request.
#[derive(Clone, Debug, Default, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct AppendedChange {
    /// The message that the change stands before, or that keeps its reminder. The reply counts as the last one.
    pub message_index: usize,
    /// The tools that were added or defined anew.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub added_tools: Vec<String>,
    /// The tools that were removed.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub removed_tools: Vec<String>,
    /// Whether the system prompt changed.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub system_prompt: bool,
    /// Whether the message still shows a `<system-reminder>` that the client has since taken off its end.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub kept_reminder: bool,
}
