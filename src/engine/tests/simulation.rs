//! Random workloads on a small cache. Every logit that any handler sees must be exactly the reference's.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use fastrand::Rng;
use ruminate_kernels::PAGE_TOKENS;
use tempfile::TempDir;

use super::fake::{FakeDrafts, FakeRequest, PAGE_BYTES, ReplyLog, root};
use super::harness::{CONFIG, Harness};
use crate::Error;
use crate::cache::{DiskCache, Roots};
use crate::engine::config::{EngineConfig, SLOTS_TO_RUN};

const DRAFTS: [FakeDrafts; 4] =
    [FakeDrafts::Right(1.0), FakeDrafts::Right(0.0), FakeDrafts::Right(0.6), FakeDrafts::Layer];

/// How often each thing happened, so that the test cannot pass by never meeting it.
#[derive(Debug, Default)]
struct Coverage {
    finished: u64,
    cancelled: u64,
    preemptions: u64,
    cached_tokens: u64,
    disk_tokens: u64,
    prewarm_tokens: u64,
    draft_tokens: u64,
    accepted_draft_tokens: u64,
}

impl Coverage {
    fn add(&mut self, harness: &Harness) {
        self.finished += harness.metrics.finished.load(Relaxed);
        self.cancelled += harness.metrics.cancelled.load(Relaxed);
        self.preemptions += harness.scheduler.queue.preemptions;
        self.cached_tokens += harness.metrics.cached_tokens.load(Relaxed);
        self.disk_tokens += harness.metrics.disk_tokens.load(Relaxed);
        self.prewarm_tokens += harness.metrics.prewarm_tokens.load(Relaxed);
        self.draft_tokens += harness.metrics.draft_tokens.load(Relaxed);
        self.accepted_draft_tokens += harness.metrics.accepted_draft_tokens.load(Relaxed);
    }
}

/// Part of an earlier sequence and perhaps some new tokens, of at most `most` in all.
fn fork(rng: &mut Rng, known: &[Vec<u32>], most: usize) -> Vec<u32> {
    let mut tokens = known[rng.usize(..known.len())].clone();
    if rng.bool() {
        tokens.truncate(rng.usize(1..=tokens.len()));
    }
    let new = rng.usize(..3) * rng.usize(..80);
    tokens.extend((0..new).map(|_| rng.u32(..3)));
    tokens.truncate(most);
    tokens
}

fn random_request(rng: &mut Rng, known: &mut Vec<Vec<u32>>, capacity: usize) -> Vec<FakeRequest> {
    let prompt = fork(rng, known, capacity - 1);
    let choices = if rng.u8(..4) == 0 { rng.usize(2..8) } else { 1 };
    let resume_points: Vec<usize> = (0..rng.usize(..4)).map(|_| rng.usize(..=prompt.len())).collect();
    let conversation = rng.bool().then(|| rng.u8(..3));
    let is_prewarm = rng.u8(..10) == 0;
    let salt = u8::from(rng.u8(..8) == 0);
    let mut requests = Vec::new();
    for _ in 0..choices {
        let request = FakeRequest {
            prompt: prompt.clone(),
            resume_points: resume_points.clone(),
            max_tokens: rng.usize(1..100).min(capacity - prompt.len()),
            scores_prompt: rng.u8(..10) == 0,
            seed: rng.u64(..3),
            handler_fails: !is_prewarm && rng.u8(..20) == 0,
            prewarm: (rng.u8(..3) == 0).then(|| fork(rng, known, capacity - 1)),
            prewarm_replaces_reply: rng.bool(),
            conversation,
            will_be_continued: rng.bool(),
            is_prewarm,
            salt,
            drafts: DRAFTS.get(rng.usize(..=DRAFTS.len())).copied(),
        };
        known.push(request.reference().tokens);
        known.extend(request.prewarm.clone());
        requests.push(request);
    }
    requests
}

fn check(reply: &ReplyLog, seed: u64) {
    let expected = reply.request.reference().rows;
    let rows = reply.rows.lock();
    assert!(expected.starts_with(&rows), "seed {seed} gave a wrong logit");
    match reply.result.lock().clone().expect("every reply ends") {
        Ok(_) if reply.has_hung_up.load(Relaxed) => {}
        Err(Error::Stopped) => {}
        result => {
            assert_eq!(result.is_err(), reply.request.handler_fails, "seed {seed}: {result:?}");
            assert_eq!(rows.len(), expected.len(), "seed {seed} cut a reply short");
        }
    }
}

fn simulate(seed: u64, state_slots: usize, seen: &mut Coverage) {
    let mut rng = Rng::with_seed(seed);
    let config = EngineConfig {
        pages: rng.usize(2..14),
        state_slots,
        prefill_chunk: [3, 50, 64, 200][rng.usize(..4)],
        max_running: rng.usize(1..9),
        max_queue: usize::MAX,
        draft_tokens: Some([0, 1, 3, 20][rng.usize(..4)]),
        ..CONFIG
    };
    let folder = TempDir::new().unwrap();
    // The smaller disk holds a dozen pages, so it evicts too.
    let budget = [50_000, 5_000_000][rng.usize(..2)];
    let disk = rng.bool().then(|| Arc::new(DiskCache::open(folder.path(), budget).unwrap()));
    let mut harness = Harness::with_disk(config, disk);
    let mut known = vec![vec![0], vec![1], vec![2]];
    let mut replies: Vec<Arc<ReplyLog>> = Vec::new();
    for _ in 0..500 {
        harness.scheduler.restore_bytes = [1, 2 * PAGE_BYTES, usize::MAX][rng.usize(..3)];
        let open: Vec<_> = replies.iter().filter(|reply| !reply.has_ended()).cloned().collect();
        match rng.u16(..400) {
            0..40 if open.len() < 12 => {
                let requests = random_request(&mut rng, &mut known, config.pages * PAGE_TOKENS);
                replies.extend(harness.submit_all(requests));
            }
            40..55 if !open.is_empty() => open[rng.usize(..open.len())].has_hung_up.store(true, Relaxed),
            55..60 => harness.probe.failures.store(1, Relaxed),
            60 => {
                seen.add(&harness);
                harness.restart(config);
            }
            61 => harness.forget(Roots::These([root(rng.u8(..2))].into())),
            _ => {}
        }
        harness.step();
    }
    harness.drain();
    assert_eq!(harness.scheduler.cache.tree.held_pages(), 0, "seed {seed} leaked a page");
    harness.forget(Roots::These([root(0), root(1)].into()));
    assert_eq!(harness.scheduler.cache.tree.idle_pages(), 0, "seed {seed} did not forget a page");
    let files = folder.path().join("v1/pages").read_dir().map_or(0, Iterator::count);
    assert_eq!(files, 0, "seed {seed} did not forget a file");
    for reply in &replies {
        check(reply, seed);
    }
    seen.add(&harness);
}

fn simulate_all(state_slots: &[usize]) -> Coverage {
    let mut seen = Coverage::default();
    for (seed, &slots) in (0..60).zip(state_slots.iter().cycle()) {
        simulate(seed, slots, &mut seen);
    }
    assert!(seen.finished.min(seen.cancelled).min(seen.preemptions) > 100, "{seen:?}");
    assert!(seen.cached_tokens.min(seen.disk_tokens).min(seen.prewarm_tokens) > 1000, "{seen:?}");
    seen
}

#[test]
fn any_interleaving_gives_exactly_the_logits_of_a_run_alone() {
    let seen = simulate_all(&[0]);
    assert!((10_000..seen.draft_tokens / 2).contains(&seen.accepted_draft_tokens), "{seen:?}");
}

#[test]
fn any_interleaving_is_exact_with_recurrent_state_too() {
    let seen = simulate_all(&[SLOTS_TO_RUN, 6, 12, 40, 200]);
    assert!((5_000..seen.draft_tokens * 2 / 3).contains(&seen.accepted_draft_tokens), "{seen:?}");
}
