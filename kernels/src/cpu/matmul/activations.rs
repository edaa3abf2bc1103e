//! The input of a matrix product, rounded once to eight bits if quantised weights are to meet it.

use bytemuck::{Pod, Zeroable, cast};

use crate::cpu::context::{Cpu, TASK_VALUES};
use crate::cpu::simd::{LANES, Simd, with_simd};
use crate::cpu::view::View;
use crate::format::Format;

/// Columns that share one scale.
pub const GROUP: usize = 2 * LANES;
/// Q6_K's zero point.
pub const SIX_BIT_ZERO: u32 = 32;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Group {
    /// Four signed codes each.
    pub quads: [u32; 8],
    pub scale: f32,
    /// The sum of the rounded values, which a weight's offset multiplies.
    pub total: f32,
    /// Minus the sum of the codes, which a weight's zero point multiplies: each half's, then all.
    pub negated_sums: [i32; 3],
    /// For each half, what Q6_K's zero point adds to the first two columns of its quads, and to the last two.
    pub six_bit_starts: [[i16; 2]; 2],
    /// What takes the bias of unsigned eight-bit codes out of a sum again.
    pub eight_bit_start: i32,
}

/// How the input of some weights is rounded. The later ones suit more formats.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rounding {
    None,
    /// A group's largest value becomes 127.
    Values,
    /// The sum of two neighbours stays within 128 too, on CPUs that first add their products in 16 bits. Unsigned codes
    /// of eight bits could overflow there.
    Pairs,
}

impl Rounding {
    pub fn for_weights(format: Format) -> Self {
        match format {
            Format::Q8_0 | Format::IQ4_NL | Format::IQ4_XS => Self::Pairs,
            _ if format.is_quantized() => Self::Values,
            _ => Self::None,
        }
    }
}

pub struct Activations<'a> {
    pub floats: View<'a>,
    groups: Vec<Group>,
}

impl<'a> Activations<'a> {
    pub fn new(cpu: &Cpu, floats: View<'a>, rounding: Rounding) -> Self {
        let per_row = floats.cols / GROUP;
        let count = if rounding != Rounding::None { floats.rows * per_row } else { 0 };
        let rows_per_task = TASK_VALUES.div_ceil(floats.cols);
        let groups = cpu.pool.fill(count, rows_per_task * per_row.max(1), |task, groups| {
            with_simd!(cpu.isa, s => for (row, groups) in groups.chunks_mut(per_row).enumerate() {
                let values = floats.row(task * rows_per_task + row);
                for (group, values) in groups.iter_mut().zip(values.as_chunks().0) {
                    *group = round_group(s, values, rounding);
                }
            })
        });
        Self { floats, groups }
    }

    /// Takes groups that are rounded already, if there are any. `floats` then needs only its width.
    pub fn with_groups(floats: View<'a>, groups: Vec<Group>) -> Self {
        Self { floats, groups }
    }

    #[inline(always)]
    pub fn groups(&self, row: usize) -> &[Group] {
        let per_row = self.floats.cols / GROUP;
        &self.groups[row * per_row..][..per_row]
    }
}

#[inline(always)]
pub fn round_group<S: Simd>(s: S, values: &[f32; GROUP], rounding: Rounding) -> Group {
    // Compared as bits, a NaN is the largest, so it reaches the scale and is not rounded away.
    let mut max = 0;
    for value in values {
        max = max.max(value.abs().to_bits());
    }
    if S::SHORT_SUMS && rounding == Rounding::Pairs {
        for [first, second] in values.as_chunks().0 {
            max = max.max((first + second).abs().to_bits());
        }
    }
    let scale = f32::from_bits(max) / 127.0;
    let inverse = s.splat(1.0 / scale.max(f32::MIN_POSITIVE));
    let [low, high]: [S::Floats; 2] = cast(*values);
    let codes: [[i32; LANES]; 2] = cast([s.round(s.mul(low, inverse)), s.round(s.mul(high, inverse))]);
    let mut bytes = [[0i8; LANES]; 2];
    let mut sums = [0i32; 2];
    let mut six_bit_starts = [[0; 2]; 2];
    for half in 0..2 {
        let mut columns = [0i32; 4];
        for lane in 0..LANES {
            bytes[half][lane] = codes[half][lane] as i8;
            columns[lane % 4] = columns[lane % 4].wrapping_sub(codes[half][lane]);
        }
        let pairs = [columns[0].wrapping_add(columns[1]), columns[2].wrapping_add(columns[3])];
        sums[half] = pairs[0].wrapping_add(pairs[1]);
        six_bit_starts[half] = pairs.map(|pair| pair.wrapping_mul(SIX_BIT_ZERO as i32) as i16);
    }
    let sum = sums[0].wrapping_add(sums[1]);
    Group {
        quads: cast(bytes),
        scale,
        total: -scale * sum as f32,
        negated_sums: [sums[0], sums[1], sum],
        six_bit_starts,
        eight_bit_start: sum.wrapping_mul(128),
    }
}
