//! One sequence's hold on the tree: its pages, from the root down.

use std::time::SystemTime;

use blake3::Hash;

use super::PageId;

pub struct TreePath {
    pub(super) root: Hash,
    pub(super) pages: Vec<PageId>,
    pub(super) len: usize,
    /// How many of the first pages had been computed before this path wanted them.
    pub(super) reused_pages: usize,
    /// If set, the path is a guess at a later request. It proves no reuse, and of the pages that have been used since
    /// this time it evicts only abandoned ones.
    pub(super) spares_since: Option<SystemTime>,
}

impl TreePath {
    pub fn new(root: Hash) -> Self {
        Self { root, pages: Vec::new(), len: 0, reused_pages: 0, spares_since: None }
    }

    /// A pre-warm's path, which spares the pages that have been used since this time.
    pub fn speculative(root: Hash, spares_since: SystemTime) -> Self {
        Self { spares_since: Some(spares_since), ..Self::new(root) }
    }

    pub fn root(&self) -> Hash {
        self.root
    }

    pub fn pages(&self) -> &[PageId] {
        &self.pages
    }

    /// How many tokens have their KV in the pages.
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn reused_pages(&self) -> usize {
        self.reused_pages
    }

    /// Declares that the path's first `pages` pages have been wanted before.
    pub fn prove_reuse(&mut self, pages: usize) {
        if self.spares_since.is_none() {
            self.reused_pages = self.reused_pages.max(pages);
        }
    }
}
