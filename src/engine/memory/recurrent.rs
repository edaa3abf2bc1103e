//! Keeps a sequence's recurrent state in step with its pages. For a model without such state, each function here
//! only passes the call on to the cache manager.
//!
//! State cannot be cut back to an earlier token, so a sequence resumes only where both KV and a snapshot are.
//!
//! Invariant: unless it is restoring, a running sequence holds the state at the end of its path. A step writes
//! other slots, and `commit` takes the one at the last accepted token. So a failed step or a rejected draft leaves
//! nothing to undo.

use ruminate_kernels::{PAGE_TOKENS, StateSave, StateSlots};

use super::manager::{CacheManager, RestoreProgress};
use crate::cache::{Prefix, ReleasedPage, SnapshotPoint, StateHandle, TreePath};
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
    deepest_point(cache, &cached, 0).map_or(0, |point| point.len)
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
    let point = deepest_point(cache, prefix, own);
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
        cache.tree.release(path);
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

/// Notes how much of a reply's prompt had its KV, and where the reply is to leave a snapshot for others like it.
fn record_match(sequence: &mut Sequence, matched: usize) {
    if sequence.stats.prefilled > 0 || sequence.is_prewarm() {
        return;
    }
    let resumed = sequence.path.len();
    sequence.stats.matched = matched;
    sequence.fork_point = if matched >= resumed + PAGE_TOKENS { matched } else { resumed };
}

fn deepest_point(cache: &CacheManager, cached: &Prefix, after: usize) -> Option<SnapshotPoint> {
    cache.snapshot_points(cached, after).into_iter().max_by_key(|point| point.len)
}

/// Gives each entry of a batch a slot for its end, and from those that are left, slots for snapshots and drafts.
pub fn reserve(batch: &mut [BatchEntry], sequences: &[Sequence], cache: &mut CacheManager) {
    if !cache.has_recurrent_state() {
        return;
    }
    let snapshots = &mut cache.snapshots;
    for entry in batch.iter_mut() {
        let end = snapshots.allocate(entry.tokens.end).expect("there are two slots for each that may run");
        entry.saves.push(end);
    }
    let mut draft_slots = snapshots.capacity() / DRAFT_SHARE;
    let drafting = batch.iter().filter(|entry| !entry.draft.is_empty()).count();
    let most_each = draft_slots.div_ceil(drafting.max(1));
    for entry in batch {
        let end = entry.tokens.end;
        let drafted = (end + 1..=end + entry.draft.len()).take(most_each.min(draft_slots));
        entry.saves.extend(drafted.map_while(|len| snapshots.allocate(len)));
        entry.draft.truncate(entry.saves.len() - 1);
        draft_slots -= entry.draft.len();

        let sequence = &sequences[entry.sequence];
        let resume_points = (entry.tokens.start + 1..end).filter(|&len| sequence.wants_snapshot(len));
        entry.saves.extend(resume_points.map_while(|len| snapshots.allocate(len)));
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
    cache.commit(&mut sequence.path, &sequence.tokens[..len]);
    for saved in entry.saves.iter().filter(|saved| saved.len <= len) {
        let is_wanted = sequence.wants_snapshot(saved.len);
        if !is_wanted && saved.len < len {
            continue;
        }
        let point = SnapshotPoint::after(&sequence.tokens[..saved.len], |depth| {
            cache.tree.hash_at(&sequence.path, depth)
        });
        cache.snapshots.publish(sequence.state.insert(saved.clone()), &point);
        if is_wanted {
            cache.snapshots.mark_resume_point(&point);
        }
    }
}

/// Gives up the sequence's pages. Its state stays as a snapshot, and outranks those that its conversation has passed.
pub fn release(sequence: &mut Sequence, cache: &mut CacheManager) -> Vec<ReleasedPage> {
    if let Some(state) = sequence.state.take() {
        for point in points_passed(sequence, state.len, cache) {
            if point.len == state.len || sequence.wants_snapshot(point.len) {
                cache.promote_snapshot(&point);
            } else if !sequence.is_prewarm() {
                cache.demote_snapshot(&point);
            }
        }
    }
    cache.release(&mut sequence.path)
}

/// Drops a sequence's suspect KV, and each snapshot along it.
pub fn discard(sequence: &mut Sequence, cache: &mut CacheManager) {
    if let Some(state) = sequence.state.take() {
        cache.forget_snapshots(&points_passed(sequence, state.len, cache));
    }
    cache.discard(&mut sequence.path);
}

/// The points in the sequence's first `len` tokens that have a snapshot, the shallowest first.
fn points_passed(sequence: &Sequence, len: usize, cache: &CacheManager) -> Vec<SnapshotPoint> {
    let cached = cache.cached_prefix(&sequence.path, &sequence.tokens[..len]);
    let mut points = cache.snapshot_points(&cached, 0);
    points.sort_by_key(|point| point.len);
    points
}
