//! AVX-512 with VNNI: Intel since Cascade Lake, AMD since Zen 4.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::lanes::{LANES, Simd, per_register};

type Floats = [__m512; 1];
type Ints = [__m512i; 1];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Avx512(());

impl Avx512 {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vnni");
        present.then_some(Self(()))
    }
}

impl Simd for Avx512 {
    type Floats = Floats;
    type Ints = Ints;

    const ROOMY: bool = true;
    const SIGNED_BIAS: u32 = 128;
    const FAST_SHORTS: bool = true;

    #[inline(always)]
    fn scoped<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512vnni")]
        #[inline(never)]
        fn enabled<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `self` proves that the CPU has these features.
        unsafe { enabled(body) }
    }

    per_register! {
        #[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512vnni")] 1;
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
        shl(a: Ints; bits) -> Ints = _mm512_sllv_epi32(a, cast([bits; LANES]));
        shr(a: Ints; bits) -> Ints = _mm512_srlv_epi32(a, cast([bits; LANES]));
        dot(sums: Ints, codes: Ints; x) -> Ints = _mm512_dpbusd_epi32(sums, codes, cast([x; LANES]));
        dot_signed(sums: Ints, codes: Ints; x) -> Ints =
            _mm512_dpbusd_epi32(sums, _mm512_xor_si512(codes, _mm512_set1_epi8(i8::MIN)), cast([x; LANES]));
        dot_shorts(sums: Ints, pairs: Ints, x: Ints) -> Ints = fused_dot_shorts(sums, pairs, x);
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
        unsafe { [_mm512_shuffle_epi8(cast([table; 4]), bytes)] }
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
    fn prefetch(self, address: *const u8) {
        // SAFETY: a prefetch never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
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
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}
