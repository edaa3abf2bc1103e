//! A tile of cached rows, as the 32-bit *words* that both of attention's products work on.
//!
//! With `SHORT`, a word is two i16 and one instruction does twice the work; otherwise it is an f32.

use std::ops::Range;

use bytemuck::{cast, cast_slice, cast_slice_mut};

use super::problem::{QueryBlock, TILE};
use crate::cpu::kv_rows::{HostRows, padded};
use crate::cpu::simd::{LANES, Simd};
use crate::options::KvDtype;

/// Whether these rows are multiplied as pairs of i16.
#[inline(always)]
pub fn uses_shorts<S: Simd>(_: S, rows: &HostRows) -> bool {
    S::FAST_SHORTS && rows.dtype != KvDtype::F32
}

pub const fn values_per_word(short: bool) -> usize {
    if short { 2 } else { 1 }
}

#[inline(always)]
pub fn multiply_add<S: Simd, const SHORT: bool>(s: S, sums: S::Ints, a: S::Ints, b: S::Ints) -> S::Ints {
    if SHORT { s.dot_shorts(sums, a, b) } else { cast(s.mul_add(cast(a), cast(b), cast(sums))) }
}

#[inline(always)]
pub fn to_floats<S: Simd, const SHORT: bool>(s: S, sums: S::Ints) -> S::Floats {
    if SHORT { s.to_floats(sums) } else { cast(sums) }
}

/// [`TILE`] evenly spaced rows.
pub struct KvTile<'a> {
    /// As in the cache, a row's words come after one for its scale.
    rows: &'a [u32],
    stride: usize,
    count: usize,
}

impl<'a> KvTile<'a> {
    /// Borrows the rows from their page if they are stored there as these words, else gathers them.
    #[inline(always)]
    pub fn load<const SHORT: bool>(
        store: &'a HostRows,
        block: &QueryBlock,
        keys: Range<usize>,
        scratch: &'a mut Vec<u32>,
    ) -> Self {
        let stride = 1 + padded(store.shape.width) / values_per_word(SHORT);
        let is_as_stored = store.dtype == if SHORT { KvDtype::Auto } else { KvDtype::F32 };
        // Whatever else is in the page adds nothing if it is an integer, but a float might be a NaN.
        let rows = if is_as_stored && block.selected.is_none() && (SHORT || keys.len() == TILE) {
            cast_slice(store.rows(block.slot(keys.start), TILE, block.kv_head))
        } else {
            scratch.resize(TILE * stride, 0);
            for (key, out) in keys.clone().zip(scratch.chunks_exact_mut(stride)) {
                let (scale, words) = store.row(block.slot(key), block.kv_head);
                out[0] = scale.to_bits();
                if is_as_stored {
                    out[1..].copy_from_slice(words);
                } else if SHORT {
                    store.expand::<i16>(words, cast_slice_mut(&mut out[1..]));
                } else {
                    store.expand::<f32>(words, cast_slice_mut(&mut out[1..]));
                }
            }
            scratch[keys.len() * stride..].fill(0);
            &scratch[..]
        };
        Self { rows, stride, count: keys.len() }
    }

    /// What one unit of each row is worth. Rows past the end are worth nothing.
    #[inline(always)]
    pub fn scales(&self) -> [f32; TILE] {
        let mut scales = [0.0; TILE];
        for key in 0..self.count {
            scales[key] = f32::from_bits(self.rows[key * self.stride]);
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
