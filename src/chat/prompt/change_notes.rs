//! Words the changes in a history, for the model.
//!
//! Invariant: a note depends only on the head and the changes before it, so no later request rewords it.

use std::collections::{HashMap, HashSet};

use serde_json::Value;

use super::call_text;
use super::encoder::Encoder;
use crate::chat::history::{Conversation, describe_edit};
use crate::chat::parser::Tag;
use crate::chat::template::{Template, spaced_json};
use crate::{CallSyntax, Change, Tool, ToolCall};

const EXAMPLE_ARGUMENTS: &str = r#"{"argument_name": "value"}"#;
/// The words that the models with this syntax were trained on. SmolLM3 follows no example in their place.
const JSON_CALLS: &str = "For each function call, return a json object with function name and arguments within \
    <tool_call></tool_call> XML tags:\n<tool_call>\n{\"name\": <function-name>, \"arguments\": <args-json-object>}\n\
    </tool_call>";

/// Writes the notes of one conversation, in order.
pub struct NoteWriter<'a> {
    template: &'a Template,
    encoder: &'a Encoder,
    /// The latest definition that the model has seen under each name.
    shown: HashMap<&'a str, &'a Tool>,
    removed: HashSet<&'a str>,
}

impl<'a> NoteWriter<'a> {
    pub fn new(template: &'a Template, encoder: &'a Encoder, conversation: &'a Conversation) -> Self {
        let listed = conversation.request.tools.iter().filter(|tool| tool.is_listed());
        let shown = listed.map(|tool| (tool.name(), tool)).collect();
        Self { template, encoder, shown, removed: HashSet::new() }
    }

    /// The note as escaped text. It is empty if the model has nothing to learn.
    ///
    /// `precedes_reply` says that it stands between a question or a result and the reply to that.
    pub fn write(&mut self, change: &'a Change, precedes_reply: bool) -> String {
        let mut paragraphs = Vec::new();
        if let Some(effort) = change.effort
            && self.template.states_effort_first
            && change.enable_thinking != Some(false)
        {
            paragraphs.push(self.template.effort_statement(effort));
        }
        paragraphs.extend(self.remove(change));
        paragraphs.extend(self.add(&change.added_tools, precedes_reply));
        paragraphs.retain(|paragraph| !paragraph.is_empty());
        paragraphs.join("\n\n")
    }

    fn remove(&mut self, change: &'a Change) -> Option<String> {
        let added: HashSet<&str> = change.added_tools.iter().map(Tool::name).collect();
        let names = change.removed_tools.iter().map(String::as_str);
        let gone: Vec<&str> =
            names.filter(|name| !added.contains(name) && self.removed.insert(name)).collect();
        self.name_list("These functions are no longer available, and must not be called", &gone)
    }

    fn add(&mut self, tools: &'a [Tool], precedes_reply: bool) -> Vec<String> {
        let knows_syntax = !self.shown.is_empty();
        let mut paragraphs = Vec::new();
        let mut restored = Vec::new();
        let mut defined = Vec::new();
        for tool in tools {
            let was_removed = self.removed.remove(tool.name());
            if !tool.is_listed() {
                continue;
            }
            match self.shown.insert(tool.name(), tool).and_then(|old| describe_new_description(old, tool)) {
                Some(note) => {
                    restored.extend(was_removed.then(|| tool.name()));
                    paragraphs.push(self.encoder.escape_markers(&note));
                }
                None => defined.push(tool),
            }
        }
        paragraphs.extend(self.name_list("These functions are available again", &restored));
        if defined.is_empty() {
            return paragraphs;
        }
        let mut text = self.definitions(&defined);
        if let Some(syntax) = self.template.format.syntax {
            if !knows_syntax {
                text += &format!("\n\n{}", self.how_to_call(syntax));
            }
            // Without this, SmolLM3 only talks about a function that it learns of after the question.
            if precedes_reply {
                text += &format!(
                    "\nThese functions work now. To use one for the user's request, reply with only a {} block and \
                     no other text.",
                    syntax.spelling(Tag::Open)
                );
            }
        }
        paragraphs.push(text);
        paragraphs
    }

    fn name_list(&self, statement: &str, names: &[&str]) -> Option<String> {
        (!names.is_empty())
            .then(|| format!("{statement}: {}", self.encoder.escape_markers(&names.join(", "))))
    }

    fn definitions(&self, tools: &[&Tool]) -> String {
        let format = &self.template.format;
        let is_bare = format.dialect.bare_tools || format.syntax == Some(CallSyntax::Invoke);
        let mut text =
            "You may now also call these functions. Each replaces any earlier one of its name:\n<tools>\n"
                .to_owned();
        for tool in tools {
            let definition = if is_bare { &tool.definition()["function"] } else { tool.definition() };
            text += &self.encoder.escape_markers(&spaced_json(definition));
            text.push('\n');
        }
        text + "</tools>"
    }

    fn how_to_call(&self, syntax: CallSyntax) -> String {
        if syntax == CallSyntax::Json {
            return JSON_CALLS.to_owned();
        }
        let example = ToolCall::new("", "function_name", EXAMPLE_ARGUMENTS);
        format!(
            "Write each function call in this form:\n{}",
            call_text::write(&[example], syntax, self.encoder)
        )
    }
}

/// A short note, if the definitions differ in no more than a little of their descriptions.
fn describe_new_description(old: &Tool, new: &Tool) -> Option<String> {
    if old == new {
        return Some(String::new());
    }
    let take_description = |tool: &Tool| -> Option<(String, Value)> {
        let mut rest = tool.definition().clone();
        let description = rest.pointer_mut("/function/description")?.take();
        Some((description.as_str()?.to_owned(), rest))
    };
    let (old_text, old_rest) = take_description(old)?;
    let (new_text, new_rest) = take_description(new)?;
    if old_rest != new_rest {
        return None;
    }
    describe_edit(&format!("the description of `{}`", new.name()), &old_text, &new_text)
}
