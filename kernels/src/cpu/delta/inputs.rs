//! What the recurrence needs of each token: the convolution, the unit queries and keys, the decay and beta.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use super::slots::Sequence;
use crate::cpu::gates::{apply_sigmoid, combine, sigmoid};
use crate::cpu::simd::Simd;
use crate::cpu::tokenwise::sum_of_squares;
use crate::cpu::view::View;
use crate::delta_rule::{Decay, DeltaInputs, DeltaRule, UNIT_EPS};

/// One of the convolution's three inputs.
#[derive(Clone, Copy)]
pub struct Part<'a> {
    rows: View<'a>,
    pub first_channel: usize,
    pub width: usize,
}

pub struct Inputs<'a> {
    pub rule: &'a DeltaRule,
    /// `[taps, channels]`
    pub convolution: &'a [f32],
    pub projected: DeltaInputs<View<'a>>,
}

impl<'a> Inputs<'a> {
    /// Queries, keys and values.
    #[inline(always)]
    pub fn parts(&self) -> [Part<'a>; 3] {
        let DeltaInputs { queries, keys, values, .. } = self.projected;
        let part = |rows: View<'a>, first_channel| Part { rows, first_channel, width: rows.cols };
        [part(queries, 0), part(keys, queries.cols), part(values, queries.cols + keys.cols)]
    }

    /// Counts a sequence's inputs from the oldest that its state holds. `None` stands for zeros.
    #[inline(always)]
    pub fn window(&self, sequence: &Sequence<'a>, part: Part<'a>, index: usize) -> Option<&'a [f32]> {
        let shape = self.rule.shape;
        if let Some(token) = index.checked_sub(shape.taps - 1) {
            return Some(part.rows.row(sequence.span.rows.start + token));
        }
        Some(
            &sequence.from?[shape.matrices_len() + index * shape.channels() + part.first_channel..]
                [..part.width],
        )
    }

    /// Fills a *key record* for each of these tokens of a sequence: the head's query, and then its key.
    #[inline(always)]
    pub fn key_records<S: Simd>(
        &self,
        s: S,
        sequence: &Sequence<'a>,
        head: usize,
        tokens: Range<usize>,
        out: &mut [f32],
    ) {
        let width = self.rule.shape.key_width;
        let [queries, keys, _] = self.parts();
        let query_length = (width as f32).sqrt().recip();
        let mut sums = vec![0.0; width];
        for (token, record) in tokens.zip(out.chunks_exact_mut(2 * width)) {
            let (query, key) = record.split_at_mut(width);
            for (part, length, out) in [(queries, query_length, query), (keys, 1.0, key)] {
                self.convolve(s, sequence, part, token, head * width, &mut sums, out);
                let factor = length / (sum_of_squares(out) + UNIT_EPS).sqrt();
                for value in out {
                    *value *= factor;
                }
            }
        }
    }

    /// Fills a *value record* for each of these tokens of a sequence: the head's value, its decays, and beta.
    #[inline(always)]
    pub fn value_records<S: Simd>(
        &self,
        s: S,
        sequence: &Sequence<'a>,
        head: usize,
        tokens: Range<usize>,
        out: &mut [f32],
    ) {
        let width = self.rule.shape.value_width;
        let [.., values] = self.parts();
        let mut sums = vec![0.0; width];
        for (token, record) in tokens.zip(out.chunks_exact_mut(value_record_len(self.rule))) {
            let row = sequence.span.rows.start + token;
            let (value, rest) = record.split_at_mut(width);
            let (decays, beta) = rest.split_at_mut(self.rule.decays_per_head());
            self.convolve(s, sequence, values, token, head * width, &mut sums, value);
            self.decays(s, row, head, decays);
            beta[0] = 1.0 / (1.0 + (-self.projected.beta.row(row)[head]).exp());
        }
    }

    /// A token's channels from `first` on, after the SiLU.
    #[inline(always)]
    #[allow(clippy::too_many_arguments, reason = "it is inlined into its two callers")]
    fn convolve<S: Simd>(
        &self,
        s: S,
        sequence: &Sequence<'a>,
        part: Part<'a>,
        token: usize,
        first: usize,
        sums: &mut [f32],
        out: &mut [f32],
    ) {
        let shape = self.rule.shape;
        sums.fill(0.0);
        for tap in 0..shape.taps {
            let Some(inputs) = self.window(sequence, part, token + tap) else { continue };
            let weights = &self.convolution[tap * shape.channels() + part.first_channel + first..];
            for ((sum, input), weight) in sums.iter_mut().zip(&inputs[first..]).zip(weights) {
                *sum += input * weight;
            }
        }
        out.copy_from_slice(sums);
        apply_sigmoid(s, out, sums);
    }

    #[inline(always)]
    fn decays<S: Simd>(&self, s: S, row: usize, head: usize, out: &mut [f32]) {
        let own = head * out.len()..(head + 1) * out.len();
        let projected = &self.projected.decay.row(row)[own.clone()];
        let bias = &self.rule.decay_bias[own];
        let rate = self.rule.decay_rates[head];
        match self.rule.decay {
            Decay::PerHead => {
                let z = projected[0] + bias[0];
                let softplus = z.max(0.0) + (-z.abs()).exp().ln_1p();
                // With the floor of `exp2`, so that the state does not turn subnormal, which is slow.
                out[0] = (-rate * softplus * LOG2_E).max(-60.0).exp2();
            }
            Decay::PerChannel { lower_bound } => {
                out.copy_from_slice(projected);
                combine::<S>(
                    out,
                    bias,
                    #[inline(always)]
                    |projected, bias| {
                        let share = sigmoid(s, s.mul(s.add(projected, bias), s.splat(rate)));
                        s.exp2(s.mul(share, s.splat(lower_bound * LOG2_E)))
                    },
                );
            }
        }
    }
}

pub fn key_record_len(rule: &DeltaRule) -> usize {
    2 * rule.shape.key_width
}

pub fn value_record_len(rule: &DeltaRule) -> usize {
    rule.shape.value_width + rule.decays_per_head() + 1
}
