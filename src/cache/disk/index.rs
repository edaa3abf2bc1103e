//! What a record store believes to be in its folder.

use std::collections::BTreeSet;

use blake3::Hash;
use foldhash::HashMap;

use super::record::RecordHeader;
use crate::cache::hash::snapshot_parent;
use crate::cache::priority::Priority;
use crate::cache::roots::Roots;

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
    pub priority: Priority,
    /// Whether the file could not be read. It is kept, and replaced when its contents are next at hand.
    pub is_suspect: bool,
}

#[derive(Default)]
pub struct RecordIndex {
    entries: HashMap<Hash, IndexEntry>,
    /// The pages and snapshots that follow each parent. Ledger entries and features are left out.
    children: HashMap<Hash, Vec<Hash>>,
    /// Every leaf, in the order of eviction. An entry that proves to be none is out until its last child has gone.
    candidates: BTreeSet<(Priority, [u8; blake3::OUT_LEN])>,
    /// The pages that are out of `candidates` for their snapshots, by the parent that those name.
    snapshot_pages: HashMap<Hash, Hash>,
    bytes: u64,
}

impl RecordIndex {
    pub fn files(&self) -> usize {
        self.entries.len()
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn get(&mut self, id: &Hash) -> Option<&mut IndexEntry> {
        self.entries.get_mut(id)
    }

    pub fn set_priority(&mut self, id: &Hash, priority: Priority) {
        if let Some(entry) = self.entries.get_mut(id) {
            self.candidates.remove(&(entry.priority, *id.as_bytes()));
            self.candidates.insert((priority, *id.as_bytes()));
            entry.priority = priority;
        }
    }

    pub fn insert(&mut self, header: RecordHeader, len: u64, priority: Priority) {
        self.remove(&header.id);
        if !header.tokens.is_empty() {
            self.children.entry(header.parent).or_default().push(header.id);
        }
        self.bytes += footprint(len);
        self.candidates.insert((priority, *header.id.as_bytes()));
        self.entries.insert(header.id, IndexEntry { header, len, priority, is_suspect: false });
    }

    pub fn remove(&mut self, id: &Hash) {
        let Some(entry) = self.entries.remove(id) else { return };
        self.bytes -= footprint(entry.len);
        self.candidates.remove(&(entry.priority, *id.as_bytes()));
        let parent = entry.header.parent;
        let Some(siblings) = self.children.get_mut(&parent) else { return };
        siblings.retain(|sibling| sibling != id);
        if siblings.is_empty() {
            self.children.remove(&parent);
            let page = self.snapshot_pages.remove(&parent).unwrap_or(parent);
            if let Some(entry) = self.entries.get(&page) {
                self.candidates.insert((entry.priority, *page.as_bytes()));
            }
        }
    }

    pub fn pages_after(&self, parent: &Hash) -> impl Iterator<Item = &RecordHeader> {
        let children = self.children.get(parent).into_iter().flatten();
        children.filter_map(|id| self.entries.get(id)).map(|entry| &entry.header)
    }

    /// The page before this record, if its priority is lower.
    pub fn lower_parent(&self, entry: &IndexEntry) -> Option<Hash> {
        let page = self.snapshot_pages.get(&entry.header.parent).unwrap_or(&entry.header.parent);
        (self.entries.get(page)?.priority < entry.priority).then_some(*page)
    }

    /// The entry of the lowest priority that no record follows, nor would one whose parent is `spared`.
    pub fn lowest_leaf(&mut self, spared: Option<&Hash>) -> Option<&IndexEntry> {
        let mut inner = Vec::new();
        let leaf = self.candidates.iter().find_map(|&candidate| {
            let id = Hash::from(candidate.1);
            let snapshots = snapshot_parent(&id);
            let has_snapshots = self.children.contains_key(&snapshots);
            if has_snapshots {
                self.snapshot_pages.insert(snapshots, id);
            }
            if has_snapshots || self.children.contains_key(&id) {
                inner.push(candidate);
                return None;
            }
            (spared != Some(&id) && spared != Some(&snapshots)).then_some(id)
        });
        for candidate in &inner {
            self.candidates.remove(candidate);
        }
        self.entries.get(&leaf?)
    }

    /// The pages and snapshots of these roots, each before its parent.
    pub fn descendants(&self, roots: &Roots) -> Vec<Hash> {
        let Roots::These(roots) = roots else { return self.entries.keys().copied().collect() };
        let mut found = Vec::new();
        let mut parents: Vec<Hash> = roots.iter().copied().collect();
        while let Some(parent) = parents.pop() {
            for record in self.pages_after(&parent).chain(self.pages_after(&snapshot_parent(&parent))) {
                found.push(record.id);
                parents.push(record.id);
            }
        }
        found.reverse();
        found
    }

    pub fn entries(&self) -> impl Iterator<Item = &IndexEntry> {
        self.entries.values()
    }
}
