//! The arithmetic on one group of quantised weights. Every tile goes through here, so a token's sums are the
//! same in all of them.

use bytemuck::cast;

use super::activations::{Group, SIX_BIT_ZERO};
use super::panels::Fields;
use super::quant::Quant;
use super::simd::{Simd, each};

/// Adds one group of `P` panels times `T` tokens.
#[inline(always)]
pub fn add_group<S: Simd, B: Quant, const P: usize, const T: usize>(
    fields: [Fields<S>; P],
    group: usize,
    x: [&Group; T],
    sums: &mut [[S::Floats; P]; T],
) {
    add_part::<S, B, P, T, 0>(fields, group, x, sums);
    if const { B::PARTS == 2 } {
        add_part::<S, B, P, T, 1>(fields, group, x, sums);
    }
}

/// Adds the columns of a group that share one weight scale.
#[inline(always)]
fn add_part<S: Simd, B: Quant, const P: usize, const T: usize, const PART: usize>(
    fields: [Fields<S>; P],
    group: usize,
    x: [&Group; T],
    sums: &mut [[S::Floats; P]; T],
) {
    let s = fields[0].0;
    let dots = part_dots::<S, B, P, T, PART>(fields, group, x);
    each!(p in P, up to 2, {
        let scale = B::scale(fields[p], group * B::PARTS + PART);
        each!(t in T, up to 8, {
            sums[t][p] = s.mul_add(s.to_floats(dots[t][p]), s.mul(scale, s.splat(x[t].scale)), sums[t][p]);
        });
        if B::HAS_OFFSET {
            let offset = B::offset(fields[p], group * B::PARTS + PART);
            each!(t in T, up to 8, {
                let total =
                    if B::PARTS == 1 { x[t].total } else { -x[t].scale * x[t].negated_sums[PART] as f32 };
                sums[t][p] = s.mul_add(offset, s.splat(total), sums[t][p]);
            });
        }
    });
}

/// The sum of `(code - ZERO) * activation code` over a part.
#[inline(always)]
fn part_dots<S: Simd, B: Quant, const P: usize, const T: usize, const PART: usize>(
    fields: [Fields<S>; P],
    group: usize,
    x: [&Group; T],
) -> [[S::Ints; P]; T] {
    let s = fields[0].0;
    let quads = 8 / B::PARTS;
    let nothing = s.splat_bits(0);
    let zero = if B::BITS == 8 { S::SIGNED_BIAS } else { B::ZERO };
    let mut totals = [[nothing; P]; T];
    let mut starts = [[nothing; P]; T];
    // Less their zero point, a part's six-bit products fit 16 bits, however the sums wrap on the way.
    let starts_centred = const { S::SHORT_SUMS && B::ZERO == SIX_BIT_ZERO && B::PARTS == 2 };
    if starts_centred {
        each!(t in T, up to 8, {
            starts[t] = [s.splat_bits(cast(x[t].six_bit_starts[PART])); P];
        });
    } else if zero != 0 {
        each!(t in T, up to 8, {
            let negated_sum = x[t].negated_sums[if B::PARTS == 1 { 2 } else { PART }];
            totals[t] = [s.shl(s.splat_bits(negated_sum as u32), zero.trailing_zeros()); P];
        });
    }
    if const { S::MATRIX_UNIT && T.is_multiple_of(2) } {
        each!(p in P, up to 2, {
            for pair in 0..T / 2 {
                let first = x[2 * pair];
                let second = x[2 * pair + 1];
                let mut sums = [nothing; 2];
                for step in 0..quads / 2 {
                    let quad = PART * quads + 2 * step;
                    let codes = [B::codes(fields[p], group, quad), B::codes(fields[p], group, quad + 1)];
                    let x = [
                        [first.quads[quad], first.quads[quad + 1]],
                        [second.quads[quad], second.quads[quad + 1]],
                    ];
                    sums = s.dot_two_by_two(sums, codes, x);
                }
                for (t, sums) in (2 * pair..).zip(s.untangle(sums)) {
                    totals[t][p] = s.add_ints(totals[t][p], sums);
                }
            }
        });
        return totals;
    }
    // A 16-bit sum holds this many quads of the largest codes.
    let run = if S::SHORT_SUMS && !starts_centred { (128 >> B::BITS.min(7)).min(quads) } else { quads };
    let mut sums = if S::SHORT_SUMS { starts } else { totals };
    each!(step in 8 / B::PARTS, up to 8, {
        let quad = PART * quads + step;
        let mut codes = [nothing; P];
        each!(p in P, up to 2, {
            codes[p] = B::codes(fields[p], group, quad);
        });
        each!(t in T, up to 8, {
            each!(p in P, up to 2, {
                sums[t][p] = if const { B::BITS == 8 } {
                    s.dot_signed(sums[t][p], codes[p], x[t].quads[quad])
                } else {
                    s.dot(sums[t][p], codes[p], x[t].quads[quad])
                };
                if S::SHORT_SUMS && (step + 1).is_multiple_of(run) {
                    totals[t][p] = s.settle(totals[t][p], sums[t][p]);
                    sums[t][p] = nothing;
                }
            });
        });
    });
    if S::SHORT_SUMS { totals } else { sums }
}
