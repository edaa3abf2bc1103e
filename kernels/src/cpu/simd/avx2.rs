//! AVX2 with FMA and F16C: Intel since Haswell, AMD since Zen. With AVX-VNNI: Intel since Alder Lake.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::lanes::{LANES, Simd, align_stack, per_register};
use super::loops::each;

type Floats = [__m256; 2];
type Ints = [__m256i; 2];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Avx2<const VNNI: bool>(());

impl<const VNNI: bool> Avx2<VNNI> {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c")
            && (!VNNI || is_x86_feature_detected!("avxvnni"));
        present.then_some(Self(()))
    }
}

impl<const VNNI: bool> Simd for Avx2<VNNI> {
    type Floats = Floats;
    type Ints = Ints;

    const SHORT_SUMS: bool = !VNNI;
    const UNSIGNED_CODES: bool = true;
    const FAST_SHORTS: bool = true;

    #[inline(always)]
    fn scoped<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        #[inline(never)]
        fn plain<R>(body: impl FnOnce() -> R) -> R {
            align_stack();
            body()
        }
        #[target_feature(enable = "avx2,fma,f16c,avxvnni")]
        #[inline(never)]
        fn with_vnni<R>(body: impl FnOnce() -> R) -> R {
            align_stack();
            body()
        }
        // SAFETY: `self` proves that the CPU has these features, and AVX-VNNI if `VNNI`.
        unsafe { if VNNI { with_vnni(body) } else { plain(body) } }
    }

    per_register! {
        #[target_feature(enable = "avx2,fma,f16c")] 2;
        splat(; value: f32) -> Floats = _mm256_set1_ps(value);
        splat_bits(; bits: u32) -> Ints = _mm256_set1_epi32(bits as i32);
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
        xor(a: Ints, b: Ints) -> Ints = _mm256_xor_si256(a, b);
        shl(a: Ints; bits: u32) -> Ints = _mm256_sllv_epi32(a, cast([bits; 8]));
        shr(a: Ints; bits: u32) -> Ints = _mm256_srlv_epi32(a, cast([bits; 8]));
        widen_sums(totals: Ints, sums: Ints) -> Ints =
            keep_order(_mm256_add_epi32(totals, _mm256_madd_epi16(sums, _mm256_set1_epi16(1))));
    }

    #[inline(always)]
    fn dot_bytes(self, mut sums: Ints, codes: Ints, x: Ints) -> Ints {
        each!(half in 2, {
            // SAFETY: `self` proves that the CPU has AVX2, and AVX-VNNI if `VNNI`.
            sums[half] = unsafe {
                if VNNI {
                    keep_order(_mm256_dpbusd_avx_epi32(sums[half], codes[half], x[half]))
                } else {
                    keep_order(_mm256_add_epi16(sums[half], _mm256_maddubs_epi16(codes[half], x[half])))
                }
            };
        });
        sums
    }

    #[inline(always)]
    fn dot_shorts(self, mut sums: Ints, pairs: Ints, x: Ints) -> Ints {
        each!(half in 2, {
            // SAFETY: `self` proves that the CPU has AVX2, and AVX-VNNI if `VNNI`.
            sums[half] = unsafe {
                if VNNI {
                    fused_dot_shorts(sums[half], pairs[half], x[half])
                } else {
                    keep_order(_mm256_add_epi32(sums[half], _mm256_madd_epi16(pairs[half], x[half])))
                }
            };
        });
        sums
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
        let table = cast([table, table]);
        // SAFETY: `self` proves that the CPU has AVX2.
        unsafe { [_mm256_shuffle_epi8(table, low), _mm256_shuffle_epi8(table, high)] }
    }

    #[inline(always)]
    fn zip_shorts(self, a: Self::Ints, b: Self::Ints) -> [Self::Ints; 2] {
        // SAFETY: `self` proves that the CPU has AVX2.
        unsafe {
            let first = [_mm256_unpacklo_epi16(a[0], b[0]), _mm256_unpacklo_epi16(a[1], b[1])];
            [first, [_mm256_unpackhi_epi16(a[0], b[0]), _mm256_unpackhi_epi16(a[1], b[1])]]
        }
    }

    #[inline(always)]
    fn zip_bytes(self, a: Self::Ints, b: Self::Ints) -> [Self::Ints; 2] {
        // SAFETY: `self` proves that the CPU has AVX2.
        unsafe {
            let first = [_mm256_unpacklo_epi8(a[0], b[0]), _mm256_unpacklo_epi8(a[1], b[1])];
            [first, [_mm256_unpackhi_epi8(a[0], b[0]), _mm256_unpackhi_epi8(a[1], b[1])]]
        }
    }

    #[inline(always)]
    fn splat_four(self, words: [u32; 4]) -> Self::Ints {
        // SAFETY: `self` proves that the CPU has AVX2.
        let words = unsafe { _mm256_broadcastsi128_si256(cast(words)) };
        [words, words]
    }

    #[inline(always)]
    fn sum_fours(self, vectors: [Self::Ints; 4]) -> Self::Ints {
        let mut sums = vectors[0];
        each!(half in 2, {
            let [a, b] = vectors[2 * half];
            let [c, d] = vectors[2 * half + 1];
            // SAFETY: `self` proves that the CPU has AVX2.
            sums[half] = unsafe {
                let mixed = _mm256_hadd_epi32(_mm256_hadd_epi32(a, b), _mm256_hadd_epi32(c, d));
                _mm256_permutevar8x32_epi32(mixed, cast([0, 4, 1, 5, 2, 6, 3, 7]))
            };
        });
        sums
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        // SAFETY: a prefetch never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
    }

    #[inline(always)]
    fn prefetch_near(self, address: *const u8) {
        // SAFETY: a prefetch never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
    }
}

/// Keeps running sums in the order written. The optimiser would otherwise finish one sum before it
/// starts the next, and run out of registers.
#[target_feature(enable = "avx2")]
#[inline]
fn keep_order(mut sums: __m256i) -> __m256i {
    // SAFETY: the template is a comment.
    unsafe { std::arch::asm!("/* {0} */", inout(ymm_reg) sums, options(nomem, nostack, preserves_flags)) };
    sums
}

/// In assembly because LLVM splits the intrinsic into a multiply and an add.
#[target_feature(enable = "avx2,avxvnni")]
#[inline]
fn fused_dot_shorts(mut sums: __m256i, a: __m256i, b: __m256i) -> __m256i {
    // SAFETY: the instruction is covered by this function's features and touches only its registers.
    unsafe {
        std::arch::asm!(
            "{{vex}} vpdpwssd {0}, {1}, {2}", inout(ymm_reg) sums, in(ymm_reg) a, in(ymm_reg) b,
            options(nomem, nostack, preserves_flags),
        );
    }
    sums
}
