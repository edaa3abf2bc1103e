//! Measures what this machine can do at best, for the benchmarks to compare kernels with.

use std::hint::black_box;
use std::time::Instant;

use bytemuck::cast;

use crate::backend::Backend;
use crate::cpu::PREFETCH;
pub use crate::cpu::Recording;
use crate::cpu::simd::{LANES, Simd, with_simd};

#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Operands {
    Bytes,
    Shorts,
    Floats,
}

/// Multiply-adds per second on all threads, from registers.
pub fn arithmetic(backend: &Backend, operands: Operands) -> f64 {
    const ROUNDS: usize = 2_000_000;
    /// Enough to hide the latency, and all that sixteen registers hold with AVX2.
    fn chains<S: Simd>(_: S) -> usize {
        if S::ROOMY { 12 } else { 6 }
    }

    #[inline(always)]
    fn spin<S: Simd, const PER_LANE: usize>(s: S) {
        let mut sums = black_box([s.splat_bits(0); 12]);
        let word = black_box(0x0101_0101);
        for _ in 0..ROUNDS {
            for sum in &mut sums[..chains(s)] {
                // Each result feeds the next product, so that none can be hoisted.
                *sum = match PER_LANE {
                    4 if S::SHORT_SUMS => s.dot(s.splat_bits(0), *sum, word),
                    4 => s.dot(*sum, *sum, word),
                    2 => s.dot_shorts(*sum, *sum, s.splat_bits(word)),
                    _ => cast(s.mul_add(cast(*sum), cast(*sum), cast(*sum))),
                };
            }
        }
        black_box(sums);
    }

    let cpu = &backend.cpu;
    let per_lane = match operands {
        Operands::Bytes => 4,
        Operands::Shorts => 2,
        Operands::Floats => 1,
    };
    let seconds = fastest(|| {
        cpu.pool.run(cpu.pool.threads(), |_| match operands {
            Operands::Bytes => with_simd!(cpu.isa, s => spin::<_, 4>(s)),
            Operands::Shorts => with_simd!(cpu.isa, s => spin::<_, 2>(s)),
            Operands::Floats => with_simd!(cpu.isa, s => spin::<_, 1>(s)),
        });
    });
    (cpu.pool.threads() * ROUNDS * with_simd!(cpu.isa, s => chains(s)) * LANES * per_lane) as f64 / seconds
}

/// Bytes per second that all threads together read from memory.
pub fn bandwidth(backend: &Backend) -> std::io::Result<f64> {
    const BYTES: usize = 1 << 30;
    const PIECE: usize = 1 << 20;
    let cpu = &backend.cpu;
    let pieces = BYTES / PIECE / cpu.arenas.len();
    let mut shares = Vec::new();
    for arena in &cpu.arenas {
        let mut memory = arena.allocate(pieces * PIECE)?;
        memory.bytes_mut().fill(1);
        shares.push(memory);
    }
    let seconds = fastest(|| {
        cpu.pool.run(shares.len() * pieces, |piece| {
            with_simd!(cpu.isa, s => {
                let mut sum = s.splat_bits(0);
                for line in shares[piece / pieces].bytes()[piece % pieces * PIECE..][..PIECE].as_chunks::<64>().0 {
                    s.prefetch(line.as_ptr().wrapping_add(PREFETCH));
                    sum = s.or(sum, cast(*line));
                }
                black_box(sum);
            });
        });
    });
    Ok((shares.len() * pieces * PIECE) as f64 / seconds)
}

/// Runs `work` on this thread alone, cut up as it is for the backend's threads, and times each task.
pub fn record(backend: &Backend, work: impl FnOnce()) -> Recording {
    backend.cpu.pool.record(work)
}

/// The shortest of a few runs, in seconds.
pub fn fastest(mut run: impl FnMut()) -> f64 {
    let timed = |_| {
        let start = Instant::now();
        run();
        start.elapsed().as_secs_f64()
    };
    (0..7).map(timed).fold(f64::MAX, f64::min)
}
