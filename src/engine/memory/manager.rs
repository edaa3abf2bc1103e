//! Keeps the model's KV pages and state slots, the indexes that name them and the disk cache in step.

use std::sync::Arc;
use std::time::Instant;

use ruminate_kernels::PAGE_TOKENS;

use super::offload::Offloader;
use crate::cache::{
    DiskCache, Hash, PageId, Prefix, Reuse, SaveBudget, SaveMoment, SnapshotPoint, Snapshots, StateHandle,
    Tree, TreePath,
};
use crate::engine::config::EngineConfig;
use crate::engine::forward::Forward;

/// The bytes that are copied out for the disk in one step, so that saving a long history stalls no reply.
const SAVE_BYTES: usize = 64 << 20;

pub struct CacheManager {
    pub tree: Tree,
    pub snapshots: Snapshots,
    pub model: Box<dyn Forward>,
    pub(super) offloader: Option<Offloader>,
    pub(super) save_budget: SaveBudget,
}

/// What a path took from the disk.
#[derive(Default)]
pub struct RestoreProgress {
    pub tokens: usize,
    pub bytes: usize,
    /// Whether the restore must go on in a later step, as when the budget ran out before the disk's pages did.
    pub has_more: bool,
}

impl RestoreProgress {
    pub fn add(&mut self, later: Self) {
        self.tokens += later.tokens;
        self.bytes += later.bytes;
        self.has_more = later.has_more;
    }
}

/// Where the KV of a path's next tokens can be had.
enum PageSource {
    Memory(PageId),
    DiskCache(Arc<DiskCache>, Hash),
}

impl CacheManager {
    pub fn new(model: Box<dyn Forward>, config: EngineConfig, disk: Option<Arc<DiskCache>>) -> Self {
        Self {
            tree: Tree::new(config.pages),
            snapshots: Snapshots::new(config.state_slots),
            model,
            offloader: disk.map(|disk| Offloader::new(disk, SAVE_BYTES)),
            save_budget: config.save_budget,
        }
    }

    pub fn has_recurrent_state(&self) -> bool {
        self.snapshots.capacity() > 0
    }

    /// Extends the path over as much of `tokens` as has been computed before.
    ///
    /// No read starts once `budget` bytes are restored. Whatever goes wrong is a miss, and costs no budget:
    /// a sequence that waits for budget must be able to count on another having advanced.
    pub fn reuse_pages(&mut self, path: &mut TreePath, tokens: &[u32], budget: usize) -> RestoreProgress {
        let mut restored = RestoreProgress::default();
        let mut may_read = true;
        while let Some((source, matched)) = self.next_source(path, tokens, may_read) {
            let start = path.len();
            let page_start = start / PAGE_TOKENS * PAGE_TOKENS;
            let prefix = &tokens[..page_start + matched];
            let may_go_on = match source {
                PageSource::Memory(page) if matched == PAGE_TOKENS => {
                    self.tree.adopt(path, page);
                    true
                }
                PageSource::Memory(page) => self.extend(path, prefix, |model, target| {
                    // Reserving may have evicted the very source, whose rows are then in place.
                    target == page || model.copy_page(page, target, matched).is_ok()
                }),
                PageSource::DiskCache(..) if restored.bytes >= budget => {
                    restored.has_more = true;
                    false
                }
                PageSource::DiskCache(disk, id) => {
                    let bytes = self.restore_page(path, prefix, &disk, &id);
                    restored.bytes += bytes.unwrap_or(0);
                    restored.tokens += path.len() - start;
                    path.prove_reuse(path.len() / PAGE_TOKENS);
                    // After a miss, memory may still have a shorter match.
                    may_read = bytes.is_some();
                    true
                }
            };
            if !may_go_on {
                break;
            }
        }
        restored
    }

    /// The page that takes the path further, if any does, and how many of its tokens match.
    fn next_source(&self, path: &TreePath, tokens: &[u32], may_read: bool) -> Option<(PageSource, usize)> {
        if path.len() >= tokens.len() {
            return None;
        }
        let depth = path.len() / PAGE_TOKENS;
        let best =
            self.best_source(&self.tree.hash_at(path, depth), &tokens[depth * PAGE_TOKENS..], may_read);
        best.filter(|&(_, matched)| matched > path.len() % PAGE_TOKENS)
    }

    /// The page after `parent` that shares the longest start with `tokens`, and that length. Memory wins a tie.
    fn best_source(&self, parent: &Hash, tokens: &[u32], may_read: bool) -> Option<(PageSource, usize)> {
        let in_memory = self.tree.best_child(parent, tokens);
        let best = in_memory.map_or(0, |(_, matched)| matched);
        if may_read
            && best < PAGE_TOKENS
            && let Some(offloader) = &self.offloader
            && let Some((id, matched)) = offloader.disk.pages.best_child(parent, tokens)
            && matched > best
        {
            return Some((PageSource::DiskCache(offloader.disk.clone(), id), matched));
        }
        in_memory.map(|(page, matched)| (PageSource::Memory(page), matched))
    }

    /// The start of `tokens` whose KV is in the path, in memory or on disk.
    pub fn cached_prefix<'a>(&self, path: &TreePath, tokens: &'a [u32]) -> Prefix<'a> {
        let held = path.len().min(tokens.len()) / PAGE_TOKENS;
        let mut hashes: Vec<Hash> = (0..=held).map(|depth| self.tree.hash_at(path, depth)).collect();
        loop {
            let depth = hashes.len() - 1;
            let rest = &tokens[depth * PAGE_TOKENS..];
            match self.best_source(&hashes[depth], rest, true) {
                Some((PageSource::Memory(page), PAGE_TOKENS)) => hashes.push(self.tree.node(page).hash),
                Some((PageSource::DiskCache(_, id), PAGE_TOKENS)) => hashes.push(id),
                partial => {
                    let matched = partial.map_or(0, |(_, matched)| matched);
                    return Prefix { tokens: &tokens[..depth * PAGE_TOKENS + matched], hashes };
                }
            }
        }
    }

    /// The points in the prefix, past its first `after` tokens, that have a snapshot in memory or on disk.
    pub fn snapshot_points(&self, prefix: &Prefix, after: usize) -> Vec<SnapshotPoint> {
        let mut points: Vec<SnapshotPoint> =
            self.snapshots.points_in(prefix).filter(|point| point.len > after).cloned().collect();
        if let Some(offloader) = &self.offloader {
            points.extend(prefix.points_on(&offloader.disk.pages, after));
        }
        points
    }

    /// The deepest of those points.
    pub fn deepest_point(&self, prefix: &Prefix, after: usize) -> Option<SnapshotPoint> {
        let in_memory = self.snapshots.points_in(prefix).filter(|point| point.len > after);
        let in_memory = in_memory.max_by_key(|point| point.len);
        let after = in_memory.map_or(after, |point| point.len);
        let disk = self.offloader.as_ref().map(|offloader| &offloader.disk);
        disk.and_then(|disk| prefix.points_on(&disk.pages, after).next()).or(in_memory.cloned())
    }

    /// Reads a snapshot from its file into a slot. Whatever goes wrong is a miss.
    pub fn read_snapshot(
        &mut self,
        point: &SnapshotPoint,
        restored: &mut RestoreProgress,
    ) -> Option<StateHandle> {
        let record = self.offloader.as_ref()?.disk.read_record(&point.header().id)?;
        let mut state = self.allocate_state(point.len)?;
        self.model.import_state(state.slot(), &record.payload).ok()?;
        self.snapshots.publish(&mut state, point);
        self.snapshots.keep_branch_point(point, Reuse::Proven);
        self.snapshots.mark_saved(state.slot());
        restored.bytes += record.payload.len();
        Some(state)
    }

    /// Extends the path to `tokens` from one file. Returns the bytes that it took.
    fn restore_page(
        &mut self,
        path: &mut TreePath,
        tokens: &[u32],
        disk: &DiskCache,
        id: &Hash,
    ) -> Option<usize> {
        let mut bytes = 0;
        let has_grown = self.extend(path, tokens, |model, target| {
            let Some(record) = disk.read_record(id) else { return false };
            bytes = record.payload.len();
            model.import_page(target, record.header.tokens.len(), &record.payload).is_ok()
        });
        has_grown.then_some(bytes)
    }

    /// Extends the path to `tokens`, within one page, if the page can be had and `fill` writes its rows.
    fn extend(
        &mut self,
        path: &mut TreePath,
        tokens: &[u32],
        fill: impl FnOnce(&mut dyn Forward, PageId) -> bool,
    ) -> bool {
        let depth = path.len() / PAGE_TOKENS;
        let is_filled = self.tree.reserve(path, tokens.len()) && fill(&mut *self.model, path.pages()[depth]);
        if is_filled {
            self.tree.commit(path, tokens);
        }
        is_filled
    }

    /// Declares `tokens` computed. Full pages start for the disk at once, so a reply leaves little to save.
    pub fn commit(&mut self, path: &mut TreePath, tokens: &[u32]) {
        let filled = path.len() / PAGE_TOKENS..tokens.len() / PAGE_TOKENS;
        self.tree.commit(path, tokens);
        if let Some(offloader) = &mut self.offloader {
            offloader.offer(&self.tree, path, filled);
        }
    }

    /// Gives up the path's pages, and sees to it that they all reach the disk.
    pub fn release(&mut self, path: &mut TreePath, reuse: Reuse) {
        let pages = path.len().div_ceil(PAGE_TOKENS);
        if let Some(offloader) = &mut self.offloader {
            offloader.offer(&self.tree, path, 0..pages);
            offloader.save_some(&self.tree, &*self.model);
            offloader.check_files(&self.tree, path, 0..pages);
            offloader.set_priorities(&self.tree, path, reuse);
        }
        self.tree.release(path, reuse);
    }

    /// Drops a path whose KV is suspect or is to be forgotten, so that it reaches no other sequence.
    pub fn discard(&mut self, path: &mut TreePath) {
        let forgotten = self.tree.discard(path);
        if let Some(offloader) = &self.offloader {
            offloader.disk.forget_pages(forgotten);
        }
    }

    pub fn has_unsaved(&self) -> bool {
        self.has_unsaved_at(SaveMoment::Early(Instant::now()))
    }

    fn has_unsaved_at(&self, moment: SaveMoment) -> bool {
        let Some(offloader) = &self.offloader else { return false };
        !offloader.is_done() || self.snapshots.next_to_save(self.save_budget, moment).is_some()
    }

    /// Whether time alone may make a snapshot due to be saved.
    pub fn may_save_later(&self) -> bool {
        self.offloader.is_some() && self.snapshots.has_unsaved_tips(self.save_budget)
    }

    /// Spends the rest of a step's budget for saving. Call it once after each step.
    pub fn save_some(&mut self) {
        self.save_some_at(SaveMoment::Early(Instant::now()));
    }

    fn save_some_at(&mut self, moment: SaveMoment) {
        let Some(offloader) = &mut self.offloader else { return };
        offloader.save_some(&self.tree, &*self.model);
        while offloader.is_ready_for_snapshot()
            && let Some(slot) = self.snapshots.next_to_save(self.save_budget, moment)
        {
            offloader.save_snapshot(&mut self.snapshots, slot, &*self.model);
        }
        offloader.renew_budget();
    }

    /// Returns when the disk cache has all that is worth saving.
    pub fn save_all(&mut self) {
        let Some(disk) = self.offloader.as_ref().map(|offloader| offloader.disk.clone()) else { return };
        loop {
            self.save_some_at(SaveMoment::LastChance);
            disk.flush();
            if !self.has_unsaved_at(SaveMoment::LastChance) {
                return;
            }
        }
    }
}
