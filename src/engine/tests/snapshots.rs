//! A model with recurrent state resumes at its snapshots, and keeps those that it will need.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tempfile::TempDir;

use super::fake::{FakeDrafts, FakeRequest};
use super::harness::{CONFIG, Harness, text};
use crate::cache::DiskCache;
use crate::engine::config::EngineConfig;

const HYBRID: EngineConfig = EngineConfig { state_slots: 32, ..CONFIG };

fn harness_with_disk(folder: &TempDir) -> Harness {
    Harness::with_disk(HYBRID, Some(Arc::new(DiskCache::open(folder.path(), 1 << 30).unwrap())))
}

/// The first `len` tokens, and then 20 others.
fn branch(tokens: &[u32], len: usize, seed: u32) -> Vec<u32> {
    [&tokens[..len], &text(seed, 20)].concat()
}

#[test]
fn a_request_resumes_at_each_kind_of_point_in_memory_and_from_disk() {
    for restarts in [false, true] {
        let folder = TempDir::new().unwrap();
        let mut harness = harness_with_disk(&folder);
        let request = FakeRequest {
            resume_points: vec![64, 150],
            prewarm: Some(text(1, 230)),
            ..FakeRequest::new(text(1, 300), 40)
        };
        let whole = request.reference().tokens;
        harness.serve(request);
        harness.drain();
        assert_eq!(harness.metrics.prewarm_tokens.load(Relaxed), 80);
        for len in [64, 150, 230, 299, 339] {
            if restarts {
                harness.restart(HYBRID);
            }
            assert_eq!(harness.prefill(&branch(&whole, len, 2)), 20, "after {len} tokens");
        }
        assert_eq!(harness.prefill(&text(1, 300)), 1);
    }
}

#[test]
fn kv_without_a_snapshot_is_reported_and_gets_one() {
    let mut harness = Harness::new(HYBRID);
    let first = text(1, 300);
    harness.serve(FakeRequest { resume_points: vec![50], ..FakeRequest::new(first.clone(), 1) });
    let stats = harness.serve(FakeRequest::new(branch(&first, 200, 2), 1)).exact_stats();
    assert_eq!((stats.matched, stats.prefilled), (200, 170));
    assert_eq!(harness.prefill(&branch(&first, 200, 3)), 20);
}

#[test]
fn choices_and_requests_that_arrive_together_compute_their_common_start_once() {
    let mut harness = Harness::new(HYBRID);
    let request =
        |prompt, seed| FakeRequest { seed, resume_points: vec![400], ..FakeRequest::new(prompt, 10) };
    let mut replies = harness.submit_all((0..5).map(|seed| request(text(1, 500), seed)).collect());
    for seed in 2..5 {
        replies.push(harness.submit(request(branch(&text(1, 400), 400, seed), 0)));
    }
    harness.drain();
    let prefilled: usize = replies.iter().map(|reply| reply.exact_stats().prefilled).sum();
    // Each choice needs the last token's logits.
    assert_eq!(prefilled, 500 + 4 + 3 * 20);
}

#[test]
fn a_long_tool_loop_keeps_its_own_points_and_other_conversations() {
    let mut harness = Harness::new(EngineConfig { state_slots: 12, ..HYBRID });
    let other = FakeRequest::new(text(9, 100), 5);
    let other_tokens = other.reference().tokens;
    harness.serve(other);
    let mut history = text(1, 100);
    for step in 0..30 {
        let request = FakeRequest { resume_points: vec![40, 90], ..FakeRequest::new(history.clone(), 5) };
        history = [request.reference().tokens, text(2, 10)].concat();
        assert_eq!(harness.serve(request).exact_stats().prefilled, if step == 0 { 100 } else { 11 });
    }
    assert_eq!(harness.prefill(&other_tokens), 1);
    assert_eq!(harness.prefill(&branch(&history, 90, 3)), 20);
    assert_eq!(harness.prefill(&branch(&history, 40, 3)), 20);
}

#[test]
fn a_reply_that_gives_up_its_place_or_is_cancelled_loses_nothing() {
    let mut harness = Harness::new(EngineConfig { max_running: 2, ..HYBRID });
    let choices = harness
        .submit_all((0..2).map(|seed| FakeRequest { seed, ..FakeRequest::new(text(1, 20), 60) }).collect());
    harness.step_until(|_| choices[1].rows_seen() == 30);
    harness.serve(FakeRequest::new(text(2, 20), 3));
    assert_eq!(harness.scheduler.queue.preemptions, 1);
    harness.probe.passes.lock().clear();
    harness.drain();
    assert!(harness.probe.passes.lock().iter().flatten().all(|&tokens| tokens == 1));
    choices[1].exact_stats();

    let long = harness.submit(FakeRequest::new(text(3, 1000), 1));
    harness.steps(3);
    long.has_hung_up.store(true, Relaxed);
    harness.drain();
    harness.serve(FakeRequest::new(text(4, 20), 5));
    assert_eq!(harness.prefill(&text(3, 1000)), 1000 - 3 * HYBRID.prefill_chunk);
}

#[test]
fn a_restore_takes_pages_from_those_behind_it_and_computes_nothing() {
    let folder = TempDir::new().unwrap();
    let mut harness = harness_with_disk(&folder);
    harness.prefill(&text(1, 500));
    harness.restart(EngineConfig { pages: 10, ..HYBRID });
    harness.scheduler.restore_bytes = 1;
    let restoring = harness.submit(FakeRequest::new(text(1, 500), 1));
    let later = [2, 3, 4].map(|seed| harness.submit(FakeRequest::new(text(seed, 20), 40)));
    harness.drain();
    assert_eq!(restoring.exact_stats().prefilled, 1);
    assert!(harness.scheduler.queue.preemptions > 0);
    for reply in later {
        reply.exact_stats();
    }
}

#[test]
fn drafts_take_only_their_share_of_the_slots() {
    let mut harness = Harness::new(EngineConfig { draft_tokens: Some(20), ..HYBRID });
    let stats = harness
        .serve(FakeRequest { drafts: Some(FakeDrafts::Right(1.0)), ..FakeRequest::new(text(1, 20), 91) })
        .exact_stats();
    assert_eq!(stats.accepted_draft_tokens, 80);
    assert_eq!(harness.probe.passes.lock()[1..], [[9]; 10]);
}

#[test]
fn a_damaged_snapshot_falls_back_to_an_earlier_one() {
    let folder = TempDir::new().unwrap();
    let mut harness = harness_with_disk(&folder);
    harness.serve(FakeRequest { resume_points: vec![100], ..FakeRequest::new(text(1, 300), 1) });
    harness.restart(HYBRID);
    // A header has 80 bytes and its tokens, a state 8 and a checksum 32. The last page has 43 of 299 tokens.
    let is_of_the_prompt = |file: &fs::DirEntry| file.metadata().unwrap().len() == 80 + 43 * 4 + 8 + 32;
    let files = folder.path().join("v1/pages").read_dir().unwrap();
    let path = files.map(Result::unwrap).find(is_of_the_prompt).unwrap().path();
    let mut bytes = fs::read(&path).unwrap();
    bytes[80 + 43 * 4] ^= 1;
    fs::write(path, bytes).unwrap();
    let stats = harness.serve(FakeRequest::new(text(1, 300), 1)).exact_stats();
    assert_eq!((stats.matched, stats.prefilled), (299, 200));
    harness.restart(HYBRID);
    assert_eq!(harness.prefill(&text(1, 300)), 1);
}

#[test]
fn a_state_that_gave_nan_is_dropped_from_memory_and_disk() {
    for restarts in [false, true] {
        let folder = TempDir::new().unwrap();
        let mut harness = harness_with_disk(&folder);
        let prompt = text(1, 3 * HYBRID.prefill_chunk);
        harness.probe.gives_nan_once.store(true, Relaxed);
        harness
            .serve(FakeRequest { resume_points: vec![100, 200], ..FakeRequest::new(prompt.clone(), 1) })
            .error();
        harness.scheduler.cache.save_all();
        if restarts {
            harness.restart(HYBRID);
        }
        // This brings the KV back, with no snapshot of its own at those points.
        assert_eq!(harness.prefill(&prompt), prompt.len());
        assert_eq!(harness.prefill(&branch(&prompt, 200, 2)), 220);
    }
}
