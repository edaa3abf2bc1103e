//! What the Responses protocol remembers, within a number of bytes: in memory, and under `--cache-dir`.
//!
//! Invariants:
//! - An entry is given only to the owner that stored it.
//! - A response has all of its history, or is gone. A message is stored once, however many histories have it.
//! - A response that was being written while its owner was forgotten is not stored.

mod chains;
mod folder;
mod owner;

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use blake3::Hash;
use lru::LruCache;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::Tool;
use crate::server::json::{RawJson, raw, tree_bytes};
use chains::HashChains;
use folder::{OVERHEAD_BYTES, StoreFolder};
pub use owner::{StoreOwner, StoreScope};

/// The right to store a response once it is written, which forgetting its owner takes away.
pub struct StoreTicket(Arc<StoreOwner>);

/// All that a later request inherits from a response. Instructions and settings are not part of it.
#[derive(Default)]
pub struct StoredHistory {
    /// The messages, in OpenAI's chat form.
    pub messages: Vec<Arc<RawJson>>,
    /// The items that held tools.
    pub found_tools: Vec<Arc<RawJson>>,
}

/// A response's file holds this struct as JSON.
#[derive(Serialize, Deserialize)]
struct StoredResponse {
    #[serde(flatten)]
    owner: StoreOwner,
    body: RawJson,
    /// The output items, by id.
    items: HashMap<String, RawJson>,
    /// The last links of its history's two chains.
    #[serde(with = "folder::hex")]
    messages: Hash,
    #[serde(with = "folder::hex")]
    found_tools: Hash,
}

enum StoreEntry {
    Response(StoredResponse),
    /// The tools that a conversation had last. They stay in memory.
    Tools(StoreOwner, Vec<Tool>),
}

impl StoreEntry {
    fn owner(&self) -> &StoreOwner {
        match self {
            Self::Response(StoredResponse { owner, .. }) | Self::Tools(owner, _) => owner,
        }
    }
}

pub struct ResponseStore(Mutex<StoreContents>);

struct StoreContents {
    budget: usize,
    /// Each entry with its size.
    entries: LruCache<String, (StoreEntry, usize)>,
    entry_bytes: usize,
    /// The id of the response that has each item.
    items: HashMap<String, String>,
    chains: HashChains,
    folder: StoreFolder,
    /// The tickets that still hold.
    tickets: Vec<Weak<StoreOwner>>,
    /// The cache folder of a store that is off. An earlier run may have left responses there.
    unread_dir: Option<PathBuf>,
}

impl ResponseStore {
    pub fn new(budget: usize) -> Self {
        Self(Mutex::new(StoreContents {
            budget,
            entries: LruCache::unbounded(),
            entry_bytes: 0,
            items: HashMap::new(),
            chains: HashChains::default(),
            folder: StoreFolder::default(),
            tickets: Vec::new(),
            unread_dir: None,
        }))
    }

    pub fn is_enabled(&self) -> bool {
        self.0.lock().budget > 0
    }

    /// Reads the responses in this cache folder, and keeps later ones there too.
    pub fn persist_in(&self, cache_dir: &Path) {
        let contents = &mut *self.0.lock();
        if contents.budget == 0 {
            contents.unread_dir = Some(cache_dir.to_owned());
            return;
        }
        contents.folder = StoreFolder::new(cache_dir);
        contents.chains = HashChains::load(&mut contents.folder);
        for (id, response) in contents.folder.read_all::<StoredResponse>(folder::RESPONSES) {
            let tips = [response.messages, response.found_tools];
            if tips.iter().all(|tip| contents.chains.values(&response.owner.salt, tip).is_some()) {
                contents.insert_response(id, response);
            } else {
                contents.folder.remove(folder::RESPONSES, &id);
            }
        }
        contents.chains.drop_unused(&mut contents.folder);
        contents.evict_to_budget();
    }

    pub fn ticket(&self, owner: StoreOwner) -> StoreTicket {
        let ticket = Arc::new(owner);
        let tickets = &mut self.0.lock().tickets;
        tickets.retain(|ticket| ticket.strong_count() > 0);
        tickets.push(Arc::downgrade(&ticket));
        StoreTicket(ticket)
    }

    /// Evicts what was used least recently to make room. Returns false for a response larger than the whole store,
    /// and for one whose ticket no longer holds.
    pub fn put_response(
        &self,
        ticket: StoreTicket,
        id: &str,
        body: RawJson,
        items: HashMap<String, RawJson>,
        stored_history: StoredHistory,
    ) -> bool {
        let contents = &mut *self.0.lock();
        if !contents.tickets.iter().any(|held| held.as_ptr() == Arc::as_ptr(&ticket.0)) {
            return false;
        }
        let owner = *ticket.0;
        let history = stored_history.messages.iter().chain(&stored_history.found_tools);
        let history_bytes: usize =
            history.map(|value| contents.folder.charged_bytes(value.get().len())).sum();
        if history_bytes + contents.folder.charged_bytes(text_bytes(&body, &items)) > contents.budget {
            return false;
        }
        let messages = contents.chains.add(owner.salt, stored_history.messages, &mut contents.folder);
        let found_tools = contents.chains.add(owner.salt, stored_history.found_tools, &mut contents.folder);
        let response = StoredResponse { owner, body, items, messages, found_tools };
        contents.folder.write(folder::RESPONSES, id, &raw(&response));
        contents.insert_response(id.to_owned(), response);
        contents.evict_to_budget();
        true
    }

    pub fn body(&self, owner: StoreOwner, id: &str) -> Option<RawJson> {
        Some(self.0.lock().touch_response(owner, id)?.body.clone())
    }

    pub fn item(&self, owner: StoreOwner, item_id: &str) -> Option<RawJson> {
        let mut contents = self.0.lock();
        let id = contents.items.get(item_id)?.clone();
        contents.touch_response(owner, &id)?.items.get(item_id).cloned()
    }

    pub fn stored_history(&self, owner: StoreOwner, id: &str) -> Option<StoredHistory> {
        let mut contents = self.0.lock();
        let &StoredResponse { messages, found_tools, .. } = contents.touch_response(owner, id)?;
        Some(StoredHistory {
            messages: contents.chains.values(&owner.salt, &messages)?,
            found_tools: contents.chains.values(&owner.salt, &found_tools)?,
        })
    }

    /// Forgets a response, and the messages that no other has. Returns whether the owner had such a response.
    pub fn delete(&self, owner: StoreOwner, id: &str) -> bool {
        let mut contents = self.0.lock();
        let is_stored = contents.touch_response(owner, id).is_some();
        if is_stored {
            contents.remove(id);
        }
        is_stored
    }

    /// Forgets these owners' responses and tools. Fails if a file cannot be deleted.
    pub fn forget(&self, scope: StoreScope) -> io::Result<()> {
        let contents = &mut *self.0.lock();
        if let Some(cache_dir) = &contents.unread_dir {
            let left = Self::new(usize::MAX);
            left.persist_in(cache_dir);
            left.forget(scope)?;
        }
        contents.tickets.retain(|ticket| ticket.upgrade().is_some_and(|owner| !scope.contains(&owner)));
        let unwanted = contents.entries.iter().filter(|(_, (entry, _))| scope.contains(entry.owner()));
        for id in unwanted.map(|(id, _)| id.clone()).collect::<Vec<_>>() {
            contents.remove(&id);
        }
        if matches!(scope, StoreScope::All) {
            contents.folder.remove_all()?;
        }
        contents.folder.finish_removals()
    }

    pub fn put_tools(&self, owner: StoreOwner, conversation: &Hash, tools: Vec<Tool>) {
        let bytes = OVERHEAD_BYTES + tools.iter().map(|tool| tree_bytes(tool.definition())).sum::<usize>();
        let mut contents = self.0.lock();
        if bytes <= contents.budget {
            contents.insert(conversation.to_string(), StoreEntry::Tools(owner, tools), bytes);
            contents.evict_to_budget();
        }
    }

    pub fn tools(&self, conversation: &Hash) -> Option<Vec<Tool>> {
        match self.0.lock().entries.get(&conversation.to_string())? {
            (StoreEntry::Tools(_, tools), _) => Some(tools.clone()),
            (StoreEntry::Response(_), _) => None,
        }
    }
}

fn text_bytes(body: &RawJson, items: &HashMap<String, RawJson>) -> usize {
    body.get().len() + items.values().map(|item| item.get().len() + OVERHEAD_BYTES).sum::<usize>()
}

impl StoreContents {
    fn touch_response(&mut self, owner: StoreOwner, id: &str) -> Option<&StoredResponse> {
        let is_own = matches!(self.entries.peek(id)?, (StoreEntry::Response(response), _) if response.owner.salt == owner.salt);
        if !is_own {
            return None;
        }
        self.folder.touch(folder::RESPONSES, id);
        match self.entries.get(id)? {
            (StoreEntry::Response(response), _) => Some(response),
            (StoreEntry::Tools(..), _) => None,
        }
    }

    fn insert_response(&mut self, id: String, response: StoredResponse) {
        self.chains.retain(&response.messages);
        self.chains.retain(&response.found_tools);
        self.items.extend(response.items.keys().map(|item_id| (item_id.clone(), id.clone())));
        let bytes = self.folder.charged_bytes(text_bytes(&response.body, &response.items));
        self.insert(id, StoreEntry::Response(response), bytes);
    }

    fn insert(&mut self, id: String, entry: StoreEntry, bytes: usize) {
        self.remove(&id);
        self.entry_bytes += bytes;
        self.entries.put(id, (entry, bytes));
    }

    fn remove(&mut self, id: &str) {
        let Some((entry, bytes)) = self.entries.pop(id) else { return };
        self.entry_bytes -= bytes;
        let StoreEntry::Response(response) = entry else { return };
        self.folder.remove(folder::RESPONSES, id);
        for item_id in response.items.keys() {
            self.items.remove(item_id);
        }
        self.chains.release(response.messages, &mut self.folder);
        self.chains.release(response.found_tools, &mut self.folder);
    }

    fn evict_to_budget(&mut self) {
        while self.entry_bytes + self.chains.bytes() > self.budget
            && let Some((oldest, _)) = self.entries.peek_lru()
        {
            self.remove(&oldest.clone());
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::folder::BLOCK_BYTES;
    use super::*;

    fn texts(stored_history: &[Arc<RawJson>]) -> Vec<String> {
        stored_history.iter().map(|value| value.get().to_owned()).collect()
    }

    #[test]
    fn a_response_has_its_whole_history_or_is_gone_and_the_folder_keeps_its_size() {
        const BUDGET: usize = 30 * BLOCK_BYTES;
        let folder = tempfile::TempDir::new().unwrap();
        let open = || {
            let store = ResponseStore::new(BUDGET);
            store.persist_in(folder.path());
            store
        };
        let files = || {
            let count =
                |kind| folder.path().join("responses/v1").join(kind).read_dir().map_or(0, Iterator::count);
            count(folder::RESPONSES) + count(folder::LINKS)
        };
        let owners = [StoreOwner::new(None), StoreOwner::new(Some("other"))];
        let mut rng = fastrand::Rng::with_seed(0);
        let mut store = open();
        let mut stored: Vec<(String, usize, Vec<String>)> = Vec::new();
        for step in 0..400 {
            let id = format!("resp_{step}");
            let owner = rng.usize(..2);
            let messages: Vec<_> = (0..rng.usize(..6)).map(|_| Arc::new(raw(&rng.u8(..2)))).collect();
            stored.push((id.clone(), owner, texts(&messages)));
            let stored_history = StoredHistory { messages, found_tools: Vec::new() };
            assert!(store.put_response(
                store.ticket(owners[owner]),
                &id,
                raw(&json!({})),
                HashMap::new(),
                stored_history
            ));
            if rng.u8(..10) == 0 {
                store = open();
            }
            assert!(store.body(owners[owner], &id).is_some() && files() * BLOCK_BYTES <= BUDGET);

            let (id, owner, messages) = &stored[stored.len() - 1 - rng.usize(..stored.len().min(12))];
            assert!(store.stored_history(owners[1 - owner], id).is_none());
            let found = store.stored_history(owners[*owner], id).map(|found| texts(&found.messages));
            assert_eq!(found.as_ref(), store.body(owners[*owner], id).map(|_| messages));
            if rng.u8(..4) == 0 {
                assert_eq!(store.delete(owners[*owner], id), found.is_some());
            }
        }
        for (id, owner, _) in &stored {
            store.delete(owners[*owner], id);
        }
        assert_eq!((files(), store.0.lock().chains.bytes()), (0, 0));
    }
}
