//! The primitives that the workers are built from. `loom_tests.rs` has a module of its own with these names.

pub use std::sync::{Arc, Mutex, atomic};
pub use std::thread;
use std::time::{Duration, Instant};

/// How long a worker spins: longer than the gap between two decode steps.
const SPIN: Duration = Duration::from_millis(2);

/// Spins until `done`, and returns false if [`SPIN`] passed first.
pub fn spin_until(done: impl Fn() -> bool) -> bool {
    if done() {
        return true;
    }
    let start = Instant::now();
    while start.elapsed() < SPIN {
        for _ in 0..200 {
            if done() {
                return true;
            }
            std::hint::spin_loop();
        }
        thread::yield_now();
    }
    false
}
