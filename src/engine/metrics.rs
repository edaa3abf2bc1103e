//! Counters and gauges, for other threads to read.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// What the engine has done, and what it holds now. No decision is made from these numbers.
#[derive(Default)]
pub struct EngineMetrics {
    pub request_prefill_tokens: AtomicU64,
    pub prewarm_tokens: AtomicU64,
    pub cached_tokens: AtomicU64,
    pub disk_tokens: AtomicU64,
    pub generated_tokens: AtomicU64,
    pub draft_tokens: AtomicU64,
    pub accepted_draft_tokens: AtomicU64,
    pub finished: AtomicU64,
    pub cancelled: AtomicU64,
    pub failed: AtomicU64,
    pub preemptions: AtomicU64,
    pub running: AtomicU64,
    /// Pre-warms in the queue, and ended replies that may yet ask for one.
    pub pending_prewarms: AtomicU64,
    pub held_pages: AtomicU64,
    pub idle_pages: AtomicU64,
    pub snapshots: AtomicU64,
}

pub fn count(counter: &AtomicU64, amount: usize) {
    counter.fetch_add(amount as u64, Relaxed);
}
