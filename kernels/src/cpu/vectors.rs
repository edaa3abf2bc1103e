//! Arithmetic on f32 rows of any length, a vector at a time.

use std::f32::consts::LOG2_E;

use bytemuck::cast;

use super::simd::{LANES, Simd};

/// The values in one task of a gate or of a sum of streams.
pub const SMALL_TASK_VALUES: usize = 2048;
/// Sums that a dot product keeps apart, so that no addition waits for the last.
const CHAINS: usize = 4;

#[inline(always)]
pub fn sigmoid<S: Simd>(s: S, x: S::Floats) -> S::Floats {
    s.div(s.splat(1.0), s.add(s.splat(1.0), s.exp2(s.mul(x, s.splat(-LOG2_E)))))
}

/// Replaces each of `values` by what `combine` makes of it and of its peer in `others`, which is as long.
#[inline(always)]
pub fn combine<S: Simd>(
    values: &mut [f32],
    others: &[f32],
    combine: impl Fn(S::Floats, S::Floats) -> S::Floats,
) {
    let (vectors, rest) = values.as_chunks_mut::<LANES>();
    let (other_vectors, other_rest) = others.as_chunks::<LANES>();
    for (vector, other) in vectors.iter_mut().zip(other_vectors) {
        *vector = cast(combine(cast(*vector), cast(*other)));
    }
    if !rest.is_empty() {
        let last: [f32; LANES] =
            cast(combine(cast(padded::<LANES>(rest)), cast(padded::<LANES>(other_rest))));
        rest.copy_from_slice(&last[..rest.len()]);
    }
}

/// The first `LEN` values, with zeros for those that there are not.
#[inline(always)]
pub fn padded<const LEN: usize>(values: &[f32]) -> [f32; LEN] {
    if let Some(whole) = values.first_chunk() {
        return *whole;
    }
    let mut whole = [0.0; LEN];
    whole[..values.len()].copy_from_slice(values);
    whole
}

/// Writes as many of the values as `out` has room for.
#[inline(always)]
pub fn write_front<const LEN: usize>(out: &mut [f32], values: [f32; LEN]) {
    match out.first_chunk_mut() {
        Some(whole) => *whole = values,
        None => out.copy_from_slice(&values[..out.len()]),
    }
}

/// Multiplies `values` by the sigmoids of `gates`.
#[inline(always)]
pub fn apply_sigmoid<S: Simd>(s: S, values: &mut [f32], gates: &[f32]) {
    combine::<S>(
        values,
        gates,
        #[inline(always)]
        |value, gate| s.mul(value, sigmoid(s, gate)),
    );
}

#[inline(always)]
pub fn dot<S: Simd>(s: S, left: &[f32], right: &[f32]) -> f32 {
    let (left, left_rest) = left.as_chunks::<{ CHAINS * LANES }>();
    let (right, right_rest) = right.as_chunks::<{ CHAINS * LANES }>();
    let mut sums = [s.splat(0.0); CHAINS];
    for (left, right) in left.iter().zip(right) {
        let left: [S::Floats; CHAINS] = cast(*left);
        let right: [S::Floats; CHAINS] = cast(*right);
        for chain in 0..CHAINS {
            sums[chain] = s.mul_add(left[chain], right[chain], sums[chain]);
        }
    }
    let rest: f32 = left_rest.iter().zip(right_rest).map(|(left, right)| left * right).sum();
    let mut lanes: [f32; LANES] = cast(s.add(s.add(sums[0], sums[1]), s.add(sums[2], sums[3])));
    for half in [8, 4, 2, 1] {
        for lane in 0..half {
            lanes[lane] += lanes[lane + half];
        }
    }
    lanes[0] + rest
}

#[inline(always)]
pub fn sum(values: &[f32]) -> f32 {
    sum_by(values, |value| value)
}

#[inline(always)]
pub fn sum_of_squares(values: &[f32]) -> f32 {
    sum_by(values, |value| value * value)
}

#[inline(always)]
fn sum_by(values: &[f32], term: impl Fn(f32) -> f32) -> f32 {
    let (vectors, rest) = values.as_chunks::<LANES>();
    let mut sums = [0.0; LANES];
    for vector in vectors {
        for lane in 0..LANES {
            sums[lane] += term(vector[lane]);
        }
    }
    sums.iter().sum::<f32>() + rest.iter().map(|&value| term(value)).sum::<f32>()
}

/// The largest magnitude. Compared as bits, a NaN is the largest, so it reaches a scale and is not rounded away.
#[inline(always)]
pub fn largest(values: &[f32]) -> f32 {
    f32::from_bits(values.iter().fold(0, |max, value| max.max(value.abs().to_bits())))
}

/// The low bits of the nearest integer, which adding 1.5 * 2^23 leaves in the sum's.
#[inline(always)]
pub fn nearest(value: f32) -> u32 {
    (value + 12_582_912.0).to_bits()
}
