//! How to read each floating-point format from a panel.

use bytemuck::cast;

use super::panels::Fields;
use super::simd::Simd;
use crate::format::Format;

pub trait Float {
    const FORMAT: Format;

    /// One column of a whole panel.
    fn column<S: Simd>(panel: Fields<S>, col: usize) -> S::Floats;
}

pub struct F32;
pub struct F16;
pub struct Bf16;
pub struct Fp8;

impl Float for F32 {
    const FORMAT: Format = Format::F32;

    #[inline(always)]
    fn column<S: Simd>(panel: Fields<S>, col: usize) -> S::Floats {
        cast(panel.word(4 * col))
    }
}

impl Float for F16 {
    const FORMAT: Format = Format::F16;

    #[inline(always)]
    fn column<S: Simd>(panel: Fields<S>, col: usize) -> S::Floats {
        panel.f16(2 * col)
    }
}

impl Float for Bf16 {
    const FORMAT: Format = Format::BF16;

    #[inline(always)]
    fn column<S: Simd>(panel: Fields<S>, col: usize) -> S::Floats {
        cast(panel.0.shl(panel.short(2 * col), 16))
    }
}

impl Float for Fp8 {
    const FORMAT: Format = Format::Fp8;

    #[inline(always)]
    fn column<S: Simd>(panel: Fields<S>, col: usize) -> S::Floats {
        let s = panel.0;
        let len = Format::Fp8.block_len();
        let block = col / len * const { Format::Fp8.block_bytes() };
        let code = panel.byte(block + 4, col % len, 0, 255);
        // Rebiasing the exponent is right for normal codes. A subnormal one is twice that less 2^-6,
        // which is the smaller of the two exactly when the code is subnormal.
        let normal = cast(s.add_ints(s.shl(s.bits(code, 0, 127), 20), s.splat_bits(120 << 23)));
        let magnitude = s.min(normal, s.mul_add(normal, s.splat(2.0), s.splat(-1.0 / 64.0)));
        s.mul(cast(s.or(cast(magnitude), s.shl(s.shr(code, 7), 31))), cast(panel.word(block)))
    }
}
