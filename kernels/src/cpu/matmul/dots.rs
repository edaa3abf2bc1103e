//! The arithmetic on one group of quantised weights. Every tile goes through here, so a token's sums are the
//! same in all of them.

use bytemuck::{Zeroable, cast};

use super::activations::{Group, SIX_BIT_ZERO};
use super::panels::PanelBlock;
use super::quant::Quant;
use crate::cpu::simd::{Simd, each};

/// Adds one group of `P` panels times `T` tokens.
#[inline(always)]
pub fn add_group<S: Simd, B: Quant, const P: usize, const T: usize>(
    fields: [PanelBlock<S>; P],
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
    fields: [PanelBlock<S>; P],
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
    fields: [PanelBlock<S>; P],
    group: usize,
    x: [&Group; T],
) -> [[S::Ints; P]; T] {
    let s = fields[0].0;
    let quads = 8 / B::PARTS;
    let mut totals: [[S::Ints; P]; T] = Zeroable::zeroed();
    let mut starts: [[S::Ints; P]; T] = Zeroable::zeroed();
    // Less their zero point, a part's six-bit products fit 16 bits, however the sums wrap on the way.
    let starts_centred = const { S::SHORT_SUMS && B::ZERO == SIX_BIT_ZERO && B::PARTS == 2 };
    if starts_centred {
        each!(t in T, up to 8, {
            fill(&mut starts[t], s.splat_bits(cast(x[t].six_bit_starts[PART])));
        });
    } else if B::BITS == 8 && S::UNSIGNED_CODES {
        each!(t in T, up to 8, {
            fill(&mut totals[t], s.splat_bits(x[t].eight_bit_start as u32));
        });
    } else if B::ZERO != 0 {
        each!(t in T, up to 8, {
            let negated_sum = x[t].negated_sums[if B::PARTS == 1 { 2 } else { PART }];
            fill(&mut totals[t], s.shl(s.splat_bits(negated_sum as u32), B::ZERO.trailing_zeros()));
        });
    }
    if const { S::MATRIX_UNIT && T.is_multiple_of(2) } {
        each!(p in P, up to 2, {
            for pair in 0..T / 2 {
                let dots = pair_dots::<S, B, PART>(fields[p], group, [x[2 * pair], x[2 * pair + 1]]);
                for (t, dots) in (2 * pair..).zip(dots) {
                    totals[t][p] = s.add_ints(totals[t][p], dots);
                }
            }
        });
        return totals;
    }
    // A 16-bit sum holds this many quads of the largest codes.
    let run = if S::SHORT_SUMS && !starts_centred { (128 >> B::BITS.min(7)).min(quads) } else { quads };
    let mut sums = if S::SHORT_SUMS { starts } else { totals };
    each!(index in 8 / B::PARTS, up to 8, {
        let ends_run = (index + 1).is_multiple_of(run);
        add_quad::<S, B, P, T>(&fields, group, PART * quads + index, &x, &mut sums, &mut totals, ends_run);
    });
    if S::SHORT_SUMS { totals } else { sums }
}

/// Adds one quad's products to `sums`. If those are 16 bits wide, the end of a run moves them to `totals`.
#[inline(always)]
fn add_quad<S: Simd, B: Quant, const P: usize, const T: usize>(
    fields: &[PanelBlock<S>; P],
    group: usize,
    quad: usize,
    x: &[&Group; T],
    sums: &mut [[S::Ints; P]; T],
    totals: &mut [[S::Ints; P]; T],
    ends_run: bool,
) {
    let s = fields[0].0;
    let mut codes: [S::Ints; P] = Zeroable::zeroed();
    each!(p in P, up to 2, {
        codes[p] = B::codes(fields[p], group, quad);
    });
    each!(t in T, up to 8, {
        each!(p in P, up to 2, {
            sums[t][p] = s.dot(sums[t][p], codes[p], x[t].quads[quad]);
            if S::SHORT_SUMS && ends_run {
                totals[t][p] = s.widen_sums(totals[t][p], sums[t][p]);
                sums[t][p] = Zeroable::zeroed();
            }
        });
    });
}

/// The sums of `code * activation code` over a part, for two tokens at once on a matrix unit.
#[inline(always)]
fn pair_dots<S: Simd, B: Quant, const PART: usize>(
    fields: PanelBlock<S>,
    group: usize,
    [first, second]: [&Group; 2],
) -> [S::Ints; 2] {
    let s = fields.0;
    let mut sums = Zeroable::zeroed();
    each!(index in 4 / B::PARTS, up to 8, {
        let quad = PART * 8 / B::PARTS + 2 * index;
        let codes = [B::codes(fields, group, quad), B::codes(fields, group, quad + 1)];
        let x = [[first.quads[quad], first.quads[quad + 1]], [second.quads[quad], second.quads[quad + 1]]];
        sums = s.dot_two_by_two(sums, codes, x);
    });
    s.deinterleave(sums)
}

#[inline(always)]
fn fill<V: Copy, const P: usize>(panels: &mut [V; P], value: V) {
    each!(p in P, up to 2, {
        panels[p] = value;
    });
}
