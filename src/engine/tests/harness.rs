//! Drives a scheduler one step at a time, and audits its pages after each.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use fastrand::Rng;

use super::fake::{FakeModel, FakeRequest, Probe, ReplyLog};
use crate::cache::{DiskCache, Roots, SaveBudget};
use crate::engine::config::EngineConfig;
use crate::engine::memory::CacheManager;
use crate::engine::metrics::EngineMetrics;
use crate::engine::schedule::{EndedReply, Scheduler};

pub const CONFIG: EngineConfig = EngineConfig {
    pages: 512,
    state_slots: 0,
    save_budget: SaveBudget { snapshot_bytes: 8, token_bytes: 8 },
    prefill_chunk: 128,
    max_running: 8,
    max_queue: 512,
    draft_tokens: None,
};

/// Texts of different seeds differ from their first token on.
pub fn text(seed: u32, len: usize) -> Vec<u32> {
    let mut rng = Rng::with_seed(seed.into());
    std::iter::once(1000 + seed).chain(std::iter::repeat_with(|| rng.u32(..600))).take(len).collect()
}

pub struct Harness {
    pub scheduler: Scheduler,
    pub probe: Arc<Probe>,
    pub metrics: Arc<EngineMetrics>,
    disk: Option<Arc<DiskCache>>,
}

impl Harness {
    pub fn new(config: EngineConfig) -> Self {
        Self::with_disk(config, None)
    }

    pub fn with_disk(config: EngineConfig, disk: Option<Arc<DiskCache>>) -> Self {
        let probe = Arc::<Probe>::default();
        let metrics = Arc::<EngineMetrics>::default();
        let cache = CacheManager::new(Box::new(FakeModel::new(config, probe.clone())), config, disk.clone());
        let mut scheduler = Scheduler::new(cache, config, metrics.clone());
        // A pre-warm then has every other step beside a reply, so that the clock adds nothing to chance.
        scheduler.background.share = f64::INFINITY;
        scheduler.background.chunk = config.prefill_chunk.min(64);
        Self { scheduler, probe, metrics, disk }
    }

    pub fn submit(&mut self, request: FakeRequest) -> Arc<ReplyLog> {
        self.submit_all(vec![request]).remove(0)
    }

    pub fn submit_all(&mut self, requests: Vec<FakeRequest>) -> Vec<Arc<ReplyLog>> {
        let (jobs, logs) = requests.into_iter().map(FakeRequest::job).unzip();
        self.scheduler.submit(jobs, Instant::now());
        logs
    }

    pub fn step(&mut self) {
        let ended = self.scheduler.step();
        self.finish(ended);
        self.scheduler.audit();
        assert!(!self.probe.is_miswired.load(Relaxed), "the model gets each token's own state");
        // Saving at once means that the disk's thread adds nothing to chance.
        if self.scheduler.cache.has_unsaved() {
            self.scheduler.cache.save_all();
        }
    }

    pub fn steps(&mut self, count: usize) {
        for _ in 0..count {
            self.step();
        }
    }

    /// Returns how many steps it took.
    #[track_caller]
    pub fn step_until(&mut self, mut is_done: impl FnMut(&mut Self) -> bool) -> usize {
        for steps in 0..20_000 {
            if is_done(self) {
                return steps;
            }
            self.step();
        }
        panic!("it never happens");
    }

    #[track_caller]
    pub fn steps_to_first_token(&mut self, reply: &ReplyLog) -> usize {
        self.step_until(|_| reply.rows_seen() > 0)
    }

    #[track_caller]
    pub fn drain(&mut self) {
        self.step_until(|harness| harness.scheduler.queue.sequences.is_empty());
    }

    /// Serves one request to its end.
    #[track_caller]
    pub fn serve(&mut self, request: FakeRequest) -> Arc<ReplyLog> {
        let reply = self.submit(request);
        self.step_until(|_| reply.has_ended());
        reply
    }

    /// How many tokens of this prompt have to be computed.
    #[track_caller]
    pub fn prefill(&mut self, prompt: &[u32]) -> usize {
        self.serve(FakeRequest::new(prompt.to_vec(), 1)).exact_stats().prefilled
    }

    /// Stops, and starts again with empty memory on the same disk.
    pub fn restart(&mut self, config: EngineConfig) {
        let ended = self.scheduler.stop();
        self.finish(ended);
        self.scheduler.cache.save_all();
        *self = Self::with_disk(config, self.disk.clone());
    }

    pub fn forget(&mut self, roots: Roots) {
        self.scheduler.forget(roots, &flume::bounded(1).0);
        self.scheduler.cache.save_all();
    }

    fn finish(&mut self, ended: Vec<EndedReply>) {
        for reply in ended {
            let prewarm = reply.handler.finish(reply.result).and_then(|render| render());
            self.scheduler.submit_prewarm(reply.id, prewarm);
        }
    }
}
