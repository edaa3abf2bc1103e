//! Chooses each token's experts.

use crate::cpu::context::{Cpu, TASK_VALUES};
use crate::cpu::pool::DisjointSlice;
use crate::cpu::view::View;
use crate::spec::{Gating, RouterConfig};

impl Cpu {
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
}

fn sigmoid(logits: &[f32], out: &mut [f32]) {
    for (out, logit) in out.iter_mut().zip(logits) {
        *out = 1.0 / (1.0 + (-logit).exp());
    }
}

fn softmax(logits: &[f32], out: &mut [f32]) {
    let max = logits.iter().copied().fold(f32::MIN, f32::max);
    for (out, logit) in out.iter_mut().zip(logits) {
        *out = (logit - max).exp();
    }
    let total: f32 = out.iter().sum();
    for out in out {
        *out /= total;
    }
}
