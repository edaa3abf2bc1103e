//! Makes room in the cache, and removes what is abandoned or is to be forgotten, in memory and on disk alike.

use std::time::{Duration, SystemTime};

use ruminate_kernels::PAGE_TOKENS;

use super::manager::CacheManager;
use crate::cache::{Hash, Prefix, Priority, Reuse, Roots, SnapshotPoint, StateHandle, TreePath, page_hash};
use crate::engine::sequence::Branch;

/// A conversation that has been silent for this long no longer counts as active.
const IDLE_AFTER: Duration = Duration::from_secs(30 * 60);

impl CacheManager {
    /// The path for the pre-warm of a reply that is about to be released.
    ///
    /// It spares the active conversations. With a disk cache, they lose little by an eviction, so it spares only the
    /// reply and what is used after it.
    pub fn prewarm_path(&self, root: Hash) -> TreePath {
        let idle_after = if self.offloader.is_some() { Duration::ZERO } else { IDLE_AFTER };
        TreePath::speculative(root, SystemTime::now() - idle_after)
    }

    /// A slot for the state after `len` tokens, unless all are held. What is evicted for it goes to the disk first.
    pub fn allocate_state(&mut self, len: usize) -> Option<StateHandle> {
        if self.snapshots.is_full() {
            let is_on_disk = |point: &SnapshotPoint| {
                let pages = self.offloader.as_ref().map(|offloader| &offloader.disk.pages);
                pages.is_some_and(|pages| pages.best_child(&point.parent, point.last_tokens()).is_some())
            };
            // A snapshot is of no use once its last page has gone.
            self.snapshots.forget_if(|point| !self.tree.has_pages_after(&point.parent) && !is_on_disk(point));
        }
        if let Some(offloader) = &mut self.offloader
            && self.snapshots.is_full()
            && offloader.disk.is_ready_for_snapshot()
            && let Some(slot) = self.snapshots.victim_to_save(self.save_budget)
        {
            offloader.save_some(&self.tree, &*self.model);
            offloader.save_snapshot(&mut self.snapshots, slot, &*self.model);
        }
        self.snapshots.allocate(len)
    }

    /// Moves the files of these pages or snapshots in the order of eviction.
    pub fn set_file_priorities(&self, priorities: Vec<(Hash, Priority)>) {
        if let Some(offloader) = &self.offloader {
            offloader.disk.set_priorities(priorities);
        }
    }

    /// Makes the pages and snapshots that lie wholly in the branch the first to be evicted.
    pub fn abandon(&mut self, root: Hash, branch: &Branch) {
        let abandoned = Priority::now(Reuse::Abandoned);
        let mut files = Vec::new();
        let mut prefix = Prefix { tokens: &branch.tokens, hashes: vec![root] };
        for (depth, tokens) in branch.tokens.chunks(PAGE_TOKENS).enumerate() {
            let parent = prefix.hashes[depth];
            let id = page_hash(&parent, tokens);
            prefix.hashes.push(id);
            if depth * PAGE_TOKENS >= branch.from {
                files.push((id, abandoned));
                if let Some(page) = self.tree.find(&parent, &id) {
                    self.tree.abandon(page);
                }
            }
        }
        for point in self.snapshot_points(&prefix, branch.from) {
            self.snapshots.abandon(&point);
            files.push((point.header().id, abandoned));
        }
        self.set_file_priorities(files);
    }

    pub fn forget_snapshots(&mut self, points: &[SnapshotPoint]) {
        self.snapshots.forget_if(|point| points.contains(point));
        if let Some(offloader) = &self.offloader {
            offloader.disk.forget_pages(points.iter().map(|point| point.header().id).collect());
        }
    }

    /// Drops all of these roots, but for the pages that sequences hold.
    pub fn forget(&mut self, roots: Roots) {
        self.tree.forget(&roots);
        self.snapshots.forget_if(|point| roots.contains(&point.root));
        if let Some(offloader) = &mut self.offloader {
            offloader.forget(roots);
        }
    }
}
