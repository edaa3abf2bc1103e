//! Reads changes in the middle of a history: Anthropic's blocks, and the items of OpenAI's Responses.

use serde_json::Value;

use super::content;
use super::field::JsonField;
use super::thinking::effort_level;
use super::tools::ToolChanges;
use crate::Change;
use crate::server::error::Result;

/// A message or an item with a change, which is read once the request's tools are known.
pub struct PendingChange<'a> {
    /// The index of the history's message that gets the change.
    pub message: usize,
    pub field: JsonField<'a>,
}

pub fn is_changing_item(item: &Value) -> bool {
    matches!(item["type"].as_str(), Some("additional_tools" | "configuration_update" | "tool_search_output"))
}

pub fn is_changing_message(message: &JsonField) -> bool {
    !message.value["output_config"].is_null() || !tool_blocks(message).is_empty()
}

/// The update that decides the answer's form, if any does.
pub fn last_format_update<'a, 'b>(changes: &'b [PendingChange<'a>]) -> Option<&'b JsonField<'a>> {
    changes.iter().rev().map(|change| &change.field).find(|item| !item.value["text"]["format"].is_null())
}

pub fn read(field: &JsonField, tools: &mut ToolChanges) -> Result<Change> {
    match field.value["type"].as_str() {
        Some("configuration_update") => return configuration_update(field, tools),
        Some("tool_search_output") => tools.add_found(&field.get("tools"))?,
        Some("additional_tools") => {
            let names = tools.define(&field.get("tools"))?;
            tools.add(&names)?;
        }
        _ => return message(field, tools),
    }
    Ok(tools.take_change())
}

/// A compaction block carries the changes of the messages that it stands for.
fn tool_blocks<'a>(message: &JsonField<'a>) -> Vec<JsonField<'a>> {
    let mut blocks = Vec::new();
    for block in message.get("content").one_or_more() {
        if block.value["type"] == "compaction" {
            blocks.extend(block.get("tool_changes").one_or_more());
        } else if content::is_tool_change(&block) {
            blocks.push(block);
        }
    }
    blocks
}

fn message(message: &JsonField, tools: &mut ToolChanges) -> Result<Change> {
    for block in tool_blocks(message) {
        let tool = block.get("tool").object()?;
        match block.value["type"].as_str() {
            Some("tool_removal") => tools.remove(tools.resolve(&tool)?)?,
            Some("tool_addition") => {
                let names = if tool.value["type"] == "tool_definition" {
                    define(&tool, tools)?
                } else {
                    tools.resolve(&tool)?
                };
                tools.add(&names)?;
            }
            _ => return Err(block.get("type").invalid("must be tool_addition or tool_removal")),
        }
    }
    let mut change = tools.take_change();
    let config = message.get("output_config").object()?;
    warn_of_others(&config, &["effort"]);
    let effort = config.get("effort");
    if effort.is_present() {
        change.effort = effort_level(&effort)?;
        change.enable_thinking = change.effort.is_none().then_some(false);
    }
    Ok(change)
}

fn configuration_update(item: &JsonField, tools: &mut ToolChanges) -> Result<Change> {
    let update = item.get("tools").object()?;
    warn_of_others(&update, &["add", "remove", "replace"]);
    let replacement = update.get("replace");
    if replacement.is_present() {
        if update.get("add").is_present() || update.get("remove").is_present() {
            return Err(replacement.invalid("cannot be combined with `add` or `remove`; send it alone"));
        }
        for entry in replacement.items()? {
            let names = entry_names(&entry, tools)?;
            tools.add(&names)?;
        }
        tools.remove_all_but_added()?;
    }
    for reference in update.get("remove").items()? {
        tools.remove(tools.resolve(&reference)?)?;
    }
    for entry in update.get("add").items()? {
        let names = entry_names(&entry, tools)?;
        tools.add(&names)?;
    }
    let mut change = tools.take_change();
    warn_of_others(&item.get("text").object()?, &["format"]);
    let reasoning = item.get("reasoning").object()?;
    warn_of_others(&reasoning, &["effort"]);
    let effort = reasoning.get("effort");
    if effort.is_present() {
        let level = effort_level(&effort)?;
        change.enable_thinking = Some(level.is_some());
        change.effort = level;
    }
    Ok(change)
}

fn entry_names(entry: &JsonField, tools: &mut ToolChanges) -> Result<Vec<String>> {
    let reference = entry.get("reference").object()?;
    if reference.is_present() { tools.resolve(&reference) } else { define(entry, tools) }
}

fn define(holder: &JsonField, tools: &mut ToolChanges) -> Result<Vec<String>> {
    let definition = holder.get("definition").object()?;
    if !definition.is_present() {
        return Err(definition.invalid("is missing"));
    }
    tools.define(&definition)
}

fn warn_of_others(object: &JsonField, known_keys: &[&str]) {
    for (key, value) in object.value.as_object().into_iter().flatten() {
        if !known_keys.contains(&key.as_str()) && !value.is_null() {
            object.warn(format_args!("has `{key:.64}`, which has no effect here"));
        }
    }
}
