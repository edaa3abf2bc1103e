//! Inputs for the gated delta rule.

use std::ops::Range;

use bytemuck::{cast_slice, pod_collect_to_vec};
use candle_core::Result;
use fastrand::Rng;

use crate::backend::Backend;
use crate::check::random::noise;
use crate::ops::GatedDelta;
use crate::spec::{
    Decay, DeltaInputs, DeltaRule, HeadOrder, OutputGate, PAGE_TOKENS, StateSave, StateShape, StateSlots,
    Step,
};
use crate::storage::{RecurrentStates, StepMetadata, Tensor};

/// A span's tokens, the slot that it starts from, and for each save its count of tokens and its slot.
pub type SpanSpec<'a> = (usize, Option<u32>, &'a [(usize, u32)]);

/// A rule with the output gate that goes with this decay in the released models. Its heads forget at very
/// different speeds.
pub fn random_rule(shape: StateShape, decay: Decay, head_order: HeadOrder, rng: &mut Rng) -> DeltaRule {
    let mut rule = DeltaRule {
        shape,
        head_order,
        convolution: noise(shape.channels() * shape.taps, rng),
        decay,
        decay_rates: noise(shape.value_heads, rng).into_iter().map(f32::exp).collect(),
        decay_bias: Vec::new(),
        norm_weight: noise(shape.value_width, rng),
        norm_eps: 1e-4,
        output_gate: if decay == Decay::PerHead { OutputGate::Silu } else { OutputGate::Sigmoid },
    };
    rule.decay_bias = noise(rule.input_widths().decay, rng).iter().map(|bias| 3.0 * bias - 2.0).collect();
    rule
}

/// A layer with its slots, and projections for some tokens.
pub struct DeltaLayer {
    backend: Backend,
    op: GatedDelta,
    widths: DeltaInputs<usize>,
    /// All six inputs side by side.
    projections: Tensor,
    pub states: [RecurrentStates; 1],
}

impl DeltaLayer {
    pub fn new(
        backend: &Backend,
        rule: DeltaRule,
        tokens: usize,
        slots: usize,
        rng: &mut Rng,
    ) -> Result<Self> {
        let widths = rule.input_widths();
        let width = widths.each().into_iter().sum();
        let values = noise(tokens * width, rng).iter().map(|x| 2.0 * x).collect();
        Ok(Self {
            backend: backend.clone(),
            widths,
            projections: Tensor::from_rows(backend, values, width)?,
            states: [RecurrentStates::new(backend, rule.shape, slots)?],
            op: GatedDelta::new(backend, rule)?,
        })
    }

    /// Runs one step on the projections from token `first` on.
    pub fn run(&mut self, first: usize, spans: &[SpanSpec]) -> Result<Vec<f32>> {
        let mut step = Step::default();
        for &(tokens, from, saves) in spans {
            step.push(&vec![0; tokens], 0, &vec![0; tokens.div_ceil(PAGE_TOKENS)], 0);
            let saves = saves.iter().map(|&(tokens, slot)| StateSave { tokens, slot }).collect();
            step.carry_state(StateSlots { from, saves });
        }
        let mut rest = self.projections.narrow(0, first, step.tokens().len())?;
        let inputs = self.widths.try_map(|&width| {
            let input = rest.narrow(1, 0, width)?;
            rest = rest.narrow(1, width, rest.dim(1)? - width)?;
            Ok(input)
        })?;
        let step = StepMetadata::new(&self.backend, &step)?;
        self.op.forward(inputs.as_ref(), &mut self.states[0], &step)?.to_vec()
    }

    pub fn slots(&self, slots: Range<u32>) -> Result<Vec<f32>> {
        let bytes =
            slots.map(|slot| RecurrentStates::export(&self.states, slot)).collect::<Result<Vec<_>>>()?;
        Ok(pod_collect_to_vec(&bytes.concat()))
    }
}

/// Odd sizes, and every way that a span can use its slots.
pub fn ragged(backend: &Backend, decay: Decay, head_order: HeadOrder, rng: &mut Rng) -> Result<Vec<f32>> {
    let shape = StateShape {
        key_heads: 2,
        value_heads: 2 * rng.usize(2..4),
        key_width: rng.usize(5..40),
        value_width: rng.usize(5..50),
        taps: rng.usize(2..6),
    };
    let spans: [SpanSpec; 5] = [
        // A decode.
        (1, Some(1), &[(1, 6)]),
        // A chunk of prefill, with a snapshot in its middle.
        (rng.usize(33..38), Some(0), &[(rng.usize(1..20), 2), (33, 7)]),
        // Drafts, from the decode's slot.
        (3, Some(1), &[(1, 5), (2, 3), (3, 8)]),
        // A new sequence, saved before its convolution's window is full.
        (4, None, &[(1, 4)]),
        (2, Some(0), &[]),
    ];
    outputs_and_slots(backend, random_rule(shape, decay, head_order, rng), &spans, 9, rng)
}

/// One head as the released models have them.
pub fn wide(backend: &Backend, rng: &mut Rng) -> Result<Vec<f32>> {
    let shape = StateShape { key_heads: 1, value_heads: 1, key_width: 128, value_width: 128, taps: 4 };
    let rule = random_rule(shape, Decay::PerHead, HeadOrder::Grouped, rng);
    outputs_and_slots(backend, rule, &[(2, Some(1), &[(2, 2)])], 3, rng)
}

/// Every slot starts with noise, so a write to the wrong one shows.
fn outputs_and_slots(
    backend: &Backend,
    rule: DeltaRule,
    spans: &[SpanSpec],
    slots: u32,
    rng: &mut Rng,
) -> Result<Vec<f32>> {
    let slot_len = rule.shape.slot_len();
    let mut layer =
        DeltaLayer::new(backend, rule, spans.iter().map(|span| span.0).sum(), slots as usize, rng)?;
    for slot in 0..slots {
        let values: Vec<f32> = noise(slot_len, rng).iter().map(|x| x / 4.0).collect();
        RecurrentStates::import(&mut layer.states, slot, cast_slice(&values))?;
    }
    Ok([layer.run(0, spans)?, layer.slots(0..slots)?].concat())
}
