//! The text of a message's content, in the forms of all protocols.
//!
//! The model reads text only. Any other part becomes a short note and a warning, so that a history never fails for it.

use std::borrow::Cow;

use super::field::JsonField;
use crate::server::error::{ApiError, IMAGE_NOT_SUPPORTED, Result};

/// Claude Code starts each request with such a line, with a new nonce in it.
const BILLING_LINE: &str = "x-anthropic-billing-header:";
pub const PARAGRAPH: &str = "\n\n";

enum ContentPart<'a> {
    Text(Cow<'a, str>),
    /// Thinking, which is read elsewhere.
    Reasoning,
    /// A change of tools, which is read elsewhere if it stands in a message.
    ToolChange,
    /// An image, audio or a file, with the part's `type`.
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
        (kind, _) => Ok(ContentPart::Attachment(format!("{kind:.64}"))),
    }
}

fn titled<'a>(block: &JsonField, heading_keys: &[&str], content: &JsonField) -> Result<ContentPart<'a>> {
    let mut lines: Vec<&str> = heading_keys.iter().filter_map(|&key| block.value[key].as_str()).collect();
    let body = text(content, PARAGRAPH)?;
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
    Ok(match part(field)? {
        ContentPart::Text(text) => Some(text),
        ContentPart::Reasoning => None,
        ContentPart::ToolChange => {
            field.warn("is left out: a change of tools belongs in a message with the role system");
            None
        }
        ContentPart::Attachment(kind) => {
            field.warn(format_args!("is left out: it is of type {kind:?}, and this model reads text only"));
            let what = if is_image(&kind) { "image" } else { &kind };
            Some(format!("[{what} left out: this model reads text only]").into())
        }
    })
}

fn texts<'a>(parts: &[JsonField<'a>]) -> Result<Vec<Cow<'a, str>>> {
    parts.iter().filter_map(|part| part_text(part).transpose()).collect()
}

/// The text of a string, or of a list of parts with `separator` between them.
pub fn text(content: &JsonField, separator: &str) -> Result<String> {
    Ok(texts(&content.one_or_more())?.join(separator))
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
        let fix = match kind.as_str() {
            // For these words Claude Code drops the file. For any others it sends it again in every request.
            "document" => "this model does not support PDF input; send its text",
            _ => "this model reads text only, not an image, audio or a file; leave it out",
        };
        let error = field.invalid(format_args!("is of type {kind:?}, but {fix}"));
        Some(if is_image(&kind) { ApiError { code: IMAGE_NOT_SUPPORTED, ..error } } else { error })
    })
}
