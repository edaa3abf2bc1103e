//! RMS and layer norms, and the residual sum that comes before them.

use crate::cpu::context::{Cpu, TASK_VALUES};
use crate::cpu::pool::UninitVec;
use crate::cpu::vectors::{sum, sum_of_squares};
use crate::cpu::view::View;

pub struct NormWeights {
    pub weight: Vec<f32>,
    /// A bias makes this a layer norm, which centres the values first.
    pub bias: Option<Vec<f32>>,
    pub eps: f32,
}

impl NormWeights {
    fn normalize(&self, row: &[f32], out: &mut [f32]) {
        let inverse_rms =
            |values: &[f32]| (sum_of_squares(values) / row.len() as f32 + self.eps).sqrt().recip();
        let Some(bias) = &self.bias else {
            let scale = inverse_rms(row);
            for ((out, value), weight) in out.iter_mut().zip(row).zip(&self.weight) {
                *out = value * scale * weight;
            }
            return;
        };
        let mean = sum(row) / row.len() as f32;
        for (out, value) in out.iter_mut().zip(row) {
            *out = value - mean;
        }
        let scale = inverse_rms(out);
        for ((out, weight), bias) in out.iter_mut().zip(&self.weight).zip(bias) {
            *out = *out * scale * weight + bias;
        }
    }
}

impl Cpu {
    pub fn norm(&self, x: View, weights: &NormWeights) -> Vec<f32> {
        self.map_rows(x, |_, row, out| weights.normalize(row, out))
    }

    /// Adds `bias` to each row of `values`.
    pub fn add_bias(&self, values: &mut [f32], bias: &[f32]) {
        self.pool.chunks(values, TASK_VALUES.next_multiple_of(bias.len()), |_, rows| {
            for row in rows.chunks_mut(bias.len()) {
                for (value, bias) in row.iter_mut().zip(bias) {
                    *value += bias;
                }
            }
        });
    }

    pub fn add(&self, x: View, update: View) -> Vec<f32> {
        self.map_rows(x, |index, row, out| {
            for ((out, value), update) in out.iter_mut().zip(row).zip(update.row(index)) {
                *out = value + update;
            }
        })
    }

    /// The sum of `x` and `update`, and the norm of that sum.
    pub fn add_norm(&self, x: View, update: View, weights: &NormWeights) -> (Vec<f32>, Vec<f32>) {
        let sums = UninitVec::new(x.rows * x.cols);
        let normed = self.map_rows(x, |index, row, out| {
            // SAFETY: `map_rows` visits each row once.
            let sum = unsafe { sums.zeroed(index * x.cols, x.cols) };
            for ((sum, value), update) in sum.iter_mut().zip(row).zip(update.row(index)) {
                *sum = value + update;
            }
            weights.normalize(sum, out);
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
