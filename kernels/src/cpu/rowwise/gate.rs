//! The gate on attention's output.

use crate::cpu::context::Cpu;
use crate::cpu::simd::with_simd;
use crate::cpu::vectors::{SMALL_TASK_VALUES, apply_sigmoid};
use crate::cpu::view::View;

impl Cpu {
    /// `x * sigmoid(gate)`
    pub fn sigmoid_gate(&self, x: View, gate: View) -> Vec<f32> {
        let rows_per_task = SMALL_TASK_VALUES.div_ceil(x.cols);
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
