//! A model with recurrent state resumes at its snapshots, and keeps those that it will need.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tempfile::TempDir;

use super::fake::{Ask, Guesses};
use super::rig::{CONFIG, Rig, text};
use crate::cache::Disk;
use crate::engine::config::EngineConfig;

const HYBRID: EngineConfig = EngineConfig { state_slots: 32, ..CONFIG };

fn rig_with_disk(folder: &TempDir) -> Rig {
    Rig::with_disk(HYBRID, Some(Arc::new(Disk::open(folder.path(), 1 << 30).unwrap())))
}

/// The first `len` tokens, and then 20 others.
fn branch(tokens: &[u32], len: usize, seed: u32) -> Vec<u32> {
    [&tokens[..len], &text(seed, 20)].concat()
}

#[test]
fn a_request_resumes_at_each_kind_of_point_in_memory_and_from_disk() {
    for restarts in [false, true] {
        let folder = TempDir::new().unwrap();
        let mut rig = rig_with_disk(&folder);
        let ask =
            Ask { resume_points: vec![64, 150], prewarm: Some(text(1, 230)), ..Ask::new(text(1, 300), 40) };
        let whole = ask.reference().tokens;
        rig.serve(ask);
        rig.drain();
        assert_eq!(rig.metrics.prewarm_tokens.load(Relaxed), 80);
        for len in [64, 150, 230, 299, 339] {
            if restarts {
                rig.restart(HYBRID);
            }
            assert_eq!(rig.prefill(&branch(&whole, len, 2)), 20, "after {len} tokens");
        }
        assert_eq!(rig.prefill(&text(1, 300)), 1);
    }
}

#[test]
fn kv_without_a_snapshot_is_reported_and_gets_one() {
    let mut rig = Rig::new(HYBRID);
    let first = text(1, 300);
    rig.serve(Ask { resume_points: vec![50], ..Ask::new(first.clone(), 1) });
    let cost = rig.serve(Ask::new(branch(&first, 200, 2), 1)).exact_cost();
    assert_eq!((cost.matched, cost.prefilled), (200, 170));
    assert_eq!(rig.prefill(&branch(&first, 200, 3)), 20);
}

#[test]
fn choices_and_requests_that_arrive_together_compute_their_common_start_once() {
    let mut rig = Rig::new(HYBRID);
    let ask = |prompt, seed| Ask { seed, resume_points: vec![400], ..Ask::new(prompt, 10) };
    let mut replies = rig.submit_all((0..5).map(|seed| ask(text(1, 500), seed)).collect());
    for seed in 2..5 {
        replies.push(rig.submit(ask(branch(&text(1, 400), 400, seed), 0)));
    }
    rig.drain();
    let prefilled: usize = replies.iter().map(|reply| reply.exact_cost().prefilled).sum();
    // Each choice needs the last token's logits.
    assert_eq!(prefilled, 500 + 4 + 3 * 20);
}

#[test]
fn a_long_tool_loop_keeps_its_own_points_and_other_conversations() {
    let mut rig = Rig::new(EngineConfig { state_slots: 12, ..HYBRID });
    let other = Ask::new(text(9, 100), 5);
    let other_tokens = other.reference().tokens;
    rig.serve(other);
    let mut history = text(1, 100);
    for step in 0..30 {
        let ask = Ask { resume_points: vec![40, 90], ..Ask::new(history.clone(), 5) };
        history = [ask.reference().tokens, text(2, 10)].concat();
        assert_eq!(rig.serve(ask).exact_cost().prefilled, if step == 0 { 100 } else { 11 });
    }
    assert_eq!(rig.prefill(&other_tokens), 1);
    assert_eq!(rig.prefill(&branch(&history, 90, 3)), 20);
    assert_eq!(rig.prefill(&branch(&history, 40, 3)), 20);
}

#[test]
fn a_reply_that_gives_up_its_place_or_is_cancelled_loses_nothing() {
    let mut rig = Rig::new(EngineConfig { max_running: 2, ..HYBRID });
    let choices = rig.submit_all((0..2).map(|seed| Ask { seed, ..Ask::new(text(1, 20), 60) }).collect());
    rig.step_until(|_| choices[1].rows_seen() == 30);
    rig.serve(Ask::new(text(2, 20), 3));
    assert_eq!(rig.scheduler.queue.preemptions, 1);
    rig.probe.passes.lock().clear();
    rig.drain();
    assert!(rig.probe.passes.lock().iter().flatten().all(|&tokens| tokens == 1));
    choices[1].exact_cost();

    let long = rig.submit(Ask::new(text(3, 1000), 1));
    rig.steps(3);
    long.has_hung_up.store(true, Relaxed);
    rig.drain();
    rig.serve(Ask::new(text(4, 20), 5));
    assert_eq!(rig.prefill(&text(3, 1000)), 1000 - 3 * HYBRID.prefill_chunk);
}

#[test]
fn a_restore_takes_pages_from_those_behind_it_and_computes_nothing() {
    let folder = TempDir::new().unwrap();
    let mut rig = rig_with_disk(&folder);
    rig.prefill(&text(1, 500));
    rig.restart(EngineConfig { pages: 10, ..HYBRID });
    rig.scheduler.restore_bytes = 1;
    let restoring = rig.submit(Ask::new(text(1, 500), 1));
    let later = [2, 3, 4].map(|seed| rig.submit(Ask::new(text(seed, 20), 40)));
    rig.drain();
    assert_eq!(restoring.exact_cost().prefilled, 1);
    assert!(rig.scheduler.queue.preemptions > 0);
    for reply in later {
        reply.exact_cost();
    }
}

#[test]
fn drafts_take_only_their_share_of_the_slots() {
    let mut rig = Rig::new(EngineConfig { draft_tokens: Some(20), ..HYBRID });
    let cost =
        rig.serve(Ask { guesses: Some(Guesses::Right(1.0)), ..Ask::new(text(1, 20), 91) }).exact_cost();
    assert_eq!(cost.accepted_draft_tokens, 80);
    assert_eq!(rig.probe.passes.lock()[1..], [[9]; 10]);
}

#[test]
fn a_damaged_snapshot_falls_back_to_an_earlier_one() {
    let folder = TempDir::new().unwrap();
    let mut rig = rig_with_disk(&folder);
    rig.serve(Ask { resume_points: vec![100], ..Ask::new(text(1, 300), 1) });
    rig.restart(HYBRID);
    // A header has 80 bytes and its tokens, a state 8 and a checksum 32. The last page has 43 of 299 tokens.
    let is_of_the_prompt = |file: &fs::DirEntry| file.metadata().unwrap().len() == 80 + 43 * 4 + 8 + 32;
    let files = folder.path().join("v1/pages").read_dir().unwrap();
    let path = files.map(Result::unwrap).find(is_of_the_prompt).unwrap().path();
    let mut bytes = fs::read(&path).unwrap();
    bytes[80 + 43 * 4] ^= 1;
    fs::write(path, bytes).unwrap();
    let cost = rig.serve(Ask::new(text(1, 300), 1)).exact_cost();
    assert_eq!((cost.matched, cost.prefilled), (299, 200));
    rig.restart(HYBRID);
    assert_eq!(rig.prefill(&text(1, 300)), 1);
}

#[test]
fn a_state_that_gave_nan_is_dropped_from_memory_and_disk() {
    for restarts in [false, true] {
        let folder = TempDir::new().unwrap();
        let mut rig = rig_with_disk(&folder);
        let prompt = text(1, 3 * HYBRID.prefill_chunk);
        rig.probe.glitch.store(true, Relaxed);
        rig.serve(Ask { resume_points: vec![100, 200], ..Ask::new(prompt.clone(), 1) }).error();
        rig.scheduler.pages.save_all();
        if restarts {
            rig.restart(HYBRID);
        }
        // This brings the KV back, with no snapshot of its own at those points.
        assert_eq!(rig.prefill(&prompt), prompt.len());
        assert_eq!(rig.prefill(&branch(&prompt, 200, 2)), 220);
    }
}
