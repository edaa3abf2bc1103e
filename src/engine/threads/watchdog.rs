//! Tells a thread that is working or asleep from one that is stuck.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// A task is stuck once it has taken this many times as long as the slowest before it, within the bounds below.
const STALL_FACTOR: u32 = 10;
const MIN_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_TIMEOUT: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct Watchdog(Mutex<Activity>);

#[derive(Default)]
struct Activity {
    busy_since: Option<Instant>,
    slowest: Duration,
}

impl Watchdog {
    /// Runs one task of the thread.
    pub fn watch<T>(&self, task: impl FnOnce() -> T) -> T {
        let started = Instant::now();
        self.0.lock().busy_since = Some(started);
        let result = task();
        let mut activity = self.0.lock();
        activity.busy_since = None;
        activity.slowest = activity.slowest.max(started.elapsed());
        result
    }

    pub fn is_stuck(&self, now: Instant) -> bool {
        let activity = self.0.lock();
        let timeout = (activity.slowest * STALL_FACTOR).clamp(MIN_TIMEOUT, MAX_TIMEOUT);
        activity.busy_since.is_some_and(|since| now.duration_since(since) > timeout)
    }
}
