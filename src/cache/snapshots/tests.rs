use std::time::{Duration, Instant};

use blake3::Hash;
use ruminate_kernels::PAGE_TOKENS;

use super::{Prefix, SaveBudget, SaveMoment, SnapshotPoint, Snapshots};
use crate::cache::{Reuse, page_hash};

/// Qwen3.5-27B's sizes. A snapshot is as large as the KV of 2,400 tokens.
const BUDGET: SaveBudget = SaveBudget { snapshot_bytes: 157_000_000, token_bytes: 65_536 };

fn prefix(tokens: &[u32]) -> Prefix<'_> {
    let mut hashes = vec![Hash::from_bytes([0; 32])];
    for page in tokens.chunks_exact(PAGE_TOKENS) {
        hashes.push(page_hash(&hashes[hashes.len() - 1], page));
    }
    Prefix { tokens, hashes }
}

/// The point after `len` tokens of a conversation that repeats its number.
fn point(conversation: u32, len: usize) -> SnapshotPoint {
    let tokens = vec![conversation; len];
    let prefix = prefix(&tokens);
    SnapshotPoint::after(&tokens, |depth| prefix.hashes[depth])
}

/// Adds a tip, as a sequence would that resumed at the conversation's last one.
fn extend(snapshots: &mut Snapshots, conversation: u32, len: usize, reuse: Reuse) {
    let tokens = vec![conversation; len];
    let mut state = snapshots.allocate(len).unwrap();
    let mut passed: Vec<_> = snapshots.points_in(&prefix(&tokens)).cloned().collect();
    passed.sort_by_key(|point| point.len);
    if let Some(resumed) = passed.pop() {
        snapshots.keep_branch_point(&resumed, reuse);
    }
    for point in &passed {
        snapshots.abandon(point);
    }
    snapshots.publish(&mut state, &point(conversation, len));
    snapshots.keep_tip(&point(conversation, len), reuse);
    snapshots.link(&prefix(&tokens));
}

/// The lengths of the snapshots that are saved.
fn save(snapshots: &mut Snapshots, moment: SaveMoment) -> Vec<usize> {
    let next = || Some(snapshots.mark_saved(snapshots.next_to_save(BUDGET, moment)?)?.0.len);
    std::iter::from_fn(next).collect()
}

fn after(seconds: u64) -> SaveMoment {
    SaveMoment::Early(Instant::now() + Duration::from_secs(seconds))
}

#[test]
fn a_conversation_keeps_a_snapshot_worth_its_history_however_small_its_last_step() {
    let mut snapshots = Snapshots::new(4);
    extend(&mut snapshots, 0, 3000, Reuse::Unproven);
    extend(&mut snapshots, 0, 3001, Reuse::Unproven);
    for other in 1..50 {
        extend(&mut snapshots, other, 100, Reuse::Proven);
    }
    assert!(snapshots.acquire(&point(0, 3000)).is_some());
    assert!(snapshots.acquire(&point(0, 3001)).is_none());
}

#[test]
fn a_tool_loop_writes_no_more_in_snapshots_than_in_pages() {
    let mut snapshots = Snapshots::new(4);
    let mut saved = Vec::new();
    for step in 1..=12 {
        extend(&mut snapshots, 0, 1000 * step, Reuse::Proven);
        saved.extend(save(&mut snapshots, after(0)));
    }
    // A snapshot that is used again is offered again, in case its file has gone.
    saved.dedup();
    assert_eq!(saved, [3000, 6000, 9000, 12_000]);
}

#[test]
fn a_pause_or_the_end_saves_a_conversations_tip_and_never_a_titles() {
    for moment in [after(80), SaveMoment::LastChance] {
        let mut snapshots = Snapshots::new(4);
        extend(&mut snapshots, 0, 500, Reuse::Proven);
        extend(&mut snapshots, 1, 30, Reuse::Unproven);
        assert!(save(&mut snapshots, after(10)).is_empty());
        assert_eq!(save(&mut snapshots, moment), [500]);
    }
}
