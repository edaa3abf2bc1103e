//! The operations that kernels are written in.

use bytemuck::{Pod, Zeroable, cast};

pub const LANES: usize = 16;
pub const CACHE_LINE: usize = 64;

/// A vector in memory, on a cache line of its own.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct Vector(pub [u32; LANES]);

/// Puts the caller's frame on a cache line. LLVM otherwise spills registers across two lines, which stalls them.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub fn align_stack() {
    let line = std::mem::MaybeUninit::<Vector>::uninit();
    std::hint::black_box(&line);
}

pub trait Simd: Copy + Send + Sync {
    type Floats: Pod;
    type Ints: Pod;

    /// Whether there are registers for 32 vectors, and so for the larger tiles.
    const MANY_REGISTERS: bool = false;
    /// Whether a vector is few enough registers that loops over vectors are worth unrolling.
    const UNROLLS: bool = true;
    /// Whether byte products pile up in 16-bit halves, which [`Self::widen_sums`] must widen in time.
    const SHORT_SUMS: bool = false;
    /// Whether [`Self::dot_bytes`] reads its codes as unsigned. Otherwise they are signed.
    const UNSIGNED_CODES: bool = false;
    /// Whether [`Self::dot_shorts`] beats f32 arithmetic.
    const FAST_SHORTS: bool = false;
    /// Whether [`Self::dot_two_by_two`] is a single instruction.
    const MATRIX_UNIT: bool = false;

    /// Runs `body`, compiled for this instruction set provided that it is inlined.
    fn scoped<R>(self, body: impl FnOnce() -> R) -> R;

    fn splat(self, value: f32) -> Self::Floats;
    fn splat_bits(self, bits: u32) -> Self::Ints;

    fn add(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn sub(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn div(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn min(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn max(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `a * b + c`
    fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;
    fn to_floats(self, a: Self::Ints) -> Self::Floats;
    fn round(self, a: Self::Floats) -> Self::Ints;
    fn widen_f16(self, halves: [u16; LANES]) -> Self::Floats;
    fn widen_u16(self, shorts: [u16; LANES]) -> Self::Ints;

    fn add_ints(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn mul_ints(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn and(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn or(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn xor(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn shl(self, a: Self::Ints, bits: u32) -> Self::Ints;
    /// Shifts zeros in.
    fn shr(self, a: Self::Ints, bits: u32) -> Self::Ints;
    /// Replaces each byte, which must be below 16, by that entry of the table.
    fn look_up(self, table: [i8; 16], bytes: Self::Ints) -> Self::Ints;
    /// Replaces each 16-bit half by that entry of the table, whose length is a power of two from 64 to 2,048.
    /// Higher bits of an index are ignored.
    #[inline(always)]
    fn look_up_shorts<const LEN: usize>(self, table: &[u16; LEN], halves: Self::Ints) -> Self::Ints {
        let mut halves: [u16; 2 * LANES] = cast(halves);
        for half in &mut halves {
            *half = table[usize::from(*half) % LEN];
        }
        cast(halves)
    }

    /// Adds each lane's four codes times that lane's four signed bytes of `x`.
    ///
    /// With [`Self::SHORT_SUMS`], the first two products and the last two must each have a sum that fits 16 bits.
    fn dot_bytes(self, sums: Self::Ints, codes: Self::Ints, x: Self::Ints) -> Self::Ints;
    /// The same with one word of `x` for all lanes.
    #[inline(always)]
    fn dot(self, sums: Self::Ints, codes: Self::Ints, x: u32) -> Self::Ints {
        self.dot_bytes(sums, codes, self.splat_bits(x))
    }
    /// Turns signed bytes into unsigned ones that are 128 higher, or back.
    #[inline(always)]
    fn flip_signs(self, bytes: Self::Ints) -> Self::Ints {
        self.xor(bytes, self.splat_bits(0x8080_8080))
    }
    /// Adds what [`Self::dot`] has piled up to 32-bit totals.
    #[inline(always)]
    fn widen_sums(self, totals: Self::Ints, sums: Self::Ints) -> Self::Ints {
        self.add_ints(totals, sums)
    }
    /// Two quads of codes against two tokens, into sums that only [`Self::deinterleave`] can read.
    #[inline(always)]
    fn dot_two_by_two(
        self,
        sums: [Self::Ints; 2],
        codes: [Self::Ints; 2],
        x: [[u32; 2]; 2],
    ) -> [Self::Ints; 2] {
        let first = self.dot(self.dot(sums[0], codes[0], x[0][0]), codes[1], x[0][1]);
        [first, self.dot(self.dot(sums[1], codes[0], x[1][0]), codes[1], x[1][1])]
    }
    /// Each token's sums.
    #[inline(always)]
    fn deinterleave(self, sums: [Self::Ints; 2]) -> [Self::Ints; 2] {
        sums
    }
    /// Adds each lane's two i16 times that lane's two of `x`.
    #[inline(always)]
    fn dot_shorts(self, sums: Self::Ints, pairs: Self::Ints, x: Self::Ints) -> Self::Ints {
        let mut sums: [i32; LANES] = cast(sums);
        let pairs: [[i16; 2]; LANES] = cast(pairs);
        let x: [[i16; 2]; LANES] = cast(x);
        for lane in 0..LANES {
            sums[lane] += i32::from(pairs[lane][0]) * i32::from(x[lane][0])
                + i32::from(pairs[lane][1]) * i32::from(x[lane][1]);
        }
        cast(sums)
    }

    /// Pairs each i16 of `a` with that of `b`. In each four lanes, the first result has those of the first two.
    fn zip_shorts(self, a: Self::Ints, b: Self::Ints) -> [Self::Ints; 2];
    /// The same for bytes.
    fn zip_bytes(self, a: Self::Ints, b: Self::Ints) -> [Self::Ints; 2];

    /// The sum of each four neighbouring lanes.
    fn sum_fours(self, vectors: [Self::Ints; 4]) -> Self::Ints;

    /// A hint; any address will do. On x86 it fills the second-level cache, which can wait for more lines at once
    /// than the first.
    #[inline(always)]
    fn prefetch(self, _address: *const u8) {}

    /// On x86, brings a line that [`Self::prefetch`] has asked for on into the first-level cache.
    #[inline(always)]
    fn prefetch_near(self, _address: *const u8) {}

    #[inline(always)]
    fn prefetch_all(self, start: *const u8, len: usize) {
        let mut offset = 0;
        while offset < len {
            self.prefetch(start.wrapping_add(offset));
            offset += CACHE_LINE;
        }
    }

    #[inline(always)]
    fn splat_four(self, words: [u32; 4]) -> Self::Ints {
        cast([words; 4])
    }

    /// `(a >> shift) & mask`
    #[inline(always)]
    fn bits(self, a: Self::Ints, shift: u32, mask: u32) -> Self::Ints {
        self.and(self.shr(a, shift), self.splat_bits(mask))
    }

    /// Two to the power of `x`, which is first clamped to ±60 so that nothing later turns subnormal.
    #[inline(always)]
    fn exp2(self, x: Self::Floats) -> Self::Floats {
        let x = self.min(self.splat(60.0), self.max(self.splat(-60.0), x));
        let whole = self.round(x);
        let fraction = self.sub(x, self.to_floats(whole));
        // The Taylor series of 2^f, good to 2e-7 for |f| <= 1/2.
        let mut power = self.splat(1.540_353e-4);
        for term in [1.333_355_8e-3, 9.618_129e-3, 5.550_411e-2, 0.240_226_5, std::f32::consts::LN_2, 1.0] {
            power = self.mul_add(power, fraction, self.splat(term));
        }
        cast(self.add_ints(cast(power), self.shl(whole, 23)))
    }
}

/// Defines methods that apply an expression to each of a vector's registers. The calling module names its
/// vectors `Floats` and `Ints`, and gives the features that a value of its type proves.
///
/// Each expression is compiled as safe code that has just those features. So one that touches memory through a
/// pointer, or needs another feature, does not build.
macro_rules! per_register {
    (#[$features:meta] $count:tt;
     $($name:ident($($arg:ident: $type:ident),* $(; $scalar:ident: $scalar_type:ty)?) -> $out:ident = $body:expr;)*
    ) => {$(
        #[inline(always)]
        fn $name(self, $($arg: $type,)* $($scalar: $scalar_type)?) -> $out {
            // Not `inline(always)`: the optimiser then simplifies this once, and not at each of its uses.
            #[inline]
            #[$features]
            #[forbid(unsafe_code)]
            fn apply($($arg: $type,)* $($scalar: $scalar_type)?) -> $out {
                let mut out: $out = bytemuck::Zeroable::zeroed();
                $crate::cpu::simd::each!(register in $count, {
                    $(let $arg = $arg[register];)*
                    out[register] = $body;
                });
                out
            }

            #[allow(unused_unsafe, reason = "the scalar expressions need no feature")]
            // SAFETY: `self` proves that the CPU has the features.
            unsafe { apply($($arg,)* $($scalar)?) }
        }
    )*};
}

pub(super) use per_register;
