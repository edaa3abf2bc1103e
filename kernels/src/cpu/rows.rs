//! The KV cache in host memory.
//!
//! A row is an f32 scale and its values, padded to a multiple of 32. Sixteen-bit rows are integers
//! scaled to a Euclidean length of [`LENGTH`], so by Cauchy-Schwarz the dot product of two of them
//! fits in an i32. Eight-bit rows are those integers divided by one byte-sized step per 16 values.

use std::ops::Range;
use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut};
use memmap2::{MmapMut, MmapOptions};

use super::context::Cpu;
use super::simd::LANES;
use super::tokenwise::sum_of_squares;
use crate::options::KvDtype;
use crate::step::{PAGE_TOKENS, RowShape};

pub const LENGTH: f32 = 32_000.0;

pub struct HostRows {
    pub cpu: Arc<Cpu>,
    pub dtype: KvDtype,
    pub shape: RowShape,
    row_bytes: usize,
    memory: MmapMut,
}

pub fn padded(width: usize) -> usize {
    width.next_multiple_of(2 * LANES)
}

/// Rounds `values` to integers of length [`LENGTH`], and returns what one of them is worth.
#[inline(always)]
pub fn round_row(values: &[f32], out: &mut [i16]) -> f32 {
    // Adding 1.5 * 2^23 leaves the nearest integer in the low bits of the sum.
    const ROUNDER: f32 = 12_582_912.0;
    let scale = sum_of_squares(values).sqrt() / LENGTH;
    let inverse = 1.0 / scale.max(1e-20);
    for (out, value) in out.iter_mut().zip(values) {
        *out = (value * inverse + ROUNDER).to_bits() as i16;
    }
    scale
}

impl HostRows {
    pub fn row_bytes(dtype: KvDtype, width: usize) -> usize {
        let width = padded(width);
        4 + match dtype {
            KvDtype::F32 => 4 * width,
            KvDtype::Auto => 2 * width,
            KvDtype::Q8 => width + (width / LANES).next_multiple_of(4),
        }
    }

    /// Reserves addresses only; a page takes memory when it is first written.
    pub fn new(cpu: Arc<Cpu>, dtype: KvDtype, shape: RowShape, pages: usize) -> std::io::Result<Self> {
        let row_bytes = Self::row_bytes(dtype, shape.width);
        let len = pages * PAGE_TOKENS * shape.heads * row_bytes;
        Ok(Self {
            cpu,
            dtype,
            shape,
            row_bytes,
            memory: MmapOptions::new().len(len).no_reserve_swap().map_anon()?,
        })
    }

    pub fn bytes(&self, slots: Range<usize>) -> &[u8] {
        let stride = self.shape.heads * self.row_bytes;
        &self.memory[slots.start * stride..slots.end * stride]
    }

    pub fn bytes_mut(&mut self, slots: Range<usize>) -> &mut [u8] {
        let stride = self.shape.heads * self.row_bytes;
        &mut self.memory[slots.start * stride..slots.end * stride]
    }

    /// A row's scale, and the rest of it.
    #[inline(always)]
    pub fn row(&self, slot: usize, head: usize) -> (f32, &[u32]) {
        let words: &[u32] = cast_slice(self.raw_row(slot, head));
        (f32::from_bits(words[0]), &words[1..])
    }

    #[inline(always)]
    pub fn raw_row(&self, slot: usize, head: usize) -> &[u8] {
        &self.memory[(slot * self.shape.heads + head) * self.row_bytes..][..self.row_bytes]
    }

    /// Copies the rows of `slots` to the slots from `to` on.
    pub fn copy(&mut self, slots: Range<usize>, to: usize) {
        let stride = self.shape.heads * self.row_bytes;
        self.memory.copy_within(slots.start * stride..slots.end * stride, to * stride);
    }

    /// Stores a row for each head of each token. `fill` is given the token, the head, and the row to fill.
    pub fn write(&mut self, slots: impl Iterator<Item = usize>, fill: impl Fn(usize, usize, &mut [f32])) {
        let dtype = self.dtype;
        let row_bytes = self.row_bytes;
        let mut values = vec![0.0; self.shape.width];
        let mut shorts = vec![0i16; padded(self.shape.width)];
        for (token, slot) in slots.enumerate() {
            for (head, out) in self.bytes_mut(slot..slot + 1).chunks_exact_mut(row_bytes).enumerate() {
                fill(token, head, &mut values);
                let (scale_out, out) = out.split_at_mut(4);
                let scale = match dtype {
                    KvDtype::F32 => {
                        cast_slice_mut(out)[..values.len()].copy_from_slice(&values);
                        1.0
                    }
                    KvDtype::Auto => round_row(&values, cast_slice_mut(out)),
                    KvDtype::Q8 => {
                        let scale = round_row(&values, &mut shorts);
                        shorten(&shorts, out);
                        scale
                    }
                };
                scale_out.copy_from_slice(&scale.to_ne_bytes());
            }
        }
    }

    /// Spreads a row's values, unscaled, over `out`.
    #[inline(always)]
    pub fn expand<T: Copy + From<i16>>(&self, row: &[u32], out: &mut [T]) {
        if self.dtype == KvDtype::Q8 {
            let (codes, steps) = cast_slice::<_, u8>(row).split_at(padded(self.shape.width));
            let runs = out.as_chunks_mut::<LANES>().0.iter_mut().zip(codes.as_chunks::<LANES>().0);
            for ((out, codes), &step) in runs.zip(steps) {
                for lane in 0..LANES {
                    out[lane] = T::from(i16::from(codes[lane] as i8).wrapping_mul(i16::from(step)));
                }
            }
        } else {
            for (out, &value) in out.iter_mut().zip(cast_slice::<_, i16>(row)) {
                *out = T::from(value);
            }
        }
    }
}

fn shorten(shorts: &[i16], out: &mut [u8]) {
    let (codes, steps) = out.split_at_mut(shorts.len());
    for ((shorts, codes), step) in shorts.chunks(LANES).zip(codes.chunks_mut(LANES)).zip(steps) {
        let peak = shorts.iter().map(|value| value.unsigned_abs()).max().unwrap_or(0);
        *step = peak.div_ceil(127).clamp(1, 255) as u8;
        for (code, &value) in codes.iter_mut().zip(shorts) {
            *code = (f32::from(value) / f32::from(*step)).round() as i8 as u8;
        }
    }
}
