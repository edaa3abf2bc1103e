//! What the Responses protocol remembers, in memory and within a number of bytes.
//!
//! Invariant: an entry is given only to the tenant that stored it. A tenant is a `cache_salt`.

use std::sync::Arc;

use blake3::Hash;
use lru::LruCache;
use parking_lot::Mutex;
use serde_json::Value;

use super::json::{Raw, weight};
use crate::{Message, Tool};

/// An estimate of a key, its links and the allocator's share. Also that of a message or a call without its text.
const OVERHEAD_BYTES: usize = 256;

#[derive(Clone, Copy, PartialEq)]
pub struct Tenant(Hash);

impl Tenant {
    pub fn new(salt: Option<&str>) -> Self {
        Self(blake3::hash(salt.unwrap_or_default().as_bytes()))
    }
}

/// All that a later request inherits from a response. Instructions and settings are not part of it.
#[derive(Clone, Default)]
pub struct Transcript {
    pub messages: Vec<Message>,
    /// The items that held tools.
    pub found_tools: Vec<Value>,
}

pub enum Entry {
    Response {
        body: Raw,
        transcript: Transcript,
        item_ids: Vec<String>,
    },
    /// An item of a response's output.
    Item(Raw),
    /// The tools that a conversation had last.
    Tools(Vec<Tool>),
}

fn message_bytes(message: &Message) -> usize {
    let calls = message.tool_calls.iter().map(|call| call.id.len() + call.name.len() + call.arguments.len());
    let optional = [&message.reasoning, &message.tool_call_id].into_iter().flatten().map(String::len);
    message.content.len()
        + calls.chain(optional).map(|bytes| bytes + OVERHEAD_BYTES).sum::<usize>()
        + OVERHEAD_BYTES
}

impl Entry {
    fn bytes(&self) -> usize {
        match self {
            Self::Response { body, transcript, .. } => {
                let messages: usize = transcript.messages.iter().map(message_bytes).sum();
                let tools: usize = transcript.found_tools.iter().map(weight).sum();
                body.get().len() + messages + tools
            }
            Self::Item(item) => item.get().len(),
            Self::Tools(tools) => tools.iter().map(|tool| weight(tool.definition())).sum(),
        }
    }
}

pub enum Found {
    Own(Arc<Entry>),
    Foreign,
    Nothing,
}

struct Slot {
    tenant: Tenant,
    entry: Arc<Entry>,
    bytes: usize,
}

struct State {
    slots: LruCache<String, Slot>,
    bytes: usize,
}

pub struct Store {
    budget: usize,
    state: Mutex<State>,
}

impl Store {
    pub fn new(budget: usize) -> Self {
        Self { budget, state: Mutex::new(State { slots: LruCache::unbounded(), bytes: 0 }) }
    }

    pub fn is_on(&self) -> bool {
        self.budget > 0
    }

    /// Drops what was used least recently to make room. An entry larger than the whole store is not kept.
    pub fn put(&self, tenant: Tenant, id: String, entry: Entry) {
        let bytes = entry.bytes() + OVERHEAD_BYTES;
        if bytes > self.budget {
            return;
        }
        let mut state = self.state.lock();
        state.bytes += bytes;
        if let Some(replaced) = state.slots.put(id, Slot { tenant, entry: Arc::new(entry), bytes }) {
            state.bytes -= replaced.bytes;
        }
        while state.bytes > self.budget
            && let Some((_, oldest)) = state.slots.pop_lru()
        {
            state.bytes -= oldest.bytes;
        }
    }

    pub fn find(&self, tenant: Tenant, id: &str) -> Found {
        match self.state.lock().slots.get(id) {
            Some(slot) if slot.tenant == tenant => Found::Own(slot.entry.clone()),
            Some(_) => Found::Foreign,
            None => Found::Nothing,
        }
    }

    pub fn get(&self, tenant: Tenant, id: &str) -> Option<Arc<Entry>> {
        if let Found::Own(entry) = self.find(tenant, id) { Some(entry) } else { None }
    }

    /// For an id that the tenant was found to own.
    pub fn remove(&self, id: &str) {
        let mut state = self.state.lock();
        if let Some(slot) = state.slots.pop(id) {
            state.bytes -= slot.bytes;
        }
    }
}
