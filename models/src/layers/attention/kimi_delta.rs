//! Kimi delta attention (Kimi Linear, 2025), as GLM-5.3-Flash has it: each row of a state decays at its own rate.

use candle_core::Result;
use ruminate_kernels::Tensor;
use ruminate_kernels::ops::{Decay, DeltaInputs, DeltaRule, GatedDelta, HeadOrder, Linear, OutputGate};

use super::SelfAttention;
use crate::error;
use crate::kv_cache::{KvLayout, StateId};
use crate::layers::ForwardContext;
use crate::weights::Weights;

pub struct KimiDelta {
    q_proj: Linear,
    k_proj: Linear,
    v_proj: Linear,
    b_proj: Linear,
    /// The decay and the output's gate each come through two projections of low rank.
    f_a_proj: Linear,
    f_b_proj: Linear,
    g_a_proj: Linear,
    g_b_proj: Linear,
    delta: GatedDelta,
    o_proj: Linear,
    state: StateId,
}

impl KimiDelta {
    pub fn load(w: &Weights, layout: &mut KvLayout) -> error::Result<Self> {
        let c = w.config();
        let Some(lower_bound) = c.linear_lower_bound.filter(|&bound| bound < 0.0) else {
            return Err(w.invalid("`gate_lower_bound` must be given, and below zero"));
        };
        let shape = c.state_shape();
        let width = c.hidden_size;
        let heads = shape.value_heads;
        let rank = shape.value_width;
        let inner = heads * shape.value_width;
        let mut convolution = Vec::new();
        for part in ["q", "k", "v"] {
            convolution.extend(w.stored(&format!("self_attn.{part}_conv1d"), inner, shape.taps)?.values()?);
        }
        let rule = DeltaRule {
            shape,
            head_order: HeadOrder::Grouped,
            convolution,
            decay: Decay::PerChannel { lower_bound },
            decay_rates: w.decay_rates("self_attn.A_log", heads)?,
            decay_bias: w.vector("self_attn.dt_bias", inner)?,
            norm_weight: w.vector("self_attn.o_norm.weight", shape.value_width)?,
            norm_eps: c.eps(),
            output_gate: OutputGate::Sigmoid,
        };
        let [q_proj, k_proj, v_proj] = w.qkv(inner, inner)?;
        Ok(Self {
            q_proj,
            k_proj,
            v_proj,
            b_proj: w.unquantized("self_attn.b_proj", heads, width)?,
            f_a_proj: w.unquantized("self_attn.f_a_proj", rank, width)?,
            f_b_proj: w.unquantized("self_attn.f_b_proj", inner, rank)?,
            g_a_proj: w.unquantized("self_attn.g_a_proj", rank, width)?,
            g_b_proj: w.unquantized("self_attn.g_b_proj", inner, rank)?,
            delta: GatedDelta::new(w.backend(), rule)?,
            o_proj: w.linear("self_attn.o_proj", width, inner)?,
            state: layout.declare_state(shape),
        })
    }
}

impl SelfAttention for KimiDelta {
    fn forward(&self, x: &Tensor, ctx: &mut ForwardContext) -> Result<Tensor> {
        let decay_latent = self.f_a_proj.forward(x)?;
        let gate_latent = self.g_a_proj.forward(x)?;
        let inputs = DeltaInputs {
            queries: &self.q_proj.forward(x)?,
            keys: &self.k_proj.forward(x)?,
            values: &self.v_proj.forward(x)?,
            beta: &self.b_proj.forward(x)?,
            decay: &self.f_b_proj.forward(&decay_latent)?,
            gate: &self.g_b_proj.forward(&gate_latent)?,
        };
        self.o_proj.forward(&self.delta.forward(inputs, &mut ctx.cache[self.state], ctx.step)?)
    }
}
