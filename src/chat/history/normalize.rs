//! Puts a history in one form, whatever its client's habits.

use std::collections::{HashMap, HashSet};

use crate::chat::parser::{THINK_CLOSE, THINK_OPEN};
use crate::{ChatRequest, Message, Role};

/// Agents put their own instructions to the model between these tags, in the user's messages.
const REMINDER_OPEN: &str = "<system-reminder>";
const REMINDER_CLOSE: &str = "</system-reminder>";

/// The user's own words, and the reminders and whitespace after them.
pub fn split_reminders(content: &str) -> (&str, &str) {
    let mut words = content.trim_end();
    while let Some(inside) = words.strip_suffix(REMINDER_CLOSE)
        && let Some((before, _)) = inside.rsplit_once(REMINDER_OPEN)
        && !before.trim_end().is_empty()
    {
        words = before.trim_end();
    }
    content.split_at(words.len())
}

/// How many messages make up the system prompt.
pub fn system_prompt_length(messages: &[Message]) -> usize {
    messages.iter().take_while(|message| message.role == Role::System && !message.is_temporary).count()
}

/// Moves changes that precede the whole dialogue into the request's settings. They stand in the head anyway, and
/// there the chat format has its own words for them.
pub fn absorb_leading_changes(request: &mut ChatRequest) {
    let mut changes = Vec::new();
    let mut is_leading = true;
    let count = request.messages.len();
    request.messages.retain_mut(|message| {
        is_leading &= message.role == Role::System;
        let Some(change) = message.change.take_if(|_| is_leading) else { return true };
        changes.push(*change);
        !message.content.is_empty() || changes.len() == count
    });
    request.absorb(&changes);
}

/// Moves a leading `<think>…</think>` out of the content.
pub fn lift_inline_reasoning(message: &mut Message) {
    let Some(inline) = message.content.trim_start().strip_prefix(THINK_OPEN) else { return };
    if message.role != Role::Assistant {
        return;
    }
    let inline = inline.to_owned();
    let (reasoning, content) = inline.split_once(THINK_CLOSE).unwrap_or((&inline, ""));
    if message.trimmed_reasoning().is_empty() {
        message.reasoning = Some(reasoning.trim_start_matches('\n').to_owned());
    }
    message.content = content.trim_start_matches('\n').to_owned();
}

/// Splits `thought</think>answer`, which servers give when the opening tag was in their prompt.
pub fn lift_unopened_reasoning(message: &mut Message) {
    if message.role == Role::Assistant
        && message.reasoning.is_none()
        && let Some((reasoning, content)) = message.content.split_once(THINK_CLOSE)
    {
        message.reasoning = Some(reasoning.trim_matches('\n').to_owned());
        message.content = content.trim_start_matches('\n').to_owned();
    }
}

/// The index after the last user message: where the running turn's replies start.
pub fn turn_start(messages: &[Message]) -> usize {
    messages.iter().rposition(|message| message.role == Role::User).map_or(0, |index| index + 1)
}

/// Puts each run of tool results in the order of its calls, if the ids leave no doubt.
pub fn sort_results(messages: &mut [Message]) {
    for exchange in messages.chunk_by_mut(|_, next| next.role == Role::Tool) {
        let Some((asking, results)) = exchange.split_first_mut() else { continue };
        let order: HashMap<&str, usize> =
            asking.tool_calls.iter().map(|call| call.id.as_str()).zip(0..).collect();
        let rank = |result: &Message| order.get(result.tool_call_id.as_deref()?).copied();
        let ranks: HashSet<usize> = results.iter().filter_map(rank).collect();
        if order.len() == asking.tool_calls.len() && !order.contains_key("") && ranks.len() == results.len() {
            results.sort_by_key(rank);
        }
    }
}
