//! Keeps a sequence's recurrent state in step with its pages. Without such state, these are the pages' own calls.
//!
//! State cannot be cut back to an earlier token, so a sequence resumes only where both KV and a snapshot are.
//!
//! Invariant: unless it is restoring, a running sequence holds the state at the end of its path. A step writes
//! other slots, and `commit` takes the one at the last accepted token. So a failed step or a rejected draft leaves
//! nothing to undo.

use ruminate_kernels::{PAGE_TOKENS, StateSave, StateSlots};

use super::pages::{Pages, Restored};
use super::plan::Work;
use super::sequence::Sequence;
use crate::cache::{Lease, Point, Prefix, State};

/// Drafts take a slot for each token, and in one step this part of all slots at most.
const DRAFT_SHARE: usize = 4;

/// How many leading tokens of the sequence need not be computed, at most.
pub fn reusable(sequence: &Sequence, pages: &Pages) -> usize {
    if !pages.has_state() {
        return sequence.wanted_from;
    }
    let known = pages.known(&sequence.path, &sequence.tokens[..sequence.wanted_from]);
    deepest_point(pages, &known, 0).map_or(0, |point| point.len)
}

/// Extends the sequence over as much as has been computed before. `budget` is that of [`Pages::catch_up`].
pub fn catch_up(sequence: &mut Sequence, pages: &mut Pages, budget: usize) -> Restored {
    let restored = if pages.has_state() {
        resume(sequence, pages, budget)
    } else {
        pages.catch_up(&mut sequence.path, &sequence.tokens[..sequence.wanted_from], budget)
    };
    sequence.is_restoring = restored.has_more;
    restored
}

/// Goes to the deepest snapshot that has its KV. If either then cannot be had, it tries an earlier one.
fn resume(sequence: &mut Sequence, pages: &mut Pages, budget: usize) -> Restored {
    let mut restored = Restored::default();
    let mut known = pages.known(&sequence.path, &sequence.tokens[..sequence.wanted_from]);
    let mut matched = known.tokens.len();
    loop {
        sequence.state.take_if(|state| state.len > known.tokens.len());
        let own = sequence.state.as_ref().map_or(0, |state| state.len);
        let point = deepest_point(pages, &known, own);
        let len = point.as_ref().map_or(own, |point| point.len);
        if sequence.path.len() > len {
            pages.tree.release(&mut sequence.path);
        }
        let left = budget.saturating_sub(restored.bytes);
        restored.add(pages.catch_up(&mut sequence.path, &known.tokens[..len], left));
        if restored.has_more {
            return restored;
        }
        if sequence.path.len() < len {
            matched = sequence.path.len();
            // For want of a page it waits, as the next snapshot may be far back.
            if !pages.tree.reserve(&mut sequence.path, matched + 1) {
                return Restored { has_more: true, ..restored };
            }
            known.tokens = &known.tokens[..matched];
            continue;
        }
        let Some(point) = point else { break };
        let mut state = pages.snapshots.take(&point);
        if state.is_none() && restored.bytes >= budget {
            return Restored { has_more: true, ..restored };
        }
        state = state.or_else(|| pages.restore_state(&point, &mut restored));
        if state.is_some() {
            sequence.state = state;
            break;
        }
        known.tokens = &known.tokens[..len - 1];
    }
    if sequence.cost.prefilled == 0 && !sequence.is_prewarm() {
        let resumed = sequence.path.len();
        sequence.cost.matched = matched;
        sequence.fork = if matched >= resumed + PAGE_TOKENS { matched } else { resumed };
    }
    restored
}

fn deepest_point(pages: &Pages, known: &Prefix, after: usize) -> Option<Point> {
    pages.points_in(known, after).into_iter().max_by_key(|point| point.len)
}

/// Gives each part of a step a slot for its end, and from those that are left, slots for snapshots and drafts.
pub fn reserve(plan: &mut [Work], sequences: &[Sequence], pages: &mut Pages) {
    if !pages.has_state() {
        return;
    }
    let snapshots = &mut pages.snapshots;
    for work in plan.iter_mut() {
        let end = snapshots.allocate(work.tokens.end).expect("there are two slots for each that may run");
        work.saves.push(end);
    }
    let mut draft_slots = snapshots.capacity() / DRAFT_SHARE;
    let drafting = plan.iter().filter(|work| !work.draft.is_empty()).count();
    let most_each = draft_slots.div_ceil(drafting.max(1));
    for work in plan {
        let end = work.tokens.end;
        let drafted = (end + 1..=end + work.draft.len()).take(most_each.min(draft_slots));
        work.saves.extend(drafted.map_while(|len| snapshots.allocate(len)));
        work.draft.truncate(work.saves.len() - 1);
        draft_slots -= work.draft.len();

        let sequence = &sequences[work.sequence];
        let marked = (work.tokens.start + 1..end).filter(|&len| sequence.wants_snapshot(len));
        work.saves.extend(marked.map_while(|len| snapshots.allocate(len)));
        work.saves.sort_by_key(|state| state.len);
    }
}

/// What the model is to read and write for this part of a step.
pub fn slots(work: &Work, sequence: &Sequence) -> StateSlots {
    let save = |state: &State| StateSave { tokens: state.len - work.tokens.start, slot: state.slot() };
    StateSlots {
        from: sequence.state.as_ref().map(State::slot),
        saves: work.saves.iter().map(save).collect(),
    }
}

/// Declares the sequence's first `len` tokens computed by this part of a step.
pub fn commit(work: &Work, sequence: &mut Sequence, len: usize, pages: &mut Pages) {
    pages.commit(&mut sequence.path, &sequence.tokens[..len]);
    for saved in work.saves.iter().filter(|saved| saved.len <= len) {
        let is_wanted = sequence.wants_snapshot(saved.len);
        if !is_wanted && saved.len < len {
            continue;
        }
        let point =
            Point::after(&sequence.tokens[..saved.len], |depth| pages.tree.hash_at(&sequence.path, depth));
        pages.snapshots.name(sequence.state.insert(saved.clone()), &point);
        if is_wanted {
            pages.snapshots.want(&point);
        }
    }
}

/// Ends the sequence's hold. Its state stays as a snapshot, and outranks those that its conversation has passed.
pub fn release(sequence: &mut Sequence, pages: &mut Pages) -> Vec<Lease> {
    if let Some(state) = sequence.state.take() {
        for point in points_passed(sequence, state.len, pages) {
            if point.len == state.len || sequence.wants_snapshot(point.len) {
                pages.want(&point);
            } else if !sequence.is_prewarm() {
                pages.outgrow(&point);
            }
        }
    }
    pages.release(&mut sequence.path)
}

/// For a sequence whose KV is suspect, and so is each state that it has passed.
pub fn discard(sequence: &mut Sequence, pages: &mut Pages) {
    if let Some(state) = sequence.state.take() {
        pages.forget_snapshots(&points_passed(sequence, state.len, pages));
    }
    pages.discard(&mut sequence.path);
}

/// The shallowest first.
fn points_passed(sequence: &Sequence, len: usize, pages: &Pages) -> Vec<Point> {
    let mut points = pages.points_in(&pages.known(&sequence.path, &sequence.tokens[..len]), 0);
    points.sort_by_key(|point| point.len);
    points
}
