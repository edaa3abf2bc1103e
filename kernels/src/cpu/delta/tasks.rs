//! Shares out a step of the gated delta rule among threads.

use std::cell::RefCell;
use std::ops::Range;
use std::sync::Arc;

use bytemuck::Zeroable;

use super::inputs::{RawInputs, TokenRun, key_record_len, value_record_len};
use super::recurrence::{self, StateRow, Strip};
use super::slots::{SpanSlots, sequences};
use crate::cpu::context::Cpu;
use crate::cpu::pool::DisjointSlice;
use crate::cpu::simd::with_simd;
use crate::cpu::vectors::{SMALL_TASK_VALUES, apply_sigmoid, dot, write_front};
use crate::cpu::view::View;
use crate::spec::{Decay, DeltaInputs, DeltaRule, OutputGate, STRIP, Step};

/// The tokens whose records, for one head, are a task.
const RECORD_TOKENS: usize = 32;

thread_local! {
    /// A step's key records and value records. They are kept, as fresh pages cost as much as filling them.
    static RECORDS: RefCell<Vec<f32>> = RefCell::default();
    static ROWS: RefCell<Vec<StateRow>> = RefCell::default();
}

pub struct Delta {
    cpu: Arc<Cpu>,
    /// `[taps, channels]`
    convolution: Vec<f32>,
}

impl Delta {
    pub fn new(cpu: Arc<Cpu>, rule: &DeltaRule) -> Self {
        Self { cpu, convolution: rule.convolution_by_tap() }
    }

    /// The inputs must fit the rule, and the step must have passed `States::check`.
    pub fn forward(
        &self,
        rule: &DeltaRule,
        projected: DeltaInputs<View>,
        slots: &mut [f32],
        step: &Step,
    ) -> Vec<f32> {
        let shape = rule.shape;
        let tokens = step.tokens().len();
        let delta_step = DeltaStep {
            cpu: &self.cpu,
            rule,
            inputs: RawInputs { rule, convolution: &self.convolution, projected },
            sequences: sequences(step, slots, shape.slot_len()),
            tokens,
        };
        let keys_len = shape.key_heads * tokens * key_record_len(rule);
        let values_len = shape.value_heads * tokens * value_record_len(rule);
        let mut out = vec![0.0; tokens * shape.value_heads * shape.value_width];
        RECORDS.with_borrow_mut(|records| {
            records.resize(records.len().max(keys_len + values_len), 0.0);
            let (keys, values) = records.split_at_mut(keys_len);
            delta_step.fill_records(keys, values);
            delta_step.recur(keys, values, &mut out);
        });
        delta_step.norm_and_gate(&mut out);
        out
    }
}

struct DeltaStep<'a> {
    cpu: &'a Cpu,
    rule: &'a DeltaRule,
    inputs: RawInputs<'a>,
    sequences: Vec<SpanSlots<'a>>,
    tokens: usize,
}

impl DeltaStep<'_> {
    /// Both kinds of record lie `[head, token]`, so that the recurrence reads them in order.
    fn fill_records(&self, keys: &mut [f32], values: &mut [f32]) {
        let shape = self.rule.shape;
        let mut runs = Vec::new();
        for sequence in &self.sequences {
            let len = sequence.span.rows.len();
            for first in (0..len).step_by(RECORD_TOKENS) {
                runs.push(TokenRun {
                    inputs: &self.inputs,
                    sequence,
                    tokens: first..len.min(first + RECORD_TOKENS),
                });
            }
        }
        let keys = DisjointSlice::new(keys);
        let values = DisjointSlice::new(values);
        let heads = shape.key_heads + shape.value_heads;
        self.cpu.pool.run(runs.len() * heads, |task| {
            let run = &runs[task / heads];
            let value_head = (task % heads).checked_sub(shape.key_heads);
            let (records, head, len) = match value_head {
                None => (&keys, task % heads, key_record_len(self.rule)),
                Some(head) => (&values, head, value_record_len(self.rule)),
            };
            let first = head * self.tokens + run.sequence.span.rows.start + run.tokens.start;
            // SAFETY: this task alone has these tokens of this head.
            unsafe {
                let out = records.part(first * len, run.tokens.len() * len);
                with_simd!(self.cpu.isa, s => match value_head {
                    None => run.key_records(s, head, out),
                    Some(_) => run.value_records(s, head, out),
                });
            }
        });
    }

    /// A task takes one strip through every sequence, so that all tasks are as long.
    fn recur(&self, keys: &[f32], values: &[f32], out: &mut [f32]) {
        let shape = self.rule.shape;
        let out = DisjointSlice::new(out);
        let keys_len = self.tokens * key_record_len(self.rule);
        let values_len = self.tokens * value_record_len(self.rule);
        self.cpu.pool.run(shape.value_heads * shape.strips(), |task| {
            let head = task / shape.strips();
            let columns = shape.strip_columns(task % shape.strips());
            let first_column = head * shape.value_width + columns.start;
            let stored = first_column * shape.key_width..(first_column + columns.len()) * shape.key_width;
            let answer = |token: usize, output: [f32; STRIP]| {
                let start = token * shape.value_heads * shape.value_width + first_column;
                // SAFETY: this task alone has these columns, of every token.
                write_front(unsafe { out.part(start, columns.len()) }, output);
            };
            for (index, sequence) in self.sequences.iter().enumerate() {
                let next = match self.sequences.get(index + 1) {
                    Some(next) => next.from.map(|slot| &slot[stored.start..]),
                    None => self.sequences[0].from.map(|slot| &slot[stored.end..]),
                };
                let strip = Strip {
                    rule: self.rule,
                    key_records: &keys[self.rule.key_head(head) * keys_len..][..keys_len],
                    value_records: &values[head * values_len..][..values_len],
                    columns: columns.clone(),
                    next: next.unwrap_or(keys),
                };
                // SAFETY: this task alone has this strip.
                unsafe { self.run_strip(sequence, &strip, stored.clone(), answer) };
            }
        });
    }

    /// # Safety
    /// No other task may use the `stored` part of the slots that are saved to.
    unsafe fn run_strip(
        &self,
        sequence: &SpanSlots,
        strip: &Strip,
        stored: Range<usize>,
        answer: impl Fn(usize, [f32; STRIP]) + Copy,
    ) {
        let advance = |rows: &mut [StateRow], tokens: Range<usize>| {
            with_simd!(self.cpu.isa, s => match self.rule.decay {
                Decay::PerHead => strip.advance::<_, false>(s, rows, tokens, answer),
                Decay::PerChannel { .. } => strip.advance::<_, true>(s, rows, tokens, answer),
            });
        };
        ROWS.with_borrow_mut(|rows| {
            rows.resize(self.rule.shape.key_width, StateRow::zeroed());
            match sequence.from {
                Some(slot) => recurrence::load(rows, &slot[stored.clone()]),
                None => rows.fill(StateRow::zeroed()),
            }
            let mut left = sequence.span.rows.clone();
            for save in &sequence.saves {
                let end = sequence.span.rows.start + save.tokens;
                advance(rows, left.start..end);
                // SAFETY: the caller has this part to itself.
                recurrence::store(rows, unsafe { save.slot.part(stored.start, stored.len()) });
                left.start = end;
            }
            if !left.is_empty() {
                advance(rows, left);
            }
        });
    }

    fn norm_and_gate(&self, out: &mut [f32]) {
        let rule = self.rule;
        let heads = rule.shape.value_heads;
        let width = rule.shape.value_width;
        let rows_per_task = SMALL_TASK_VALUES.div_ceil(width);
        self.cpu.pool.chunks(out, rows_per_task * width, |task, out| {
            with_simd!(self.cpu.isa, s => for (row, out) in (task * rows_per_task..).zip(out.chunks_mut(width)) {
                let gates = &self.inputs.projected.gate.row(row / heads)[row % heads * width..][..width];
                let scale = (dot(s, out, out) / width as f32 + rule.norm_eps).sqrt().recip();
                for ((value, weight), &gate) in out.iter_mut().zip(&rule.norm_weight).zip(gates) {
                    *value *= scale * weight * if rule.output_gate == OutputGate::Silu { gate } else { 1.0 };
                }
                apply_sigmoid(s, out, gates);
            });
        });
    }
}
