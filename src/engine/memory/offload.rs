//! Feeds the disk cache with pages and snapshots, no faster than it writes them.

use std::collections::{HashSet, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use flume::TryRecvError;

use crate::cache::RecordHeader;
use crate::cache::{DiskCache, Hash, Snapshots, Tree, TreePath};
use crate::engine::forward::Forward;

/// The most file checks that may be open, which bounds the memory that a stalled disk can cost.
const MAX_CHECKS: usize = 1024;

/// Names a page by its contents. By its turn to be saved, the page may have moved, grown or been evicted.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct PageKey {
    parent: Hash,
    id: Hash,
    is_first: bool,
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
    PageKey { parent: node.parent, id: node.hash, is_first: depth == 0 }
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

    /// Spends what is left of this step's budget, and renews it.
    pub fn end_step(&mut self, tree: &Tree, model: &dyn Forward) {
        self.save_some(tree, model);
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
                self.disk.save_page(header, bytes, key.is_first);
            }
        }
    }

    /// Hands the writer one snapshot, once the pages that it needs are on their way.
    pub fn save_snapshot(&self, snapshots: &mut Snapshots, model: &dyn Forward) {
        while self.unsaved.is_empty()
            && self.disk.is_ready_for_snapshot()
            && let Some((point, slot)) = snapshots.next_unsaved()
        {
            let header = point.header();
            if !self.disk.pages.file_exists(&header.id)
                && let Ok(bytes) = model.export_state(slot)
            {
                return self.disk.save_snapshot(header, bytes);
            }
        }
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
