//! The workers' own source, compiled against loom.
//!
//! Loom fails a model on a deadlock, such as a lost wake-up, and on two accesses to a cell that nothing
//! orders, such as a task that outlives its job.

#[allow(clippy::duplicate_mod, reason = "the same source on other primitives is the point")]
#[path = "workers.rs"]
mod modelled;

mod sync {
    pub use loom::sync::{Arc, Mutex, atomic};
    pub use loom::thread;

    /// Looks once, so that both finding work and falling asleep are explored.
    pub fn spin_until(done: impl Fn() -> bool) -> bool {
        done()
    }
}

use loom::cell::UnsafeCell;
use modelled::Workers;

use super::partition::Schedule;
use crate::cpu::topology::Team;

/// A count that is not atomic.
#[derive(Default)]
struct PlainCounter(UnsafeCell<usize>);

// SAFETY: loom runs one thread at a time, and reports any access that would have been a race.
unsafe impl Sync for PlainCounter {}

impl PlainCounter {
    fn increment(&self) -> usize {
        // SAFETY: as for `Sync`; the pointer is to the cell's live value.
        self.0.with_mut(|count| unsafe {
            *count += 1;
            *count
        })
    }
}

fn explore(threads: usize, teams: usize, preemptions: usize, jobs: &'static [Schedule]) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(preemptions);
    builder.check(move || {
        let workers = Workers::new(threads, &vec![Team::default(); teams]).unwrap();
        for &schedule in jobs {
            let counters: [PlainCounter; 3] = Default::default();
            for counter in &counters {
                counter.increment();
            }
            workers.run(counters.len(), schedule, &|task| {
                counters[task].increment();
            });
            assert_eq!(counters.each_ref().map(PlainCounter::increment), [3, 3, 3]);
        }
    });
}

#[test]
fn a_late_worker_never_takes_one_job_for_the_next() {
    explore(2, 1, 3, &[Schedule::Guided, Schedule::Dynamic]);
}

#[test]
fn two_workers_run_each_task_once_and_then_end() {
    explore(3, 2, 2, &[Schedule::Guided]);
}
