//! Loops that run the CPU at its peak, for the kernel benchmark to time. The product does not use them.
//!
//! They live in this crate because they need its `unsafe` SIMD, its pinned threads and its NUMA arenas.

use std::hint::black_box;

use bytemuck::cast;

use crate::backend::Backend;
use crate::cpu::PREFETCH;
use crate::cpu::simd::{LANES, Simd, with_simd};

#[derive(Clone, Copy, Debug)]
pub enum Operands {
    Bytes,
    Shorts,
    Floats,
}

/// Multiplies and adds in registers on every thread, and returns the number of multiply-adds.
pub fn multiply_add(backend: &Backend, operands: Operands) -> usize {
    const ROUNDS: usize = 2_000_000;
    /// Independent sums: enough to hide the latency, and all that sixteen registers hold with AVX2.
    fn chains<S: Simd>(_: S) -> usize {
        if S::MANY_REGISTERS { 12 } else { 6 }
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
    cpu.pool.run(cpu.pool.threads(), |_| match operands {
        Operands::Bytes => with_simd!(cpu.isa, s => spin::<_, 4>(s)),
        Operands::Shorts => with_simd!(cpu.isa, s => spin::<_, 2>(s)),
        Operands::Floats => with_simd!(cpu.isa, s => spin::<_, 1>(s)),
    });
    cpu.pool.threads() * ROUNDS * with_simd!(cpu.isa, s => chains(s)) * LANES * per_lane
}

/// Allocates a gigabyte. The returned function reads it with every thread, and returns the number of bytes.
pub fn memory_reader(backend: &Backend) -> std::io::Result<impl Fn() -> usize> {
    const BYTES: usize = 1 << 30;
    const PIECE: usize = 1 << 20;
    let cpu = &backend.cpu;
    let pieces = BYTES / PIECE / cpu.arenas.len();
    let mut by_node = Vec::new();
    for arena in &cpu.arenas {
        let mut memory = arena.allocate(pieces * PIECE)?;
        memory.bytes_mut().fill(1);
        by_node.push(memory);
    }
    Ok(move || {
        cpu.pool.run(by_node.len() * pieces, |piece| {
            let bytes = &by_node[piece / pieces].bytes()[piece % pieces * PIECE..][..PIECE];
            with_simd!(cpu.isa, s => {
                let mut sum = s.splat_bits(0);
                for line in bytes.as_chunks::<64>().0 {
                    s.prefetch(line.as_ptr().wrapping_add(PREFETCH));
                    sum = s.or(sum, cast(*line));
                }
                black_box(sum);
            });
        });
        by_node.len() * pieces * PIECE
    })
}
