//! A thread pool for ops that last microseconds: workers spin between ops and sleep when idle.

mod disjoint;
#[cfg(test)]
mod model;
mod sync;
#[cfg(test)]
mod tests;
mod workers;

use std::sync::OnceLock;

pub use disjoint::Disjoint;
use workers::{Claim, Workers};

pub struct Pool(Workers);

impl Pool {
    pub fn new(threads: usize) -> std::io::Result<Self> {
        Workers::new(threads).map(Self)
    }

    pub fn threads(&self) -> usize {
        self.0.threads()
    }

    /// Calls `task` once for each index below `count`. A task must not use the pool.
    pub fn run(&self, count: usize, task: impl Fn(usize) + Sync) {
        self.0.run(count, Claim::Runs, task);
    }

    /// The results of `task`, in order. For long tasks, which threads take one at a time.
    pub fn map<T: Send + Sync>(&self, count: usize, task: impl Fn(usize) -> T + Sync) -> Vec<T> {
        let results: Vec<OnceLock<T>> = (0..count).map(|_| OnceLock::new()).collect();
        self.0.run(count, Claim::Singly, |index| drop(results[index].set(task(index))));
        results.into_iter().filter_map(OnceLock::into_inner).collect()
    }

    /// Calls `task` with each run of `len` items and that run's index.
    pub fn chunks<T: Send>(&self, items: &mut [T], len: usize, task: impl Fn(usize, &mut [T]) + Sync) {
        let total = items.len();
        let items = Disjoint::new(items);
        self.run(total.div_ceil(len), |index| {
            // SAFETY: each index is run once, and the runs of two indices do not overlap.
            task(index, unsafe { items.part(index * len, len.min(total - index * len)) });
        });
    }
}
