//! What a record store believes to be in its folder.

use std::collections::HashMap;

use blake3::Hash;
use lru::LruCache;

use super::record::RecordHeader;

/// The least space that a file takes, and the unit that it grows in.
const BLOCK_BYTES: u64 = 4096;

/// The space that a file of this length takes.
pub fn footprint(len: u64) -> u64 {
    len.next_multiple_of(BLOCK_BYTES)
}

#[derive(Clone)]
pub struct IndexEntry {
    pub header: RecordHeader,
    pub len: u64,
    /// Whether the file could not be read. It is kept, and replaced when its contents are next at hand.
    pub is_suspect: bool,
}

pub struct RecordIndex {
    entries: LruCache<Hash, IndexEntry>,
    /// The pages and snapshots that follow each parent. Ledger entries are left out.
    children: HashMap<Hash, Vec<Hash>>,
    bytes: u64,
}

impl RecordIndex {
    pub fn new() -> Self {
        Self { entries: LruCache::unbounded(), children: HashMap::new(), bytes: 0 }
    }

    pub fn files(&self) -> usize {
        self.entries.len()
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Finds an entry, and marks it as just used.
    pub fn get(&mut self, id: &Hash) -> Option<&mut IndexEntry> {
        self.entries.get_mut(id)
    }

    /// Makes the entry the least recently used.
    pub fn demote(&mut self, id: &Hash) {
        self.entries.demote(id);
    }

    pub fn insert(&mut self, header: RecordHeader, len: u64) {
        self.remove(&header.id);
        if !header.tokens.is_empty() {
            self.children.entry(header.parent).or_default().push(header.id);
        }
        self.bytes += footprint(len);
        self.entries.put(header.id, IndexEntry { header, len, is_suspect: false });
    }

    pub fn remove(&mut self, id: &Hash) {
        let Some(entry) = self.entries.pop(id) else { return };
        self.bytes -= footprint(entry.len);
        let parent = entry.header.parent;
        if let Some(siblings) = self.children.get_mut(&parent) {
            siblings.retain(|sibling| sibling != id);
            if siblings.is_empty() {
                self.children.remove(&parent);
            }
        }
    }

    pub fn pages_after(&self, parent: &Hash) -> impl Iterator<Item = &RecordHeader> {
        let children = self.children.get(parent).into_iter().flatten();
        children.filter_map(|id| self.entries.peek(id)).map(|entry| &entry.header)
    }

    /// The least recently used entry that no page follows, `spared` aside.
    pub fn oldest_leaf(&self, spared: Option<&Hash>) -> Option<&IndexEntry> {
        let mut oldest_first = self.entries.iter().rev();
        let leaf = oldest_first.find(|&(id, _)| !self.children.contains_key(id) && Some(id) != spared);
        leaf.map(|(_, entry)| entry)
    }
}
