//! Gated DeltaNet (Yang et al., 2024), as Qwen3.5 has it: each head's state decays at one rate.

use candle_core::Result;
use ruminate_kernels::Tensor;
use ruminate_kernels::ops::{Decay, DeltaInputs, DeltaRule, GatedDelta, HeadOrder, Linear, OutputGate};

use super::SelfAttention;
use crate::error;
use crate::kv_cache::{KvLayout, StateId};
use crate::layers::ForwardContext;
use crate::weights::Weights;

pub struct DeltaNet {
    in_proj_qkv: Linear,
    in_proj_z: Linear,
    in_proj_b: Linear,
    in_proj_a: Linear,
    delta: GatedDelta,
    out_proj: Linear,
    state: StateId,
    /// The widths of all heads together.
    key_width: usize,
    value_width: usize,
}

impl DeltaNet {
    pub fn load(w: &Weights, layout: &mut KvLayout) -> error::Result<Self> {
        let c = w.config();
        if c.linear_lower_bound.is_some() {
            return Err(w.invalid("`gate_lower_bound` is set, but this architecture's decay has no bound"));
        }
        let shape = c.state_shape();
        let heads = shape.value_heads;
        let channels = shape.channels();
        let value_width = heads * shape.value_width;
        let rule = DeltaRule {
            shape,
            head_order: if c.has_tiled_value_heads { HeadOrder::Tiled } else { HeadOrder::Grouped },
            convolution: w.stored("linear_attn.conv1d", channels, shape.taps)?.values()?,
            decay: Decay::PerHead,
            decay_rates: w.decay_rates("linear_attn.A_log", heads)?,
            decay_bias: w.vector("linear_attn.dt_bias", heads)?,
            // Unlike Qwen's other norms, this one is not zero-centred.
            norm_weight: w.vector("linear_attn.norm.weight", shape.value_width)?,
            norm_eps: c.eps(),
            output_gate: OutputGate::Silu,
        };
        let [in_proj_qkv, in_proj_z] = w.fused_or_separate(
            "linear_attn.qkv_and_z",
            [("linear_attn.in_proj_qkv", channels), ("linear_attn.in_proj_z", value_width)],
        )?;
        let [in_proj_b, in_proj_a] = w.fused_or_separate(
            "linear_attn.b_and_a",
            [("linear_attn.in_proj_b", heads), ("linear_attn.in_proj_a", heads)],
        )?;
        Ok(Self {
            in_proj_qkv,
            in_proj_z,
            in_proj_b,
            in_proj_a,
            delta: GatedDelta::new(w.backend(), rule)?,
            out_proj: w.linear("linear_attn.out_proj", c.hidden_size, value_width)?,
            state: layout.declare_state(shape),
            key_width: shape.key_heads * shape.key_width,
            value_width,
        })
    }
}

impl SelfAttention for DeltaNet {
    fn forward(&self, x: &Tensor, ctx: &mut ForwardContext) -> Result<Tensor> {
        let qkv = self.in_proj_qkv.forward(x)?;
        let inputs = DeltaInputs {
            queries: &qkv.narrow(1, 0, self.key_width)?,
            keys: &qkv.narrow(1, self.key_width, self.key_width)?,
            values: &qkv.narrow(1, 2 * self.key_width, self.value_width)?,
            gate: &self.in_proj_z.forward(x)?,
            beta: &self.in_proj_b.forward(x)?,
            decay: &self.in_proj_a.forward(x)?,
        };
        self.out_proj.forward(&self.delta.forward(inputs, &mut ctx.cache[self.state], ctx.step)?)
    }
}
