//! Plain loops, for CPUs without the extensions that the other back ends need.

use bytemuck::cast;

use super::lanes::{LANES, Simd, per_register};

type Floats = [f32; LANES];
type Ints = [u32; LANES];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Scalar;

impl Simd for Scalar {
    type Floats = Floats;
    type Ints = Ints;

    const UNROLLS: bool = false;

    #[inline(never)]
    fn scoped<R>(self, body: impl FnOnce() -> R) -> R {
        body()
    }

    per_register! {
        #[cfg(true)] LANES;
        splat(; value: f32) -> Floats = value;
        splat_bits(; bits: u32) -> Ints = bits;
        add(a: Floats, b: Floats) -> Floats = a + b;
        sub(a: Floats, b: Floats) -> Floats = a - b;
        mul(a: Floats, b: Floats) -> Floats = a * b;
        div(a: Floats, b: Floats) -> Floats = a / b;
        min(a: Floats, b: Floats) -> Floats = if a < b { a } else { b };
        max(a: Floats, b: Floats) -> Floats = if a > b { a } else { b };
        mul_add(a: Floats, b: Floats, c: Floats) -> Floats = a * b + c;
        to_floats(a: Ints) -> Floats = a as i32 as f32;
        round(a: Floats) -> Ints = a.round_ties_even() as i32 as u32;
        add_ints(a: Ints, b: Ints) -> Ints = a.wrapping_add(b);
        mul_ints(a: Ints, b: Ints) -> Ints = a.wrapping_mul(b);
        and(a: Ints, b: Ints) -> Ints = a & b;
        or(a: Ints, b: Ints) -> Ints = a | b;
        xor(a: Ints, b: Ints) -> Ints = a ^ b;
        shl(a: Ints; bits: u32) -> Ints = a << bits;
        shr(a: Ints; bits: u32) -> Ints = a >> bits;
    }

    fn widen_f16(self, halves: [u16; LANES]) -> Self::Floats {
        halves.map(|bits| half::f16::from_bits(bits).to_f32())
    }

    fn widen_u16(self, shorts: [u16; LANES]) -> Self::Ints {
        shorts.map(u32::from)
    }

    fn look_up(self, table: [i8; 16], bytes: Self::Ints) -> Self::Ints {
        cast(cast::<_, [u8; 4 * LANES]>(bytes).map(|code| table[usize::from(code & 15)]))
    }

    #[inline(never)]
    fn look_up_shorts<const LEN: usize>(self, table: &[u16; LEN], halves: Self::Ints) -> Self::Ints {
        cast(cast::<_, [u16; 2 * LANES]>(halves).map(|half| table[usize::from(half) % LEN]))
    }

    #[inline(never)]
    fn dot_bytes(self, mut sums: Self::Ints, codes: Self::Ints, x: Self::Ints) -> Self::Ints {
        let codes: [[i8; 4]; LANES] = cast(codes);
        let x: [[i8; 4]; LANES] = cast(x);
        for ((sum, codes), x) in sums.iter_mut().zip(codes).zip(x) {
            *sum = sum.wrapping_add_signed((0..4).map(|i| i32::from(codes[i]) * i32::from(x[i])).sum());
        }
        sums
    }

    fn zip_shorts(self, a: Self::Ints, b: Self::Ints) -> [Self::Ints; 2] {
        cast(zip::<u16, 8>(cast(a), cast(b)))
    }

    fn zip_bytes(self, a: Self::Ints, b: Self::Ints) -> [Self::Ints; 2] {
        cast(zip::<u8, 16>(cast(a), cast(b)))
    }

    #[inline(never)]
    fn sum_fours(self, vectors: [Self::Ints; 4]) -> Self::Ints {
        cast::<_, [[u32; 4]; LANES]>(vectors).map(|four| four.into_iter().fold(0, u32::wrapping_add))
    }
}

/// Each four lanes have `N` values.
#[inline(never)]
fn zip<T: Copy, const N: usize>(a: [[T; N]; 4], b: [[T; N]; 4]) -> [[[T; N]; 4]; 2] {
    let mut zipped = [a, b];
    for four in 0..4 {
        for index in 0..2 * N {
            zipped[index / N][four][index % N] = [a, b][index % 2][four][index / 2];
        }
    }
    zipped
}
