//! AVX-512: Intel since Skylake-SP. With VNNI: Intel since Cascade Lake, AMD since Zen 4.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::lanes::{LANES, Simd, align_stack, per_register};

type Floats = [__m512; 1];
type Ints = [__m512i; 1];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Avx512<const VNNI: bool>(());

impl<const VNNI: bool> Avx512<VNNI> {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512vl")
            && (!VNNI || is_x86_feature_detected!("avx512vnni"));
        present.then_some(Self(()))
    }
}

impl<const VNNI: bool> Simd for Avx512<VNNI> {
    type Floats = Floats;
    type Ints = Ints;

    const MANY_REGISTERS: bool = true;
    const SHORT_SUMS: bool = !VNNI;
    const UNSIGNED_CODES: bool = true;
    const FAST_SHORTS: bool = true;

    #[inline(always)]
    fn scoped<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512bw,avx512vl")]
        #[inline(never)]
        fn plain<R>(body: impl FnOnce() -> R) -> R {
            align_stack();
            body()
        }
        #[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512vnni")]
        #[inline(never)]
        fn with_vnni<R>(body: impl FnOnce() -> R) -> R {
            align_stack();
            body()
        }
        // SAFETY: `self` proves that the CPU has these features, and VNNI if `VNNI`.
        unsafe { if VNNI { with_vnni(body) } else { plain(body) } }
    }

    per_register! {
        #[target_feature(enable = "avx512f,avx512bw,avx512vl")] 1;
        splat(; value: f32) -> Floats = _mm512_set1_ps(value);
        splat_bits(; bits: u32) -> Ints = _mm512_set1_epi32(bits as i32);
        add(a: Floats, b: Floats) -> Floats = _mm512_add_ps(a, b);
        sub(a: Floats, b: Floats) -> Floats = _mm512_sub_ps(a, b);
        mul(a: Floats, b: Floats) -> Floats = _mm512_mul_ps(a, b);
        div(a: Floats, b: Floats) -> Floats = _mm512_div_ps(a, b);
        min(a: Floats, b: Floats) -> Floats = _mm512_min_ps(a, b);
        max(a: Floats, b: Floats) -> Floats = _mm512_max_ps(a, b);
        mul_add(a: Floats, b: Floats, c: Floats) -> Floats = _mm512_fmadd_ps(a, b, c);
        to_floats(a: Ints) -> Floats = _mm512_cvtepi32_ps(a);
        round(a: Floats) -> Ints = _mm512_cvtps_epi32(a);
        add_ints(a: Ints, b: Ints) -> Ints = _mm512_add_epi32(a, b);
        mul_ints(a: Ints, b: Ints) -> Ints = _mm512_mullo_epi32(a, b);
        and(a: Ints, b: Ints) -> Ints = _mm512_and_si512(a, b);
        or(a: Ints, b: Ints) -> Ints = _mm512_or_si512(a, b);
        xor(a: Ints, b: Ints) -> Ints = _mm512_xor_si512(a, b);
        shl(a: Ints; bits: u32) -> Ints = _mm512_sllv_epi32(a, cast([bits; LANES]));
        shr(a: Ints; bits: u32) -> Ints = _mm512_srlv_epi32(a, cast([bits; LANES]));
    }

    #[inline(always)]
    fn dot_bytes(self, [sums]: Ints, [codes]: Ints, [x]: Ints) -> Ints {
        // SAFETY: `self` proves that the CPU has AVX-512BW, and VNNI if `VNNI`.
        unsafe {
            if VNNI {
                [keep_order(_mm512_dpbusd_epi32(sums, codes, x))]
            } else {
                [keep_order(_mm512_add_epi16(sums, _mm512_maddubs_epi16(codes, x)))]
            }
        }
    }

    #[inline(always)]
    fn widen_sums(self, [totals]: Ints, [sums]: Ints) -> Ints {
        // SAFETY: `self` proves that the CPU has AVX-512BW.
        unsafe { [keep_order(_mm512_add_epi32(totals, _mm512_madd_epi16(sums, _mm512_set1_epi16(1))))] }
    }

    #[inline(always)]
    fn dot_shorts(self, [sums]: Ints, [pairs]: Ints, [x]: Ints) -> Ints {
        // SAFETY: `self` proves that the CPU has AVX-512BW, and VNNI if `VNNI`.
        unsafe {
            if VNNI {
                [fused_dot_shorts(sums, pairs, x)]
            } else {
                [keep_order(_mm512_add_epi32(sums, _mm512_madd_epi16(pairs, x)))]
            }
        }
    }

    #[inline(always)]
    fn widen_f16(self, halves: [u16; LANES]) -> Self::Floats {
        // SAFETY: `self` proves that the CPU has AVX-512F.
        unsafe { [_mm512_cvtph_ps(cast(halves))] }
    }

    #[inline(always)]
    fn widen_u16(self, shorts: [u16; LANES]) -> Self::Ints {
        // SAFETY: `self` proves that the CPU has AVX-512F.
        unsafe { [_mm512_cvtepu16_epi32(cast(shorts))] }
    }

    #[inline(always)]
    fn look_up(self, table: [i8; 16], [bytes]: Self::Ints) -> Self::Ints {
        // SAFETY: `self` proves that the CPU has AVX-512BW.
        unsafe { [_mm512_shuffle_epi8(cast([table, table, table, table]), bytes)] }
    }

    /// A permute searches 64 entries, and the higher bits choose among the results. That beats a gather.
    #[inline(always)]
    fn look_up_shorts<const LEN: usize>(self, table: &[u16; LEN], [halves]: Self::Ints) -> Self::Ints {
        let mut found = [halves; 32];
        for (found, entries) in found.iter_mut().zip(table.as_chunks::<64>().0) {
            let [low, high]: [__m512i; 2] = cast(*entries);
            // SAFETY: `self` proves that the CPU has AVX-512BW.
            *found = unsafe { _mm512_permutex2var_epi16(low, halves, high) };
        }
        macro_rules! unrolled {
            ($($bit:literal)*) => {$(for pair in 0..LEN >> ($bit + 1) {
                // SAFETY: as above.
                found[pair] = unsafe {
                    let is_set = _mm512_test_epi16_mask(halves, _mm512_set1_epi16(1 << $bit));
                    _mm512_mask_blend_epi16(is_set, found[2 * pair], found[2 * pair + 1])
                };
            })*};
        }
        unrolled!(6 7 8 9 10);
        [found[0]]
    }

    #[inline(always)]
    fn zip_shorts(self, [a]: Self::Ints, [b]: Self::Ints) -> [Self::Ints; 2] {
        // SAFETY: `self` proves that the CPU has AVX-512BW.
        unsafe { [[_mm512_unpacklo_epi16(a, b)], [_mm512_unpackhi_epi16(a, b)]] }
    }

    #[inline(always)]
    fn zip_bytes(self, [a]: Self::Ints, [b]: Self::Ints) -> [Self::Ints; 2] {
        // SAFETY: `self` proves that the CPU has AVX-512BW.
        unsafe { [[_mm512_unpacklo_epi8(a, b)], [_mm512_unpackhi_epi8(a, b)]] }
    }

    #[inline(always)]
    fn splat_four(self, words: [u32; 4]) -> Self::Ints {
        // SAFETY: `self` proves that the CPU has AVX-512F.
        unsafe { [_mm512_broadcast_i32x4(cast(words))] }
    }

    #[inline(always)]
    fn sum_fours(self, [[a], [b], [c], [d]]: [Self::Ints; 4]) -> Self::Ints {
        [sum_pairs(self, sum_pairs(self, a, b), sum_pairs(self, c, d))]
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

/// The sum of each two neighbouring lanes, of `a` and then of `b`.
#[inline(always)]
fn sum_pairs<const VNNI: bool>(_: Avx512<VNNI>, a: __m512i, b: __m512i) -> __m512i {
    const EVEN: [u32; LANES] = [0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30];
    const ODD: [u32; LANES] = [1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31];
    // SAFETY: the first argument proves that the CPU has AVX-512F.
    unsafe {
        _mm512_add_epi32(
            _mm512_permutex2var_epi32(a, cast(EVEN), b),
            _mm512_permutex2var_epi32(a, cast(ODD), b),
        )
    }
}

/// In assembly because LLVM splits the intrinsic into a multiply and an add.
#[target_feature(enable = "avx512f,avx512vnni")]
#[inline]
fn fused_dot_shorts(mut sums: __m512i, a: __m512i, b: __m512i) -> __m512i {
    // SAFETY: the instruction is covered by this function's features and touches only its registers.
    unsafe {
        std::arch::asm!(
            "vpdpwssd {0}, {1}, {2}", inout(zmm_reg) sums, in(zmm_reg) a, in(zmm_reg) b,
            options(nomem, nostack, preserves_flags),
        );
    }
    sums
}

/// Keeps running sums in the order written. The optimiser would otherwise finish one sum before it
/// starts the next, and run out of registers.
#[target_feature(enable = "avx512f")]
#[inline]
fn keep_order(mut sums: __m512i) -> __m512i {
    // SAFETY: the template is a comment.
    unsafe { std::arch::asm!("/* {0} */", inout(zmm_reg) sums, options(nomem, nostack, preserves_flags)) };
    sums
}
