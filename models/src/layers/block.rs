//! A pre-norm transformer block.

use candle_core::Result;
use ruminate_kernels::Tensor;
use ruminate_kernels::ops::RmsNorm;

use super::feed_forward::FeedForward;
use super::pass::{Pass, SelfAttention};
use super::residual::Residual;
use crate::error;
use crate::weights::Weights;

pub struct Block {
    input_layernorm: RmsNorm,
    self_attn: Box<dyn SelfAttention>,
    post_attention_layernorm: RmsNorm,
    mlp: FeedForward,
    /// Some architectures also normalise each half's output, before it joins the residual stream.
    pub attention_output_norm: Option<RmsNorm>,
    pub mlp_output_norm: Option<RmsNorm>,
}

impl Block {
    pub fn load(
        w: &Weights,
        self_attn: impl SelfAttention + 'static,
        mlp: FeedForward,
    ) -> error::Result<Self> {
        Ok(Self {
            input_layernorm: w.norm("input_layernorm", w.config().hidden_size)?,
            self_attn: Box::new(self_attn),
            post_attention_layernorm: w.norm("post_attention_layernorm", w.config().hidden_size)?,
            mlp,
            attention_output_norm: None,
            mlp_output_norm: None,
        })
    }

    pub fn forward(&self, residual: &mut Residual, pass: &mut Pass) -> Result<()> {
        residual.add(&self.input_layernorm, |x| {
            normed(&self.attention_output_norm, self.self_attn.forward(x, pass)?)
        })?;
        residual.add(&self.post_attention_layernorm, |x| normed(&self.mlp_output_norm, self.mlp.forward(x)?))
    }

    /// Writes the KV of these inputs, and computes nothing else.
    pub fn store(&self, x: &Tensor, pass: &mut Pass) -> Result<()> {
        self.self_attn.store(&self.input_layernorm.forward(x)?, pass)
    }
}

fn normed(norm: &Option<RmsNorm>, x: Tensor) -> Result<Tensor> {
    match norm {
        Some(norm) => norm.forward(&x),
        None => Ok(x),
    }
}
