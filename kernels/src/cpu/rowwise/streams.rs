//! Hyper-connections: each token's shares, and the sums of its residual streams.

use crate::cpu::context::Cpu;
use crate::cpu::simd::with_simd;
use crate::cpu::vectors::{SMALL_TASK_VALUES, dot};
use crate::cpu::view::View;
use crate::spec::StreamMixing;

impl Cpu {
    /// `[tokens, shares]`, from a row of all streams for each token and a row of `projection` for each share.
    pub fn stream_shares(&self, mixing: &StreamMixing, projection: &[f32], streams: View) -> Vec<f32> {
        let count = mixing.shares();
        let projection = View::new(projection, streams.cols);
        // A token's last product is with itself, for its norm.
        let mut products = vec![0.0; streams.rows * (count + 1)];
        self.pool.chunks(&mut products, 1, |task, product| {
            let x = streams.row(task / (count + 1));
            let share = task % (count + 1);
            product[0] =
                with_simd!(self.isa, s => dot(s, x, if share < count { projection.row(share) } else { x }));
        });
        let mut shares = vec![0.0; streams.rows * count];
        self.pool.chunks(&mut shares, count, |token, shares| {
            let products = &products[token * (count + 1)..][..=count];
            let factor = (products[count] / streams.cols as f32 + mixing.norm_eps).sqrt().recip();
            for (index, share) in shares.iter_mut().enumerate() {
                let scale = mixing.scale[(index / mixing.streams).min(2)];
                *share = products[index] * factor * scale + mixing.base[index];
            }
            activate(mixing, shares);
        });
        shares
    }

    /// `[tokens, sums, width]`. A token's rows are its `update`, if any, and then its streams; a row of `shares`
    /// is `[rows, sums]`, and a lone one serves every token.
    pub fn mix_streams(&self, streams: View, update: Option<View>, shares: View, tokens: usize) -> Vec<f32> {
        let count = streams.rows / tokens;
        let width = streams.cols;
        let sums = shares.cols / (count + usize::from(update.is_some()));
        let rows_per_task = SMALL_TASK_VALUES.div_ceil(width);
        let mut out = vec![0.0; tokens * sums * width];
        self.pool.chunks(&mut out, rows_per_task * width, |task, out| {
            for (index, out) in (task * rows_per_task..).zip(out.chunks_mut(width)) {
                let token = index / sums;
                let own = (0..count).map(|stream| streams.row(token * count + stream));
                let rows = update.map(|update| update.row(token)).into_iter().chain(own);
                for (row, shares) in rows.zip(shares.row(token % shares.rows).chunks(sums)) {
                    let share = shares[index % sums];
                    for (sum, value) in out.iter_mut().zip(row) {
                        *sum += share * value;
                    }
                }
            }
        });
        out
    }
}

/// Turns one token's logits into its shares.
fn activate(mixing: &StreamMixing, shares: &mut [f32]) {
    let count = mixing.streams;
    let (gates, matrix) = shares.split_at_mut(2 * count);
    for (index, gate) in gates.iter_mut().enumerate() {
        let sigmoid = 1.0 / (1.0 + (-*gate).exp());
        *gate = if index < count { sigmoid + mixing.eps } else { 2.0 * sigmoid };
    }
    for row in matrix.chunks_mut(count) {
        let max = row.iter().copied().fold(f32::MIN, f32::max);
        let total: f32 = row.iter().map(|logit| (logit - max).exp()).sum();
        for share in row {
            *share = (*share - max).exp() / total + mixing.eps;
        }
    }
    // The lines are rows or columns, by their strides.
    let mut normalize = |between: usize, within: usize| {
        for line in 0..count {
            let places = (0..count).map(|index| line * between + index * within);
            let total = places.clone().map(|place| matrix[place]).sum::<f32>() + mixing.eps;
            for place in places {
                matrix[place] /= total;
            }
        }
    };
    for round in 0..mixing.sinkhorn_rounds {
        if round > 0 {
            normalize(count, 1);
        }
        normalize(1, count);
    }
}
