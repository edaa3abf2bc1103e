//! Messages in OpenAI's chat form, read as loosely as clients and traces spell them, and written back.

use serde_json::{Value, json};

use crate::server::error::Result;
use crate::server::json::{RawJson, merged, raw, without_nulls};
use crate::server::request::field::JsonField;
use crate::server::request::history::{content_message, role, tool_call};
use crate::server::request::images;
use crate::server::request::{content, tools};
use crate::{Message, Role, TokenLogprob, ToolCall};

fn reasoning(message: &JsonField) -> Result<Option<String>> {
    let blocks = |key: &str| message.value[key].as_array().into_iter().flatten();
    let is_thinking = |block: &&Value| block["type"] == "thinking" || block["type"] == "reasoning";
    let spellings = [
        message.get("reasoning_content").text()?.map(str::to_owned),
        message.value["reasoning"].as_str().map(str::to_owned),
        joined_thinking(blocks("thinking_blocks")),
        joined_thinking(blocks("reasoning_details")),
        joined_thinking(blocks("content").filter(is_thinking)),
    ];
    Ok(spellings.into_iter().flatten().min_by_key(String::is_empty))
}

fn joined_thinking<'a>(blocks: impl Iterator<Item = &'a Value>) -> Option<String> {
    let texts: Vec<&str> =
        blocks.filter_map(|block| block["thinking"].as_str().or(block["text"].as_str())).collect();
    (!texts.is_empty()).then(|| texts.concat())
}

fn chat_call(call: &JsonField) -> Result<ToolCall> {
    let id = call.first_of(&["id", "tool_call_id"]);
    if call.value["custom"].is_object() {
        let custom = call.get("custom");
        let arguments = tools::custom_arguments(custom.get("input").text_or_empty()?);
        return tool_call(&id, custom.get("name").text_or_empty()?, &arguments);
    }
    let function = call.nested_or_self("function");
    tool_call(&id, function.get("name").text_or_empty()?, function.get("arguments").value)
}

fn tool_result(holder: &JsonField, output: &JsonField) -> Result<Message> {
    let mut message = content::message(Role::Tool, output, "")?;
    message.tool_call_id = holder.first_of(&["tool_call_id", "id"]).text()?.map(str::to_owned);
    Ok(message)
}

/// Reads one message. A tool message that lists several outputs becomes one message for each.
pub fn message(field: &JsonField) -> Result<Vec<Message>> {
    let role = role(&field.clone().object()?.get("role"))?;
    let content = field.get("content");
    if role == Role::Tool && content.value[0].get("output").is_some() {
        return content.items()?.iter().map(|part| tool_result(part, &part.get("output"))).collect();
    }
    if role == Role::Tool {
        return Ok(vec![tool_result(field, &content)?]);
    }
    let Some(mut message) = content_message(role, &content, "")? else { return Ok(Vec::new()) };
    warn_of_name(field);
    if role == Role::Assistant {
        message.reasoning = reasoning(field)?;
        let calls = field.first_of(&["tool_calls", "function_call"]).one_or_more();
        message.tool_calls = calls.iter().map(chat_call).collect::<Result<_>>()?;
    }
    Ok(vec![message])
}

pub fn warn_of_name(message: &JsonField) {
    let name = message.get("name");
    if name.is_present() {
        name.warn("is left out: no chat format shows it; write it in the content");
    }
}

/// Writes a message of any role.
pub fn to_json(message: &Message) -> Value {
    let call = |call: &ToolCall| {
        let function = json!({"name": call.name, "arguments": call.arguments});
        json!({"id": call.id, "type": "function", "function": function})
    };
    let calls: Vec<Value> = message.tool_calls.iter().map(call).collect();
    let is_calls_only = !calls.is_empty() && message.content.is_empty();
    let mut json = without_nulls(json!({
        "role": message.role,
        "content": content_json(message),
        "reasoning_content": message.reasoning,
        "tool_calls": (!calls.is_empty()).then_some(calls),
        "tool_call_id": message.tool_call_id,
    }));
    if is_calls_only {
        json["content"] = Value::Null;
    }
    json
}

fn content_json(message: &Message) -> Value {
    if message.images.is_empty() {
        return message.content.as_str().into();
    }
    let mut parts = Vec::new();
    for (text, image) in message.parts() {
        parts.extend((!text.is_empty()).then(|| json!({"type": "text", "text": text})));
        parts.extend(
            image.map(|image| json!({"type": "image_url", "image_url": {"url": images::to_url(image)}})),
        );
    }
    parts.into()
}

/// A token and its alternatives, as OpenAI's chat and Responses write them.
pub fn logprob_json(token: &TokenLogprob) -> RawJson {
    let entry = |token: &TokenLogprob| {
        let text = String::from_utf8_lossy(&token.bytes);
        json!({"token": text, "logprob": token.logprob, "bytes": token.bytes})
    };
    let alternatives: Vec<Value> = token.alternatives.iter().map(entry).collect();
    raw(&merged(entry(token), json!({"top_logprobs": alternatives})))
}
