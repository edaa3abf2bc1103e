//! From Anthropic's messages and blocks to a history.

use std::collections::HashMap;

use crate::server::app::App;
use crate::server::error::Result;
use crate::server::request::changes::{PendingChange, is_changing_message};
use crate::server::request::content::{self, ContentBuilder, PARAGRAPH};
use crate::server::request::field::JsonField;
use crate::server::request::history::{self, HistoryBuilder};
use crate::server::request::parsed::ParsedRequest;
use crate::server::request::tools;
use crate::{Message, Role};

pub fn read(app: &App, body: &JsonField) -> Result<ParsedRequest> {
    let mut history = HistoryBuilder::with_instructions(&body.get("system"))?;
    let mut deferred = DeferredTools::new(&body.get("tools"))?;
    let mut changes = Vec::new();
    for (index, field) in body.get("messages").items()?.iter().enumerate() {
        let role = history::role(&field.get("role"))?;
        if role == Role::System {
            changes.extend(history.push_system(index, field, PARAGRAPH)?);
            continue;
        }
        history::is_temporary(field)?;
        let content = field.get("content");
        let mut blocks = content.one_or_more();
        blocks.retain(|block| !content::is_tool_change(block));
        let is_changing = is_changing_message(field);
        let mut messages = match role {
            _ if is_changing && blocks.is_empty() => Vec::new(),
            Role::Assistant => vec![assistant(&blocks)?],
            _ => user(&blocks, &mut deferred)?,
        };
        // Nothing may come between a call and its result, so a change precedes a reply and follows all else.
        if is_changing {
            let place = if role == Role::Assistant { 0 } else { messages.len() };
            messages.insert(place, Message::system(""));
            changes.push(PendingChange { message: history.messages.len() + place, field: field.clone() });
        }
        for message in messages {
            history.push(index, message, &content);
        }
    }
    // In this protocol a final assistant message is always the start of the reply.
    let is_prefill = |last: &Message| last.role == Role::Assistant && last.tool_calls.is_empty();
    let continues = history.messages.last().is_some_and(is_prefill);
    let mut parsed = ParsedRequest::new(app, body, history, &[], &changes)?;
    parsed.request.continue_final_message |= continues;
    Ok(parsed)
}

fn assistant(blocks: &[JsonField]) -> Result<Message> {
    let mut message = Message::assistant("");
    for block in blocks {
        match block.value["type"].as_str() {
            Some("thinking") => {
                *message.reasoning.get_or_insert_default() += block.get("thinking").text_or_empty()?
            }
            Some("tool_use") => {
                let name = block.get("name").text_or_empty()?;
                message.tool_calls.push(history::tool_call(&block.get("id"), name, &block.value["input"])?);
            }
            _ => message.content.extend(content::part_text(block)?),
        }
    }
    Ok(message)
}

/// The tool results, and then what the user said, if anything.
fn user(blocks: &[JsonField], deferred: &mut DeferredTools) -> Result<Vec<Message>> {
    let mut messages = Vec::new();
    let mut words = ContentBuilder::new(Role::User, PARAGRAPH);
    for block in blocks {
        if block.value["type"] == "tool_result" {
            messages.push(tool_result(block, deferred)?);
        } else {
            words.push(block)?;
        }
    }
    if messages.is_empty() || !words.is_empty() {
        messages.push(words.finish());
    }
    Ok(messages)
}

/// The tools that the prompt does not list, and that the history has not shown yet.
struct DeferredTools<'a>(HashMap<&'a str, JsonField<'a>>);

impl<'a> DeferredTools<'a> {
    fn new(tools: &JsonField<'a>) -> Result<Self> {
        let deferred = tools.items()?.into_iter().filter(|tool| tool.value["defer_loading"] == true);
        Ok(Self(deferred.filter_map(|tool| Some((tool.value["name"].as_str()?, tool))).collect()))
    }

    /// A deferred tool's definition, if `part` is the first `tool_reference` to it.
    fn announce(&mut self, part: &JsonField) -> Result<Option<String>> {
        let Some(tool) = part.value["tool_name"].as_str().and_then(|name| self.0.remove(name)) else {
            return Ok(None);
        };
        Ok(tools::list(&tool)?.first().map(tools::announcement))
    }
}

fn tool_result(block: &JsonField, deferred: &mut DeferredTools) -> Result<Message> {
    let mut output = ContentBuilder::new(Role::Tool, PARAGRAPH);
    for part in block.get("content").one_or_more() {
        match deferred.announce(&part)? {
            Some(definition) => output.push_text(&definition),
            None => output.push(&part)?,
        }
    }
    let has_failed = block.get("is_error").is_set()? || block.value["status"] == "failed";
    Ok(history::into_result(output.finish(), block.get("tool_use_id").text_or_empty()?, has_failed))
}
