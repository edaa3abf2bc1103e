//! Puts a history in one form, whatever its client's habits, and names each point in it.

use std::collections::{HashMap, HashSet};

use serde_json::Value;

use super::format::Dialect;
use super::parser::{THINK_CLOSE, THINK_OPEN};
use crate::cache::{Hash, derive};
use crate::{Message, Role};

/// Moves a leading `<think>…</think>` out of the content. Returns whether the closing tag was there.
pub fn lift_inline_reasoning(message: &mut Message) -> bool {
    let Some(inline) = message.content.trim_start().strip_prefix(THINK_OPEN) else { return false };
    if message.role != Role::Assistant {
        return false;
    }
    let inline = inline.to_owned();
    let closed = inline.split_once(THINK_CLOSE);
    let (reasoning, content) = closed.unwrap_or((&inline, ""));
    if message.trimmed_reasoning().is_empty() {
        message.reasoning = Some(reasoning.trim_start_matches('\n').to_owned());
    }
    message.content = content.trim_start_matches('\n').to_owned();
    closed.is_some()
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

/// The reasoning that a template is to be given for each message. That before `kept_from` is cleared.
pub fn shown_reasoning<'a>(
    messages: &'a [Message],
    kept_from: usize,
    dialect: &Dialect,
    thinks: bool,
) -> Vec<Option<&'a str>> {
    let mut shown = Vec::with_capacity(messages.len());
    for turn in messages.chunk_by(|_, next| next.role != Role::User) {
        let is_last = shown.len() + turn.len() == messages.len();
        let has_thought =
            turn[0].role == Role::User && turn.iter().any(|message| message.reasoning.is_some());
        let filler = (dialect.fills_reasoning && if is_last { thinks } else { has_thought }).then_some("");
        for message in turn {
            let is_kept = message.role == Role::Assistant && shown.len() >= kept_from;
            shown.push(message.reasoning.as_deref().or(filler).filter(|_| is_kept));
        }
    }
    shown
}

/// Names what a message says, leaving out its reasoning and all that clients change without meaning to.
pub fn visible_hash(message: &Message) -> Hash {
    let mut hasher = blake3::Hasher::new();
    let content = if message.role == Role::Assistant { message.content.trim() } else { &message.content };
    let role = match message.role {
        Role::System => "system",
        Role::User => "user",
        Role::Assistant => "assistant",
        Role::Tool => "tool",
    };
    hash_text(&mut hasher, b'r', role);
    hash_text(&mut hasher, b's', content);
    for call in &message.tool_calls {
        hash_text(&mut hasher, b'c', &call.name);
        hash_json(&mut hasher, &call.argument_map().into());
    }
    hasher.finalize()
}

/// Names the history that goes on from `before` with this message.
pub fn chain(before: &Hash, visible: &Hash) -> Hash {
    derive(before, visible.as_bytes())
}

fn hash_text(hasher: &mut blake3::Hasher, kind: u8, text: &str) {
    hasher.update(&[kind]).update(&(text.len() as u64).to_le_bytes()).update(text.as_bytes());
}

/// Equal for values that differ only in the order of keys, or as `1.0` does from `1`.
fn hash_json(hasher: &mut blake3::Hasher, value: &Value) {
    match value {
        Value::String(text) => hash_text(hasher, b's', text),
        Value::Array(items) => {
            hash_text(hasher, b'[', &items.len().to_string());
            for item in items {
                hash_json(hasher, item);
            }
        }
        Value::Object(map) => {
            hash_text(hasher, b'{', &map.len().to_string());
            let mut entries: Vec<_> = map.iter().collect();
            entries.sort_by_key(|&(key, _)| key);
            for (key, value) in entries {
                hash_text(hasher, b'k', key);
                hash_json(hasher, value);
            }
        }
        Value::Number(number) if number.is_f64() => {
            hash_text(hasher, b'v', &number.as_f64().unwrap_or_default().to_string())
        }
        other => hash_text(hasher, b'v', &other.to_string()),
    }
}
