//! Sigmoids over rows of any length, and the gates that are made of them.

use std::f32::consts::LOG2_E;

use bytemuck::cast;

use super::context::Cpu;
use super::simd::{LANES, Simd, with_simd};
use super::view::View;

/// Values in a task: enough to be worth another thread's while.
pub const TASK_VALUES: usize = 2048;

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

impl Cpu {
    /// `x * sigmoid(gate)`
    pub fn sigmoid_gate(&self, x: View, gate: View) -> Vec<f32> {
        let rows_per_task = TASK_VALUES.div_ceil(x.cols);
        let mut out = vec![0.0; x.rows * x.cols];
        self.pool.chunks(&mut out, rows_per_task * x.cols, |task, out| {
            with_simd!(self.isa, s => for (row, out) in (task * rows_per_task..).zip(out.chunks_mut(x.cols)) {
                out.copy_from_slice(x.row(row));
                apply_sigmoid(s, out, gate.row(row));
            });
        });
        out
    }
}
