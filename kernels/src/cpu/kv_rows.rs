//! The KV cache in host memory.
//!
//! Within a page, the rows of one head lie together, so that attention reads them as one stream.
//!
//! A row is an f32 scale and its values, padded to a multiple of 32. Sixteen-bit rows are integers
//! scaled to a Euclidean length of [`ROW_NORM`], so by Cauchy-Schwarz the dot product of two of them
//! fits in an i32. Eight-bit rows are those integers divided by one byte-sized step per 16 values.

use std::ops::Range;
use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut};
use memmap2::{MmapMut, MmapOptions};

use super::context::{Cpu, TASK_VALUES};
use super::pool::DisjointSlice;
use super::simd::{LANES, with_simd};
use super::vectors::sum_of_squares;
use crate::options::KvDtype;
use crate::spec::{PAGE_TOKENS, RowShape};

pub const ROW_NORM: f32 = 32_000.0;
/// So much of a store is on small pages, so that a short context takes no more memory than it fills.
#[cfg(target_os = "linux")]
const SMALL_PAGES: usize = 4 << 20;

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

/// Rounds `values` to integers of length [`ROW_NORM`], and returns what one of them is worth.
#[inline(always)]
pub fn round_row(values: &[f32], out: &mut [i16]) -> f32 {
    // Adding 1.5 * 2^23 leaves the nearest integer in the low bits of the sum.
    const ROUNDER: f32 = 12_582_912.0;
    let scale = sum_of_squares(values).sqrt() / ROW_NORM;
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
        let memory = MmapOptions::new().len(len).no_reserve_swap().map_anon()?;
        #[cfg(target_os = "linux")]
        if len > SMALL_PAGES {
            let _ = memory.advise_range(memmap2::Advice::HugePage, SMALL_PAGES, len - SMALL_PAGES); // only a hint
        }
        Ok(Self { cpu, dtype, shape, row_bytes, memory })
    }

    /// Where a head's rows lie, for `count` slots of one page.
    #[inline(always)]
    fn place(&self, slot: usize, count: usize, head: usize) -> Range<usize> {
        let first = (slot / PAGE_TOKENS * self.shape.heads + head) * PAGE_TOKENS + slot % PAGE_TOKENS;
        first * self.row_bytes..(first + count) * self.row_bytes
    }

    /// A head's rows in `count` slots of one page.
    #[inline(always)]
    pub fn rows(&self, slot: usize, count: usize, head: usize) -> &[u8] {
        &self.memory[self.place(slot, count, head)]
    }

    /// A row's scale, and the rest of it.
    #[inline(always)]
    pub fn row(&self, slot: usize, head: usize) -> (f32, &[u32]) {
        let words: &[u32] = cast_slice(self.rows(slot, 1, head));
        (f32::from_bits(words[0]), &words[1..])
    }

    /// Appends the rows of these slots, token after token.
    pub fn export(&self, slots: Range<usize>, out: &mut Vec<u8>) {
        for slot in slots {
            for head in 0..self.shape.heads {
                out.extend_from_slice(self.rows(slot, 1, head));
            }
        }
    }

    /// The reverse of [`Self::export`].
    pub fn import(&mut self, slots: Range<usize>, bytes: &[u8]) {
        for (slot, rows) in slots.zip(bytes.chunks(self.shape.heads * self.row_bytes)) {
            for (head, row) in rows.chunks(self.row_bytes).enumerate() {
                let place = self.place(slot, 1, head);
                self.memory[place].copy_from_slice(row);
            }
        }
    }

    /// Copies the rows of `slots` to the slots from `to` on. Each run must lie in one page.
    pub fn copy(&mut self, slots: Range<usize>, to: usize) {
        for head in 0..self.shape.heads {
            let source = self.place(slots.start, slots.len(), head);
            let target = self.place(to, slots.len(), head);
            self.memory.copy_within(source, target.start);
        }
    }

    /// Stores a row for each head of each token. `fill` is given the token, the head, and the row to fill.
    pub fn write(
        &mut self,
        slots: impl Iterator<Item = usize>,
        fill: impl Fn(usize, usize, &mut [f32]) + Sync,
    ) {
        let RowShape { heads, width } = self.shape;
        let dtype = self.dtype;
        let row_bytes = self.row_bytes;
        let head_bytes = PAGE_TOKENS * row_bytes;
        let mut places: Vec<_> = slots.map(|slot| self.place(slot, 1, 0).start).zip(0..).collect();
        places.sort_unstable();
        assert!(
            places.is_sorted_by(|one, next| one.0 < next.0),
            "each token of a step has a slot of its own"
        );

        let cpu = &self.cpu;
        let memory = DisjointSlice::new(&mut self.memory);
        cpu.pool.chunks(&mut places, TASK_VALUES.div_ceil(heads * width), |_, places| {
            let mut values = vec![0.0; width];
            let mut shorts = vec![0i16; padded(width)];
            for &(start, token) in &*places {
                for head in 0..heads {
                    fill(token, head, &mut values);
                    // SAFETY: slots differ, as was just asserted, and each is in one task.
                    let out = unsafe { memory.part(start + head * head_bytes, row_bytes) };
                    with_simd!(cpu.isa, _s => encode(dtype, &values, &mut shorts, out));
                }
            }
        });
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

/// `shorts` is scratch space for a padded row.
#[inline(always)]
fn encode(dtype: KvDtype, values: &[f32], shorts: &mut [i16], out: &mut [u8]) {
    let (scale_out, out) = out.split_at_mut(4);
    let scale = match dtype {
        KvDtype::F32 => {
            cast_slice_mut(out)[..values.len()].copy_from_slice(values);
            1.0
        }
        KvDtype::Auto => round_row(values, cast_slice_mut(out)),
        KvDtype::Q8 => {
            let scale = round_row(values, shorts);
            quantize_to_bytes(shorts, out);
            scale
        }
    };
    scale_out.copy_from_slice(&scale.to_ne_bytes());
}

fn quantize_to_bytes(shorts: &[i16], out: &mut [u8]) {
    let (codes, steps) = out.split_at_mut(shorts.len());
    for ((shorts, codes), step) in shorts.chunks(LANES).zip(codes.chunks_mut(LANES)).zip(steps) {
        let max = shorts.iter().map(|value| value.unsigned_abs()).max().unwrap_or(0);
        *step = max.div_ceil(127).clamp(1, 255) as u8;
        for (code, &value) in codes.iter_mut().zip(shorts) {
            *code = (f32::from(value) / f32::from(*step)).round() as i8 as u8;
        }
    }
}
