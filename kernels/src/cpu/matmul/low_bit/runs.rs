//! Turns codebook indices and signs into codes, with no table larger than the codebook itself.
//!
//! A *run* is eight weights in one lane, a nibble each: three bits for the level, and a sign above them. The low
//! nibbles are its first quad, and the high ones its second.

use crate::cpu::simd::Simd;
use crate::format::Codebook;

/// The code of a weight of zero.
pub const ZERO: i8 = 64;

/// The codes that nibbles stand for, if their sign negates the level.
pub const fn mirrored(levels: &[i8]) -> [i8; 16] {
    let mut codes = [ZERO; 16];
    let mut nibble = 0;
    while nibble < levels.len() {
        codes[nibble] += levels[nibble];
        codes[nibble + 8] -= levels[nibble];
        nibble += 1;
    }
    codes
}

/// The same if their sign adds an eighth to the level or takes one away. Codes count eighths.
pub const fn shifted(levels: &[i8]) -> [i8; 16] {
    let mut codes = [ZERO; 16];
    let mut nibble = 0;
    while nibble < levels.len() {
        codes[nibble] += 8 * levels[nibble] + 1;
        codes[nibble + 8] += 8 * levels[nibble] - 1;
        nibble += 1;
    }
    codes
}

/// The bits of `a` where `mask` has ones, and of `b` elsewhere.
#[inline(always)]
pub fn blend<S: Simd>(s: S, mask: u32, a: S::Ints, b: S::Ints) -> S::Ints {
    s.or(s.and(a, s.splat_bits(mask)), s.and(b, s.splat_bits(!mask)))
}

/// Four indices, as the halves of two vectors: the first and third, then the second and fourth.
///
/// `low` has a byte of each. Their further bits begin at multiples of `step` in `high`.
#[inline(always)]
pub fn indices<S: Simd>(s: S, low: S::Ints, high: S::Ints, step: u32) -> [S::Ints; 2] {
    let high = blend(s, 0xffff, high, s.shl(high, 16 - 2 * step));
    let even = blend(s, 0x00ff_00ff, low, s.shl(high, 8));
    [even, blend(s, 0x00ff_00ff, s.shr(low, 8), s.shl(high, 8 - step))]
}

/// The same for indices of one byte.
#[inline(always)]
pub fn byte_indices<S: Simd>(s: S, bytes: S::Ints) -> [S::Ints; 2] {
    [bytes, s.shr(bytes, 8)]
}

/// The runs, without signs, of the entries that each lane's two halves name.
#[inline(always)]
pub fn two_runs<S: Simd, const LEN: usize>(s: S, book: &Codebook<LEN, 8>, halves: S::Ints) -> [S::Ints; 2] {
    let entries = s.look_up_shorts(&book.entries, halves);
    let [first, second] = zip_halves(s, entries, s.shr(entries, 2));
    [s.bits(first, 0, 0x3333_3333), s.bits(second, 0, 0x3333_3333)]
}

/// The runs of four [`indices`].
#[inline(always)]
pub fn four_runs<S: Simd, const LEN: usize>(
    s: S,
    book: &Codebook<LEN, 8>,
    [even, odd]: [S::Ints; 2],
) -> [S::Ints; 4] {
    let [first, third] = two_runs(s, book, even);
    let [second, fourth] = two_runs(s, book, odd);
    [first, second, third, fourth]
}

/// The runs of four [`indices`] whose entries are only a quad each.
#[inline(always)]
pub fn paired_runs<S: Simd, const LEN: usize>(
    s: S,
    book: &Codebook<LEN, 4>,
    [even, odd]: [S::Ints; 2],
) -> [S::Ints; 2] {
    let even = s.look_up_shorts(&book.entries, even);
    let odd = s.look_up_shorts(&book.entries, odd);
    zip_halves(s, blend(s, 0x0f0f_0f0f, even, s.shl(odd, 4)), blend(s, 0x0f0f_0f0f, s.shr(even, 4), odd))
}

/// The low halves of `a` and `b`, and then their high halves.
#[inline(always)]
fn zip_halves<S: Simd>(s: S, a: S::Ints, b: S::Ints) -> [S::Ints; 2] {
    [blend(s, 0xffff, a, s.shl(b, 16)), blend(s, 0xffff, s.shr(a, 16), b)]
}

/// A run's signs, from the seven at `shift`. The eighth makes their count even.
#[inline(always)]
pub fn seven_signs<S: Simd>(s: S, word: S::Ints, shift: u32) -> S::Ints {
    let seven = spread_seven(s, word, shift);
    // The product adds up the nibbles in the highest one, and carries never reach a nibble's top bit.
    s.or(seven, s.bits(s.mul_ints(seven, s.splat_bits(0x1111_1111)), 0, 1 << 31))
}

/// A run's signs, from the eight at `shift`.
#[inline(always)]
pub fn eight_signs<S: Simd>(s: S, word: S::Ints, shift: u32) -> S::Ints {
    s.or(spread_seven(s, word, shift), s.bits(s.shl(word, 24 - shift), 0, 1 << 31))
}

/// A run's signs, all equal to the bit at `shift`.
#[inline(always)]
pub fn one_sign<S: Simd>(s: S, word: S::Ints, shift: u32) -> S::Ints {
    s.mul_ints(s.bits(word, shift, 1), s.splat_bits(0x8888_8888))
}

#[inline(always)]
fn spread_seven<S: Simd>(s: S, word: S::Ints, shift: u32) -> S::Ints {
    // The product lays four copies end to end, which puts bits i and i + 4 at the tops of byte i's nibbles.
    s.bits(s.mul_ints(s.bits(word, shift, 127), s.splat_bits(0x0102_0408)), 0, 0x8888_8888)
}

/// The eight quads of a group's four runs.
#[inline(always)]
pub fn quads<S: Simd>(s: S, codes: [i8; 16], runs: [S::Ints; 4], signs: [S::Ints; 4]) -> [S::Ints; 8] {
    let mut quads = [runs[0]; 8];
    for quad in 0..8 {
        let nibbles = s.or(runs[quad / 2], signs[quad / 2]);
        quads[quad] = s.look_up(codes, s.bits(nibbles, 4 * (quad as u32 % 2), 0x0f0f_0f0f));
    }
    quads
}

/// The signs of four runs, which begin at `first` and lie `step` bits apart.
macro_rules! each_run {
    ($signs:ident($s:expr, $word:expr), $first:literal, $step:literal) => {{
        let word = $word;
        let mut signs = [word; 4];
        for run in 0..4 {
            signs[run] = $signs($s, word, $first + $step * run as u32);
        }
        signs
    }};
}

pub(super) use each_run;
