//! What the recurrence needs of each token: the convolution, the unit queries and keys, the decay and beta.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use bytemuck::cast;

use super::slots::SpanSlots;
use crate::cpu::simd::{LANES, Simd};
use crate::cpu::vectors::{combine, dot, padded, sigmoid, write_front};
use crate::cpu::view::View;
use crate::spec::{Decay, DeltaInputs, DeltaRule, UNIT_EPS};

/// Vectors that are convolved at a time.
const VECTORS: usize = 2;
const CHUNK: usize = VECTORS * LANES;
/// A head's inputs lie pages apart, where no CPU's own prefetcher follows. They are prefetched this many tokens early.
const AHEAD: usize = 4;

pub struct RawInputs<'a> {
    pub rule: &'a DeltaRule,
    /// `[taps, channels]`
    pub convolution: &'a [f32],
    pub projected: DeltaInputs<View<'a>>,
}

/// One head of one of the convolution's three inputs.
#[derive(Clone, Copy)]
struct HeadInput<'a> {
    rows: View<'a>,
    first_column: usize,
    first_channel: usize,
    width: usize,
}

/// Some tokens of a sequence, counted from its span's first.
pub struct TokenRun<'a> {
    pub inputs: &'a RawInputs<'a>,
    pub sequence: &'a SpanSlots<'a>,
    pub tokens: Range<usize>,
}

impl<'a> TokenRun<'a> {
    /// Fills a *key record* for each token: the head's query, and then its key.
    ///
    /// # Safety
    /// No other task may have these tokens of this head, as their saves are made here.
    #[inline(always)]
    pub unsafe fn key_records<S: Simd>(&self, s: S, head: usize, out: &mut [f32]) {
        let DeltaInputs { queries, keys, .. } = self.inputs.projected;
        let width = self.inputs.rule.shape.key_width;
        let first_column = head * width;
        for (part, (rows, length)) in
            [(queries, (width as f32).sqrt().recip()), (keys, 1.0)].into_iter().enumerate()
        {
            let input =
                HeadInput { rows, first_column, first_channel: part * queries.cols + first_column, width };
            self.convolve(s, input, &mut out[part * width..], 2 * width);
            for record in out.chunks_exact_mut(2 * width) {
                to_length(s, &mut record[part * width..][..width], length);
            }
            // SAFETY: the caller has these tokens of this head to itself.
            unsafe { self.save_windows(input) };
        }
    }

    /// Fills a *value record* for each token: the head's value, its decays, and beta.
    ///
    /// # Safety
    /// As for [`Self::key_records`].
    #[inline(always)]
    pub unsafe fn value_records<S: Simd>(&self, s: S, head: usize, out: &mut [f32]) {
        let RawInputs { rule, projected, .. } = self.inputs;
        let width = rule.shape.value_width;
        let first_column = head * width;
        let first_channel = 2 * projected.keys.cols + first_column;
        let input = HeadInput { rows: projected.values, first_column, first_channel, width };
        let len = value_record_len(rule);
        self.convolve(s, input, out, len);
        for (token, record) in self.tokens.clone().zip(out.chunks_exact_mut(len)) {
            let row = self.sequence.span.rows.start + token;
            self.decays(s, row, head, &mut record[width..len - 1]);
            record[len - 1] = 1.0 / (1.0 + (-projected.beta.row(row)[head]).exp());
        }
        // SAFETY: the caller has these tokens of this head to itself.
        unsafe { self.save_windows(input) };
    }

    /// Counts the sequence's inputs from the oldest that its state holds. Zeros are left out.
    #[inline(always)]
    fn window(&self, input: HeadInput<'a>, index: usize) -> Option<&'a [f32]> {
        let shape = self.inputs.rule.shape;
        let from_start = match index.checked_sub(shape.taps - 1) {
            Some(token) => &input.rows.row(self.sequence.span.rows.start + token)[input.first_column..],
            None => {
                &self.sequence.from?[shape.matrices_len() + index * shape.channels() + input.first_channel..]
            }
        };
        Some(&from_start[..input.width])
    }

    /// Writes each token's values, after the SiLU, `stride` apart.
    #[inline(always)]
    fn convolve<S: Simd>(&self, s: S, input: HeadInput<'a>, out: &mut [f32], stride: usize) {
        let shape = self.inputs.rule.shape;
        let mut terms = Vec::with_capacity(shape.taps);
        for (token, out) in self.tokens.clone().zip(out.chunks_mut(stride)) {
            prefetch_ahead(
                s,
                input.rows,
                self.sequence.span.rows.start + token,
                input.first_column,
                input.width,
            );
            terms.clear();
            for tap in 0..shape.taps {
                let weights =
                    &self.inputs.convolution[tap * shape.channels() + input.first_channel..][..input.width];
                if let Some(inputs) = self.window(input, token + tap) {
                    terms.push((inputs, weights));
                }
            }
            for first in (0..input.width).step_by(CHUNK) {
                let mut sums = [s.splat(0.0); VECTORS];
                for (inputs, weights) in &terms {
                    let inputs: [S::Floats; VECTORS] = cast(padded::<CHUNK>(&inputs[first..]));
                    let weights: [S::Floats; VECTORS] = cast(padded::<CHUNK>(&weights[first..]));
                    for vector in 0..VECTORS {
                        sums[vector] = s.mul_add(inputs[vector], weights[vector], sums[vector]);
                    }
                }
                for vector in 0..VECTORS {
                    sums[vector] = s.mul(sums[vector], sigmoid(s, sums[vector]));
                }
                write_front::<CHUNK>(&mut out[first..input.width], cast(sums));
            }
        }
    }

    /// Saves the convolution's last inputs, after those of the tokens that ask for it.
    ///
    /// # Safety
    /// No other task may have these tokens of this piece.
    unsafe fn save_windows(&self, input: HeadInput<'a>) {
        let shape = self.inputs.rule.shape;
        for save in self.sequence.saves.iter().filter(|save| self.tokens.contains(&(save.tokens - 1))) {
            for age in 0..shape.taps - 1 {
                let first = shape.matrices_len() + age * shape.channels() + input.first_channel;
                // SAFETY: a slot is saved to after one token only, and the caller has these channels of it.
                let out = unsafe { save.slot.part(first, input.width) };
                match self.window(input, save.tokens + age) {
                    Some(inputs) => out.copy_from_slice(inputs),
                    None => out.fill(0.0),
                }
            }
        }
    }

    #[inline(always)]
    fn decays<S: Simd>(&self, s: S, row: usize, head: usize, out: &mut [f32]) {
        let RawInputs { rule, projected, .. } = self.inputs;
        let own = head * out.len()..(head + 1) * out.len();
        let logits = &projected.decay.row(row)[own.clone()];
        let bias = &rule.decay_bias[own.clone()];
        let rate = rule.decay_rates[head];
        match rule.decay {
            Decay::PerHead => {
                let z = logits[0] + bias[0];
                let softplus = z.max(0.0) + (-z.abs()).exp().ln_1p();
                // With the floor of `exp2`, so that the state does not turn subnormal, which is slow.
                out[0] = (-rate * softplus * LOG2_E).max(-60.0).exp2();
            }
            Decay::PerChannel { lower_bound } => {
                prefetch_ahead(s, projected.decay, row, own.start, own.len());
                out.copy_from_slice(logits);
                combine::<S>(
                    out,
                    bias,
                    #[inline(always)]
                    |logit, bias| {
                        let share = sigmoid(s, s.mul(s.add(logit, bias), s.splat(rate)));
                        s.exp2(s.mul(share, s.splat(lower_bound * LOG2_E)))
                    },
                );
            }
        }
    }
}

#[inline(always)]
fn prefetch_ahead<S: Simd>(s: S, rows: View, row: usize, first_column: usize, width: usize) {
    if row + AHEAD < rows.rows {
        let start = rows.row(row + AHEAD)[first_column..].as_ptr();
        // One line more, as rows need not start on one.
        for line in 0..=width.div_ceil(LANES) {
            s.prefetch(start.wrapping_add(line * LANES).cast());
        }
    }
}

#[inline(always)]
fn to_length<S: Simd>(s: S, values: &mut [f32], length: f32) {
    let factor = length / (dot(s, values, values) + UNIT_EPS).sqrt();
    for value in values {
        *value *= factor;
    }
}

pub fn key_record_len(rule: &DeltaRule) -> usize {
    2 * rule.shape.key_width
}

pub fn value_record_len(rule: &DeltaRule) -> usize {
    rule.shape.value_width + rule.decays_per_head() + 1
}
