//! A thread pool for ops that last microseconds: workers spin between ops and sleep when idle.

mod disjoint;
#[cfg(test)]
mod loom_tests;
mod partition;
mod sync;
#[cfg(test)]
mod tests;
mod uninit;
mod workers;

use std::ops::Range;
use std::sync::OnceLock;

use bytemuck::Pod;
pub use disjoint::DisjointSlice;
use partition::Schedule;
pub use uninit::UninitVec;
use workers::Workers;

use super::topology::Team;

pub struct Pool {
    workers: Workers,
    teams: usize,
}

impl Pool {
    pub fn new(threads: usize, teams: &[Team]) -> std::io::Result<Self> {
        Ok(Self { workers: Workers::new(threads, teams)?, teams: teams.len() })
    }

    pub fn threads(&self) -> usize {
        self.workers.threads()
    }

    /// Calls `task` once for each index below `count`. A task must not use the pool.
    pub fn run(&self, count: usize, task: impl Fn(usize) + Sync) {
        self.workers.run(count, Schedule::Guided, &task);
    }

    /// The results of `task`, in order. Threads take one task at a time, which suits long tasks.
    pub fn map<T: Send + Sync>(&self, count: usize, task: impl Fn(usize) -> T + Sync) -> Vec<T> {
        let results: Vec<OnceLock<T>> = (0..count).map(|_| OnceLock::new()).collect();
        self.workers.run(count, Schedule::Dynamic, &|index| drop(results[index].set(task(index))));
        results.into_iter().filter_map(OnceLock::into_inner).collect()
    }

    /// Calls `task` with each run of `len` items and that run's index.
    pub fn chunks<T: Send>(&self, items: &mut [T], len: usize, task: impl Fn(usize, &mut [T]) + Sync) {
        let total = items.len();
        let items = DisjointSlice::new(items);
        self.run(total.div_ceil(len), |index| {
            // SAFETY: each index is run once, and the runs of two indices do not overlap.
            task(index, unsafe { items.part(index * len, len.min(total - index * len)) });
        });
    }

    /// As [`Self::chunks`], on `total` new items. Each run is zeroed by the thread that then fills it.
    pub fn fill<T: Pod + Send>(
        &self,
        total: usize,
        len: usize,
        task: impl Fn(usize, &mut [T]) + Sync,
    ) -> Vec<T> {
        let items = UninitVec::new(total);
        self.run(total.div_ceil(len), |index| {
            // SAFETY: each index is run once, and the runs of two indices do not overlap.
            task(index, unsafe { items.zeroed(index * len, len.min(total - index * len)) });
        });
        // SAFETY: the runs cover the items.
        unsafe { items.finish() }
    }

    /// Calls `task` with each row and column. A team has [the same columns](Self::columns_of) in every row, and
    /// in every grid that is as wide, so what a column reads can lie on that team's memory node.
    pub fn grid(&self, rows: usize, columns: usize, task: impl Fn(usize, usize) + Sync) {
        let width = columns.div_ceil(self.teams);
        self.run(self.teams * rows * width, |index| {
            let column = index / (rows * width) * width + index % width;
            if column < columns {
                task(index / width % rows, column);
            }
        });
    }

    pub fn columns_of(&self, team: usize, columns: usize) -> Range<usize> {
        let width = columns.div_ceil(self.teams);
        columns.min(team * width)..columns.min((team + 1) * width)
    }
}
