//! Pages come back from the disk at a bounded pace, and the disk is mended from memory.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use ruminate_kernels::PAGE_TOKENS;
use tempfile::TempDir;

use super::fake::{FakeModel, FakeRequest, PAGE_BYTES};
use super::harness::{CONFIG, Harness, text};
use crate::cache::{DiskCache, Tree, TreePath};
use crate::engine::memory::offload::Offloader;

fn harness(folder: &TempDir) -> Harness {
    Harness::with_disk(CONFIG, Some(Arc::new(DiskCache::open(folder.path(), 1 << 30).unwrap())))
}

fn page_files(folder: &TempDir) -> Vec<PathBuf> {
    folder.path().join("v1/pages").read_dir().unwrap().map(|entry| entry.unwrap().path()).collect()
}

#[test]
fn all_sequences_share_one_budget_and_a_short_restore_does_not_wait() {
    let folder = TempDir::new().unwrap();
    let mut harness = harness(&folder);
    let prompts = [20, 20, 20, 1].into_iter().zip(0..).map(|(pages, seed)| text(seed, pages * PAGE_TOKENS));
    for prompt in prompts.clone() {
        harness.prefill(&prompt);
    }
    harness.restart(CONFIG);
    harness.scheduler.restore_bytes = 4 * PAGE_BYTES;
    let replies: Vec<_> = prompts.map(|prompt| harness.submit(FakeRequest::new(prompt, 1))).collect();
    assert_eq!(harness.steps_to_first_token(&replies[3]), 1);
    harness.step_until(|harness| {
        assert!(harness.probe.imports.swap(0, Relaxed) <= 4);
        harness.scheduler.queue.sequences.is_empty()
    });
    for reply in replies {
        assert_eq!(reply.exact_stats().prefilled, 1);
    }
}

#[test]
fn a_long_history_is_saved_a_budget_at_a_time() {
    let folder = TempDir::new().unwrap();
    let disk = Arc::new(DiskCache::open(folder.path(), 1 << 30).unwrap());
    let model = FakeModel::new(CONFIG, Arc::default());
    let mut tree = Tree::new(10);
    let mut path = TreePath::new(blake3::hash(b"root"));
    assert!(tree.reserve(&mut path, 10 * PAGE_TOKENS));
    tree.commit(&mut path, &text(1, 10 * PAGE_TOKENS));
    let mut offloader = Offloader::new(disk.clone(), 4 * PAGE_BYTES);
    offloader.offer(&tree, &path, 0..10);
    for expected in [4, 8, 10] {
        offloader.save_some(&tree, &model);
        offloader.save_some(&tree, &model);
        offloader.renew_budget();
        disk.flush();
        assert_eq!(page_files(&folder).len(), expected);
    }
}

#[test]
fn files_removed_from_outside_are_written_again_from_memory() {
    for removes_the_folder in [false, true] {
        let folder = TempDir::new().unwrap();
        let mut harness = harness(&folder);
        harness.prefill(&text(1, 300));
        for file in page_files(&folder) {
            fs::remove_file(file).unwrap();
        }
        if removes_the_folder {
            fs::remove_dir_all(folder.path()).unwrap();
        }
        assert_eq!(harness.prefill(&text(1, 400)), 100);
        harness.restart(CONFIG);
        assert_eq!(harness.prefill(&text(1, 400)), 1);
    }
}

#[test]
fn a_file_that_is_gone_is_a_miss_and_is_written_again() {
    let folder = TempDir::new().unwrap();
    let mut harness = harness(&folder);
    harness.prefill(&text(1, 300));
    harness.restart(CONFIG);
    for file in page_files(&folder) {
        fs::remove_file(file).unwrap();
    }
    assert_eq!(harness.prefill(&text(1, 300)), 300);
    harness.restart(CONFIG);
    assert_eq!(harness.prefill(&text(1, 300)), 1);
}

#[cfg(unix)]
#[test]
fn a_passing_error_is_a_miss_and_forgets_nothing() {
    let folder = TempDir::new().unwrap();
    let mut harness = harness(&folder);
    harness.prefill(&text(1, 300));
    harness.restart(CONFIG);
    // A link to itself makes every path below it fail, for root too, and not as a missing file does.
    let pages = folder.path().join("v1/pages");
    let aside = folder.path().join("aside");
    fs::rename(&pages, &aside).unwrap();
    std::os::unix::fs::symlink(&pages, &pages).unwrap();
    assert_eq!(harness.prefill(&text(1, 300)), 300);

    harness.restart(CONFIG);
    fs::remove_file(&pages).unwrap();
    fs::rename(&aside, &pages).unwrap();
    assert_eq!(harness.prefill(&text(1, 300)), 1);
}
