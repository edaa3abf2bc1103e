//! Feeds the disk cache with pages and snapshots, no faster than it writes them.

use std::collections::{HashSet, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use flume::TryRecvError;
use ruminate_kernels::PAGE_TOKENS;

use crate::cache::{
    DiskCache, Hash, Priority, RecordHeader, Reuse, Roots, SlotId, Snapshots, Tree, TreePath,
};
use crate::engine::forward::Forward;

/// The most file checks that may be open, which bounds the memory that a stalled disk can cost.
const MAX_CHECKS: usize = 1024;

/// Names a page by its contents. By its turn to be saved, the page may have moved, grown or been evicted.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct PageKey {
    root: Hash,
    parent: Hash,
    id: Hash,
}

/// A question to the disk's thread: which of these pages does the folder lack?
struct FileCheck {
    pages: Vec<PageKey>,
    missing: flume::Receiver<Vec<usize>>,
}

pub struct Offloader {
    pub disk: Arc<DiskCache>,
    /// The pages to save, parents first.
    unsaved: VecDeque<PageKey>,
    /// The same pages, as a set.
    queued: HashSet<PageKey>,
    checks: VecDeque<FileCheck>,
    /// The bytes that may be copied out in one step.
    step_budget: usize,
    /// The bytes that have been copied out in this step.
    copied: usize,
}

fn page_key(tree: &Tree, path: &TreePath, depth: usize) -> PageKey {
    let node = tree.node(path.pages()[depth]);
    PageKey { root: node.root, parent: node.parent, id: node.hash }
}

impl Offloader {
    pub fn new(disk: Arc<DiskCache>, step_budget: usize) -> Self {
        Self {
            disk,
            unsaved: VecDeque::new(),
            queued: HashSet::new(),
            checks: VecDeque::new(),
            step_budget,
            copied: 0,
        }
    }

    pub fn is_done(&self) -> bool {
        self.unsaved.is_empty() && self.checks.is_empty()
    }

    /// Queues those of the path's pages that the disk's index does not list.
    pub fn offer(&mut self, tree: &Tree, path: &TreePath, depths: Range<usize>) {
        if self.unsaved.len() > 2 * tree.capacity() {
            self.unsaved.retain(|key| tree.find(&key.parent, &key.id).is_some());
            self.queued = self.unsaved.iter().copied().collect();
        }
        for depth in depths {
            let key = page_key(tree, path, depth);
            if !self.disk.pages.is_indexed(&key.id) {
                self.enqueue(key);
            }
        }
    }

    /// Has the disk's thread look for the files that its index lists. Those that have gone are saved again.
    pub fn check_files(&mut self, tree: &Tree, path: &TreePath, depths: Range<usize>) {
        let all = depths.map(|depth| page_key(tree, path, depth));
        let pages: Vec<PageKey> = all.filter(|key| self.disk.pages.is_indexed(&key.id)).collect();
        if !pages.is_empty() && self.checks.len() < MAX_CHECKS {
            let missing = self.disk.find_missing(pages.iter().map(|key| key.id).collect());
            self.checks.push_back(FileCheck { pages, missing });
        }
    }

    pub fn renew_budget(&mut self) {
        self.copied = 0;
    }

    /// Hands the writer as many pages as it and the budget allow. A page that was evicted meanwhile is lost.
    pub fn save_some(&mut self, tree: &Tree, model: &dyn Forward) {
        self.collect_file_checks();
        while self.copied < self.step_budget
            && self.disk.is_ready()
            && let Some(key) = self.unsaved.pop_front()
        {
            self.queued.remove(&key);
            let Some(page) = tree.find(&key.parent, &key.id) else { continue };
            let node = tree.node(page);
            if let Ok(bytes) = model.export_page(page, node.tokens.len()) {
                let header = RecordHeader { id: node.hash, parent: node.parent, tokens: node.tokens.clone() };
                self.copied += bytes.len();
                // A page that is still held has no priority of its own yet.
                let priority = node.priority.max(Priority::now(Reuse::Unproven));
                self.disk.save_page(header, bytes, priority, key.parent == key.root);
            }
        }
    }

    /// Whether the writer can take a snapshot in this step, and the pages that it needs are on their way.
    pub fn is_ready_for_snapshot(&self) -> bool {
        self.unsaved.is_empty() && self.copied < self.step_budget && self.disk.is_ready_for_snapshot()
    }

    pub fn save_snapshot(&mut self, snapshots: &mut Snapshots, slot: SlotId, model: &dyn Forward) {
        let Some((point, priority)) = snapshots.mark_saved(slot) else { return };
        let header = point.header();
        if !self.disk.pages.file_exists(&header.id)
            && let Ok(bytes) = model.export_state(slot)
        {
            self.copied += bytes.len();
            let page = Some(point.parent).filter(|&parent| parent != point.root);
            self.disk.save_snapshot(header, bytes, priority, page);
        }
    }

    /// Gives the files of a path that is about to be released the priorities of its pages.
    ///
    /// A file counts as high as any after it, so the last of each priority is enough.
    pub fn set_priorities(&self, tree: &Tree, path: &TreePath, reuse: Reuse) {
        // A partial page may be on disk only as the start of another, so the last whole one is set too.
        let ends = [path.len() / PAGE_TOKENS, path.len().div_ceil(PAGE_TOKENS), path.reused_pages()];
        let priority = |pages: usize| {
            let node = tree.node(*path.pages().get(pages.checked_sub(1)?)?);
            let reuse = if pages <= path.reused_pages() { Reuse::Proven } else { reuse };
            Some((node.hash, node.priority.max(Priority::now(reuse))))
        };
        self.disk.set_priorities(ends.into_iter().filter_map(priority).collect());
    }

    /// Removes these roots' files, and saves none of their pages that wait for it.
    pub fn forget(&mut self, roots: Roots) {
        self.unsaved.retain(|key| !roots.contains(&key.root));
        self.queued.retain(|key| !roots.contains(&key.root));
        self.checks.retain(|check| !check.pages.iter().any(|key| roots.contains(&key.root)));
        self.disk.forget_roots(roots);
    }

    fn collect_file_checks(&mut self) {
        while let Some(check) = self.checks.front() {
            let missing: Vec<PageKey> = match check.missing.try_recv() {
                Ok(indices) => indices.into_iter().map(|index| check.pages[index]).collect(),
                Err(TryRecvError::Disconnected) => Vec::new(),
                Err(TryRecvError::Empty) => return,
            };
            self.checks.pop_front();
            for key in missing {
                self.enqueue(key);
            }
        }
    }

    fn enqueue(&mut self, key: PageKey) {
        if self.queued.insert(key) {
            self.unsaved.push_back(key);
        }
    }
}
