//! Finds the KV pages already computed for a token prefix.
//!
//! Invariants: a page is free, held by paths, or idle. It is in the tree from its first token on, and
//! only grows. A full page is shared; a partial one has one holder at most, and others copy from it.
//! Only idle leaves are evicted, so every page can be reached from its root.
//!
//! `Tree::audit` checks these after every operation in the randomised tests, and in an idle debug build.

#[cfg(any(test, debug_assertions))]
mod audit;
mod path;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::num::NonZeroUsize;
use std::time::SystemTime;

use blake3::Hash;
use foldhash::HashMap;
use lru::LruCache;
use ruminate_kernels::PAGE_TOKENS;

pub use self::path::TreePath;
use super::hash::{common_prefix, page_hash};
use super::priority::{Priority, Reuse};
use super::roots::Roots;

pub type PageId = u32;

pub struct Node {
    pub root: Hash,
    pub parent: Hash,
    pub hash: Hash,
    pub tokens: Vec<u32>,
    pub priority: Priority,
    used: SystemTime,
    parent_page: Option<PageId>,
    holders: u32,
}

pub struct Tree {
    capacity: usize,
    /// The node of each page. The list grows on demand, so that memory is taken as it is used.
    nodes: Vec<Node>,
    free: Vec<PageId>,
    children: HashMap<Hash, Vec<PageId>>,
    held_pages: usize,
    /// The idle pages that no page follows, in the order of their eviction.
    idle_leaves: BTreeSet<(Priority, PageId)>,
    /// The identities of the pages that were evicted last. Without them, two new conversations in a full cache could
    /// evict each other for as long as neither had been reused.
    evicted: LruCache<Hash, ()>,
}

impl Tree {
    pub fn new(capacity: usize) -> Self {
        Self {
            capacity,
            nodes: Vec::new(),
            free: Vec::new(),
            children: HashMap::default(),
            held_pages: 0,
            idle_leaves: BTreeSet::new(),
            evicted: LruCache::new(NonZeroUsize::MIN.saturating_add(2 * capacity)),
        }
    }

    pub fn node(&self, page: PageId) -> &Node {
        &self.nodes[page as usize]
    }

    pub fn idle_pages(&self) -> usize {
        self.nodes.len() - self.free.len() - self.held_pages
    }

    pub fn held_pages(&self) -> usize {
        self.held_pages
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

    pub fn has_pages_after(&self, parent: &Hash) -> bool {
        self.children.contains_key(parent)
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
            self.drop_hold(own, Priority::now(Reuse::Unproven));
        }
        path.pages.push(page);
        path.prove_reuse(depth + 1);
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
            self.free(page);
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
            node.root = path.root;
            node.parent = parent;
            node.parent_page = path.pages[..depth].last().copied();
            node.hash = page_hash(&parent, chunk);
            if self.evicted.pop(&node.hash).is_some() {
                path.prove_reuse(depth + 1);
            }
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

    /// Ends the path's hold. Its tokens stay to be found. `reuse` is that of the pages which it was the first to want.
    pub fn release(&mut self, path: &mut TreePath, reuse: Reuse) {
        let proven = Priority::now(Reuse::Proven);
        let own = Priority::now(reuse);
        for (depth, page) in path.pages.drain(..).enumerate().rev() {
            self.drop_hold(page, if depth < path.reused_pages { proven } else { own });
        }
        path.len = 0;
        path.reused_pages = 0;
    }

    /// Ends the path's hold, and frees the pages that nothing else needs. Returns their identities.
    pub fn discard(&mut self, path: &mut TreePath) -> Vec<Hash> {
        let pages = path.pages.clone();
        self.release(path, Reuse::Abandoned);
        let mut freed = Vec::new();
        for page in pages.into_iter().rev() {
            if self.is_idle_leaf(page) {
                freed.push(self.node(page).hash);
                self.free(page);
            }
        }
        freed
    }

    /// Makes a page one of the first to be evicted, until it is used again.
    pub fn abandon(&mut self, page: PageId) {
        self.set_priority(page, Priority::now(Reuse::Abandoned));
    }

    /// Frees every idle page of these roots.
    pub fn forget(&mut self, roots: &Roots) {
        let leaves = self.idle_leaves.iter().map(|&(_, page)| page);
        let leaves: Vec<PageId> = leaves.filter(|&page| roots.contains(&self.node(page).root)).collect();
        for leaf in leaves {
            let mut next = Some(leaf);
            while let Some(page) = next.filter(|&page| self.is_idle_leaf(page)) {
                next = self.node(page).parent_page;
                self.free(page);
            }
        }
        self.evicted.clear();
    }

    fn is_idle_leaf(&self, page: PageId) -> bool {
        let node = self.node(page);
        node.holders == 0 && !node.tokens.is_empty() && !self.children.contains_key(&node.hash)
    }

    /// A free page. To get one it evicts one page at most, which is then the page returned.
    fn allocate(&mut self, path: &TreePath) -> Option<PageId> {
        if self.free.is_empty() && self.nodes.len() < self.capacity {
            self.free.push(self.nodes.len() as PageId);
            self.nodes.push(Node {
                root: path.root,
                parent: path.root,
                hash: path.root,
                tokens: Vec::new(),
                priority: Priority::LOWEST,
                used: SystemTime::UNIX_EPOCH,
                parent_page: None,
                holders: 0,
            });
        } else if self.free.is_empty() {
            let may_evict = |&&(priority, page): &&(Priority, PageId)| {
                path.spares_since.is_none_or(|since| self.node(page).used < since || priority.is_abandoned())
            };
            let &(_, victim) = self.idle_leaves.iter().find(may_evict)?;
            self.evicted.put(self.node(victim).hash, ());
            self.free(victim);
        }
        self.free.pop()
    }

    fn hold(&mut self, page: PageId) {
        let node = &mut self.nodes[page as usize];
        self.idle_leaves.remove(&(node.priority, page));
        self.held_pages += usize::from(node.holders == 0);
        node.holders += 1;
    }

    /// Drops one hold on a page, whose tokens then have this priority at least.
    fn drop_hold(&mut self, page: PageId, priority: Priority) {
        let kept = match self.node(page).tokens.len() {
            0 => return self.free(page),
            PAGE_TOKENS => page,
            _ => self.deduplicate(page),
        };
        if kept == page {
            let node = &mut self.nodes[page as usize];
            node.holders -= 1;
            self.held_pages -= usize::from(node.holders == 0);
        }
        self.nodes[kept as usize].used = SystemTime::now();
        self.set_priority(kept, priority.max(self.node(kept).priority));
    }

    fn set_priority(&mut self, page: PageId, priority: Priority) {
        let before = std::mem::replace(&mut self.nodes[page as usize].priority, priority);
        if self.is_idle_leaf(page) {
            self.idle_leaves.remove(&(before, page));
            self.idle_leaves.insert((priority, page));
        }
    }

    /// Merges a page that has stopped growing with siblings that repeat it. Returns the page that has its tokens.
    fn deduplicate(&mut self, page: PageId) -> PageId {
        let covers = |a: PageId, b: PageId| a != b && self.node(a).tokens.starts_with(&self.node(b).tokens);
        let siblings = self.children[&self.node(page).parent].iter().copied();
        if let Some(cover) = siblings.clone().find(|&sibling| covers(sibling, page)) {
            self.free(page);
            return cover;
        }
        let covered: Vec<_> =
            siblings.filter(|&sibling| covers(page, sibling) && self.node(sibling).holders == 0).collect();
        for sibling in covered {
            self.free(sibling);
        }
        page
    }

    fn free(&mut self, page: PageId) {
        let node = &mut self.nodes[page as usize];
        if let Some(siblings) = self.children.get_mut(&node.parent) {
            siblings.retain(|&sibling| sibling != page);
            if siblings.is_empty() {
                self.children.remove(&node.parent);
            }
        }
        self.idle_leaves.remove(&(node.priority, page));
        self.held_pages -= usize::from(node.holders > 0);
        self.free.push(page);
        node.tokens.clear();
        node.holders = 0;
        node.priority = Priority::LOWEST;
        if let Some(parent) = node.parent_page.take()
            && self.is_idle_leaf(parent)
        {
            self.idle_leaves.insert((self.node(parent).priority, parent));
        }
    }
}
