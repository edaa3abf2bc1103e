//! NEON with dotprod (every Apple and Graviton 2 or later core), and with i8mm where there is one.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use bytemuck::cast;

use super::lanes::{LANES, Simd, per_register};
use super::loops::each;

type Floats = [float32x4_t; 4];
type Ints = [uint32x4_t; 4];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Neon<const I8MM: bool>(());

impl<const I8MM: bool> Neon<I8MM> {
    pub fn detect() -> Option<Self> {
        (is_aarch64_feature_detected!("dotprod") && (!I8MM || is_aarch64_feature_detected!("i8mm")))
            .then_some(Self(()))
    }
}

impl<const I8MM: bool> Simd for Neon<I8MM> {
    type Floats = Floats;
    type Ints = Ints;

    const MATRIX_UNIT: bool = I8MM;

    #[inline(always)]
    fn scoped<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "dotprod")]
        #[inline(never)]
        fn with_dotprod<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        #[target_feature(enable = "dotprod,i8mm")]
        #[inline(never)]
        fn with_i8mm<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `self` proves that the CPU has dotprod, and i8mm if `I8MM`.
        unsafe { if I8MM { with_i8mm(body) } else { with_dotprod(body) } }
    }

    per_register! {
        #[target_feature(enable = "neon,dotprod")] 4;
        splat(; value: f32) -> Floats = vdupq_n_f32(value);
        splat_bits(; bits: u32) -> Ints = vdupq_n_u32(bits);
        add(a: Floats, b: Floats) -> Floats = vaddq_f32(a, b);
        sub(a: Floats, b: Floats) -> Floats = vsubq_f32(a, b);
        mul(a: Floats, b: Floats) -> Floats = vmulq_f32(a, b);
        div(a: Floats, b: Floats) -> Floats = vdivq_f32(a, b);
        min(a: Floats, b: Floats) -> Floats = vminq_f32(a, b);
        max(a: Floats, b: Floats) -> Floats = vmaxq_f32(a, b);
        mul_add(a: Floats, b: Floats, c: Floats) -> Floats = vfmaq_f32(c, a, b);
        to_floats(a: Ints) -> Floats = vcvtq_f32_s32(cast(a));
        round(a: Floats) -> Ints = cast(vcvtnq_s32_f32(a));
        add_ints(a: Ints, b: Ints) -> Ints = vaddq_u32(a, b);
        mul_ints(a: Ints, b: Ints) -> Ints = vmulq_u32(a, b);
        and(a: Ints, b: Ints) -> Ints = vandq_u32(a, b);
        or(a: Ints, b: Ints) -> Ints = vorrq_u32(a, b);
        xor(a: Ints, b: Ints) -> Ints = veorq_u32(a, b);
        shl(a: Ints; bits: u32) -> Ints = vshlq_u32(a, vdupq_n_s32(bits as i32));
        shr(a: Ints; bits: u32) -> Ints = vshlq_u32(a, vdupq_n_s32(-(bits as i32)));
        dot_bytes(sums: Ints, codes: Ints, x: Ints) -> Ints = sdot(sums, codes, x);
    }

    #[inline(always)]
    fn widen_f16(self, halves: [u16; LANES]) -> Self::Floats {
        let halves: [uint16x4_t; 4] = cast(halves);
        let mut out: Self::Floats = bytemuck::Zeroable::zeroed();
        each!(register in 4, {
            // SAFETY: a base NEON instruction that touches only its registers.
            unsafe {
                asm!(
                    "fcvtl {0:v}.4s, {1:v}.4h", lateout(vreg) out[register], in(vreg) halves[register],
                    options(pure, nomem, nostack),
                );
            }
        });
        out
    }

    #[inline(always)]
    fn widen_u16(self, shorts: [u16; LANES]) -> Self::Ints {
        cast(shorts.map(u32::from))
    }

    #[inline(always)]
    fn look_up(self, table: [i8; 16], mut bytes: Self::Ints) -> Self::Ints {
        for register in &mut bytes {
            // SAFETY: a base NEON instruction that touches only its registers.
            *register = cast(unsafe { vqtbl1q_u8(cast(table), cast(*register)) });
        }
        bytes
    }

    /// Each register of the result is a 2 x 2 block: two tokens by two weight rows.
    #[inline(always)]
    fn dot_two_by_two(
        self,
        mut sums: [Self::Ints; 2],
        codes: [Self::Ints; 2],
        x: [[u32; 2]; 2],
    ) -> [Self::Ints; 2] {
        assert!(I8MM, "only the matrix unit works on pairs");
        each!(register in 4, {
            let first = codes[0][register];
            let second = codes[1][register];
            // SAFETY: `self` proves that the CPU has i8mm, as `I8MM` was just asserted.
            unsafe {
                sums[0][register] = smmla(sums[0][register], cast(x), vzip1q_u32(first, second));
                sums[1][register] = smmla(sums[1][register], cast(x), vzip2q_u32(first, second));
            }
        });
        sums
    }

    #[inline(always)]
    fn deinterleave(self, mut sums: [Self::Ints; 2]) -> [Self::Ints; 2] {
        each!(register in 4, {
            let [low, high]: [[u64; 2]; 2] = cast([sums[0][register], sums[1][register]]);
            sums[0][register] = cast([low[0], high[0]]);
            sums[1][register] = cast([low[1], high[1]]);
        });
        sums
    }

    #[inline(always)]
    fn zip_shorts(self, mut a: Self::Ints, mut b: Self::Ints) -> [Self::Ints; 2] {
        each!(register in 4, {
            // SAFETY: base NEON instructions that touch only their registers.
            let zipped = unsafe { vzipq_u16(cast(a[register]), cast(b[register])) };
            [a[register], b[register]] = cast(zipped);
        });
        [a, b]
    }

    #[inline(always)]
    fn zip_bytes(self, mut a: Self::Ints, mut b: Self::Ints) -> [Self::Ints; 2] {
        each!(register in 4, {
            // SAFETY: base NEON instructions that touch only their registers.
            let zipped = unsafe { vzipq_u8(cast(a[register]), cast(b[register])) };
            [a[register], b[register]] = cast(zipped);
        });
        [a, b]
    }

    #[inline(always)]
    fn sum_fours(self, vectors: [Self::Ints; 4]) -> Self::Ints {
        // SAFETY: base NEON instructions that touch only their registers.
        vectors.map(|[a, b, c, d]| unsafe { vpaddq_u32(vpaddq_u32(a, b), vpaddq_u32(c, d)) })
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        // SAFETY: a prefetch never faults.
        unsafe { asm!("prfm pldl1keep, [{0}]", in(reg) address, options(readonly, nostack, preserves_flags)) }
    }
}

// In assembly because the intrinsics for these two are not stable.

#[target_feature(enable = "dotprod")]
#[inline]
fn sdot(mut sums: uint32x4_t, a: uint32x4_t, b: uint32x4_t) -> uint32x4_t {
    // SAFETY: the instruction is covered by this function's features and touches only its registers.
    unsafe {
        asm!(
            "sdot {0:v}.4s, {1:v}.16b, {2:v}.16b", inout(vreg) sums, in(vreg) a, in(vreg) b,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

#[target_feature(enable = "i8mm")]
#[inline]
fn smmla(mut sums: uint32x4_t, a: uint32x4_t, b: uint32x4_t) -> uint32x4_t {
    // SAFETY: the instruction is covered by this function's features and touches only its registers.
    unsafe {
        asm!(
            "smmla {0:v}.4s, {1:v}.16b, {2:v}.16b", inout(vreg) sums, in(vreg) a, in(vreg) b,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}
