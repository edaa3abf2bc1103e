//! How to read each low-bit format from a panel. `format/low_bit.rs` describes their blocks.

use bytemuck::cast;

use super::runs::{
    ZERO, blend, byte_indices, each_run, eight_signs, four_runs, indices, mirrored, one_sign, paired_runs,
    quads, seven_signs, shifted, two_runs,
};
use crate::cpu::matmul::panels::PanelBlock;
use crate::cpu::simd::{LANES, Simd};
use crate::format::{Format, codebooks, tq1_0_position};

/// One format's blocks, in which a weight is `scale * (code - ZERO)`.
///
/// A group has `PARTS` scales: one, or one for each half.
pub trait LowBit<const PARTS: usize> {
    /// The bytes of one row's block.
    const BYTES: usize;

    /// A group's eight quads.
    fn codes<S: Simd>(block: PanelBlock<S>, group: usize) -> [S::Ints; 8];

    /// `part` counts from the start of the block.
    fn scale<S: Simd>(block: PanelBlock<S>, part: usize) -> S::Floats;
}

/// Defines a format's reader from the bodies of its functions.
macro_rules! reader {
    ($name:ident: $format:ident, PARTS = $parts:literal;
     codes($s:ident, $b:ident, $group:ident) $codes:block
     scale($fields:ident, $part:pat) $scale:block) => {
        pub struct $name;

        impl LowBit<$parts> for $name {
            const BYTES: usize = Format::$format.block_bytes();

            #[inline(always)]
            fn codes<S: Simd>($b @ PanelBlock($s, _): PanelBlock<S>, $group: usize) -> [S::Ints; 8] $codes

            #[inline(always)]
            fn scale<S: Simd>($fields: PanelBlock<S>, $part: usize) -> S::Floats $scale
        }
    };
}

/// `factor * (2 * code + 1) / divisor`
#[inline(always)]
fn odd<S: Simd>(s: S, factor: S::Floats, code: S::Ints, divisor: f32) -> S::Floats {
    let unit = s.mul(factor, s.splat(1.0 / divisor));
    s.mul_add(s.to_floats(code), s.add(unit, unit), unit)
}

/// The nibble at `index` in the run of words that starts at `offset`.
#[inline(always)]
fn nibble<S: Simd>(b: PanelBlock<S>, offset: usize, index: usize) -> S::Ints {
    b.byte(offset, index / 2, 4 * (index % 2), 15)
}

/// Raises ternary digits, of which 1 stands for zero, to codes.
#[inline(always)]
fn ternary<S: Simd>(s: S, digits: S::Ints) -> S::Ints {
    s.add_ints(digits, s.splat_bits(cast([ZERO - 1; 4])))
}

reader! { Iq1S: IQ1_S, PARTS = 1;
    codes(s, b, group) {
        let extra = b.short(34 + 2 * group);
        let runs = four_runs(s, &codebooks::IQ1_S, indices(s, b.word(2 + 4 * group), extra, 3));
        quads(s, const { shifted(codebooks::IQ1_S.levels) }, runs, [one_sign(s, extra, 15); 4])
    }
    scale(b, group) { odd(b.0, b.f16(0), b.0.bits(b.short(34 + 2 * group), 12, 7), 8.0) }
}

reader! { Iq1M: IQ1_M, PARTS = 2;
    codes(s, b, group) {
        let extra = b.short(32 + 2 * group);
        let runs = four_runs(s, &codebooks::IQ1_S, indices(s, b.word(4 * group), extra, 4));
        quads(s, const { shifted(codebooks::IQ1_S.levels) }, runs, each_run!(one_sign(s, extra), 3, 4))
    }
    scale(b, part) {
        let s = b.0;
        let mut bits = s.splat_bits(0);
        for nibble in 0..4 {
            bits = s.or(bits, s.shl(s.shr(b.short(48 + 2 * nibble), 12), 4 * nibble as u32));
        }
        let factor = s.widen_f16(cast::<_, [u32; LANES]>(bits).map(|lane| lane as u16));
        odd(s, factor, s.bits(b.short(48 + 2 * (part / 4)), 3 * (part as u32 % 4), 7), 8.0)
    }
}

reader! { Iq2Xxs: IQ2_XXS, PARTS = 1;
    codes(s, b, group) {
        let runs = four_runs(s, &codebooks::IQ2_XXS, byte_indices(s, b.word(2 + 8 * group)));
        let signs = each_run!(seven_signs(s, b.word(6 + 8 * group)), 0, 7);
        quads(s, const { mirrored(codebooks::IQ2_XXS.levels) }, runs, signs)
    }
    scale(b, group) { odd(b.0, b.f16(0), b.0.shr(b.word(6 + 8 * group), 28), 8.0) }
}

reader! { Iq2Xs: IQ2_XS, PARTS = 2;
    codes(s, b, group) {
        let low = b.word(2 + 8 * group);
        let high = b.word(6 + 8 * group);
        let runs = joined(two_runs(s, &codebooks::IQ2_XS, low), two_runs(s, &codebooks::IQ2_XS, high));
        let signs = joined(
            [seven_signs(s, low, 9), seven_signs(s, low, 25)],
            [seven_signs(s, high, 9), seven_signs(s, high, 25)],
        );
        quads(s, const { mirrored(codebooks::IQ2_XS.levels) }, runs, signs)
    }
    scale(b, part) { odd(b.0, b.f16(0), nibble(b, 66, part), 8.0) }
}

reader! { Iq2S: IQ2_S, PARTS = 2;
    codes(s, b, group) {
        let indices = indices(s, b.word(2 + 4 * group), b.byte(66, group, 0, 255), 2);
        let signs = each_run!(eight_signs(s, b.word(34 + 4 * group)), 0, 8);
        quads(s, const { mirrored(codebooks::IQ2_S.levels) }, four_runs(s, &codebooks::IQ2_S, indices), signs)
    }
    scale(b, part) { odd(b.0, b.f16(0), nibble(b, 74, part), 8.0) }
}

reader! { Iq3Xxs: IQ3_XXS, PARTS = 1;
    codes(s, b, group) {
        let low = paired_runs(s, &codebooks::IQ3_XXS, byte_indices(s, b.word(2 + 8 * group)));
        let high = paired_runs(s, &codebooks::IQ3_XXS, byte_indices(s, b.word(6 + 8 * group)));
        let signs = each_run!(seven_signs(s, b.word(66 + 4 * group)), 0, 7);
        quads(s, const { mirrored(codebooks::IQ3_XXS.levels) }, joined(low, high), signs)
    }
    scale(b, group) { odd(b.0, b.f16(0), b.0.shr(b.word(66 + 4 * group), 28), 4.0) }
}

reader! { Iq3S: IQ3_S, PARTS = 1;
    codes(s, b, group) {
        let low = indices(s, b.word(2 + 8 * group), nibble(b, 66, 2 * group), 1);
        let high = indices(s, b.word(6 + 8 * group), nibble(b, 66, 2 * group + 1), 1);
        let runs = joined(paired_runs(s, &codebooks::IQ3_S, low), paired_runs(s, &codebooks::IQ3_S, high));
        let signs = each_run!(eight_signs(s, b.word(74 + 4 * group)), 0, 8);
        quads(s, const { mirrored(codebooks::IQ3_S.levels) }, runs, signs)
    }
    scale(b, group) { odd(b.0, b.f16(0), nibble(b, 106, group), 1.0) }
}

reader! { Tq1: TQ1_0, PARTS = 1;
    codes(s, b, group) {
        let mut codes = [s.splat_bits(0); 8];
        for quad in 0..8 {
            let (byte, power) = tq1_0_position(32 * group + 4 * quad);
            let even = front_digits(s, b.word(byte), power);
            let odd = front_digits(s, s.shr(b.word(byte), 8), power);
            codes[quad] = ternary(s, blend(s, 0x00ff_00ff, s.shr(even, 8), odd));
        }
        codes
    }
    scale(b, _) { b.f16(52) }
}

reader! { Tq2: TQ2_0, PARTS = 1;
    codes(s, b, group) {
        let mut codes = [s.splat_bits(0); 8];
        for quad in 0..8 {
            codes[quad] = ternary(s, b.bytes(32 * (group / 4) + 4 * quad, 2 * (group % 4), 3));
        }
        codes
    }
    scale(b, _) { b.f16(64) }
}

#[inline(always)]
fn joined<T: Copy>(low: [T; 2], high: [T; 2]) -> [T; 4] {
    [low[0], low[1], high[0], high[1]]
}

/// The ternary digit that `power` brings to the front of bytes 0 and 2, in bytes 1 and 3.
#[inline(always)]
fn front_digits<S: Simd>(s: S, word: S::Ints, power: u8) -> S::Ints {
    let moved = s.mul_ints(s.bits(word, 0, 0x00ff_00ff), s.splat_bits(power.into()));
    s.mul_ints(s.bits(moved, 0, 0x00ff_00ff), s.splat_bits(3))
}
