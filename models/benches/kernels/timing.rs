//! Best-of-several timings, and this machine's peaks.

use std::time::Instant;

use ruminate_kernels::Backend;
use ruminate_kernels::peak::{self, Operands};

const RUNS: usize = 7;

/// The shortest of a few runs, in seconds.
pub fn fastest(mut run: impl FnMut()) -> f64 {
    let timed = |_| {
        let start = Instant::now();
        run();
        start.elapsed().as_secs_f64()
    };
    (0..RUNS).map(timed).fold(f64::MAX, f64::min)
}

/// Multiply-adds per second on all threads, from registers.
pub fn peak_arithmetic(backend: &Backend, operands: Operands) -> f64 {
    best_rate(|| peak::multiply_add(backend, operands))
}

/// Bytes per second that all threads together read from memory.
pub fn peak_bandwidth(backend: &Backend) -> std::io::Result<f64> {
    peak::memory_reader(backend).map(best_rate)
}

/// `run` returns how much work it did.
fn best_rate(run: impl Fn() -> usize) -> f64 {
    let mut work = 0;
    let seconds = fastest(|| work = run());
    work as f64 / seconds
}
