//! Launches the gated delta rule (`source/delta.h`), and then the norm and the gate of its output.

use candle_core::{Result, bail};

use super::gate::gated;
use super::norm::DeviceNorm;
use crate::gpu::args;
use crate::gpu::driver::{Kernel, WARPS};
use crate::gpu::queue::{DeviceBuffer, Gpu};
use crate::gpu::storage::{DeviceStates, DeviceStep, DeviceTensor};
use crate::spec::{Decay, DeltaInputs, DeltaRule, HeadOrder, OutputGate, StateShape, UNIT_EPS};

/// The widest key that a team of lanes has registers for.
const MAX_KEY_WIDTH: usize = 128;

pub struct DeviceDelta {
    shape: StateShape,
    input_widths: DeltaInputs<usize>,
    /// The arguments that no step changes.
    args: args::Delta,
    _weights: [DeviceBuffer; 3],
    norm: DeviceNorm,
    output_gate: OutputGate,
}

impl DeviceDelta {
    pub fn new(gpu: &Gpu, rule: &DeltaRule) -> Result<Self> {
        rule.check()?;
        let shape = rule.shape;
        if shape.key_width > MAX_KEY_WIDTH {
            bail!(
                "a GPU takes recurrent keys of up to {MAX_KEY_WIDTH} values, and this model has {}; use \
                 `--device cpu`",
                shape.key_width
            );
        }
        let convolution = gpu.constant(&rule.convolution_by_tap())?;
        let rates = gpu.constant(&rule.decay_rates)?;
        let bias = gpu.constant(&rule.decay_bias)?;
        let lower_bound = match rule.decay {
            Decay::PerHead => None,
            Decay::PerChannel { lower_bound } => Some(lower_bound),
        };
        let args = args::Delta {
            convolution: convolution.address(),
            rates: rates.address(),
            bias: bias.address(),
            slot_bytes: shape.slot_bytes() as u64,
            key_heads: shape.key_heads as u32,
            value_heads: shape.value_heads as u32,
            key_width: shape.key_width as u32,
            value_width: shape.value_width as u32,
            taps: shape.taps as u32,
            is_tiled: (rule.head_order == HeadOrder::Tiled).into(),
            is_per_channel: lower_bound.is_some().into(),
            lower_bound: lower_bound.unwrap_or(0.0),
            unit_eps: UNIT_EPS,
            ..Default::default()
        };
        Ok(Self {
            shape,
            input_widths: rule.input_widths(),
            args,
            _weights: [convolution, rates, bias],
            norm: DeviceNorm::new(gpu, &rule.norm_weight, None, rule.norm_eps)?,
            output_gate: rule.output_gate,
        })
    }

    pub fn gpu(&self) -> &Gpu {
        self.norm.gpu()
    }

    /// Gives `[tokens, value_heads * value_width]`.
    pub fn forward(
        &self,
        inputs: &DeltaInputs<DeviceTensor>,
        states: &DeviceStates,
        step: &DeviceStep,
    ) -> Result<DeviceTensor> {
        let shape = self.shape;
        let widths = self.input_widths;
        let tokens = step.tokens();
        let mut pairs = inputs.each().into_iter().zip(widths.each());
        if step.gpu() != self.gpu() || pairs.any(|(input, &width)| input.shape().dims() != [tokens, width]) {
            bail!("a recurrent layer's inputs do not fit the step or its GPU");
        }
        let records =
            DeviceTensor::empty(self.gpu(), (tokens, shape.channels() + widths.decay + widths.beta))?;
        let out = DeviceTensor::empty(self.gpu(), (tokens, shape.value_heads, shape.value_width))?;
        let (spans, span_count) = step.spans();
        let args = args::Delta {
            parts: [&inputs.queries, &inputs.keys, &inputs.values].map(DeviceTensor::rows),
            decay: inputs.decay.rows(),
            beta: inputs.beta.rows(),
            step: step.address(),
            spans,
            states: states.address(step, shape.slot_bytes())?,
            records: records.buffer().address(),
            out: out.buffer().address(),
            tokens: tokens as u32,
            ..self.args
        };
        let heads = tokens * (2 * shape.key_heads + shape.value_heads);
        // SAFETY: the weights, the inputs and the slots were checked, and the records and `out` were made to fit.
        unsafe {
            self.gpu().launch(Kernel::DeltaRecords, heads.div_ceil(WARPS), 0, args);
            self.gpu().launch(Kernel::DeltaStrips, span_count * shape.value_heads * shape.strips(), 0, args);
        }
        let normed = self.norm.forward(&out)?.reshape(inputs.gate.shape().clone())?;
        gated(&normed, &inputs.gate, self.output_gate.into())
    }
}
