//! Times every task of every dispatch on one core, and models how long many cores would take over them.
//!
//! The model replays the pool's own [`Deal`]. It knows of serial work, of uneven tasks and of a cost for each
//! dispatch. It knows nothing of memory bandwidth, caches or clocks, so it is a bound and not a forecast.

use std::time::Instant;

use super::deal::{Claim, Deal};

/// Assumed, for posting a job to every worker and hearing back from the last.
pub const DISPATCH_SECONDS: f64 = 3e-6;

pub struct Dispatch {
    pub claim: Claim,
    /// By task.
    pub seconds: Vec<f64>,
}

impl Dispatch {
    /// Runs the tasks on this thread.
    pub fn time(count: usize, claim: Claim, task: &dyn Fn(usize)) -> Self {
        let mut last = Instant::now();
        let timed = |index| {
            task(index);
            let start = std::mem::replace(&mut last, Instant::now());
            (last - start).as_secs_f64()
        };
        Self { claim, seconds: (0..count).map(timed).collect() }
    }

    fn modelled_seconds(&self, threads: usize) -> f64 {
        let deal = Deal::new(self.seconds.len(), self.claim, threads, 1);
        if deal.threads <= 1 {
            return self.seconds.iter().sum();
        }
        // Each run goes to the thread that is free first.
        let mut clocks = vec![0.0; deal.threads];
        for run in (0..).map(|number| deal.run(0, number)).take_while(|run| !run.is_empty()) {
            clocks[0] += self.seconds[run].iter().sum::<f64>();
            clocks.sort_by(f64::total_cmp);
        }
        clocks[deal.threads - 1] + DISPATCH_SECONDS
    }
}

/// Some work, as it was cut up for a number of threads.
pub struct Recording {
    pub(super) threads: usize,
    /// Outside any task.
    pub serial_seconds: f64,
    pub(super) dispatches: Vec<Dispatch>,
}

impl Recording {
    pub(super) fn new(threads: usize, seconds: f64, dispatches: Vec<Dispatch>) -> Self {
        let mut recording = Self { threads, serial_seconds: 0.0, dispatches };
        recording.serial_seconds = seconds - recording.measured_seconds();
        recording
    }

    pub fn dispatches(&self) -> usize {
        self.dispatches.len()
    }

    /// On one core.
    pub fn measured_seconds(&self) -> f64 {
        self.serial_seconds + self.dispatches.iter().flat_map(|dispatch| &dispatch.seconds).sum::<f64>()
    }

    /// With a core for each thread.
    pub fn modelled_seconds(&self) -> f64 {
        let parallel = self.dispatches.iter().map(|dispatch| dispatch.modelled_seconds(self.threads));
        self.serial_seconds + parallel.sum::<f64>()
    }
}
