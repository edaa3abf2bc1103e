//! A message's content, in the forms of all protocols.
//!
//! A part that the model cannot read becomes a short note and a warning, so that a history never fails for it.

use std::borrow::Cow;

use super::field::JsonField;
use super::images;
use crate::server::error::{ApiError, IMAGE_NOT_SUPPORTED, Result};
use crate::{Message, Role};

/// Claude Code starts each request with such a line, with a new nonce in it.
const BILLING_LINE: &str = "x-anthropic-billing-header:";
pub const PARAGRAPH: &str = "\n\n";

enum ContentPart<'a> {
    Text(Cow<'a, str>),
    /// Thinking, which is read elsewhere.
    Reasoning,
    /// A change of tools, which is read elsewhere if it stands in a message.
    ToolChange,
    /// The base64 of an image, for a model that sees.
    Image(&'a str),
    /// Any other image, audio or a file, with the part's `type`.
    Attachment(String),
}

fn part<'a>(field: &JsonField<'a>) -> Result<ContentPart<'a>> {
    if let Some(text) = field.value.as_str() {
        return Ok(ContentPart::Text(text.into()));
    }
    if is_tool_change(field) {
        return Ok(ContentPart::ToolChange);
    }
    let text = |key| Ok(ContentPart::Text(field.get(key).text_or_empty()?.into()));
    let Some(kind) = field.value["type"].as_str() else {
        // A tool's result may be any JSON.
        let text = field.value["text"].as_str().or(field.value["output"].as_str());
        return Ok(ContentPart::Text(text.map_or_else(|| field.value.to_string().into(), Cow::from)));
    };
    let source = field.get("source");
    match (kind.trim().to_lowercase().as_str(), source.value["type"].as_str()) {
        ("thinking" | "redacted_thinking" | "reasoning", _) => Ok(ContentPart::Reasoning),
        ("text" | "input_text" | "output_text", _) if field.value["text"].is_null() => text("output"),
        ("text" | "input_text" | "output_text", _) => text("text"),
        ("refusal", _) => text("refusal"),
        ("tool_reference", _) => text("tool_name"),
        ("compaction", _) => text("content"),
        ("document", Some("text")) => titled(field, &["title", "context"], &source.get("data")),
        ("document", Some("content")) => titled(field, &["title", "context"], &source.get("content")),
        ("search_result", _) => titled(field, &["title", "source"], &field.get("content")),
        (kind, _)
            if is_image(kind)
                && field.reads_images()
                && let Some(data) = images::data_of(field) =>
        {
            Ok(ContentPart::Image(data))
        }
        (kind, _) => Ok(ContentPart::Attachment(format!("{kind:.64}"))),
    }
}

fn titled<'a>(block: &JsonField, heading_keys: &[&str], content: &JsonField) -> Result<ContentPart<'a>> {
    let mut lines: Vec<&str> = heading_keys.iter().filter_map(|&key| block.value[key].as_str()).collect();
    let body = texts(&content.one_or_more())?.join(PARAGRAPH);
    lines.push(&body);
    Ok(ContentPart::Text(lines.join("\n").into()))
}

pub fn is_tool_change(part: &JsonField) -> bool {
    part.value["type"] == "tool_addition" || part.value["type"] == "tool_removal"
}

fn is_image(kind: &str) -> bool {
    kind.contains("image") || kind.contains("screenshot")
}

/// The text of one part, if it has any.
pub fn part_text<'a>(field: &JsonField<'a>) -> Result<Option<Cow<'a, str>>> {
    Ok(text_of(field, part(field)?))
}

fn text_of<'a>(field: &JsonField, part: ContentPart<'a>) -> Option<Cow<'a, str>> {
    match part {
        ContentPart::Text(text) => Some(text),
        ContentPart::Reasoning => None,
        ContentPart::ToolChange => {
            field.warn("is left out: a change of tools belongs in a message with the role system");
            None
        }
        ContentPart::Image(_) => {
            Some(left_out(field, "image", "images belong in a user's message or a tool's result"))
        }
        ContentPart::Attachment(kind) => Some(left_out(field, &kind, why_unreadable(field, &kind))),
    }
}

fn left_out(field: &JsonField, kind: &str, reason: &str) -> Cow<'static, str> {
    field.warn(format_args!("is left out: it is of type {kind:?}, and {reason}"));
    let what = if is_image(kind) { "image" } else { kind };
    format!("[{what} left out: {reason}]").into()
}

fn why_unreadable(field: &JsonField, kind: &str) -> &'static str {
    match (field.reads_images(), is_image(kind)) {
        (false, _) => "this model reads text only",
        (true, false) => "this model reads text and images only",
        (true, true) => "this server fetches no address and opens no path",
    }
}

/// Collects a message from its parts. The separator stands between two texts, and never beside an image.
pub struct ContentBuilder<'s> {
    message: Message,
    separator: &'s str,
    follows_text: bool,
}

impl<'s> ContentBuilder<'s> {
    pub fn new(role: Role, separator: &'s str) -> Self {
        Self { message: Message::new(role, ""), separator, follows_text: false }
    }

    pub fn is_empty(&self) -> bool {
        !self.follows_text && self.message.images.is_empty()
    }

    pub fn push_text(&mut self, text: &str) {
        let separator = if self.follows_text { self.separator } else { "" };
        self.message.content.extend([separator, text]);
        self.follows_text = true;
    }

    pub fn push(&mut self, field: &JsonField) -> Result<()> {
        match part(field)? {
            ContentPart::Image(data) if matches!(self.message.role, Role::User | Role::Tool) => {
                self.message.push_image(images::decode(field, data)?);
                self.follows_text = false;
            }
            other => {
                if let Some(text) = text_of(field, other) {
                    self.push_text(&text);
                }
            }
        }
        Ok(())
    }

    pub fn finish(self) -> Message {
        self.message
    }
}

/// The message that a string, or a list of parts, makes.
pub fn message(role: Role, content: &JsonField, separator: &str) -> Result<Message> {
    let mut builder = ContentBuilder::new(role, separator);
    for part in content.one_or_more() {
        builder.push(&part)?;
    }
    Ok(builder.finish())
}

fn texts<'a>(parts: &[JsonField<'a>]) -> Result<Vec<Cow<'a, str>>> {
    parts.iter().filter_map(|part| part_text(part).transpose()).collect()
}

/// The text without the billing line, which would break the cached prefix, or `None` if there was nothing else.
pub fn system_text(parts: &[JsonField], separator: &str) -> Result<Option<String>> {
    let mut parts = texts(parts)?;
    let had_parts = !parts.is_empty();
    parts.retain_mut(|part| {
        if !part.contains(BILLING_LINE) {
            return true;
        }
        let lines = part.split_inclusive('\n');
        let rest: String = lines.filter(|line| !line.trim_start().starts_with(BILLING_LINE)).collect();
        *part = rest.trim_start_matches(['\r', '\n']).to_owned().into();
        !part.is_empty()
    });
    Ok((!had_parts || !parts.is_empty()).then(|| parts.join(separator)))
}

/// The refusal for the first part that the model cannot read.
pub fn attachment_error(content: &JsonField) -> Option<ApiError> {
    content.one_or_more().iter().find_map(|field| {
        let Ok(ContentPart::Attachment(kind)) = part(field) else { return None };
        let is_unseen_image = is_image(&kind) && !field.reads_images();
        let fix = match kind.as_str() {
            // For these words Claude Code drops the file. For any others it sends it again in every request.
            "document" => "this model does not support PDF input; send its text".into(),
            _ if is_image(&kind) && field.reads_images() => {
                format!("{}; send the image itself, as a data URL", why_unreadable(field, &kind))
            }
            _ => format!("{}; leave it out", why_unreadable(field, &kind)),
        };
        let error = field.invalid(format_args!("is of type {kind:?}, but {fix}"));
        Some(if is_unseen_image { ApiError { code: IMAGE_NOT_SUPPORTED, ..error } } else { error })
    })
}
