//! The product of a tensor with a function of its gate.

use std::f32::consts::LOG2_E;

use bytemuck::cast;

use crate::cpu::context::Cpu;
use crate::cpu::simd::{Simd, with_simd};
use crate::cpu::vectors::{SMALL_TASK_VALUES, combine, sigmoid};
use crate::cpu::view::View;
use crate::spec::Activation;

impl Cpu {
    pub fn gate(&self, x: View, gate: View, activation: Activation) -> Vec<f32> {
        let rows_per_task = SMALL_TASK_VALUES.div_ceil(x.cols);
        self.pool.fill(x.rows * x.cols, rows_per_task * x.cols, |task, out| {
            with_simd!(self.isa, s => for (row, out) in (task * rows_per_task..).zip(out.chunks_mut(x.cols)) {
                out.copy_from_slice(x.row(row));
                gate_row(s, out, gate.row(row), activation);
            });
        })
    }
}

#[inline(always)]
fn gate_row<S: Simd>(s: S, values: &mut [f32], gates: &[f32], activation: Activation) {
    combine::<S>(
        values,
        gates,
        #[inline(always)]
        |x, gate| match activation {
            Activation::Sigmoid => s.mul(x, sigmoid(s, gate)),
            Activation::Silu { limit } => {
                let x = s.max(s.splat(-limit), s.min(s.splat(limit), x));
                let gate = s.min(s.splat(limit), gate);
                s.mul(x, s.mul(gate, sigmoid(s, gate)))
            }
            Activation::Gelu => s.mul(x, normal_distribution(s, gate)),
            Activation::GeluTanh => {
                // (1 + tanh(y)) / 2 is sigmoid(2y).
                let slope = s.mul_add(s.mul(gate, gate), s.splat(0.071_354_82), s.splat(1.595_769_2));
                s.mul(x, sigmoid(s, s.mul(gate, slope)))
            }
        },
    );
}

/// Good to 1e-7 (Abramowitz and Stegun, 26.2.17).
#[inline(always)]
fn normal_distribution<S: Simd>(s: S, x: S::Floats) -> S::Floats {
    let sign = s.and(cast(x), s.splat_bits(1 << 31));
    let magnitude = cast(s.xor(cast(x), sign));
    let t = s.div(s.splat(1.0), s.mul_add(magnitude, s.splat(0.231_641_9), s.splat(1.0)));
    let mut series = s.splat(1.330_274_5);
    for term in [-1.821_255_9, 1.781_477_9, -0.356_563_78, 0.319_381_53, 0.0] {
        series = s.mul_add(series, t, s.splat(term));
    }
    let density = s.mul(s.splat(0.398_942_3), s.exp2(s.mul(s.mul(x, x), s.splat(-0.5 * LOG2_E))));
    let above_half = s.sub(s.splat(0.5), s.mul(density, series));
    s.add(s.splat(0.5), cast(s.xor(cast(above_half), sign)))
}
