//! The indexer of DeepSeek sparse attention: a cheap score picks the tokens that attention may see.

use candle_core::Result;
use ruminate_kernels::Tensor;
use ruminate_kernels::ops::{LayerNorm, Linear, Selection, select_tokens};

use super::pass::Pass;
use crate::error;
use crate::kv_cache::{KvLayout, RowsId};
use crate::weights::Weights;

pub struct Indexer {
    wq_b: Linear,
    wk: Linear,
    k_norm: LayerNorm,
    weights_proj: Linear,
    keys: RowsId,
    head_dim: usize,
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
            k_norm: LayerNorm::new(
                w.backend(),
                w.vector("self_attn.indexer.k_norm.weight", head_dim)?,
                w.vector("self_attn.indexer.k_norm.bias", head_dim)?,
                1e-6,
            )?,
            weights_proj: Linear::new(
                w.backend(),
                w.stored("self_attn.indexer.weights_proj", heads, c.hidden_size)?,
            )?,
            keys: layout.declare(1, head_dim),
            head_dim,
            top_k: c.index_topk,
        })
    }

    /// The paper's constant factors are left out, as they change no ranking.
    pub fn forward(&self, x: &Tensor, q_latent: &Tensor, pass: &mut Pass) -> Result<Option<Selection>> {
        let k = self.wk.forward(x)?.split_heads(self.head_dim)?;
        let q = self.wq_b.forward(q_latent)?.split_heads(self.head_dim)?;
        let weights = self.weights_proj.forward(x)?;
        let k = self.k_norm.forward(&k)?;
        let q = pass.angles.rotate(&q)?;
        pass.angles.rotate_and_store(None, &k, &mut pass.cache[self.keys])?;
        select_tokens(&q, &weights, &pass.cache[self.keys], pass.step, self.top_k)
    }

    /// Only the part of `forward` that writes the cache.
    pub fn store(&self, x: &Tensor, pass: &mut Pass) -> Result<()> {
        let k = self.k_norm.forward(&self.wk.forward(x)?.split_heads(self.head_dim)?)?;
        pass.angles.rotate_and_store(None, &k, &mut pass.cache[self.keys])
    }
}
