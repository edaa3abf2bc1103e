//! The indexer of DeepSeek sparse attention: a cheap score picks the tokens that attention may see.

use candle_core::{D, Result, Tensor};
use ruminate_kernels::ops::{Linear, RmsNorm, Selection, select_tokens};

use super::pass::Pass;
use crate::error;
use crate::kv_cache::{KvLayout, RowsId};
use crate::weights::Weights;

pub struct Indexer {
    wq_b: Linear,
    wk: Linear,
    k_norm: RmsNorm,
    k_norm_bias: Tensor,
    weights_proj: Linear,
    keys: RowsId,
    top_k: usize,
}

impl Indexer {
    pub fn load(w: &Weights, layout: &mut KvLayout) -> error::Result<Self> {
        let c = w.config();
        let heads = c.index_n_heads;
        let head_dim = c.index_head_dim;
        if c.index_topk == 0 {
            return Err(w.invalid("`index_topk` is missing"));
        }
        Ok(Self {
            wq_b: w.linear("self_attn.indexer.wq_b", heads * head_dim, c.q_lora_rank)?,
            wk: w.linear("self_attn.indexer.wk", head_dim, c.hidden_size)?,
            k_norm: w.norm_with_eps("self_attn.indexer.k_norm", head_dim, 1e-6)?,
            k_norm_bias: Tensor::new(
                w.vector("self_attn.indexer.k_norm.bias", head_dim)?,
                w.backend().device(),
            )?,
            weights_proj: Linear::new(
                w.backend(),
                w.stored("self_attn.indexer.weights_proj", heads, c.hidden_size)?,
            )?,
            keys: layout.declare(1, head_dim),
            top_k: c.index_topk,
        })
    }

    /// The paper's constant factors are left out, as they change no ranking.
    pub fn forward(&self, x: &Tensor, q_latent: &Tensor, pass: &mut Pass) -> Result<Selection> {
        // A layer norm is an RMS norm of the centred values, plus a bias.
        let k = self.wk.forward(x)?.unsqueeze(1)?;
        let centred = k.broadcast_sub(&k.mean_keepdim(D::Minus1)?)?;
        let k = self.k_norm.forward(&centred)?.broadcast_add(&self.k_norm_bias)?;
        pass.angles.rotate_and_store(None, &k, &mut pass.cache[self.keys])?;

        let q = pass.angles.rotate(&self.wq_b.forward(q_latent)?.reshape((x.dim(0)?, (), k.dim(2)?))?)?;
        select_tokens(&q, &self.weights_proj.forward(x)?, &pass.cache[self.keys], pass.step, self.top_k)
    }
}
