//! The gated delta rule in stock candle ops, a token at a time, which the tuned implementations are tested against.

use candle_core::{D, Device, Result, Tensor};
use candle_nn::ops::{rms_norm_slow, sigmoid};

use crate::spec::{Decay, DeltaInputs, DeltaRule, OutputGate, Span, StateShape, Step, UNIT_EPS};

pub fn forward(
    rule: &DeltaRule,
    inputs: &DeltaInputs<Tensor>,
    slots: &mut [f32],
    step: &Step,
) -> Result<Tensor> {
    let shape = rule.shape;
    let mut outputs = Vec::new();
    for span in step.spans() {
        let inputs =
            inputs.try_map(|input| input.narrow(0, span.rows.start, span.rows.len())?.contiguous())?;
        outputs.extend(recur(rule, &inputs, slots, span)?);
    }
    let outputs = Tensor::stack(&outputs, 0)?.reshape(((), shape.value_heads, shape.value_width))?;
    let normed = rms_norm_slow(&outputs, &vector(&rule.norm_weight)?, rule.norm_eps)?;
    let gate = match rule.output_gate {
        OutputGate::Silu => inputs.gate.silu()?,
        OutputGate::Sigmoid => sigmoid(&inputs.gate)?,
    };
    normed.flatten_from(1)? * gate
}

/// `Sᵀ q` for each of a span's tokens.
fn recur(
    rule: &DeltaRule,
    inputs: &DeltaInputs<Tensor>,
    slots: &mut [f32],
    span: &Span,
) -> Result<Vec<Tensor>> {
    let shape = rule.shape;
    let slot_range = |slot: u32| slot as usize * shape.slot_len()..(slot as usize + 1) * shape.slot_len();
    let zeros = vec![0.0; shape.slot_len()];
    let start = span.state.from.map_or(&zeros[..], |slot| &slots[slot_range(slot)]);
    let (strips, history) = start.split_at(shape.matrices_len());
    let mut matrices = from_strips(shape, strips)?;
    let newest =
        Tensor::cat(&[&inputs.queries, &inputs.keys, &inputs.values], 1)?.flatten_all()?.to_vec1()?;
    let window = [history, &newest].concat();

    let [queries, keys, values] = convolve(rule, &window)?;
    let decays = log_decay(rule, &inputs.decay)?.exp()?;
    let betas = sigmoid(&inputs.beta)?;
    let mut outputs = Vec::new();
    for token in 0..span.rows.len() {
        let column = |all: &Tensor| all.get(token)?.reshape((shape.value_heads, (), 1));
        let key = column(&keys)?;
        matrices = matrices.broadcast_mul(&column(&decays)?)?;
        let recalled = matrices.broadcast_mul(&key)?.sum_keepdim(1)?;
        let update = (values.get(token)?.unsqueeze(1)? - recalled)?.broadcast_mul(&column(&betas)?)?;
        matrices = (matrices + key.broadcast_mul(&update)?)?;
        outputs.push(matrices.broadcast_mul(&column(&queries)?)?.sum(1)?);

        if let Some(save) = span.state.saves.iter().find(|save| save.tokens == token + 1) {
            let (strips, history) = slots[slot_range(save.slot)].split_at_mut(shape.matrices_len());
            strips.copy_from_slice(&to_strips(shape, &matrices)?);
            history.copy_from_slice(&window[save.tokens * shape.channels()..][..history.len()]);
        }
    }
    Ok(outputs)
}

/// The queries, keys and values, each `[tokens, value_heads, _]`, from inputs that follow `taps - 1` earlier ones.
fn convolve(rule: &DeltaRule, window: &[f32]) -> Result<[Tensor; 3]> {
    let shape = rule.shape;
    let window = vector(window)?.reshape(((), shape.channels()))?;
    let weights = vector(&rule.convolution)?.reshape((shape.channels(), shape.taps))?.t()?.contiguous()?;
    let tokens = window.dim(0)? + 1 - shape.taps;
    let term = |tap: usize| window.narrow(0, tap, tokens)?.broadcast_mul(&weights.get(tap)?);
    let mixed = (1..shape.taps).try_fold(term(0)?, |sum, tap| sum + term(tap)?)?.silu()?;

    let widths = rule.input_widths();
    let owners = (0..shape.value_heads).map(|head| rule.key_head(head) as u32);
    let owners = Tensor::from_iter(owners, &Device::Cpu)?;
    let unit = |start: usize| {
        let heads = mixed.narrow(1, start, widths.keys)?.reshape((tokens, shape.key_heads, ()))?;
        let lengths = (heads.sqr()?.sum_keepdim(D::Minus1)? + f64::from(UNIT_EPS))?.sqrt()?;
        heads.broadcast_div(&lengths)?.contiguous()?.index_select(&owners, 1)
    };
    let queries = (unit(0)? / (shape.key_width as f64).sqrt())?;
    let values = mixed.narrow(1, 2 * widths.keys, widths.values)?.reshape((tokens, shape.value_heads, ()))?;
    Ok([queries, unit(widths.keys)?, values])
}

/// `[tokens, value_heads, decays per head]`
fn log_decay(rule: &DeltaRule, projected: &Tensor) -> Result<Tensor> {
    let z = projected.broadcast_add(&vector(&rule.decay_bias)?)?;
    let z = z.reshape(((), rule.shape.value_heads, rule.decays_per_head()))?;
    let rates = vector(&rule.decay_rates)?.unsqueeze(1)?;
    match rule.decay {
        Decay::PerHead => {
            let softplus = (z.relu()? + (z.abs()?.neg()?.exp()? + 1.0)?.log()?)?;
            softplus.broadcast_mul(&rates)?.neg()
        }
        Decay::PerChannel { lower_bound } => sigmoid(&z.broadcast_mul(&rates)?)? * f64::from(lower_bound),
    }
}

/// `[value_heads, key_width, value_width]`
fn from_strips(shape: StateShape, strips: &[f32]) -> Result<Tensor> {
    let heads = vector(strips)?.reshape((shape.value_heads, ()))?;
    let strip = |strip| {
        let columns = shape.strip_columns(strip);
        let values = heads.narrow(1, columns.start * shape.key_width, columns.len() * shape.key_width)?;
        values.reshape((shape.value_heads, shape.key_width, columns.len()))
    };
    Tensor::cat(&(0..shape.strips()).map(strip).collect::<Result<Vec<_>>>()?, 2)
}

fn to_strips(shape: StateShape, matrices: &Tensor) -> Result<Vec<f32>> {
    let strip = |strip| {
        let columns = shape.strip_columns(strip);
        matrices.narrow(2, columns.start, columns.len())?.flatten_from(1)
    };
    Tensor::cat(&(0..shape.strips()).map(strip).collect::<Result<Vec<_>>>()?, 1)?.flatten_all()?.to_vec1()
}

fn vector(values: &[f32]) -> Result<Tensor> {
    Tensor::new(values, &Device::Cpu)
}
