//! Many tokens times a band of quantised weights, which is unpacked once for all of them.
//!
//! Formats whose codes and scales have the same form share these tiles. While they run from the cache, the next
//! band is fetched from memory.

use std::cell::RefCell;

use bytemuck::{cast, cast_slice, cast_slice_mut};

use super::activations::{Activations, GROUP, Group};
use super::dots::add_group;
use super::panels::{BAND, PanelBlock};
use super::quant::Quant;
use crate::cpu::simd::{Isa, LANES, Simd, Vector, scoped, unrolled, with_simd};

/// Writes each group of the band's two panels in the form of [`Quant::Expanded`].
#[inline(always)]
pub fn expand<S: Simd, B: Quant>(s: S, band: &[u8], out: &mut [Vector]) {
    let vectors = B::Expanded::BYTES / 4;
    let out: &mut [S::Ints] = cast_slice_mut(out);
    for (block, out) in band.chunks_exact(LANES * B::BYTES).zip(out.chunks_exact_mut(B::GROUPS * vectors)) {
        let block = PanelBlock(s, block);
        unrolled!(group in B::GROUPS, if S::UNROLLS, {
            let out = &mut out[group * vectors..][..vectors];
            for quad in 0..8 {
                out[quad] = B::codes(block, group, quad);
            }
            for part in 0..B::PARTS {
                out[8 + part] = cast(B::scale(block, group * B::PARTS + part));
                if B::HAS_OFFSET {
                    out[8 + B::PARTS + part] = cast(B::offset(block, group * B::PARTS + part));
                }
            }
        });
    }
}

/// Sets `out[i]` to the band's rows times row `tokens[i]` of `x`. `expand` must write the band as `E`.
#[inline(never)]
pub fn multiply<E: Quant>(
    isa: Isa,
    band: &[u8],
    expand: &dyn Fn(&mut [Vector]),
    x: &Activations,
    tokens: &[u32],
    out: &mut [[f32; BAND]],
) {
    thread_local!(static SCRATCH: RefCell<Vec<Vector>> = RefCell::default());
    SCRATCH.with_borrow_mut(|scratch| {
        let len = 2 * x.floats.cols / GROUP * E::BYTES / 4;
        scratch.resize(scratch.len().max(len), Vector([0; LANES]));
        expand(&mut scratch[..len]);
        with_simd!(isa, s => tiled::<_, E>(s, band, cast_slice(&scratch[..len]), x, tokens, out));
    });
}

#[inline(always)]
fn tiled<S: Simd, E: Quant>(
    s: S,
    band: &[u8],
    expanded: &[u8],
    x: &Activations,
    mut tokens: &[u32],
    mut out: &mut [[f32; BAND]],
) {
    // Sixteen-bit sums take a register more for each product.
    let tiles = tokens.len().div_ceil(if S::MANY_REGISTERS && !S::SHORT_SUMS { 6 } else { 4 });
    let steps = tiles * x.floats.cols / GROUP * if S::MANY_REGISTERS { 1 } else { 2 };
    let step = band.len().div_ceil(steps);
    let mut tile = ExpandedBand { expanded, x, next_band: band.as_ptr_range().end, step };
    for tiles_left in (1..=tiles).rev() {
        // Tiles of nearly equal size, as a small one would wait on its own sums.
        let count = if S::MANY_REGISTERS { tokens.len().div_ceil(tiles_left) } else { tokens.len().min(4) };
        let own = &tokens[..count];
        match count {
            6 if const { S::MANY_REGISTERS && !S::SHORT_SUMS } => {
                scoped!(s, tile.run::<S, E, 2, 6>(s, own, out))
            }
            5 if const { S::MANY_REGISTERS && !S::SHORT_SUMS } => {
                scoped!(s, tile.run::<S, E, 2, 5>(s, own, out))
            }
            3 | 4 if S::MANY_REGISTERS => scoped!(s, tile.run::<S, E, 2, 4>(s, own, out)),
            _ if S::MANY_REGISTERS => scoped!(s, tile.run::<S, E, 2, 2>(s, own, out)),
            3 | 4 => scoped!(s, tile.run::<S, E, 1, 4>(s, own, out)),
            _ => scoped!(s, tile.run::<S, E, 1, 2>(s, own, out)),
        }
        tokens = &tokens[count..];
        out = &mut out[count..];
    }
}

struct ExpandedBand<'a> {
    expanded: &'a [u8],
    x: &'a Activations<'a>,
    /// How far the next band has been asked for, and the bytes of it to ask for with each group.
    next_band: *const u8,
    step: usize,
}

impl ExpandedBand<'_> {
    /// `P` panels at a time against up to `T` tokens. The last token fills the places that are left.
    #[inline(always)]
    fn run<S: Simd, E: Quant, const P: usize, const T: usize>(
        &mut self,
        s: S,
        tokens: &[u32],
        out: &mut [[f32; BAND]],
    ) {
        let groups = self.x.floats.cols / GROUP;
        let group_bytes = LANES * E::BYTES;
        let mut inputs: [&[Group]; T] = [&[]; T];
        for t in 0..T {
            inputs[t] = &self.x.groups(tokens[t.min(tokens.len() - 1)] as usize)[..groups];
        }
        let mut ahead = self.next_band;
        let step = self.step;
        for first in (0..2).step_by(P) {
            let panel =
                |p: usize| self.expanded[(first + p) * groups * group_bytes..].chunks_exact(group_bytes);
            let mut sums = [[s.splat(0.0); P]; T];
            for (group, (one, last)) in (0..groups).zip(panel(0).zip(panel(P - 1))) {
                s.prefetch_all(ahead, step);
                ahead = ahead.wrapping_add(step);
                let mut fields = [PanelBlock(s, one); P];
                fields[P - 1].1 = last;
                let mut x = [&inputs[0][group]; T];
                for t in 0..T {
                    x[t] = &inputs[t][group];
                }
                add_group::<S, E, P, T>(fields, 0, x, &mut sums);
            }
            for t in 0..T {
                for p in 0..if t < tokens.len() { P } else { 0 } {
                    out[t].as_chunks_mut::<LANES>().0[first + p] = cast(sums[t][p]);
                }
            }
        }
        self.next_band = ahead;
    }
}
