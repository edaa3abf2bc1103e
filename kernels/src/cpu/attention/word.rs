//! The 32-bit *words* that both of attention's products work on: an f32, two i16 or four bytes.
//!
//! The more values a word holds, the more one instruction multiplies. Integer sums are exact, so they are the same in
//! any order.

use std::ops::Range;

use bytemuck::{Zeroable, cast, cast_slice, cast_slice_mut};

use super::problem::TILE;
use crate::cpu::kv_rows::{HostRows, ROW_NORM, hadamard, q8, round_row};
use crate::cpu::simd::{LANES, Simd, each};
use crate::cpu::vectors::{largest, nearest};
use crate::options::KvDtype;

pub trait Word {
    /// The cache whose rows are stored as these words.
    const DTYPE: KvDtype;
    const VALUES: usize;

    /// The runs of a padded row that have scales of their own.
    #[inline(always)]
    fn parts(padded: usize) -> impl Iterator<Item = Range<usize>> {
        std::iter::once(0..padded)
    }

    /// Rotates values as the cache's rows are, or back again.
    #[inline(always)]
    fn rotate(_values: &mut [f32]) {}

    /// Rounds one part of a query, and returns what one unit of it is worth.
    fn round_query<S: Simd>(values: &[f32], words: &mut [u32]) -> f32;

    /// Packs a tile's weights, a query in each lane, and returns what one unit of them is worth.
    fn round_weights<S: Simd>(s: S, weights: &[S::Floats; TILE], words: &mut [S::Ints]) -> S::Floats;

    /// A row's words hold neighbouring values, and the second product needs words of neighbouring keys. This turns a
    /// vector from each of `VALUES` rows into as many vectors of the latter, which get the values in turns of four.
    fn zip<S: Simd>(s: S, rows: [S::Ints; 4]) -> [S::Ints; 4];

    /// Adds the products of [`words_at_once`] words. The left side is keys or weights, and the right queries or values.
    fn multiply_add<S: Simd>(s: S, sums: S::Ints, left: [S::Ints; 2], right: [S::Ints; 2]) -> S::Ints;

    #[inline(always)]
    fn to_floats<S: Simd>(s: S, sums: S::Ints) -> S::Floats {
        s.to_floats(sums)
    }
}

/// Where byte products pile up in 16 bits, two words' are widened together.
pub const fn words_at_once<S: Simd, W: Word>() -> usize {
    if W::VALUES == 4 && S::SHORT_SUMS { 2 } else { 1 }
}

/// Whether the products' inner loops are worth writing out.
pub const fn is_unrolled<S: Simd, W: Word>() -> bool {
    W::VALUES > 1 && S::FAST_SHORTS
}

/// How far apart in a row the two words are that the first product takes at once.
pub const PAIR_DISTANCE: usize = 4;

pub struct Float;
pub struct Shorts;
pub struct Bytes;

impl Word for Float {
    const DTYPE: KvDtype = KvDtype::F32;
    const VALUES: usize = 1;

    #[inline(always)]
    fn round_query<S: Simd>(values: &[f32], words: &mut [u32]) -> f32 {
        words.copy_from_slice(cast_slice(values));
        1.0
    }

    #[inline(always)]
    fn round_weights<S: Simd>(s: S, weights: &[S::Floats; TILE], words: &mut [S::Ints]) -> S::Floats {
        words.copy_from_slice(cast_slice(weights));
        s.splat(1.0)
    }

    #[inline(always)]
    fn zip<S: Simd>(_: S, rows: [S::Ints; 4]) -> [S::Ints; 4] {
        rows
    }

    #[inline(always)]
    fn multiply_add<S: Simd>(s: S, sums: S::Ints, left: [S::Ints; 2], right: [S::Ints; 2]) -> S::Ints {
        cast(s.mul_add(cast(left[0]), cast(right[0]), cast(sums)))
    }

    #[inline(always)]
    fn to_floats<S: Simd>(_: S, sums: S::Ints) -> S::Floats {
        cast(sums)
    }
}

/// What is divided by where a query sees none of a tile, and so all its weights are zero.
const LEAST_WEIGHT: f32 = 1e-12;

impl Word for Shorts {
    const DTYPE: KvDtype = KvDtype::Auto;
    const VALUES: usize = 2;

    #[inline(always)]
    fn round_query<S: Simd>(values: &[f32], words: &mut [u32]) -> f32 {
        round_row(values, cast_slice_mut(words))
    }

    /// Weights that sum to `ROW_NORM` cannot overflow an i32 against values that are at most that.
    #[inline(always)]
    fn round_weights<S: Simd>(s: S, weights: &[S::Floats; TILE], words: &mut [S::Ints]) -> S::Floats {
        let mut total = s.splat(LEAST_WEIGHT);
        for &[a, b, c, d] in weights.as_chunks().0 {
            total = s.add(total, s.add(s.add(a, b), s.add(c, d)));
        }
        pack::<S, 2>(s, weights, s.div(s.splat(ROW_NORM), total), words)
    }

    #[inline(always)]
    fn zip<S: Simd>(s: S, mut rows: [S::Ints; 4]) -> [S::Ints; 4] {
        [rows[0], rows[1]] = s.zip_shorts(rows[0], rows[1]);
        rows
    }

    #[inline(always)]
    fn multiply_add<S: Simd>(s: S, sums: S::Ints, left: [S::Ints; 2], right: [S::Ints; 2]) -> S::Ints {
        s.dot_shorts(sums, left[0], right[0])
    }
}

/// Without VNNI, x86 adds four products in 16 bits: two neighbours from each of two words. That cannot overflow,
/// whatever the cache holds, if a query's four of one sign add up to 128 at most, and four weights to 255. Each limit
/// below leaves 2 for their rounding.
impl Word for Bytes {
    const DTYPE: KvDtype = KvDtype::Q8;
    const VALUES: usize = 4;

    #[inline(always)]
    fn parts(padded: usize) -> impl Iterator<Item = Range<usize>> {
        q8::parts(padded)
    }

    #[inline(always)]
    fn rotate(values: &mut [f32]) {
        hadamard::rotate(values);
    }

    #[inline(always)]
    fn round_query<S: Simd>(values: &[f32], words: &mut [u32]) -> f32 {
        let mut reach = largest(values);
        if S::SHORT_SUMS {
            for [first, second] in cast_slice::<_, [[[f32; 2]; 2 * PAIR_DISTANCE]; 2]>(values) {
                for (&[a, b], &[c, d]) in first.iter().zip(second) {
                    // The larger of the sums of the positive ones and of the negative ones.
                    let sum = (a.abs() + b.abs() + c.abs() + d.abs() + (a + b + c + d).abs()) / 2.0;
                    reach = if sum > reach { sum } else { reach };
                }
            }
        }
        let scale = reach / 126.0;
        let inverse = 1.0 / scale.max(f32::MIN_POSITIVE);
        for (code, value) in cast_slice_mut::<_, u8>(words).iter_mut().zip(values) {
            *code = nearest(value * inverse) as u8;
        }
        scale
    }

    #[inline(always)]
    fn round_weights<S: Simd>(s: S, weights: &[S::Floats; TILE], words: &mut [S::Ints]) -> S::Floats {
        let join = |a, b| if S::SHORT_SUMS { s.add(a, b) } else { s.max(a, b) };
        let mut reach = s.splat(LEAST_WEIGHT);
        for w in weights.as_chunks::<8>().0 {
            let first = join(join(w[0], w[1]), join(w[4], w[5]));
            let second = join(join(w[2], w[3]), join(w[6], w[7]));
            reach = s.max(reach, s.max(first, second));
        }
        let limit = if S::UNSIGNED_CODES { 253.0 } else { 127.0 };
        pack::<S, 4>(s, weights, s.div(s.splat(limit), reach), words)
    }

    #[inline(always)]
    fn zip<S: Simd>(s: S, mut rows: [S::Ints; 4]) -> [S::Ints; 4] {
        if S::UNSIGNED_CODES {
            each!(row in 4, {
                rows[row] = s.flip_signs(rows[row]);
            });
        }
        let front = s.zip_bytes(rows[0], rows[1]);
        let back = s.zip_bytes(rows[2], rows[3]);
        let [a, b] = s.zip_shorts(front[0], back[0]);
        let [c, d] = s.zip_shorts(front[1], back[1]);
        [a, b, c, d]
    }

    #[inline(always)]
    fn multiply_add<S: Simd>(s: S, sums: S::Ints, left: [S::Ints; 2], right: [S::Ints; 2]) -> S::Ints {
        if S::SHORT_SUMS {
            let first = s.dot_bytes(Zeroable::zeroed(), left[0], right[0]);
            s.widen_sums(sums, s.dot_bytes(first, left[1], right[1]))
        } else {
            s.dot_bytes(sums, left[0], right[0])
        }
    }
}

/// Rounds `weights * factor`, `VALUES` keys to a word, and returns what one unit is worth.
#[inline(always)]
fn pack<S: Simd, const VALUES: usize>(
    s: S,
    weights: &[S::Floats; TILE],
    factor: S::Floats,
    words: &mut [S::Ints],
) -> S::Floats {
    for (word, weights) in words.iter_mut().zip(weights.as_chunks::<VALUES>().0) {
        let mut packed = Zeroable::zeroed();
        each!(key in VALUES, up to 8, {
            packed = s.or(packed, s.shl(s.round(s.mul(weights[key], factor)), (key * 32 / VALUES) as u32));
        });
        *word = packed;
    }
    s.div(s.splat(1.0), factor)
}

/// Puts the results of a product with [`Word::zip`]'s vectors back in the order of their row.
#[inline(always)]
pub fn unzip<W: Word>(zipped: &[f32], values: &mut [f32]) {
    let line = W::VALUES * LANES;
    for (zipped, values) in zipped.chunks_exact(line).zip(values.chunks_exact_mut(line)) {
        for (four, values) in values.as_chunks_mut::<4>().0.iter_mut().enumerate() {
            *values = zipped.as_chunks().0[four % W::VALUES * 4 + four / W::VALUES];
        }
    }
}

/// The cache type whose words these rows are multiplied as.
#[inline(always)]
pub fn multiplied_as<S: Simd>(_: S, rows: &HostRows) -> KvDtype {
    if rows.dtype == KvDtype::Auto && !S::FAST_SHORTS { KvDtype::F32 } else { rows.dtype }
}

/// Evaluates `$body` on the instruction set of `$rows`, with `$W` as the [`Word`] that they are multiplied as.
macro_rules! with_word {
    ($rows:expr, $s:ident, $W:ident => $body:expr) => {{
        use $crate::cpu::attention::word;
        use $crate::options::KvDtype;
        $crate::cpu::simd::with_simd!($rows.cpu.isa, $s => match word::multiplied_as($s, $rows) {
            KvDtype::F32 => { type $W = word::Float; $body }
            KvDtype::Auto => { type $W = word::Shorts; $body }
            KvDtype::Q8 => { type $W = word::Bytes; $body }
        })
    }};
}

pub(super) use with_word;
