//! A fault fails one request, and costs the cache only what may be wrong.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tempfile::TempDir;

use super::fake::{FakeRequest, NAN_TOKEN, PANIC_TOKEN};
use super::harness::{CONFIG, Harness, text};
use crate::cache::DiskCache;

/// A harness with a disk, and a conversation of 300 tokens in both.
fn harness_with_history(folder: &TempDir) -> Harness {
    let disk = Arc::new(DiskCache::open(folder.path(), 1 << 20).unwrap());
    let mut harness = Harness::with_disk(CONFIG, Some(disk));
    harness.prefill(&text(1, 300));
    harness
}

#[track_caller]
fn assert_history_is_kept(harness: &mut Harness) {
    assert_eq!(harness.prefill(&text(1, 300)), 1, "in memory");
    harness.restart(CONFIG);
    assert_eq!(harness.prefill(&text(1, 300)), 1, "on disk");
}

#[test]
fn a_failed_pass_leaves_the_conversation_cached() {
    let folder = TempDir::new().unwrap();
    let mut harness = harness_with_history(&folder);
    harness.probe.failures.store(2, Relaxed);
    let error = harness.serve(FakeRequest::new(text(1, 350), 5)).error();
    assert_eq!(error.to_string(), "out of memory");
    assert_history_is_kept(&mut harness);
    assert_eq!(harness.prefill(&text(1, 350)), 50);
}

#[test]
fn a_handler_that_fails_leaves_the_conversation_cached() {
    let folder = TempDir::new().unwrap();
    let mut harness = harness_with_history(&folder);
    harness.serve(FakeRequest { handler_fails: true, ..FakeRequest::new(text(1, 350), 1) }).error();
    assert_eq!(harness.prefill(&text(1, 350)), 1);
    assert_history_is_kept(&mut harness);
}

#[test]
fn a_nan_in_the_middle_of_a_reply_is_never_committed() {
    let folder = TempDir::new().unwrap();
    let mut harness = harness_with_history(&folder);
    let request = FakeRequest::new(text(1, 350), 20);
    let reply = harness.submit(request.clone());
    harness.step_until(|_| reply.rows_seen() == 10);
    harness.probe.gives_nan_once.store(true, Relaxed);
    harness.step();
    assert!(reply.error().to_string().contains("NaN"));
    // The tenth token was sampled, but its KV was the NaN.
    assert_eq!(harness.prefill(&request.reference().tokens), 11);
    assert_history_is_kept(&mut harness);
}

#[test]
fn a_nan_in_an_earlier_chunk_is_dropped_from_memory_and_disk() {
    let folder = TempDir::new().unwrap();
    let mut harness = harness_with_history(&folder);
    let prompt = text(2, 3 * CONFIG.prefill_chunk);
    harness.probe.gives_nan_once.store(true, Relaxed);
    assert!(harness.serve(FakeRequest::new(prompt.clone(), 1)).error().to_string().contains("NaN"));
    harness.restart(CONFIG);
    assert_eq!(harness.prefill(&prompt), prompt.len());
    assert_eq!(harness.prefill(&text(1, 300)), 1);
}

#[test]
fn the_others_in_the_batch_go_on_exactly() {
    for token in [NAN_TOKEN, PANIC_TOKEN] {
        let mut harness = Harness::new(CONFIG);
        let before = harness.submit(FakeRequest::new(text(1, 20), 30));
        let faulty = harness.submit(FakeRequest::new([text(1, 10), vec![token], text(2, 10)].concat(), 30));
        let after = harness.submit(FakeRequest::new(text(3, 20), 30));
        harness.drain();
        faulty.error();
        before.exact_stats();
        after.exact_stats();
    }
}
