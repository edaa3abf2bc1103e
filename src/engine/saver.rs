//! Feeds the disk tier with pages and snapshots, no faster than it writes them.

use std::collections::{HashSet, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use flume::TryRecvError;

use super::forward::Forward;
use crate::cache::record::Header;
use crate::cache::{Disk, Hash, Path, Snapshots, Tree};

/// Bounds the memory that a stalled disk can cost.
const MAX_CHECKS: usize = 1024;

/// Names a page by its contents. By its turn it may have moved, grown or been evicted.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Noted {
    parent: Hash,
    id: Hash,
    is_first: bool,
}

/// A question to the disk's thread: which of these pages does the folder lack?
struct Check {
    pages: Vec<Noted>,
    missing: flume::Receiver<Vec<usize>>,
}

pub struct Saver {
    pub disk: Arc<Disk>,
    /// Parents first.
    unsaved: VecDeque<Noted>,
    queued: HashSet<Noted>,
    checks: VecDeque<Check>,
    /// How much may be copied out in one step, and how much has been in this one.
    step_budget: usize,
    copied: usize,
}

fn note(tree: &Tree, path: &Path, depth: usize) -> Noted {
    let node = tree.node(path.pages()[depth]);
    Noted { parent: node.parent, id: node.hash, is_first: depth == 0 }
}

impl Saver {
    pub fn new(disk: Arc<Disk>, step_budget: usize) -> Self {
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
    pub fn offer(&mut self, tree: &Tree, path: &Path, depths: Range<usize>) {
        if self.unsaved.len() > 2 * tree.capacity() {
            self.unsaved.retain(|noted| tree.find(&noted.parent, &noted.id).is_some());
            self.queued = self.unsaved.iter().copied().collect();
        }
        for depth in depths {
            let noted = note(tree, path, depth);
            if !self.disk.pages.lists(&noted.id) {
                self.enqueue(noted);
            }
        }
    }

    /// Has the disk's thread look for the files that its index lists. Those that have gone are saved again.
    pub fn check(&mut self, tree: &Tree, path: &Path, depths: Range<usize>) {
        let all = depths.map(|depth| note(tree, path, depth));
        let pages: Vec<Noted> = all.filter(|noted| self.disk.pages.lists(&noted.id)).collect();
        if !pages.is_empty() && self.checks.len() < MAX_CHECKS {
            let missing = self.disk.find_missing(pages.iter().map(|noted| noted.id).collect());
            self.checks.push_back(Check { pages, missing });
        }
    }

    /// Spends what is left of this step's budget, and renews it.
    pub fn end_step(&mut self, tree: &Tree, model: &dyn Forward) {
        self.save_some(tree, model);
        self.copied = 0;
    }

    /// Hands the writer as many pages as it and the budget allow. One that was evicted meanwhile is lost.
    pub fn save_some(&mut self, tree: &Tree, model: &dyn Forward) {
        self.take_answers();
        while self.copied < self.step_budget
            && self.disk.is_ready()
            && let Some(noted) = self.unsaved.pop_front()
        {
            self.queued.remove(&noted);
            let Some(page) = tree.find(&noted.parent, &noted.id) else { continue };
            let node = tree.node(page);
            if let Ok(bytes) = model.export_page(page, node.tokens.len()) {
                let header = Header { id: node.hash, parent: node.parent, tokens: node.tokens.clone() };
                self.copied += bytes.len();
                self.disk.save_page(header, bytes, noted.is_first);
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
            if !self.disk.pages.holds(&header.id)
                && let Ok(bytes) = model.export_state(slot)
            {
                return self.disk.save_snapshot(header, bytes);
            }
        }
    }

    fn take_answers(&mut self) {
        while let Some(check) = self.checks.front() {
            let missing: Vec<Noted> = match check.missing.try_recv() {
                Ok(indices) => indices.into_iter().map(|index| check.pages[index]).collect(),
                Err(TryRecvError::Disconnected) => Vec::new(),
                Err(TryRecvError::Empty) => return,
            };
            self.checks.pop_front();
            for noted in missing {
                self.enqueue(noted);
            }
        }
    }

    fn enqueue(&mut self, noted: Noted) {
        if self.queued.insert(noted) {
            self.unsaved.push_back(noted);
        }
    }
}
