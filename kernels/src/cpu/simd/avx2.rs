//! AVX2 with FMA and F16C: Intel since Haswell, AMD since Zen.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::lanes::{LANES, Simd, per_register};

type Floats = [__m256; 2];
type Ints = [__m256i; 2];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c");
        present.then_some(Self(()))
    }
}

impl Simd for Avx2 {
    type Floats = Floats;
    type Ints = Ints;

    const SHORT_SUMS: bool = true;
    const FAST_SHORTS: bool = true;

    #[inline(always)]
    fn scoped<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        #[inline(never)]
        fn enabled<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `self` proves that the CPU has these features.
        unsafe { enabled(body) }
    }

    per_register! {
        #[target_feature(enable = "avx2,fma,f16c")] 2;
        add(a: Floats, b: Floats) -> Floats = _mm256_add_ps(a, b);
        sub(a: Floats, b: Floats) -> Floats = _mm256_sub_ps(a, b);
        mul(a: Floats, b: Floats) -> Floats = _mm256_mul_ps(a, b);
        div(a: Floats, b: Floats) -> Floats = _mm256_div_ps(a, b);
        min(a: Floats, b: Floats) -> Floats = _mm256_min_ps(a, b);
        max(a: Floats, b: Floats) -> Floats = _mm256_max_ps(a, b);
        mul_add(a: Floats, b: Floats, c: Floats) -> Floats = _mm256_fmadd_ps(a, b, c);
        to_floats(a: Ints) -> Floats = _mm256_cvtepi32_ps(a);
        round(a: Floats) -> Ints = _mm256_cvtps_epi32(a);
        add_ints(a: Ints, b: Ints) -> Ints = _mm256_add_epi32(a, b);
        mul_ints(a: Ints, b: Ints) -> Ints = _mm256_mullo_epi32(a, b);
        and(a: Ints, b: Ints) -> Ints = _mm256_and_si256(a, b);
        or(a: Ints, b: Ints) -> Ints = _mm256_or_si256(a, b);
        shl(a: Ints; bits) -> Ints = _mm256_sllv_epi32(a, cast([bits; 8]));
        shr(a: Ints; bits) -> Ints = _mm256_srlv_epi32(a, cast([bits; 8]));
        settle(totals: Ints, sums: Ints) -> Ints =
            pinned(_mm256_add_epi32(totals, _mm256_madd_epi16(sums, _mm256_set1_epi16(1))));
        dot(sums: Ints, codes: Ints; x) -> Ints =
            pinned(_mm256_add_epi16(sums, _mm256_maddubs_epi16(codes, cast([x; 8]))));
        // The multiplier takes one unsigned side, so the codes' signs move over to `x`.
        dot_signed(sums: Ints, codes: Ints; x) -> Ints = _mm256_add_epi16(
            sums,
            _mm256_maddubs_epi16(_mm256_abs_epi8(codes), _mm256_sign_epi8(cast([x; 8]), codes)),
        );
        dot_shorts(sums: Ints, pairs: Ints, x: Ints) -> Ints =
            _mm256_add_epi32(sums, _mm256_madd_epi16(pairs, x));
    }

    #[inline(always)]
    fn widen_f16(self, halves: [u16; LANES]) -> Self::Floats {
        let [low, high]: [__m128i; 2] = cast(halves);
        // SAFETY: `self` proves that the CPU has F16C.
        unsafe { [_mm256_cvtph_ps(low), _mm256_cvtph_ps(high)] }
    }

    #[inline(always)]
    fn widen_u16(self, shorts: [u16; LANES]) -> Self::Ints {
        let [low, high]: [__m128i; 2] = cast(shorts);
        // SAFETY: `self` proves that the CPU has AVX2.
        unsafe { [_mm256_cvtepu16_epi32(low), _mm256_cvtepu16_epi32(high)] }
    }

    #[inline(always)]
    fn look_up(self, table: [i8; 16], [low, high]: Self::Ints) -> Self::Ints {
        let table = cast([table; 2]);
        // SAFETY: `self` proves that the CPU has AVX2.
        unsafe { [_mm256_shuffle_epi8(table, low), _mm256_shuffle_epi8(table, high)] }
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        // SAFETY: a prefetch never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
    }
}

/// Keeps running sums in the order written. The optimiser would otherwise finish one sum before it
/// starts the next, and run out of registers.
#[target_feature(enable = "avx2")]
#[inline]
fn pinned(mut sums: __m256i) -> __m256i {
    // SAFETY: the template is a comment.
    unsafe { std::arch::asm!("/* {0} */", inout(ymm_reg) sums, options(nomem, nostack, preserves_flags)) };
    sums
}
