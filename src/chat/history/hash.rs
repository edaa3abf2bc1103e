//! Hashes messages and histories, so that one which comes back unchanged is recognised.

use serde_json::Value;

use super::normalize::split_reminders;
use crate::cache::{Hash, derive};
use crate::{Message, Role};

/// The hashes that identify a message.
#[derive(Clone, Copy)]
pub struct MessageHashes {
    /// The hash of what the message says, without its reasoning.
    pub visible: Hash,
    /// The hash of the history that ends with the message.
    pub history: Hash,
    /// The hash of that history's dialogue, which has no system messages and no reminders.
    pub dialogue: Hash,
}

impl MessageHashes {
    /// The hashes before the first message.
    pub fn start(start: Hash) -> Self {
        Self { visible: start, history: start, dialogue: start }
    }

    /// The hashes of the message that follows.
    pub fn then(&self, next: &Message) -> Self {
        let content = if next.role == Role::Assistant { next.content.trim() } else { &next.content };
        let visible = visible_hash(next, content);
        let chain = |before: &Hash, message: Hash| derive(before, message.as_bytes());
        let dialogue = match next.role {
            Role::System => self.dialogue,
            Role::User => chain(&self.dialogue, visible_hash(next, split_reminders(content).0)),
            Role::Assistant | Role::Tool => chain(&self.dialogue, visible),
        };
        Self { visible, history: chain(&self.history, visible), dialogue }
    }
}

/// Hashes what a message says, leaving out its reasoning and all that clients change without meaning to.
fn visible_hash(message: &Message, content: &str) -> Hash {
    let mut hasher = blake3::Hasher::new();
    let role = match message.role {
        Role::System => "system",
        Role::User => "user",
        Role::Assistant => "assistant",
        Role::Tool => "tool",
    };
    hash_text(&mut hasher, b'r', role);
    hash_text(&mut hasher, b's', content);
    for placed in &message.images {
        hash_text(
            &mut hasher,
            b'i',
            &format!("{} {}", placed.offset.min(content.len()), placed.image.file.hash),
        );
    }
    for call in &message.tool_calls {
        hash_text(&mut hasher, b'c', &call.name);
        hash_json(&mut hasher, &call.argument_map().into());
    }
    if let Some(change) = &message.change {
        for name in &change.removed_tools {
            hash_text(&mut hasher, b'-', name);
        }
        // A history may refer to one large definition many times, so only the name counts.
        for tool in change.added_tools.iter().filter(|tool| tool.is_listed()) {
            hash_text(&mut hasher, b'+', tool.name());
        }
        if let Some(effort) = change.effort {
            hash_text(&mut hasher, b'e', &format!("{effort:?}"));
        }
    }
    hasher.finalize()
}

fn hash_text(hasher: &mut blake3::Hasher, kind: u8, text: &str) {
    hasher.update(&[kind]).update(&(text.len() as u64).to_le_bytes()).update(text.as_bytes());
}

/// The hash ignores the order of keys, and takes `1.0` for `1`.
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
