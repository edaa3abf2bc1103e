//! How to read each quantised format from a panel.

use bytemuck::cast;

use super::activations::GROUP;
use super::panels::PanelBlock;
use super::quant::{Expanded, Quant};
use crate::cpu::simd::Simd;
use crate::format::{FP4_DOUBLED, Format, IQ4_VALUES};

/// Defines a format's reader from its constants and the bodies of its functions.
macro_rules! block {
    ($name:ident: $format:ident, $($constant:ident: $type:ty = $value:expr),+;
     codes($b:ident, $group:pat, $quad:ident) $codes:block
     $($function:ident($fields:ident, $part:pat) $body:block)*) => {
        pub struct $name;

        impl Quant for $name {
            type Expanded = Expanded<{ $name::BITS }, { $name::ZERO }, { $name::HAS_OFFSET }, { $name::PARTS }>;

            const BYTES: usize = Format::$format.block_bytes();
            const GROUPS: usize = Format::$format.block_len() / GROUP;
            $(const $constant: $type = $value;)+

            #[inline(always)]
            fn codes<S: Simd>($b: PanelBlock<S>, $group: usize, $quad: usize) -> S::Ints $codes

            $(#[inline(always)]
            fn $function<S: Simd>($fields: PanelBlock<S>, $part: usize) -> S::Floats $body)*
        }
    };
}

/// Sixteen bytes whose low nibbles are the first half of a group and whose high ones the second.
#[inline(always)]
fn nibbles<S: Simd>(b: PanelBlock<S>, offset: usize, quad: usize) -> S::Ints {
    b.bytes(offset + 4 * (quad % 4), 4 * (quad / 4), 15)
}

/// A word with each column's fifth bit, followed by nibbles.
#[inline(always)]
fn five_bits<S: Simd>(b: PanelBlock<S>, offset: usize, quad: usize) -> S::Ints {
    let s = b.0;
    // The product puts bit i of the nibble at bit 4 of byte i.
    let spread = s.mul_ints(s.bits(b.word(offset), 4 * quad as u32, 15), s.splat_bits(0x0204_0810));
    s.or(nibbles(b, offset + 4, quad), s.bits(spread, 0, 0x1010_1010))
}

/// Signed bytes, as the multiplier takes them.
#[inline(always)]
fn eight_bits<S: Simd>(s: S, signed: S::Ints) -> S::Ints {
    if S::UNSIGNED_CODES { s.flip_signs(signed) } else { signed }
}

#[inline(always)]
fn iq4_codes<S: Simd>() -> [i8; 16] {
    cast(cast::<_, u128>(IQ4_VALUES) ^ if S::UNSIGNED_CODES { u128::from_ne_bytes([0x80; 16]) } else { 0 })
}

/// `low | high << bits`
#[inline(always)]
fn join<S: Simd>(s: S, low: S::Ints, high: S::Ints, bits: u32) -> S::Ints {
    s.or(low, s.shl(high, bits))
}

/// `factor * (code - zero)`
#[inline(always)]
fn scaled<S: Simd>(s: S, factor: S::Floats, code: S::Ints, zero: f32) -> S::Floats {
    s.mul(factor, s.sub(s.to_floats(code), s.splat(zero)))
}

#[inline(always)]
fn negated<S: Simd>(s: S, value: S::Floats) -> S::Floats {
    s.sub(s.splat(-0.0), value)
}

/// Q4_K's and Q5_K's six-bit scale (`which` 0) or minimum (`which` 1) of a group.
#[inline(always)]
fn six_bits<S: Simd>(b: PanelBlock<S>, group: usize, which: usize) -> S::Ints {
    let byte = group % 4 + 4 * which;
    if group < 4 {
        b.byte(4, byte, 0, 63)
    } else {
        b.0.or(b.byte(12, group % 4, 4 * which, 15), b.byte(4, byte, 2, 48))
    }
}

/// Q2_K's and Q3_K's two-bit codes: 32 bytes hold four groups.
#[inline(always)]
fn two_bits<S: Simd>(b: PanelBlock<S>, offset: usize, group: usize, quad: usize) -> S::Ints {
    b.bytes(offset + 32 * (group / 4) + 4 * quad, 2 * (group % 4), 3)
}

/// Q4_K's and Q5_K's four-bit codes: 32 bytes hold two groups.
#[inline(always)]
fn paired_nibbles<S: Simd>(b: PanelBlock<S>, offset: usize, group: usize, quad: usize) -> S::Ints {
    b.bytes(offset + 32 * (group / 2) + 4 * quad, 4 * (group % 2), 15)
}

block! { Q40: Q4_0, BITS: u32 = 4, ZERO: u32 = 8;
    codes(b, _, quad) { nibbles(b, 2, quad) }
}

block! { Q41: Q4_1, BITS: u32 = 4, HAS_OFFSET: bool = true;
    codes(b, _, quad) { nibbles(b, 4, quad) }
}

block! { Q50: Q5_0, BITS: u32 = 5, ZERO: u32 = 16;
    codes(b, _, quad) { five_bits(b, 2, quad) }
}

block! { Q51: Q5_1, BITS: u32 = 5, HAS_OFFSET: bool = true;
    codes(b, _, quad) { five_bits(b, 4, quad) }
}

block! { Q80: Q8_0, BITS: u32 = 8;
    codes(b, _, quad) { eight_bits(b.0, b.word(2 + 4 * quad)) }
}

block! { Q2K: Q2_K, BITS: u32 = 2, HAS_OFFSET: bool = true, PARTS: usize = 2;
    codes(b, group, quad) { two_bits(b, 16, group, quad) }
    scale(b, part) { scaled(b.0, b.f16(80), b.byte(0, part, 0, 15), 0.0) }
    offset(b, part) { scaled(b.0, negated(b.0, b.f16(82)), b.byte(0, part, 4, 15), 0.0) }
}

block! { Q3K: Q3_K, BITS: u32 = 3, ZERO: u32 = 4, PARTS: usize = 2;
    codes(b, group, quad) { join(b.0, two_bits(b, 32, group, quad), b.bytes(4 * quad, group, 1), 2) }
    scale(b, part) {
        let low = b.byte(96, part % 8, 4 * (part / 8), 15);
        let high = b.byte(104, part % 4, 2 * (part / 4), 3);
        scaled(b.0, b.f16(108), join(b.0, low, high, 4), 32.0)
    }
}

block! { Q4K: Q4_K, BITS: u32 = 4, HAS_OFFSET: bool = true;
    codes(b, group, quad) { paired_nibbles(b, 16, group, quad) }
    scale(b, group) { scaled(b.0, b.f16(0), six_bits(b, group, 0), 0.0) }
    offset(b, group) { scaled(b.0, negated(b.0, b.f16(2)), six_bits(b, group, 1), 0.0) }
}

block! { Q5K: Q5_K, BITS: u32 = 5, HAS_OFFSET: bool = true;
    codes(b, group, quad) {
        join(b.0, paired_nibbles(b, 48, group, quad), b.bytes(16 + 4 * quad, group, 1), 4)
    }
    scale(b, group) { Q4K::scale(b, group) }
    offset(b, group) { Q4K::offset(b, group) }
}

block! { Q6K: Q6_K, BITS: u32 = 6, ZERO: u32 = 32, PARTS: usize = 2;
    codes(b, group, quad) {
        let low = b.bytes(64 * (group / 4) + 32 * (group % 2) + 4 * quad, 4 * (group % 4 / 2), 15);
        join(b.0, low, two_bits(b, 128, group, quad), 4)
    }
    scale(b, part) {
        // A signed byte: moved to the top of the lane, it converts to 2^24 times its value.
        let top = b.0.shl(b.byte(192, part, 0, 255), 24);
        scaled(b.0, b.0.mul(b.f16(208), b.0.splat(1.0 / (1 << 24) as f32)), top, 0.0)
    }
}

block! { Iq4Nl: IQ4_NL, BITS: u32 = 8;
    codes(b, _, quad) { b.0.look_up(iq4_codes::<S>(), nibbles(b, 2, quad)) }
}

block! { Iq4Xs: IQ4_XS, BITS: u32 = 8;
    codes(b, group, quad) { b.0.look_up(iq4_codes::<S>(), nibbles(b, 8 + 16 * group, quad)) }
    scale(b, group) {
        let low = b.0.bits(b.word(4), 4 * group as u32, 15);
        let high = b.0.bits(b.short(2), 2 * group as u32, 3);
        scaled(b.0, b.f16(0), join(b.0, low, high, 4), 32.0)
    }
}

block! { Mxfp4: MXFP4, BITS: u32 = 5, ZERO: u32 = 16;
    codes(b, _, quad) { b.0.look_up(FP4_DOUBLED.map(|value| value + 16), nibbles(b, 1, quad)) }
    scale(b, _) { b.0.mul(cast(b.0.shl(b.lone_byte(0), 23)), b.0.splat(0.5)) }
}
