//! Finds the KV pages already computed for a token prefix.
//!
//! Invariants: a page is free, held by paths, or idle. It is in the tree from its first token on, and
//! only grows. A full page is shared; a partial one has one holder at most, and others copy from it.
//! A path lets go of its pages deepest first, so the least recently used idle page is always a leaf.
//!
//! `Tree::audit` checks these after every operation in the randomised tests, and in an idle debug build.

#[cfg(any(test, debug_assertions))]
mod audit;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::time::{Duration, Instant};

use blake3::Hash;
use lru::LruCache;
use ruminate_kernels::PAGE_TOKENS;

use super::hash::{common_prefix, page_hash};

pub type PageId = u32;

/// A conversation that has been silent for this long no longer counts as live.
const STALE_AFTER: Duration = Duration::from_secs(30 * 60);

pub struct Node {
    pub parent: Hash,
    pub hash: Hash,
    pub tokens: Vec<u32>,
    holders: u32,
    released: Instant,
    /// How often the page has become idle.
    releases: u64,
}

/// A weak reference to an idle page, valid for as long as nobody uses the page again.
#[derive(Clone, Copy)]
pub struct ReleasedPage {
    page: PageId,
    releases: u64,
}

/// One sequence's hold on the tree: its pages, from the root down.
pub struct TreePath {
    root: Hash,
    pages: Vec<PageId>,
    len: usize,
    /// If set, the only live pages that this path may evict, deepest first.
    may_evict: Option<Vec<ReleasedPage>>,
}

impl TreePath {
    pub fn new(root: Hash) -> Self {
        Self { root, pages: Vec::new(), len: 0, may_evict: None }
    }

    /// A path that takes only free pages, stale ones, and last of all these.
    pub fn sparing_others(root: Hash, own: Vec<ReleasedPage>) -> Self {
        Self { may_evict: Some(own), ..Self::new(root) }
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
}

pub struct Tree {
    capacity: usize,
    /// The node of each page. The list grows on demand, so that memory is taken as it is used.
    nodes: Vec<Node>,
    free: Vec<PageId>,
    children: HashMap<Hash, Vec<PageId>>,
    idle: LruCache<PageId, ()>,
}

impl Tree {
    pub fn new(capacity: usize) -> Self {
        Self {
            capacity,
            nodes: Vec::new(),
            free: Vec::new(),
            children: HashMap::new(),
            idle: LruCache::unbounded(),
        }
    }

    pub fn node(&self, page: PageId) -> &Node {
        &self.nodes[page as usize]
    }

    pub fn idle_pages(&self) -> usize {
        self.idle.len()
    }

    pub fn held_pages(&self) -> usize {
        self.nodes.len() - self.free.len() - self.idle.len()
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// The identity of the path's first `pages` pages.
    pub fn hash_at(&self, path: &TreePath, pages: usize) -> Hash {
        match path.pages[..pages].last() {
            Some(&page) => self.node(page).hash,
            None => path.root,
        }
    }

    fn children_of(&self, parent: &Hash) -> &[PageId] {
        self.children.get(parent).map_or(&[], Vec::as_slice)
    }

    /// The page after `parent` that has this identity.
    pub fn find(&self, parent: &Hash, id: &Hash) -> Option<PageId> {
        self.children_of(parent).iter().copied().find(|&page| self.node(page).hash == *id)
    }

    /// The page after `parent` that shares the longest start with `tokens`, and that length.
    pub fn best_child(&self, parent: &Hash, tokens: &[u32]) -> Option<(PageId, usize)> {
        let children = self.children_of(parent).iter();
        let matches = children.map(|&page| (page, common_prefix(&self.node(page).tokens, tokens)));
        matches.max_by_key(|&(_, matched)| matched)
    }

    /// The full pages that hold a start of `tokens`.
    pub fn prefix_pages(&self, root: &Hash, tokens: &[u32]) -> Vec<PageId> {
        let mut pages = Vec::new();
        let mut parent = root;
        for chunk in tokens.chunks(PAGE_TOKENS) {
            let Some((page, PAGE_TOKENS)) = self.best_child(parent, chunk) else { break };
            pages.push(page);
            parent = &self.node(page).hash;
        }
        pages
    }

    /// Continues the path with a full page, in place of any partial one that it ends in.
    pub fn adopt(&mut self, path: &mut TreePath, page: PageId) {
        let depth = path.len / PAGE_TOKENS;
        self.hold(page);
        for own in path.pages.split_off(depth).into_iter().rev() {
            self.drop_hold(own);
        }
        path.pages.push(page);
        path.len = (depth + 1) * PAGE_TOKENS;
    }

    /// Gives the path pages for `len` tokens, if they can be had.
    pub fn reserve(&mut self, path: &mut TreePath, len: usize) -> bool {
        while path.pages.len() * PAGE_TOKENS < len {
            let Some(page) = self.allocate(path) else { return false };
            self.hold(page);
            path.pages.push(page);
        }
        true
    }

    /// Frees the path's pages that are reserved, and hold no token.
    pub fn trim(&mut self, path: &mut TreePath) {
        for page in path.pages.split_off(path.len.div_ceil(PAGE_TOKENS)) {
            self.drop_hold(page);
        }
    }

    /// Declares that the path's pages now hold the KV of `tokens`, which go on from what they held.
    pub fn commit(&mut self, path: &mut TreePath, tokens: &[u32]) {
        for (depth, chunk) in tokens.chunks(PAGE_TOKENS).enumerate().skip(path.len / PAGE_TOKENS) {
            let parent = self.hash_at(path, depth);
            let page = path.pages[depth];
            let node = &mut self.nodes[page as usize];
            if node.tokens.is_empty() {
                self.children.entry(parent).or_default().push(page);
            }
            node.tokens.extend(&chunk[node.tokens.len()..]);
            node.parent = parent;
            node.hash = page_hash(&parent, chunk);
            if chunk.len() == PAGE_TOKENS {
                let kept = self.deduplicate(page);
                if kept != page {
                    self.hold(kept);
                    path.pages[depth] = kept;
                }
            }
        }
        path.len = tokens.len();
    }

    /// Ends the path's hold. Its tokens stay to be found.
    pub fn release(&mut self, path: &mut TreePath) -> Vec<ReleasedPage> {
        path.len = 0;
        let kept: Vec<_> = path.pages.drain(..).rev().filter_map(|page| self.drop_hold(page)).collect();
        kept.into_iter().map(|page| ReleasedPage { page, releases: self.node(page).releases }).collect()
    }

    /// Ends the path's hold, and forgets the pages that nothing else needs. Returns their identities.
    pub fn discard(&mut self, path: &mut TreePath) -> Vec<Hash> {
        let mut forgotten = Vec::new();
        for page_ref in self.release(path) {
            if self.is_idle_leaf(page_ref) {
                forgotten.push(self.node(page_ref.page).hash);
                self.forget(page_ref.page);
            }
        }
        forgotten
    }

    fn is_idle_leaf(&self, page_ref: ReleasedPage) -> bool {
        let node = self.node(page_ref.page);
        self.idle.contains(&page_ref.page)
            && node.releases == page_ref.releases
            && !self.children.contains_key(&node.hash)
    }

    /// A free page. To get one it evicts one page at most, which is then the page returned.
    fn allocate(&mut self, path: &TreePath) -> Option<PageId> {
        if self.free.is_empty() && self.nodes.len() < self.capacity {
            self.free.push(self.nodes.len() as PageId);
            self.nodes.push(Node {
                parent: path.root,
                hash: path.root,
                tokens: Vec::new(),
                holders: 0,
                released: Instant::now(),
                releases: 0,
            });
        } else if self.free.is_empty() {
            let victim = self.victim_for(path)?;
            self.forget(victim);
        }
        self.free.pop()
    }

    fn victim_for(&self, path: &TreePath) -> Option<PageId> {
        let (&oldest, ()) = self.idle.peek_lru()?;
        let is_live = self.node(oldest).released.elapsed() < STALE_AFTER;
        match &path.may_evict {
            Some(own) if is_live => {
                own.iter().find(|&&page_ref| self.is_idle_leaf(page_ref)).map(|page_ref| page_ref.page)
            }
            _ => Some(oldest),
        }
    }

    fn hold(&mut self, page: PageId) {
        self.idle.pop(&page);
        self.nodes[page as usize].holders += 1;
    }

    /// Drops one hold on a page. Returns the page if it stays in the tree.
    fn drop_hold(&mut self, page: PageId) -> Option<PageId> {
        let len = self.node(page).tokens.len();
        if len == 0 {
            self.forget(page);
            return None;
        }
        if len < PAGE_TOKENS {
            let kept = self.deduplicate(page);
            if kept != page {
                if self.idle.contains(&kept) {
                    self.mark_idle(kept);
                }
                return None;
            }
        }
        let node = &mut self.nodes[page as usize];
        node.holders -= 1;
        if node.holders == 0 {
            self.mark_idle(page);
        }
        Some(page)
    }

    fn mark_idle(&mut self, page: PageId) {
        let node = &mut self.nodes[page as usize];
        node.released = Instant::now();
        node.releases += 1;
        self.idle.put(page, ());
    }

    /// Merges a page that has stopped growing with siblings that repeat it. Returns the page that has its tokens.
    fn deduplicate(&mut self, page: PageId) -> PageId {
        let covers = |a: PageId, b: PageId| a != b && self.node(a).tokens.starts_with(&self.node(b).tokens);
        let siblings = self.children[&self.node(page).parent].iter().copied();
        if let Some(cover) = siblings.clone().find(|&sibling| covers(sibling, page)) {
            self.forget(page);
            return cover;
        }
        let covered: Vec<_> =
            siblings.filter(|&sibling| covers(page, sibling) && self.node(sibling).holders == 0).collect();
        for sibling in covered {
            self.forget(sibling);
        }
        page
    }

    fn forget(&mut self, page: PageId) {
        let node = &mut self.nodes[page as usize];
        if let Some(siblings) = self.children.get_mut(&node.parent) {
            siblings.retain(|&sibling| sibling != page);
            if siblings.is_empty() {
                self.children.remove(&node.parent);
            }
        }
        node.tokens.clear();
        node.holders = 0;
        self.idle.pop(&page);
        self.free.push(page);
    }
}
