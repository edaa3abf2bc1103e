//! The ops that treat each token alone: norms, rotations and routing.

use super::context::Cpu;
use super::pool::{DisjointSlice, UninitVec};
use super::simd::LANES;
use super::view::View;
use crate::spec::{Gating, RouterConfig};

/// Values in a task: enough to be worth another thread's while.
pub const TASK_VALUES: usize = 8192;

#[inline(always)]
pub fn sum_of_squares(values: &[f32]) -> f32 {
    let (vectors, rest) = values.as_chunks::<LANES>();
    let mut sums = [0.0; LANES];
    for vector in vectors {
        for lane in 0..LANES {
            sums[lane] += vector[lane] * vector[lane];
        }
    }
    sums.iter().sum::<f32>() + rest.iter().map(|value| value * value).sum::<f32>()
}

fn normalize(row: &[f32], weight: &[f32], eps: f32, out: &mut [f32]) {
    let scale = (sum_of_squares(row) / row.len() as f32 + eps).sqrt().recip();
    for ((out, value), weight) in out.iter_mut().zip(row).zip(weight) {
        *out = value * scale * weight;
    }
}

/// A step's angles, with a row for each token.
#[derive(Clone, Copy)]
pub struct Rotation<'a> {
    pub cos: View<'a>,
    pub sin: View<'a>,
    pub interleaved: bool,
}

impl Rotation<'_> {
    /// Copies one head, with its leading pairs rotated by its token's angles.
    pub fn apply(&self, token: usize, head: &[f32], out: &mut [f32]) {
        out.copy_from_slice(head);
        for (pair, (cos, sin)) in self.cos.row(token).iter().zip(self.sin.row(token)).enumerate() {
            let first = if self.interleaved { 2 * pair } else { pair };
            let second = first + if self.interleaved { 1 } else { self.cos.cols };
            out[first] = head[first] * cos - head[second] * sin;
            out[second] = head[first] * sin + head[second] * cos;
        }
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

    /// The rows of `x` are tokens times heads.
    pub fn rope(&self, x: View, rotation: Rotation) -> Vec<f32> {
        let heads = x.rows / rotation.cos.rows;
        self.map_rows(x, |index, head, out| rotation.apply(index / heads, head, out))
    }

    /// Each token's experts and their weights.
    pub fn route(&self, logits: View, bias: &[f32], config: &RouterConfig) -> (Vec<u32>, Vec<f32>) {
        let top_k = config.top_k;
        let rows_per_task = (TASK_VALUES / 8).div_ceil(logits.cols);
        let mut experts = vec![0; logits.rows * top_k];
        let shared = DisjointSlice::new(&mut experts);
        let weights = self.pool.fill(logits.rows * top_k, rows_per_task * top_k, |task, weights| {
            let mut scores = vec![0.0; logits.cols];
            let mut order = Vec::with_capacity(logits.cols);
            for (row, weights) in (task * rows_per_task..).zip(weights.chunks_mut(top_k)) {
                match config.gating {
                    Gating::Sigmoid => sigmoid(logits.row(row), &mut scores),
                    Gating::Softmax => softmax(logits.row(row), &mut scores),
                }
                order.clear();
                order.extend(0..logits.cols as u32);
                let rank = |expert: u32| scores[expert as usize] + bias[expert as usize];
                order.select_nth_unstable_by(top_k - 1, |&a, &b| rank(b).total_cmp(&rank(a)));
                let chosen = &order[..top_k];
                let total = chosen.iter().map(|&expert| scores[expert as usize]).sum::<f32>() + 1e-20;
                let scale = if config.normalize { config.scale / total } else { config.scale };
                for (weight, &expert) in weights.iter_mut().zip(chosen) {
                    *weight = scores[expert as usize] * scale;
                }
                // SAFETY: each row is in one task.
                unsafe { shared.part(row * top_k, top_k) }.copy_from_slice(chosen);
            }
        });
        (experts, weights)
    }

    fn map_rows(&self, x: View, task: impl Fn(usize, &[f32], &mut [f32]) + Sync) -> Vec<f32> {
        let rows_per_task = TASK_VALUES.div_ceil(x.cols);
        self.pool.fill(x.rows * x.cols, rows_per_task * x.cols, |index, out| {
            for (row, out) in (index * rows_per_task..).zip(out.chunks_mut(x.cols)) {
                task(row, x.row(row), out);
            }
        })
    }
}

fn sigmoid(logits: &[f32], out: &mut [f32]) {
    for (out, logit) in out.iter_mut().zip(logits) {
        *out = 1.0 / (1.0 + (-logit).exp());
    }
}

fn softmax(logits: &[f32], out: &mut [f32]) {
    let peak = logits.iter().copied().fold(f32::MIN, f32::max);
    for (out, logit) in out.iter_mut().zip(logits) {
        *out = (logit - peak).exp();
    }
    let total: f32 = out.iter().sum();
    for out in out {
        *out /= total;
    }
}
