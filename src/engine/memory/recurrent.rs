//! Keeps a sequence's recurrent state in step with its pages. For a model without such state, each function here
//! only passes the call on to the cache manager.
//!
//! State cannot be cut back to an earlier token, so a sequence resumes only where both KV and a snapshot are.
//!
//! Invariant: unless it is restoring, a running sequence holds the state at the end of its path. A step writes
//! other slots, and `commit` takes the one at the last accepted token. So a failed step or a rejected draft leaves
//! nothing to undo.

use ruminate_kernels::{StateSave, StateSlots};

use super::manager::{CacheManager, RestoreProgress};
use crate::cache::{Prefix, Priority, Reuse, SnapshotPoint, StateHandle, TreePath};
use crate::engine::batch::BatchEntry;
use crate::engine::sequence::Sequence;

/// Drafts take a slot for each token, and in one step one in this many of all slots at most.
const DRAFT_SHARE: usize = 4;

/// How many leading tokens of the sequence need not be computed, at most.
pub fn reusable_tokens(sequence: &Sequence, cache: &CacheManager) -> usize {
    if !cache.has_recurrent_state() {
        return sequence.wanted_from;
    }
    let cached = cache.cached_prefix(&sequence.path, &sequence.tokens[..sequence.wanted_from]);
    cache.deepest_point(&cached, 0).map_or(0, |point| point.len)
}

/// Extends the sequence over as much as has been computed before. `budget` is that of [`CacheManager::reuse_pages`].
pub fn reuse_prefix(sequence: &mut Sequence, cache: &mut CacheManager, budget: usize) -> RestoreProgress {
    let restored = if cache.has_recurrent_state() {
        resume(sequence, cache, budget)
    } else {
        cache.reuse_pages(&mut sequence.path, &sequence.tokens[..sequence.wanted_from], budget)
    };
    sequence.is_restoring = restored.has_more;
    restored
}

/// How far an attempt to restore pages or state got.
enum Attempt {
    Done,
    /// The budget or the free pages ran out, so the sequence tries again in a later step.
    Deferred,
    /// What the index listed could not be had.
    Missed,
}

/// Goes to the deepest snapshot that has its KV. If either then cannot be had, an earlier snapshot is tried.
fn resume(sequence: &mut Sequence, cache: &mut CacheManager, budget: usize) -> RestoreProgress {
    let mut restored = RestoreProgress::default();
    let Sequence { tokens, wanted_from, path, state, .. } = sequence;
    let cached = cache.cached_prefix(path, &tokens[..*wanted_from]);
    let mut matched = cached.tokens.len();
    // Each miss shortens the prefix in which a snapshot is looked for.
    let mut usable = cached;
    loop {
        let (point, len) = find_snapshot(state, cache, &usable);
        match restore_pages(path, cache, &tokens[..len], budget, &mut restored) {
            Attempt::Done => {}
            Attempt::Deferred => return RestoreProgress { has_more: true, ..restored },
            Attempt::Missed => {
                matched = path.len();
                usable.tokens = &tokens[..matched];
                continue;
            }
        }
        let Some(point) = point else { break };
        match restore_state(state, cache, &point, budget, &mut restored) {
            Attempt::Done => break,
            Attempt::Deferred => return RestoreProgress { has_more: true, ..restored },
            Attempt::Missed => usable.tokens = &tokens[..len - 1],
        }
    }
    record_match(sequence, matched);
    restored
}

/// The deepest snapshot in the prefix that is past the sequence's own state, and the length to resume at.
///
/// A state that is itself past the prefix is dropped.
fn find_snapshot(
    state: &mut Option<StateHandle>,
    cache: &CacheManager,
    prefix: &Prefix,
) -> (Option<SnapshotPoint>, usize) {
    state.take_if(|state| state.len > prefix.tokens.len());
    let own = state.as_ref().map_or(0, |state| state.len);
    let point = cache.deepest_point(prefix, own);
    let len = point.as_ref().map_or(own, |point| point.len);
    (point, len)
}

/// Makes the path hold exactly `tokens`.
fn restore_pages(
    path: &mut TreePath,
    cache: &mut CacheManager,
    tokens: &[u32],
    budget: usize,
    restored: &mut RestoreProgress,
) -> Attempt {
    if path.len() > tokens.len() {
        cache.tree.release(path, Reuse::Unproven);
    }
    restored.add(cache.reuse_pages(path, tokens, budget.saturating_sub(restored.bytes)));
    if restored.has_more {
        return Attempt::Deferred;
    }
    if path.len() >= tokens.len() {
        return Attempt::Done;
    }
    // A sequence that lacks only a free page waits for one, as the next snapshot may be far back.
    let has_page = cache.tree.reserve(path, path.len() + 1);
    if has_page { Attempt::Missed } else { Attempt::Deferred }
}

/// Takes the point's snapshot from memory, or else from the disk.
fn restore_state(
    state: &mut Option<StateHandle>,
    cache: &mut CacheManager,
    point: &SnapshotPoint,
    budget: usize,
    restored: &mut RestoreProgress,
) -> Attempt {
    let in_memory = cache.snapshots.acquire(point);
    if in_memory.is_none() && restored.bytes >= budget {
        return Attempt::Deferred;
    }
    let Some(snapshot) = in_memory.or_else(|| cache.read_snapshot(point, restored)) else {
        return Attempt::Missed;
    };
    *state = Some(snapshot);
    Attempt::Done
}

/// Notes how much of the prompt had its KV, and where the sequence starts to compute.
fn record_match(sequence: &mut Sequence, matched: usize) {
    if sequence.stats.prefilled == 0 {
        sequence.stats.matched = matched;
        sequence.snapshot_plan.start_at(sequence.path.len(), matched);
    }
}

/// Gives each entry of a batch a slot for its end, and from those that are left, slots for snapshots and drafts.
pub fn reserve(batch: &mut [BatchEntry], sequences: &[Sequence], cache: &mut CacheManager) {
    if !cache.has_recurrent_state() {
        return;
    }
    for entry in batch.iter_mut() {
        let end = cache.allocate_state(entry.tokens.end).expect("there are two slots for each that may run");
        entry.saves.push(end);
    }
    let mut draft_slots = cache.snapshots.capacity() / DRAFT_SHARE;
    let drafting = batch.iter().filter(|entry| !entry.draft.is_empty()).count();
    let most_each = draft_slots.div_ceil(drafting.max(1));
    for entry in batch {
        let end = entry.tokens.end;
        let drafted = (end + 1..=end + entry.draft.len()).take(most_each.min(draft_slots));
        entry.saves.extend(drafted.map_while(|len| cache.allocate_state(len)));
        entry.draft.truncate(entry.saves.len() - 1);
        draft_slots -= entry.draft.len();

        let sequence = &sequences[entry.sequence];
        let resume_points = (entry.tokens.start + 1..end).filter(|&len| sequence.snapshot_plan.wants(len));
        entry.saves.extend(resume_points.map_while(|len| cache.allocate_state(len)));
        entry.saves.sort_by_key(|state| state.len);
    }
}

/// What the model is to read and write for this entry.
pub fn slots(entry: &BatchEntry, sequence: &Sequence) -> StateSlots {
    let save = |state: &StateHandle| StateSave { tokens: state.len - entry.tokens.start, slot: state.slot() };
    StateSlots {
        from: sequence.state.as_ref().map(StateHandle::slot),
        saves: entry.saves.iter().map(save).collect(),
    }
}

/// Declares the sequence's first `len` tokens computed by this entry.
pub fn commit(entry: &BatchEntry, sequence: &mut Sequence, len: usize, cache: &mut CacheManager) {
    let is_kept = !sequence.stats.is_forgotten;
    if is_kept {
        cache.commit(&mut sequence.path, &sequence.tokens[..len]);
    } else {
        cache.tree.commit(&mut sequence.path, &sequence.tokens[..len]);
    }
    for saved in entry.saves.iter().filter(|saved| saved.len <= len) {
        let is_wanted = is_kept && sequence.snapshot_plan.wants(saved.len);
        if !is_wanted && saved.len < len {
            continue;
        }
        let point = SnapshotPoint::after(&sequence.tokens[..saved.len], |depth| {
            cache.tree.hash_at(&sequence.path, depth)
        });
        cache.snapshots.publish(sequence.state.insert(saved.clone()), &point);
        if is_wanted {
            cache.snapshots.keep_branch_point(&point, sequence.reuse());
            cache.snapshots.link(&cache.cached_prefix(&sequence.path, &sequence.tokens[..saved.len]));
        }
    }
}

/// Gives up the sequence's pages. Its state stays as a snapshot.
pub fn release(sequence: &mut Sequence, reuse: Reuse, cache: &mut CacheManager) {
    if sequence.stats.is_forgotten {
        return discard(sequence, cache);
    }
    if let Some(state) = sequence.state.take() {
        rank_snapshots(sequence, state.len, reuse, cache);
    }
    cache.release(&mut sequence.path, reuse);
}

/// Gives each snapshot along a sequence that ends at `len` its place in the order of eviction.
fn rank_snapshots(sequence: &Sequence, len: usize, reuse: Reuse, cache: &mut CacheManager) {
    let plan = &sequence.snapshot_plan;
    let passed = cache.cached_prefix(&sequence.path, &sequence.tokens[..len]);
    let mut files = Vec::new();
    for point in cache.snapshot_points(&passed, 0) {
        let priority = if point.len == len {
            cache.snapshots.keep_tip(&point, reuse)
        } else if plan.wants(point.len) {
            let reuse = if plan.is_reused(point.len) { Reuse::Proven } else { reuse };
            cache.snapshots.keep_branch_point(&point, reuse)
        } else if plan.outgrows(point.len) {
            cache.snapshots.abandon(&point);
            Priority::now(Reuse::Abandoned)
        } else {
            continue;
        };
        files.push((point.header().id, priority));
    }
    cache.snapshots.link(&passed);
    cache.set_file_priorities(files);
}

/// Drops a sequence's KV, and each snapshot along it.
pub fn discard(sequence: &mut Sequence, cache: &mut CacheManager) {
    if let Some(state) = sequence.state.take() {
        let passed = cache.cached_prefix(&sequence.path, &sequence.tokens[..state.len]);
        cache.forget_snapshots(&cache.snapshot_points(&passed, 0));
    }
    cache.discard(&mut sequence.path);
}
