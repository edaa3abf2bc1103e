//! One band of floating-point weights times some tokens.
//!
//! Each sum runs from the first column to the last in every tile, so batching changes no bit.

use std::ops::Range;

use bytemuck::{Zeroable, cast, pod_read_unaligned};

use super::activations::Activations;
use super::panels::{BAND, PREFETCH, PanelBlock};
use crate::cpu::simd::{CACHE_LINE, Isa, LANES, Simd, scoped, with_simd};
use crate::format::Format;

/// Columns that are located at a time.
const RUN: usize = 8;
/// FP8 takes too long to convert for its loads to run ahead. So they are fetched once more, this many bytes early.
const NEAR: usize = 1024;

pub trait Float {
    const FORMAT: Format;
    /// The bytes of one value.
    const SIZE: usize = Self::FORMAT.block_bytes();

    /// Where a column is in its row.
    #[inline(always)]
    fn offset(col: usize) -> usize {
        col * Self::SIZE
    }

    /// What the products of the block at this column are multiplied by, if the format has blocks.
    #[inline(always)]
    fn scale<S: Simd>(panel: PanelBlock<S>, _col: usize) -> S::Floats {
        panel.0.splat(1.0)
    }

    /// Reads the column that `fields` begins with.
    fn column<S: Simd>(fields: PanelBlock<S>) -> S::Floats;
}

pub struct F32;
pub struct F16;
pub struct Bf16;
pub struct Fp8;

impl Float for F32 {
    const FORMAT: Format = Format::F32;

    #[inline(always)]
    fn column<S: Simd>(fields: PanelBlock<S>) -> S::Floats {
        cast(fields.word(0))
    }
}

impl Float for F16 {
    const FORMAT: Format = Format::F16;

    #[inline(always)]
    fn column<S: Simd>(fields: PanelBlock<S>) -> S::Floats {
        fields.f16(0)
    }
}

impl Float for Bf16 {
    const FORMAT: Format = Format::BF16;

    #[inline(always)]
    fn column<S: Simd>(fields: PanelBlock<S>) -> S::Floats {
        cast(fields.0.shl(fields.short(0), 16))
    }
}

const FP8_LEN: usize = Format::Fp8.block_len();
const FP8_BYTES: usize = Format::Fp8.block_bytes();

/// A code's bits, moved to their places in an f16, are 2^-8 times its value, subnormal or not.
impl Float for Fp8 {
    const FORMAT: Format = Format::Fp8;
    const SIZE: usize = 1;

    #[inline(always)]
    fn offset(col: usize) -> usize {
        col / FP8_LEN * FP8_BYTES + 4 + col % FP8_LEN
    }

    #[inline(always)]
    fn scale<S: Simd>(panel: PanelBlock<S>, col: usize) -> S::Floats {
        let s = panel.0;
        s.mul(cast(panel.word(col / FP8_LEN * FP8_BYTES)), s.splat(256.0))
    }

    #[inline(always)]
    fn column<S: Simd>(fields: PanelBlock<S>) -> S::Floats {
        let codes: [i8; LANES] = pod_read_unaligned(&fields.1[..LANES]);
        let mut halves = [0; LANES];
        for lane in 0..LANES {
            halves[lane] = (i16::from(codes[lane]) << 7) as u16 & 0xbfff;
        }
        fields.0.widen_f16(halves)
    }
}

/// Sets `out[i]` to the band's rows times row `tokens[i]` of `x`.
pub fn multiply<F: Float>(isa: Isa, band: &[u8], x: &Activations, tokens: &[u32], out: &mut [[f32; BAND]]) {
    with_simd!(isa, s => tiled::<_, F>(s, band, x, tokens, out));
}

#[inline(always)]
fn tiled<S: Simd, F: Float>(s: S, band: &[u8], x: &Activations, all: &[u32], all_out: &mut [[f32; BAND]]) {
    let mut done = 0;
    while done < all.len() {
        let tokens = &all[done..];
        let out = &mut all_out[done..];
        done += match tokens.len() {
            // Each product waits for the last, so a few tokens need two panels to keep busy.
            1 if const { S::MANY_REGISTERS || F::SIZE == 1 } => {
                scoped!(s, tile::<S, F, 2, 1>(s, band, x, tokens, out))
            }
            2 if S::MANY_REGISTERS => scoped!(s, tile::<S, F, 2, 2>(s, band, x, tokens, out)),
            3 | 4 if S::MANY_REGISTERS => scoped!(s, tile::<S, F, 2, 4>(s, band, x, tokens, out)),
            7 | 8 if S::MANY_REGISTERS => scoped!(s, tile::<S, F, 1, 8>(s, band, x, tokens, out)),
            _ if S::MANY_REGISTERS => scoped!(s, tile::<S, F, 2, 6>(s, band, x, tokens, out)),
            1 => scoped!(s, tile::<S, F, 1, 1>(s, band, x, tokens, out)),
            2 => scoped!(s, tile::<S, F, 1, 2>(s, band, x, tokens, out)),
            3 | 4 | 7 | 8 => scoped!(s, tile::<S, F, 1, 4>(s, band, x, tokens, out)),
            _ => scoped!(s, tile::<S, F, 1, 6>(s, band, x, tokens, out)),
        };
    }
}

/// `P` panels at a time against up to `T` tokens, and returns how many. The last fills the places that are left.
#[inline(always)]
fn tile<S: Simd, F: Float, const P: usize, const T: usize>(
    s: S,
    band: &[u8],
    x: &Activations,
    tokens: &[u32],
    out: &mut [[f32; BAND]],
) -> usize {
    let count = T.min(tokens.len());
    let cols = x.floats.cols;
    let panel_bytes = band.len() / 2;
    let mut inputs: [&[f32]; T] = [&[]; T];
    for t in 0..T {
        inputs[t] = &x.floats.row(tokens[t.min(count - 1)] as usize)[..cols];
    }
    for first in (0..2).step_by(P) {
        let mut panels = [PanelBlock(s, band); P];
        for p in 0..P {
            panels[p].1 = &band[(first + p) * panel_bytes..][..panel_bytes];
        }
        let mut sums = [[s.splat(0.0); P]; T];
        if const { F::FORMAT.block_len() == 1 } {
            sums = block_sums::<S, F, P, T>(panels, &inputs, 0..cols);
        } else {
            for start in (0..cols).step_by(F::FORMAT.block_len()) {
                let end = cols.min(start + F::FORMAT.block_len());
                let block = block_sums::<S, F, P, T>(panels, &inputs, start..end);
                for p in 0..P {
                    let scale = F::scale(panels[p], start);
                    for t in 0..T {
                        sums[t][p] = s.mul_add(block[t][p], scale, sums[t][p]);
                    }
                }
            }
        }
        for t in 0..T {
            for p in 0..if t < count { P } else { 0 } {
                out[t].as_chunks_mut::<LANES>().0[first + p] = cast(sums[t][p]);
            }
        }
    }
    count
}

/// The unscaled products of these columns, which begin a run.
#[inline(always)]
fn block_sums<S: Simd, F: Float, const P: usize, const T: usize>(
    panels: [PanelBlock<S>; P],
    inputs: &[&[f32]; T],
    cols: Range<usize>,
) -> [[S::Floats; P]; T] {
    let mut sums = Zeroable::zeroed();
    for run in cols.start / RUN..cols.end / RUN {
        add_columns::<S, F, P, T, RUN>(panels, inputs, run * RUN, &mut sums);
    }
    for col in cols.end / RUN * RUN..cols.end {
        add_columns::<S, F, P, T, 1>(panels, inputs, col, &mut sums);
    }
    sums
}

#[inline(always)]
fn add_columns<S: Simd, F: Float, const P: usize, const T: usize, const COLS: usize>(
    panels: [PanelBlock<S>; P],
    inputs: &[&[f32]; T],
    first: usize,
    sums: &mut [[S::Floats; P]; T],
) {
    let s = panels[0].0;
    let start = LANES * F::offset(first);
    let len = LANES * COLS * F::SIZE;
    let panel_bytes = panels[0].1.len();
    // What follows a panel's end is the same panel of the next band.
    let distance = PREFETCH + if start + PREFETCH >= panel_bytes { (P - 1) * panel_bytes } else { 0 };
    let mut runs: [&[u8]; P] = [&[]; P];
    for p in 0..P {
        runs[p] = &panels[p].1[start..][..len];
        for line in 0..len.div_ceil(CACHE_LINE) {
            s.prefetch(runs[p].as_ptr().wrapping_add(distance + line * CACHE_LINE));
            if F::SIZE == 1 {
                s.prefetch_near(runs[p].as_ptr().wrapping_add(NEAR + line * CACHE_LINE));
            }
        }
    }
    let mut x: [&[f32]; T] = [&[]; T];
    for t in 0..T {
        x[t] = &inputs[t][first..][..COLS];
    }
    for col in 0..COLS {
        let mut weights = [s.splat(0.0); P];
        for p in 0..P {
            weights[p] = F::column(PanelBlock(s, &runs[p][LANES * col * F::SIZE..]));
        }
        for t in 0..T {
            for p in 0..P {
                sums[t][p] = s.mul_add(weights[p], s.splat(x[t][col]), sums[t][p]);
            }
        }
    }
}
