//! The KV cache in host memory.
//!
//! Within a page, the rows of one head lie together, so that attention reads them as one stream.
//!
//! Values are padded to a multiple of 32. A row is an f32 scale and its values. Sixteen-bit rows are integers
//! scaled to a Euclidean length of [`ROW_NORM`], so by Cauchy-Schwarz the dot product of two of them
//! fits in an i32. Eight-bit rows have a layout of their own, in [`q8`].

pub mod hadamard;
pub mod q8;

use std::ops::Range;
use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut, pod_read_unaligned};
use memmap2::{MmapMut, MmapOptions};

use super::context::{Cpu, TASK_VALUES};
use super::pool::DisjointSlice;
use super::simd::{LANES, with_simd};
use super::vectors::{nearest, sum_of_squares};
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
    let scale = sum_of_squares(values).sqrt() / ROW_NORM;
    let inverse = 1.0 / scale.max(1e-20);
    for (out, value) in out.iter_mut().zip(values) {
        *out = nearest(value * inverse) as i16;
    }
    scale
}

impl HostRows {
    pub fn row_bytes(dtype: KvDtype, width: usize) -> usize {
        let width = padded(width);
        match dtype {
            KvDtype::F32 => 4 + 4 * width,
            KvDtype::Auto => 4 + 2 * width,
            KvDtype::Q8 => q8::row_bytes(width),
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

    /// A row's padded values.
    pub fn values(&self, slot: usize, head: usize) -> Vec<f32> {
        let row = self.rows(slot, 1, head);
        let mut values = vec![0.0; padded(self.shape.width)];
        match self.dtype {
            KvDtype::F32 => values.copy_from_slice(cast_slice(&row[4..])),
            KvDtype::Auto => {
                let scale: f32 = pod_read_unaligned(&row[..4]);
                for (value, &short) in values.iter_mut().zip(cast_slice::<_, i16>(&row[4..])) {
                    *value = scale * f32::from(short);
                }
            }
            KvDtype::Q8 => q8::decode(row, &mut values),
        }
        values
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
        let mut scratch = vec![0.0; padded(self.shape.width)];
        for (slot, rows) in slots.zip(bytes.chunks(self.shape.heads * self.row_bytes)) {
            for (head, row) in rows.chunks(self.row_bytes).enumerate() {
                let place = self.place(slot, 1, head);
                let stored = &mut self.memory[place];
                stored.copy_from_slice(row);
                if self.dtype == KvDtype::Q8 {
                    q8::upgrade(stored, &mut scratch);
                }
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
            let mut values = vec![0.0; padded(width)];
            for &(start, token) in &*places {
                for head in 0..heads {
                    fill(token, head, &mut values[..width]);
                    values[width..].fill(0.0);
                    // SAFETY: slots differ, as was just asserted, and each is in one task.
                    let out = unsafe { memory.part(start + head * head_bytes, row_bytes) };
                    with_simd!(cpu.isa, _s => encode(dtype, &mut values, out));
                }
            }
        });
    }
}

#[inline(always)]
fn encode(dtype: KvDtype, values: &mut [f32], row: &mut [u8]) {
    let scale = match dtype {
        KvDtype::F32 => {
            row[4..].copy_from_slice(cast_slice(values));
            1.0
        }
        KvDtype::Auto => round_row(values, cast_slice_mut(&mut row[4..])),
        KvDtype::Q8 => return q8::encode(values, row),
    };
    row[..4].copy_from_slice(&scale.to_ne_bytes());
}
