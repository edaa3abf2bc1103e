//! One band of weights times some tokens, in tiles that stay in registers.
//!
//! A token's result does not depend on which others share its tile, so batching changes no bit.

use std::cell::RefCell;
use std::marker::PhantomData;

use bytemuck::{cast, cast_slice, cast_slice_mut};

use super::activations::{Activations, GROUP, Group};
use super::blocks::{self, Quant, Unpacked};
use super::floats::{self, Float};
use super::panels::{BAND, Fields};
use super::simd::{Isa, LANES, Simd, Vector, scoped, with_simd};
use crate::format::Format;

/// How far ahead of the arithmetic the weights are asked for, in bytes.
pub const PREFETCH: usize = 5120;
/// With this many tokens left, it pays to unpack a band once for all of them.
const MANY_TOKENS: usize = 12;
const CACHE_LINE: usize = 64;

/// Sets `out[i]` to the band's rows times row `tokens[i]` of `x`.
pub fn multiply(
    isa: Isa,
    format: Format,
    band: &[u8],
    x: &Activations,
    tokens: &[u32],
    out: &mut [[f32; BAND]],
) {
    macro_rules! by_format {
        ($($format:ident => $tile:ty,)*) => {
            match format {
                $(Format::$format => with_simd!(isa, s => tiled::<_, $tile>(s, band, x, tokens, out)),)*
                _ => unreachable!("{format} is a low-bit format"),
            }
        };
    }
    by_format! {
        F32 => FloatTile<floats::F32>,
        F16 => FloatTile<floats::F16>,
        BF16 => FloatTile<floats::Bf16>,
        Fp8 => FloatTile<floats::Fp8>,
        Q4_0 => IntegerTile<blocks::Q40>,
        Q4_1 => IntegerTile<blocks::Q41>,
        Q5_0 => IntegerTile<blocks::Q50>,
        Q5_1 => IntegerTile<blocks::Q51>,
        Q8_0 => IntegerTile<blocks::Q80>,
        Q2_K => IntegerTile<blocks::Q2K>,
        Q3_K => IntegerTile<blocks::Q3K>,
        Q4_K => IntegerTile<blocks::Q4K>,
        Q5_K => IntegerTile<blocks::Q5K>,
        Q6_K => IntegerTile<blocks::Q6K>,
        IQ4_NL => IntegerTile<blocks::Iq4Nl>,
        IQ4_XS => IntegerTile<blocks::Iq4Xs>,
        MXFP4 => IntegerTile<blocks::Mxfp4>,
    }
}

pub trait Tile {
    /// Whether each product waits for the last, so that a lone token needs two panels to keep busy.
    const HAS_ONE_CHAIN: bool = false;

    /// May take on the first of many tokens in a faster way. Returns how many.
    #[inline(always)]
    fn run_many<S: Simd>(
        _: S,
        _band: &[u8],
        _: &Activations,
        _tokens: &[u32],
        _out: &mut [[f32; BAND]],
    ) -> usize {
        0
    }

    /// `P` adjacent panels times the first `T` tokens.
    fn run<S: Simd, const P: usize, const T: usize>(
        s: S,
        panels: &[u8],
        x: &Activations,
        tokens: &[u32],
    ) -> [[S::Floats; P]; T];
}

#[inline(always)]
pub fn tiled<S: Simd, K: Tile>(s: S, band: &[u8], x: &Activations, all: &[u32], all_out: &mut [[f32; BAND]]) {
    let mut done = 0;
    while done < all.len() {
        let tokens = &all[done..];
        let out = &mut all_out[done..];
        done += match tokens.len() {
            1 if S::ROOMY && K::HAS_ONE_CHAIN => tile::<S, K, 2, 1>(s, band, x, tokens, out),
            // One panel after the other reads memory as one stream, which is far faster.
            1 => tile::<S, K, 1, 1>(s, band, x, tokens, out),
            2 if S::ROOMY && K::HAS_ONE_CHAIN => tile::<S, K, 2, 2>(s, band, x, tokens, out),
            3 | 4 if S::ROOMY && K::HAS_ONE_CHAIN => tile::<S, K, 2, 4>(s, band, x, tokens, out),
            // A few tokens wait for memory too, so they take one tile, even if that has a place to spare.
            2 if S::ROOMY => tile::<S, K, 1, 2>(s, band, x, tokens, out),
            3 | 4 if S::ROOMY => tile::<S, K, 1, 4>(s, band, x, tokens, out),
            5 | 6 if S::ROOMY && done == 0 => tile::<S, K, 1, 6>(s, band, x, tokens, out),
            7 | 8 if S::ROOMY => tile::<S, K, 1, 8>(s, band, x, tokens, out),
            _ if S::ROOMY => tile::<S, K, 2, 6>(s, band, x, tokens, out),
            2 | 3 => tile::<S, K, 1, 2>(s, band, x, tokens, out),
            _ => tile::<S, K, 1, 4>(s, band, x, tokens, out),
        };
        // After a first tile, whose arithmetic hides the wait for memory.
        if all.len() - done >= MANY_TOKENS {
            done += K::run_many(s, band, x, &all[done..], &mut all_out[done..]);
        }
    }
}

/// Takes on up to `T` tokens, and returns how many. The last one fills the places that are left.
#[inline(always)]
fn tile<S: Simd, K: Tile, const P: usize, const T: usize>(
    s: S,
    band: &[u8],
    x: &Activations,
    tokens: &[u32],
    out: &mut [[f32; BAND]],
) -> usize {
    let count = T.min(tokens.len());
    let tokens: [u32; T] = std::array::from_fn(|t| tokens[t.min(count - 1)]);
    scoped!(s, {
        for (part, panels) in band.chunks_exact(band.len() / 2 * P).enumerate() {
            let sums = K::run::<S, P, T>(s, panels, x, &tokens);
            for t in 0..T {
                for p in 0..if t < count { P } else { 0 } {
                    out[t].as_chunks_mut::<LANES>().0[part + p] = cast(sums[t][p]);
                }
            }
        }
    });
    count
}

struct FloatTile<F>(PhantomData<F>);

impl<F: Float> Tile for FloatTile<F> {
    const HAS_ONE_CHAIN: bool = true;

    #[inline(always)]
    fn run<S: Simd, const P: usize, const T: usize>(
        s: S,
        panels: &[u8],
        x: &Activations,
        tokens: &[u32],
    ) -> [[S::Floats; P]; T] {
        let cols = x.floats.cols;
        let panel_bytes = LANES * F::FORMAT.row_bytes(cols);
        let mut inputs: [&[f32]; T] = [&[]; T];
        for t in 0..T {
            inputs[t] = &x.floats.row(tokens[t] as usize)[..cols];
        }
        let mut sums = [[s.splat(0.0); P]; T];
        for col in 0..cols {
            for p in 0..P {
                let panel = &panels[p * panel_bytes..][..panel_bytes];
                let stride = const { LANES * F::FORMAT.block_bytes() / F::FORMAT.block_len() };
                s.prefetch(panel.as_ptr().wrapping_add(col * stride + PREFETCH));
                let weights = F::column(Fields(s, panel), col);
                for t in 0..T {
                    sums[t][p] = s.mul_add(weights, s.splat(inputs[t][col]), sums[t][p]);
                }
            }
        }
        sums
    }
}

pub struct IntegerTile<B>(PhantomData<B>);

impl<B: Quant> Tile for IntegerTile<B> {
    #[inline(always)]
    fn run_many<S: Simd>(
        s: S,
        band: &[u8],
        x: &Activations,
        tokens: &[u32],
        out: &mut [[f32; BAND]],
    ) -> usize {
        if !B::IS_COLD {
            return 0; // It is unpacked already.
        }
        thread_local!(static SCRATCH: RefCell<Vec<Vector>> = RefCell::default());
        let mut scratch = SCRATCH.take();
        let len = 2 * x.floats.cols / GROUP * Unpacked::<B>::BYTES / 4;
        scratch.resize(scratch.len().max(len), Vector([0; LANES]));
        scoped!(s, Unpacked::<B>::fill(s, band, cast_slice_mut(&mut scratch[..len])));
        let band = cast_slice(&scratch[..len]);
        let mut done = 0;
        while tokens.len() - done >= if S::ROOMY { 6 } else { 4 } {
            let tokens = &tokens[done..];
            let out = &mut out[done..];
            done += if S::ROOMY {
                tile::<S, IntegerTile<Unpacked<B>>, 2, 6>(s, band, x, tokens, out)
            } else {
                tile::<S, IntegerTile<Unpacked<B>>, 1, 4>(s, band, x, tokens, out)
            };
        }
        SCRATCH.set(scratch);
        done
    }

    #[inline(always)]
    fn run<S: Simd, const P: usize, const T: usize>(
        s: S,
        panels: &[u8],
        x: &Activations,
        tokens: &[u32],
    ) -> [[S::Floats; P]; T] {
        let block_bytes = LANES * B::BYTES;
        let groups = B::GROUPS;
        let blocks = x.floats.cols / GROUP / groups;
        let mut inputs: [&[Group]; T] = [&[]; T];
        for t in 0..T {
            inputs[t] = &x.groups(tokens[t] as usize)[..blocks * groups];
        }
        let mut sums = [[s.splat(0.0); P]; T];
        for block in 0..blocks {
            // What follows a panel's end is the same panel of the next band.
            let wraps = block * block_bytes + PREFETCH >= blocks * block_bytes;
            let distance = PREFETCH + if wraps { (P - 1) * blocks * block_bytes } else { 0 };
            let mut fields = [Fields(s, panels); P];
            for p in 0..P {
                fields[p].1 = &panels[(p * blocks + block) * block_bytes..][..block_bytes];
            }
            for group in 0..groups {
                for p in 0..if B::IS_COLD { P } else { 0 } {
                    let ahead = fields[p].1.as_ptr().wrapping_add(distance + group * (block_bytes / groups));
                    for line in 0..(block_bytes / groups).div_ceil(CACHE_LINE) {
                        s.prefetch(ahead.wrapping_add(line * CACHE_LINE));
                    }
                }
                let mut x = [&inputs[0][0]; T];
                for t in 0..T {
                    x[t] = &inputs[t][block * groups + group];
                }
                add_part::<S, B, P, T, 0>(fields, group, x, &mut sums);
                if B::PARTS == 2 {
                    add_part::<S, B, P, T, 1>(fields, group, x, &mut sums);
                }
            }
        }
        sums
    }
}

/// Adds the columns of a group that share one weight scale.
#[inline(always)]
pub fn add_part<S: Simd, B: Quant, const P: usize, const T: usize, const PART: usize>(
    fields: [Fields<S>; P],
    group: usize,
    x: [&Group; T],
    sums: &mut [[S::Floats; P]; T],
) {
    let s = fields[0].0;
    let dots = part_dots::<S, B, P, T, PART>(fields, group, x);
    for p in 0..P {
        let scale = B::scale(fields[p], group * B::PARTS + PART);
        for t in 0..T {
            sums[t][p] = s.mul_add(s.to_floats(dots[t][p]), s.mul(scale, s.splat(x[t].scale)), sums[t][p]);
        }
        if B::HAS_OFFSET {
            let offset = B::offset(fields[p], group * B::PARTS + PART);
            for t in 0..T {
                let total =
                    if B::PARTS == 1 { x[t].total } else { -x[t].scale * x[t].negated_sums[PART] as f32 };
                sums[t][p] = s.mul_add(offset, s.splat(total), sums[t][p]);
            }
        }
    }
}

/// The sum of `(code - ZERO) * activation code` over a part.
#[inline(always)]
fn part_dots<S: Simd, B: Quant, const P: usize, const T: usize, const PART: usize>(
    fields: [Fields<S>; P],
    group: usize,
    x: [&Group; T],
) -> [[S::Ints; P]; T] {
    let s = fields[0].0;
    let quads = 8 / B::PARTS;
    let signed = B::BITS == 8;
    let nothing = s.splat_bits(0);
    let zero = if signed { S::SIGNED_BIAS } else { B::ZERO };
    let mut totals = [[nothing; P]; T];
    if zero != 0 {
        for t in 0..T {
            let negated_sum = x[t].negated_sums[if B::PARTS == 1 { 2 } else { PART }];
            totals[t] = [s.shl(s.splat_bits(negated_sum as u32), zero.trailing_zeros()); P];
        }
    }
    if S::MATRIX_UNIT && T.is_multiple_of(2) {
        for p in 0..P {
            for pair in 0..T / 2 {
                let first = x[2 * pair];
                let second = x[2 * pair + 1];
                let mut sums = [nothing; 2];
                for step in 0..quads / 2 {
                    let quad = PART * quads + 2 * step;
                    let codes = [B::codes(fields[p], group, quad), B::codes(fields[p], group, quad + 1)];
                    let x = [
                        [first.quads[quad], first.quads[quad + 1]],
                        [second.quads[quad], second.quads[quad + 1]],
                    ];
                    sums = s.dot_two_by_two(sums, codes, x);
                }
                for (t, sums) in (2 * pair..).zip(s.untangle(sums)) {
                    totals[t][p] = s.add_ints(totals[t][p], sums);
                }
            }
        }
        return totals;
    }
    // A 16-bit sum holds this many quads of the largest codes.
    let run = if S::SHORT_SUMS { (128 >> B::BITS.min(7)).min(quads) } else { quads };
    let mut sums = if S::SHORT_SUMS { [[nothing; P]; T] } else { totals };
    macro_rules! unrolled {
        ($($step:literal)*) => {$(if $step < quads {
            let quad = (PART * quads + $step) % 8;
            let mut codes = [nothing; P];
            for p in 0..P {
                codes[p] = B::codes(fields[p], group, quad);
            }
            for t in 0..T {
                for p in 0..P {
                    sums[t][p] = if signed {
                        s.dot_signed(sums[t][p], codes[p], x[t].quads[quad])
                    } else {
                        s.dot(sums[t][p], codes[p], x[t].quads[quad])
                    };
                    if S::SHORT_SUMS && ($step + 1) % run == 0 {
                        totals[t][p] = s.settle(totals[t][p], sums[t][p]);
                        sums[t][p] = nothing;
                    }
                }
            }
        })*};
    }
    unrolled!(0 1 2 3 4 5 6 7);
    if S::SHORT_SUMS { totals } else { sums }
}
