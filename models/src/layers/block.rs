//! A pre-norm transformer block.

use candle_core::Result;
use ruminate_kernels::Tensor;
use ruminate_kernels::ops::{HyperConnection, Norm, StreamMixing};

use super::attention::SelfAttention;
use super::context::ForwardContext;
use super::feed_forward::FeedForward;
use super::residual::Residual;
use crate::error;
use crate::weights::Weights;

const DEFAULT_HC_EPS: f32 = 1e-6;

pub struct Block {
    input_layernorm: Norm,
    self_attn: Box<dyn SelfAttention>,
    post_attention_layernorm: Norm,
    mlp: FeedForward,
    /// The hyper-connections around attention and around the MLP, in a model with several residual streams.
    connections: Option<[HyperConnection; 2]>,
    /// Some architectures also normalise each half's output, before it joins the residual stream.
    pub attention_output_norm: Option<Norm>,
    pub mlp_output_norm: Option<Norm>,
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
            connections: hyper_connections(w)?,
            attention_output_norm: None,
            mlp_output_norm: None,
        })
    }

    pub fn forward(&self, residual: &mut Residual, ctx: &mut ForwardContext) -> Result<()> {
        let attention = |x: &Tensor| normed(&self.attention_output_norm, self.self_attn.forward(x, ctx)?);
        let mlp = |x: &Tensor| normed(&self.mlp_output_norm, self.mlp.forward(x)?);
        match &self.connections {
            None => {
                residual.add(&self.input_layernorm, attention)?;
                residual.add(&self.post_attention_layernorm, mlp)
            }
            Some([around_attention, around_mlp]) => {
                residual.mix(around_attention, &self.input_layernorm, attention)?;
                residual.mix(around_mlp, &self.post_attention_layernorm, mlp)
            }
        }
    }

    /// Writes the KV of these inputs, and computes nothing else.
    pub fn store(&self, x: &Tensor, ctx: &mut ForwardContext) -> Result<()> {
        self.self_attn.store(&self.input_layernorm.forward(x)?, ctx)
    }
}

/// Manifold-constrained hyper-connections (Xie et al., 2025). A draft layer has one stream, and so none.
fn hyper_connections(w: &Weights) -> error::Result<Option<[HyperConnection; 2]>> {
    let c = w.config();
    let streams = c.hc_mult;
    if streams == 0 || w.index() == c.num_hidden_layers {
        return Ok(None);
    }
    let mixing_weights = streams * (streams + 2);
    let load = |half: &str| {
        let projection = w.tensor(&format!("hc_{half}_fn"), &[mixing_weights, streams * c.hidden_size])?;
        let mixing = StreamMixing {
            streams,
            base: w.vector(&format!("hc_{half}_base"), mixing_weights)?,
            scale: w.vector(&format!("hc_{half}_scale"), 3)?,
            sinkhorn_rounds: c.hc_sinkhorn_iters,
            eps: c.hc_eps.unwrap_or(DEFAULT_HC_EPS),
            norm_eps: c.eps(),
        };
        HyperConnection::new(w.backend(), &projection, mixing).map_err(|error| w.invalid(error))
    };
    Ok(Some([load("attn")?, load("ffn")?]))
}

fn normed(norm: &Option<Norm>, x: Tensor) -> Result<Tensor> {
    match norm {
        Some(norm) => norm.forward(&x),
        None => Ok(x),
    }
}
