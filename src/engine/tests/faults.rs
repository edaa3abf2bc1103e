//! A fault fails one request, and costs the cache only what may be wrong.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tempfile::TempDir;

use super::fake::{Ask, BREAKER, POISON};
use super::rig::{CONFIG, Rig, text};
use crate::cache::Disk;

/// A rig with a disk, and a conversation of 300 tokens in both.
fn rig_with_history(folder: &TempDir) -> Rig {
    let disk = Arc::new(Disk::open(folder.path(), 1 << 20).unwrap());
    let mut rig = Rig::with_disk(CONFIG, Some(disk));
    rig.prefill(&text(1, 300));
    rig
}

#[track_caller]
fn assert_history_is_kept(rig: &mut Rig) {
    assert_eq!(rig.prefill(&text(1, 300)), 1, "in memory");
    rig.restart(CONFIG);
    assert_eq!(rig.prefill(&text(1, 300)), 1, "on disk");
}

#[test]
fn a_failed_pass_leaves_the_conversation_cached() {
    let folder = TempDir::new().unwrap();
    let mut rig = rig_with_history(&folder);
    rig.probe.failures.store(2, Relaxed);
    let error = rig.serve(Ask::new(text(1, 350), 5)).error();
    assert_eq!(error.to_string(), "out of memory");
    assert_history_is_kept(&mut rig);
    assert_eq!(rig.prefill(&text(1, 350)), 50);
}

#[test]
fn a_client_that_fails_leaves_the_conversation_cached() {
    let folder = TempDir::new().unwrap();
    let mut rig = rig_with_history(&folder);
    rig.serve(Ask { refuses: true, ..Ask::new(text(1, 350), 1) }).error();
    assert_eq!(rig.prefill(&text(1, 350)), 1);
    assert_history_is_kept(&mut rig);
}

#[test]
fn a_nan_in_the_middle_of_a_reply_is_never_committed() {
    let folder = TempDir::new().unwrap();
    let mut rig = rig_with_history(&folder);
    let ask = Ask::new(text(1, 350), 20);
    let reply = rig.submit(ask.clone());
    rig.step_until(|_| reply.rows_seen() == 10);
    rig.probe.glitch.store(true, Relaxed);
    rig.step();
    assert!(reply.error().to_string().contains("NaN"));
    // The tenth token was sampled, but its KV was the NaN.
    assert_eq!(rig.prefill(&ask.reference().tokens), 11);
    assert_history_is_kept(&mut rig);
}

#[test]
fn a_nan_in_an_earlier_chunk_is_dropped_from_memory_and_disk() {
    let folder = TempDir::new().unwrap();
    let mut rig = rig_with_history(&folder);
    let prompt = text(2, 3 * CONFIG.prefill_chunk);
    rig.probe.glitch.store(true, Relaxed);
    assert!(rig.serve(Ask::new(prompt.clone(), 1)).error().to_string().contains("NaN"));
    rig.restart(CONFIG);
    assert_eq!(rig.prefill(&prompt), prompt.len());
    assert_eq!(rig.prefill(&text(1, 300)), 1);
}

#[test]
fn the_others_in_the_batch_go_on_exactly() {
    for token in [POISON, BREAKER] {
        let mut rig = Rig::new(CONFIG);
        let before = rig.submit(Ask::new(text(1, 20), 30));
        let faulty = rig.submit(Ask::new([text(1, 10), vec![token], text(2, 10)].concat(), 30));
        let after = rig.submit(Ask::new(text(3, 20), 30));
        rig.drain();
        faulty.error();
        before.exact_cost();
        after.exact_cost();
    }
}
