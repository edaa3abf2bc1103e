//! A tile of cached rows, as the words that attention multiplies.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use super::problem::{QueryBlock, TILE};
use super::word::Word;
use crate::cpu::kv_rows::{HostRows, padded, q8};
use crate::cpu::simd::{LANES, Simd};
use crate::options::KvDtype;

/// [`TILE`] evenly spaced rows.
pub struct KvTile<'a> {
    /// As in the cache, a row's values begin at its second word.
    rows: &'a [u32],
    stride: usize,
    /// The word of a row that has the scale of its first part.
    first_scale: usize,
    count: usize,
}

impl<'a> KvTile<'a> {
    /// Borrows the rows from their page if they are stored there as these words, else gathers them.
    #[inline(always)]
    pub fn load<S: Simd, W: Word>(
        store: &'a HostRows,
        block: &QueryBlock,
        keys: Range<usize>,
        scratch: &'a mut Vec<u32>,
    ) -> Self {
        let words = padded(store.shape.width) / W::VALUES;
        let stored = HostRows::row_bytes(W::DTYPE, store.shape.width) / 4;
        let stride = stored.max(1 + words.next_multiple_of(LANES));
        let first_scale = if W::DTYPE == KvDtype::Q8 { 1 + words } else { 0 };
        let needs_signs = W::DTYPE == KvDtype::Q8 && !S::UNSIGNED_CODES;
        let is_as_stored = store.dtype == W::DTYPE && stride == stored && !needs_signs;
        // Whatever else is in the page adds nothing if it is an integer, but a float might be a NaN.
        let is_harmless = W::DTYPE != KvDtype::F32 || keys.len() == TILE;
        if is_as_stored && is_harmless && block.selected.is_none() {
            let rows = cast_slice(store.rows(block.slot(keys.start), TILE, block.kv_head));
            return Self { rows, stride, first_scale, count: keys.len() };
        }

        scratch.resize(TILE * stride, 0);
        for (key, out) in keys.clone().zip(scratch.chunks_exact_mut(stride)) {
            let row: &[u32] = cast_slice(store.rows(block.slot(key), 1, block.kv_head));
            if store.dtype == W::DTYPE {
                out[..stored].copy_from_slice(row);
            } else {
                out[0] = row[0];
                for (out, &value) in out[1..].iter_mut().zip(cast_slice::<_, i16>(&row[1..])) {
                    *out = f32::from(value).to_bits();
                }
            }
            if needs_signs {
                for code in cast_slice_mut::<_, u8>(&mut out[1..][..words]) {
                    *code ^= q8::CODE_BIAS;
                }
            }
        }
        scratch[keys.len() * stride..].fill(0);
        Self { rows: scratch, stride, first_scale, count: keys.len() }
    }

    /// What one unit of this part of each row is worth. Rows past the end are worth nothing.
    #[inline(always)]
    pub fn scales(&self, part: usize) -> [f32; TILE] {
        let mut scales = [0.0; TILE];
        for (scale, row) in scales.iter_mut().zip(self.rows.chunks_exact(self.stride)).take(self.count) {
            *scale = f32::from_bits(row[self.first_scale + part]);
        }
        scales
    }

    /// The words of `K` rows from `first` on, in `lines` pieces of sixteen from the piece at `line`.
    #[inline(always)]
    pub fn lines<const K: usize>(&self, first: usize, line: usize, lines: usize) -> [&'a [[u32; LANES]]; K] {
        let rows = &self.rows[first * self.stride..][..K * self.stride];
        let start = 1 + line * LANES;
        assert!(start + lines * LANES <= self.stride);
        let mut pieces: [&[[u32; LANES]]; K] = [&[]; K];
        for k in 0..K {
            // SAFETY: the piece ends within its row, as was asserted, and `rows` has `K` rows.
            pieces[k] = unsafe {
                std::slice::from_raw_parts(rows.as_ptr().add(k * self.stride + start).cast(), lines)
            };
        }
        pieces
    }
}
