//! What defines a gated delta layer, apart from its projections.

use candle_core::{Result, bail};

use super::state_shape::StateShape;

/// Added to the squared length of a query or a key, before it is divided by that length.
pub(crate) const UNIT_EPS: f32 = 1e-6;

/// How the logarithm of the decay follows from `z`, the decay's projection plus its bias.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Decay {
    /// `-rate * softplus(z)`, with one `z` for each value head (Qwen3.5).
    PerHead,
    /// `lower_bound * sigmoid(rate * z)`, with one `z` for each key channel of each value head (GLM-5.3-Flash).
    PerChannel { lower_bound: f32 },
}

/// Which key head serves value head `h`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HeadOrder {
    /// `h / (value heads / key heads)`, as in safetensors.
    Grouped,
    /// `h % key heads`, as in GGUF.
    Tiled,
}

/// The activation of the gate that multiplies the normed output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OutputGate {
    Silu,
    Sigmoid,
}

#[derive(Clone, Debug)]
pub struct DeltaRule {
    pub shape: StateShape,
    pub head_order: HeadOrder,
    /// `[channels, taps]`, the channels being `[queries | keys | values]`. The last tap meets the newest input.
    pub convolution: Vec<f32>,
    pub decay: Decay,
    /// `exp(A_log)` for each value head, and so positive.
    pub decay_rates: Vec<f32>,
    /// `dt_bias`, one for each `z`.
    pub decay_bias: Vec<f32>,
    /// The weight of the output's RMS norm, which all heads share: `[value_width]`.
    pub norm_weight: Vec<f32>,
    pub norm_eps: f32,
    pub output_gate: OutputGate,
}

/// A step's projections, each `[tokens, _]`. They may be narrowed from a wider tensor, which costs no copy.
#[derive(Clone, Copy)]
pub struct DeltaInputs<T> {
    /// `key_heads * key_width`, before the convolution.
    pub queries: T,
    /// `key_heads * key_width`, before the convolution.
    pub keys: T,
    /// `value_heads * value_width`, before the convolution.
    pub values: T,
    /// As wide as `decay_bias`, before that bias is added.
    pub decay: T,
    /// `value_heads`, before the sigmoid.
    pub beta: T,
    /// `value_heads * value_width`, before its activation.
    pub gate: T,
}

impl<T> DeltaInputs<T> {
    pub(crate) fn each(&self) -> [&T; 6] {
        [&self.queries, &self.keys, &self.values, &self.decay, &self.beta, &self.gate]
    }

    pub fn as_ref(&self) -> DeltaInputs<&T> {
        let [queries, keys, values, decay, beta, gate] = self.each();
        DeltaInputs { queries, keys, values, decay, beta, gate }
    }

    pub(crate) fn try_map<U>(&self, mut convert: impl FnMut(&T) -> Result<U>) -> Result<DeltaInputs<U>> {
        Ok(DeltaInputs {
            queries: convert(&self.queries)?,
            keys: convert(&self.keys)?,
            values: convert(&self.values)?,
            decay: convert(&self.decay)?,
            beta: convert(&self.beta)?,
            gate: convert(&self.gate)?,
        })
    }
}

impl DeltaRule {
    pub(crate) fn check(&self) -> Result<()> {
        let shape = self.shape;
        shape.check()?;
        let parts = [
            ("convolution", &self.convolution, shape.channels() * shape.taps),
            ("decay rates", &self.decay_rates, shape.value_heads),
            ("decay bias", &self.decay_bias, self.input_widths().decay),
            ("norm", &self.norm_weight, shape.value_width),
        ];
        for (name, values, expected) in parts {
            if values.len() != expected {
                bail!("a recurrent layer has {} values for its {name}, and needs {expected}", values.len());
            }
        }
        Ok(())
    }

    pub(crate) fn input_widths(&self) -> DeltaInputs<usize> {
        let shape = self.shape;
        let keys = shape.key_heads * shape.key_width;
        let values = shape.value_heads * shape.value_width;
        let decay = shape.value_heads * self.decays_per_head();
        DeltaInputs { queries: keys, keys, values, decay, beta: shape.value_heads, gate: values }
    }

    /// The convolution as `[taps, channels]`, so that neighbouring channels can be read together.
    pub(crate) fn convolution_by_tap(&self) -> Vec<f32> {
        let taps = self.shape.taps;
        (0..taps).flat_map(|tap| self.convolution[tap..].iter().step_by(taps)).copied().collect()
    }

    pub(crate) fn decays_per_head(&self) -> usize {
        match self.decay {
            Decay::PerHead => 1,
            Decay::PerChannel { .. } => self.shape.key_width,
        }
    }

    pub(crate) fn key_head(&self, value_head: usize) -> usize {
        match self.head_order {
            HeadOrder::Grouped => value_head / (self.shape.value_heads / self.shape.key_heads),
            HeadOrder::Tiled => value_head % self.shape.key_heads,
        }
    }
}
