//! A tile of cached rows, as the 32-bit *words* that both of attention's products work on.
//!
//! With `SHORT`, a word is two i16 and one instruction does twice the work; otherwise it is an f32.

use std::ops::Range;

use bytemuck::{cast, cast_slice_mut};

use super::job::{Block, TILE};
use crate::cpu::rows::{HostRows, padded};
use crate::cpu::simd::Simd;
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

/// Each row's words, and what one unit of it is worth. Rows past the end are zero.
pub struct Tile<'a> {
    pub words: [&'a [u32]; TILE],
    pub scales: [f32; TILE],
}

impl<'a> Tile<'a> {
    /// Borrows the rows from their pages if they are stored as these words, else converts them.
    #[inline(always)]
    pub fn load<const SHORT: bool>(
        store: &'a HostRows,
        block: &Block,
        keys: Range<usize>,
        scratch: &'a mut Vec<u32>,
    ) -> Self {
        let len = padded(store.shape.width) / values_per_word(SHORT);
        let is_direct = store.dtype == if SHORT { KvDtype::Auto } else { KvDtype::F32 };
        scratch.resize(if is_direct { len } else { (TILE + 1) * len }, 0);
        let (zeros, mut spare) = scratch.split_at_mut(len);
        let mut tile = Self { words: [zeros; TILE], scales: [0.0; TILE] };
        for (index, key) in keys.enumerate() {
            let (scale, words) = store.row(block.slot(key), block.kv_head);
            tile.scales[index] = scale;
            tile.words[index] = words;
            if !is_direct {
                let out = spare.split_off_mut(..len).expect("the scratch has a row for each key");
                if SHORT {
                    store.expand::<i16>(words, cast_slice_mut(out));
                } else {
                    store.expand::<f32>(words, cast_slice_mut(out));
                }
                tile.words[index] = out;
            }
        }
        tile
    }
}
