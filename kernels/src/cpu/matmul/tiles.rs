//! One band of weights times some tokens, in tiles that stay in registers.
//!
//! A token's result does not depend on which others share its tile, so batching changes no bit.

use std::sync::atomic::{Ordering, compiler_fence};

use bytemuck::cast;

use super::activations::{Activations, GROUP, Group};
use super::dots::add_group;
use super::panels::{BAND, PREFETCH, PanelBlock};
use super::quant::Quant;
use super::{expanded, floats, formats};
use crate::cpu::simd::{CACHE_LINE, Isa, LANES, Simd, each, scoped, unrolled, with_simd};
use crate::format::Format;

/// Up to this many tokens read quantised weights as they are packed.
const FEW_TOKENS: usize = 8;

/// Sets `out[i]` to the band's rows times row `tokens[i]` of `x`.
pub fn multiply(
    isa: Isa,
    format: Format,
    band: &[u8],
    x: &Activations,
    tokens: &[u32],
    out: &mut [[f32; BAND]],
) {
    let product = match format {
        Format::F32 => floats::multiply::<floats::F32>,
        Format::F16 => floats::multiply::<floats::F16>,
        Format::BF16 => floats::multiply::<floats::Bf16>,
        Format::Fp8 => floats::multiply::<floats::Fp8>,
        Format::Q4_0 => integers::<formats::Q40>,
        Format::Q4_1 => integers::<formats::Q41>,
        Format::Q5_0 => integers::<formats::Q50>,
        Format::Q5_1 => integers::<formats::Q51>,
        Format::Q8_0 => integers::<formats::Q80>,
        Format::Q2_K => integers::<formats::Q2K>,
        Format::Q3_K => integers::<formats::Q3K>,
        Format::Q4_K => integers::<formats::Q4K>,
        Format::Q5_K => integers::<formats::Q5K>,
        Format::Q6_K => integers::<formats::Q6K>,
        Format::IQ4_NL => integers::<formats::Iq4Nl>,
        Format::IQ4_XS => integers::<formats::Iq4Xs>,
        Format::MXFP4 => integers::<formats::Mxfp4>,
        _ => unreachable!("{format} is a low-bit format"),
    };
    product(isa, band, x, tokens, out);
}

fn integers<B: Quant>(isa: Isa, band: &[u8], x: &Activations, tokens: &[u32], out: &mut [[f32; BAND]]) {
    if tokens.len() > FEW_TOKENS {
        let expand = |out: &mut [_]| with_simd!(isa, s => expanded::expand::<_, B>(s, band, out));
        return expanded::multiply::<B::Expanded>(isa, band, &expand, x, tokens, out);
    }
    with_simd!(isa, s => few_tokens::<_, B>(s, band, x, tokens, out));
}

/// A few tokens wait for memory, so they take one tile if they can, even with places to spare.
#[inline(always)]
fn few_tokens<S: Simd, B: Quant>(
    s: S,
    band: &[u8],
    x: &Activations,
    tokens: &[u32],
    out: &mut [[f32; BAND]],
) {
    let most = if S::MANY_REGISTERS { 8 } else { 4 };
    for (tokens, out) in tokens.chunks(most).zip(out.chunks_mut(most)) {
        match tokens.len() {
            1 => scoped!(s, tile::<S, B, 1>(s, band, x, tokens, out)),
            2 => scoped!(s, tile::<S, B, 2>(s, band, x, tokens, out)),
            5 | 6 if S::MANY_REGISTERS => scoped!(s, tile::<S, B, 6>(s, band, x, tokens, out)),
            7 | 8 if S::MANY_REGISTERS => scoped!(s, tile::<S, B, 8>(s, band, x, tokens, out)),
            _ => scoped!(s, tile::<S, B, 4>(s, band, x, tokens, out)),
        }
    }
}

/// Up to `T` tokens; the last fills the places that are left. One panel after the other reads memory as one stream.
#[inline(always)]
fn tile<S: Simd, B: Quant, const T: usize>(
    s: S,
    band: &[u8],
    x: &Activations,
    tokens: &[u32],
    out: &mut [[f32; BAND]],
) {
    let block_bytes = LANES * B::BYTES;
    let blocks = x.floats.cols / GROUP / B::GROUPS;
    let mut rows: [&[Group]; T] = [&[]; T];
    for t in 0..T {
        rows[t] = &x.groups(tokens[t.min(tokens.len() - 1)] as usize)[..blocks * B::GROUPS];
    }
    for half in 0..2 {
        let panel = &band[half * blocks * block_bytes..][..blocks * block_bytes];
        let mut sums = [[s.splat(0.0)]; T];
        for (index, block) in panel.chunks_exact(block_bytes).enumerate() {
            let mut inputs = rows;
            for t in 0..T {
                inputs[t] = &rows[t][index * B::GROUPS..][..B::GROUPS];
            }
            let first_groups = [&inputs[0][0]; T];
            // Unrolled, every shift and offset in a block is a constant. With more tokens, that matters less.
            unrolled!(group in B::GROUPS, if S::UNROLLS && (T == 1 || T <= 4 && S::MANY_REGISTERS), {
                prefetch_group::<S, B>(s, block, group);
                let mut x = first_groups;
                each!(t in T, up to 8, {
                    x[t] = &inputs[t][group];
                });
                add_group::<S, B, 1, T>([PanelBlock(s, block)], group, x, &mut sums);
            });
        }
        for t in 0..T {
            if t < tokens.len() {
                out[t].as_chunks_mut::<LANES>().0[half] = cast(sums[t][0]);
            }
        }
    }
}

/// Prefetches one group's share of the weights that lie [`PREFETCH`] bytes after `block`.
#[inline(always)]
fn prefetch_group<S: Simd, B: Quant>(s: S, block: &[u8], group: usize) {
    let first = group * (LANES * B::BYTES).div_ceil(CACHE_LINE) / B::GROUPS;
    each!(line in (LANES * B::BYTES).div_ceil(CACHE_LINE * B::GROUPS), up to 16, {
        s.prefetch(block.as_ptr().wrapping_add(PREFETCH + (first + line) * CACHE_LINE));
    });
    // Or the optimiser moves the prefetches behind the loads that stall.
    compiler_fence(Ordering::SeqCst);
}
