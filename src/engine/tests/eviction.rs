//! What is likely to save the most work stays, in memory, on disk and across a restart. What is forgotten does not.

use std::sync::Arc;

use tempfile::TempDir;

use super::fake::{FakeRequest, root};
use super::harness::{CONFIG, Harness, text};
use crate::cache::{DiskCache, Roots, SaveBudget};
use crate::engine::config::EngineConfig;

const HYBRID: EngineConfig = EngineConfig { state_slots: 12, ..CONFIG };

/// Each file takes one block.
fn open(folder: &TempDir, config: EngineConfig, files: u64) -> Harness {
    let budget = files * 4096 * 16 / 15 + 1;
    Harness::with_disk(config, Some(Arc::new(DiskCache::open(folder.path(), budget).unwrap())))
}

fn continued(prompt: Vec<u32>) -> FakeRequest {
    FakeRequest { will_be_continued: true, ..FakeRequest::new(prompt, 1) }
}

#[test]
fn side_requests_push_no_conversation_out_of_memory_or_off_the_disk_across_restarts() {
    for config in [CONFIG, HYBRID] {
        let mut in_memory = Harness::new(EngineConfig { pages: 16, ..config });
        in_memory.serve(continued(text(0, 640)));
        let folder = TempDir::new().unwrap();
        open(&folder, config, 20).serve(continued(text(0, 640)));
        for seed in 1..20 {
            in_memory.prefill(&text(seed, 200));
            open(&folder, config, 20).prefill(&text(seed, 200));
        }
        assert_eq!(in_memory.prefill(&text(0, 650)), 10);
        assert_eq!(open(&folder, config, 20).prefill(&text(0, 650)), 10);
    }
}

#[test]
fn a_restart_keeps_the_order_of_use() {
    let folder = TempDir::new().unwrap();
    for seed in [0, 1, 2, 0, 3] {
        open(&folder, CONFIG, 12).serve(continued(text(seed, 256)));
    }
    for seed in [0, 2, 3] {
        assert_eq!(open(&folder, CONFIG, 12).prefill(&text(seed, 256)), 1);
    }
}

#[test]
fn the_reasoning_that_a_prewarm_has_replaced_goes_before_older_conversations() {
    let folder = TempDir::new().unwrap();
    for mut harness in [Harness::new(EngineConfig { pages: 12, ..CONFIG }), open(&folder, CONFIG, 12)] {
        harness.serve(continued(text(0, 256)));
        let turn = FakeRequest { prewarm: Some(text(2, 256)), ..continued(text(1, 256)) };
        harness.serve(FakeRequest { prewarm_replaces_reply: true, ..turn });
        harness.drain();
        harness.serve(continued(text(3, 256)));
        if harness.scheduler.cache.tree.capacity() > 12 {
            harness.restart(CONFIG);
        }
        assert_eq!(harness.prefill(&text(0, 256)), 1);
    }
}

#[test]
fn one_line_requests_do_not_cost_a_long_first_turn_its_snapshot() {
    let mut harness = Harness::new(HYBRID);
    harness.serve(FakeRequest::new(text(0, 2000), 1));
    for seed in 1..30 {
        harness.serve(continued(text(seed, 20)));
    }
    assert!(harness.prefill(&text(0, 2010)) <= 10 + 256);
}

#[test]
fn a_long_prefill_leaves_snapshots_for_a_crash_and_for_another_question() {
    let folder = TempDir::new().unwrap();
    let mut harness = open(&folder, HYBRID, 1000);
    harness.submit(FakeRequest::new(text(0, 9000), 1));
    harness.steps(5000 / HYBRID.prefill_chunk);
    drop(harness);
    let mut harness = open(&folder, HYBRID, 1000);
    assert_eq!(harness.prefill(&text(0, 9000)), 9000 - 4096);
    assert_eq!(harness.prefill(&[text(0, 8800), text(1, 200)].concat()), 256);
}

#[test]
fn a_large_snapshot_is_saved_before_it_is_evicted() {
    let save_budget = SaveBudget { snapshot_bytes: 4 << 20, token_bytes: 8 };
    let config = EngineConfig { save_budget, ..HYBRID };
    let folder = TempDir::new().unwrap();
    let mut harness = open(&folder, config, 1000);
    // The harness would save everything after each step, as at the end of a process.
    for seed in 0..40 {
        harness.submit(FakeRequest::new(text(seed, 30), 1));
        assert_eq!(harness.scheduler.step().len(), 1);
    }
    harness.restart(config);
    for seed in 0..40 {
        assert_eq!(harness.prefill(&text(seed, 30)), 1, "prompt {seed}");
    }
}

#[test]
fn a_forgotten_root_leaves_nothing_even_of_a_running_reply_and_other_roots_stay() {
    for config in [CONFIG, HYBRID] {
        let folder = TempDir::new().unwrap();
        let mut harness = open(&folder, config, 1000);
        let files = || folder.path().join("v1/pages").read_dir().unwrap().count();
        let other = FakeRequest { salt: 1, ..FakeRequest::new(text(0, 300), 1) };
        harness.serve(other.clone());
        let others_files = files();
        harness.serve(FakeRequest { prewarm: Some(text(1, 3000)), ..FakeRequest::new(text(0, 300), 1) });
        let running =
            harness.submit(FakeRequest { prewarm: Some(text(2, 99)), ..FakeRequest::new(text(0, 400), 150) });
        harness.steps(20);
        harness.forget(Roots::These([root(0)].into()));
        assert_eq!(files(), others_files);
        harness.drain();
        assert!(running.exact_stats().is_forgotten);
        assert_eq!(files(), others_files);
        assert_eq!(harness.scheduler.cache.tree.idle_pages(), 5);
        assert_eq!(harness.prefill(&text(0, 300)), 300);
        assert_eq!(harness.serve(other).exact_stats().prefilled, 1);
    }
}
