//! Tells a thread that is working or asleep from one that is stuck.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// A task is stuck once it has taken this many times as long as the slowest before it, within the bounds below.
const PATIENCE: u32 = 10;
const LEAST_PATIENCE: Duration = Duration::from_secs(60);
const MOST_PATIENCE: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct Pulse(Mutex<State>);

#[derive(Default)]
struct State {
    busy_since: Option<Instant>,
    slowest: Duration,
}

impl Pulse {
    /// Runs one task of the thread.
    pub fn watch<T>(&self, task: impl FnOnce() -> T) -> T {
        let started = Instant::now();
        self.0.lock().busy_since = Some(started);
        let result = task();
        let mut state = self.0.lock();
        state.busy_since = None;
        state.slowest = state.slowest.max(started.elapsed());
        result
    }

    pub fn is_stuck(&self, now: Instant) -> bool {
        let state = self.0.lock();
        let patience = (state.slowest * PATIENCE).clamp(LEAST_PATIENCE, MOST_PATIENCE);
        state.busy_since.is_some_and(|since| now.duration_since(since) > patience)
    }
}
