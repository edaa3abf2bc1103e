//! One item of a conversation: the JSON for a block, and the message for an item that comes back.

use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::server::error::Result;
use crate::server::json::{RawJson, extended, merged, raw};
use crate::server::reply::blocks::{BlockKind, CallHeader};
use crate::server::reply::protocol::new_id;
use crate::server::request::content::{self, PARAGRAPH};
use crate::server::request::field::JsonField;
use crate::server::request::history;
use crate::server::request::tools::{self, ItemTool, ToolForm};
use crate::{Message, Role};

/// Some clients return only `encrypted_content`. Ours is this prefix and the plain reasoning.
const PLAIN_REASONING_PREFIX: &str = "plain:";
pub const IN_PROGRESS: &str = "in_progress";

/// Where a reasoning item repeats its content.
#[derive(Clone, Copy)]
pub struct ReasoningCopies {
    pub as_summary: bool,
    pub as_encrypted: bool,
}

pub fn new_item_id(kind: &BlockKind) -> String {
    new_id(match kind {
        BlockKind::Reasoning => "rs_",
        BlockKind::Text => "msg_",
        BlockKind::Call(_) => "fc_",
    })
}

pub fn summary_part(text: &str) -> Value {
    json!({"type": "summary_text", "text": text})
}

/// The one part of an item of reasoning or text.
pub fn part(kind: &BlockKind, text: &str, logprobs: &RawValue) -> RawJson {
    match kind {
        BlockKind::Reasoning => raw(&json!({"type": "reasoning_text", "text": text})),
        _ => extended(
            &json!({"type": "output_text", "text": text, "annotations": []}),
            &[("logprobs", logprobs)],
        ),
    }
}

/// A block as an output item. An item with no text yet has no part.
pub fn item(
    id: &str,
    status: &str,
    kind: &BlockKind,
    text: &str,
    logprobs: &RawValue,
    copies: ReasoningCopies,
) -> RawJson {
    let head = json!({"id": id, "status": status});
    let has_text = !text.is_empty();
    let own = match kind {
        BlockKind::Call(call) => return raw(&merged(head, call_fields(call, text))),
        BlockKind::Text => json!({"type": "message", "role": "assistant"}),
        BlockKind::Reasoning => json!({
            "type": "reasoning",
            "summary": Vec::from_iter((has_text && copies.as_summary).then(|| summary_part(text))),
            "encrypted_content": (has_text && copies.as_encrypted).then(|| format!("{PLAIN_REASONING_PREFIX}{text}")),
        }),
    };
    let content = Vec::from_iter(has_text.then(|| part(kind, text, logprobs)));
    extended(&merged(head, own), &[("content", &raw(&content))])
}

fn call_fields(call: &CallHeader, arguments: &str) -> Value {
    let name = &call.tool.name;
    let mut fields = match call.tool.form {
        ToolForm::Function => json!({"type": "function_call", "name": name, "arguments": arguments}),
        ToolForm::Custom => {
            json!({"type": "custom_tool_call", "name": name, "input": tools::custom_input(arguments)})
        }
        ToolForm::Item(tool) => {
            let arguments = serde_json::from_str(arguments).unwrap_or_else(|_| json!({}));
            merged(json!({"type": format!("{name}_call")}), tool.item(arguments))
        }
    };
    fields["call_id"] = call.id.clone().into();
    if let Some(namespace) = &call.tool.namespace {
        fields["namespace"] = namespace.clone().into();
    }
    fields
}

/// Reads an input item. Returns `None` for one that holds nothing for the model. Any change is read later.
pub fn message(item: &JsonField) -> Result<Option<Message>> {
    if let Some(text) = item.value.as_str() {
        return Ok(Some(Message::user(text)));
    }
    let kind = item.get("type").keyword()?.unwrap_or("message".into());
    let item_tool = |suffix| kind.strip_suffix(suffix).and_then(ItemTool::of_type);
    let declared_name = || -> Result<String> {
        Ok(tools::qualified_name(item.get("namespace").text()?, item.get("name").text_or_empty()?))
    };
    if let Some(tool) = item_tool("_call") {
        return call(item, tool.name(), &tool.arguments(item.value));
    }
    match kind.as_str() {
        "message" => {
            let role = history::role(&item.get("role"))?;
            let separator = if role == Role::Assistant { "" } else { PARAGRAPH };
            history::content_message(role, &item.get("content"), separator)
        }
        "reasoning" => Ok(reasoning(item.value)),
        "function_call" => call(item, &declared_name()?, &item.value["arguments"]),
        "custom_tool_call" => {
            call(item, &declared_name()?, &tools::custom_arguments(item.get("input").text_or_empty()?))
        }
        "function_call_output" | "custom_tool_call_output" => result(item),
        _ if item_tool("_call_output").is_some() => result(item),
        "tool_search_output" => {
            let found: Vec<String> =
                tools::list(&item.get("tools"))?.iter().map(tools::announcement).collect();
            let output = if found.is_empty() { "No tool was found.".into() } else { found.join(PARAGRAPH) };
            Ok(Some(Message::tool_result(item.get("call_id").text_or_empty()?, output)))
        }
        "additional_tools" | "configuration_update" => Ok(Some(Message::system(""))),
        "compaction" => {
            Err(item.invalid("is a history that another service has encrypted; send it as messages"))
        }
        _ => {
            item.warn(format_args!("is left out: it is of type {kind:.64}, which the model cannot read"));
            Ok(None)
        }
    }
}

fn call(item: &JsonField, name: &str, arguments: &Value) -> Result<Option<Message>> {
    let mut message = Message::assistant("");
    message.tool_calls.push(history::tool_call(&item.first_of(&["call_id", "id"]), name, arguments)?);
    Ok(Some(message))
}

fn result(item: &JsonField) -> Result<Option<Message>> {
    let output = content::message(Role::Tool, &item.get("output"), PARAGRAPH)?;
    let call_id = item.first_of(&["call_id", "id"]).text_or_empty()?;
    Ok(Some(history::into_result(output, call_id, item.value["status"] == "failed")))
}

fn reasoning(item: &Value) -> Option<Message> {
    let joined = |key: &str| -> String {
        item[key].as_array().into_iter().flatten().filter_map(|part| part["text"].as_str()).collect()
    };
    let carried =
        item["encrypted_content"].as_str().and_then(|text| text.strip_prefix(PLAIN_REASONING_PREFIX));
    let spellings = [joined("content"), carried.unwrap_or_default().to_owned(), joined("summary")];
    let mut message = Message::assistant("");
    message.reasoning = Some(spellings.into_iter().find(|text| !text.is_empty())?);
    Some(message)
}
