//! The multi-token prediction (MTP) layer of GLM-4.5 and later (DeepSeek-V3, section 2.2).
//!
//! With `x` the tokens and `h` the model's hidden states after its final norm:
//!
//! ```text
//! r[t] = eh_proj([enorm(embed(x[t+1])) ; hnorm(h[t])])
//! d[t] = head_norm(block(r)[t])
//! ```
//!
//! The model's own head reads `x[t+2]` from `d[t]`. For a longer draft, `d[t]` then stands in for `h[t+1]`.

use candle_core::Result;
use ruminate_kernels::Tensor;
use ruminate_kernels::ops::{Linear, Norm};

use super::block::Block;
use super::context::ForwardContext;
use super::residual::Residual;
use crate::error;
use crate::weights::Weights;

pub struct DraftLayer {
    enorm: Norm,
    hnorm: Norm,
    eh_proj: Linear,
    block: Block,
    head_norm: Norm,
}

impl DraftLayer {
    /// Some checkpoints repeat the embedding and the head here. Those copies are not read.
    pub fn load(w: &Weights, block: Block) -> error::Result<Self> {
        let width = w.config().hidden_size;
        Ok(Self {
            enorm: w.norm("enorm", width)?,
            hnorm: w.norm("hnorm", width)?,
            eh_proj: w.linear("eh_proj", width, 2 * width)?,
            block,
            head_norm: w.norm("shared_head.norm", width)?,
        })
    }

    /// Gives `r`, from each hidden state and the embedding of the token after it.
    pub fn inputs(&self, next_embeddings: &Tensor, hidden: &Tensor) -> Result<Tensor> {
        let joined = self.enorm.forward(next_embeddings)?.join_columns(&self.hnorm.forward(hidden)?)?;
        self.eh_proj.forward(&joined)
    }

    /// A row's KV depends on its `r` alone, so a row that drafts nothing needs no attention and no MLP.
    pub fn store(&self, inputs: &Tensor, pass: &mut ForwardContext) -> Result<()> {
        self.block.store(inputs, pass)
    }

    /// Gives `d`, from `r`.
    pub fn forward(&self, inputs: Tensor, pass: &mut ForwardContext) -> Result<Tensor> {
        let mut residual = Residual::new(inputs);
        self.block.forward(&mut residual, pass)?;
        residual.normed(&self.head_norm)
    }
}
