//! Hashes messages and histories, so that one which comes back unchanged is recognised.

use serde_json::Value;

use crate::cache::{Hash, derive};
use crate::{Message, Role};

/// Hashes what a message says, leaving out its reasoning and all that clients change without meaning to.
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

/// The hash of the history that continues `before` with the message whose hash is `visible`.
pub fn chain(before: &Hash, visible: &Hash) -> Hash {
    derive(before, visible.as_bytes())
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
