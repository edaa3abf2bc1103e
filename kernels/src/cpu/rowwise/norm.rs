//! RMSNorm, and the residual sum that comes before it.

use crate::cpu::context::{Cpu, TASK_VALUES};
use crate::cpu::pool::UninitVec;
use crate::cpu::vectors::sum_of_squares;
use crate::cpu::view::View;

fn normalize(row: &[f32], weight: &[f32], eps: f32, out: &mut [f32]) {
    let scale = (sum_of_squares(row) / row.len() as f32 + eps).sqrt().recip();
    for ((out, value), weight) in out.iter_mut().zip(row).zip(weight) {
        *out = value * scale * weight;
    }
}

impl Cpu {
    pub fn rms_norm(&self, x: View, weight: &[f32], eps: f32) -> Vec<f32> {
        self.map_rows(x, |_, row, out| normalize(row, weight, eps, out))
    }

    pub fn add(&self, x: View, update: View) -> Vec<f32> {
        self.map_rows(x, |index, row, out| {
            for ((out, value), update) in out.iter_mut().zip(row).zip(update.row(index)) {
                *out = value + update;
            }
        })
    }

    /// The sum of `x` and `update`, and the norm of that sum.
    pub fn add_norm(&self, x: View, update: View, weight: &[f32], eps: f32) -> (Vec<f32>, Vec<f32>) {
        let sums = UninitVec::new(x.rows * x.cols);
        let normed = self.map_rows(x, |index, row, out| {
            // SAFETY: `map_rows` visits each row once.
            let sum = unsafe { sums.zeroed(index * x.cols, x.cols) };
            for ((sum, value), update) in sum.iter_mut().zip(row).zip(update.row(index)) {
                *sum = value + update;
            }
            normalize(sum, weight, eps, out);
        });
        // SAFETY: `map_rows` has visited every row.
        (unsafe { sums.finish() }, normed)
    }

    pub(super) fn map_rows(&self, x: View, task: impl Fn(usize, &[f32], &mut [f32]) + Sync) -> Vec<f32> {
        let rows_per_task = TASK_VALUES.div_ceil(x.cols);
        self.pool.fill(x.rows * x.cols, rows_per_task * x.cols, |index, out| {
            for (row, out) in (index * rows_per_task..).zip(out.chunks_mut(x.cols)) {
                task(row, x.row(row), out);
            }
        })
    }
}
