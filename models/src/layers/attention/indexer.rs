//! The indexer of DeepSeek sparse attention: a cheap score picks the tokens that attention may see.
//!
//! GLM-5.3-Flash's indexer picks pools of neighbouring tokens instead, each by one key.

use candle_core::Result;
use ruminate_kernels::Tensor;
use ruminate_kernels::ops::{KeyPools, Linear, Norm, Selection, select_tokens};

use crate::error;
use crate::kv_cache::{KvLayout, RowsId};
use crate::layers::ForwardContext;
use crate::weights::Weights;

pub struct Indexer {
    wq_b: Linear,
    wk: Linear,
    k_norm: Norm,
    weights_proj: Linear,
    keys: RowsId,
    pooling: Option<Pooling>,
    head_dim: usize,
    top_k: usize,
}

/// A pool's key is the sum of its tokens' keys, under a softmax of their gates.
struct Pooling {
    compress_gate: Linear,
    pools: KeyPools,
    gates: RowsId,
}

impl Pooling {
    fn load(w: &Weights, layout: &mut KvLayout) -> error::Result<Self> {
        let c = w.config();
        let size = c.index_kpool;
        let head_dim = c.index_head_dim;
        if c.index_topk < size {
            return Err(w.invalid(format!("`index_topk` is {}, less than one pool of {size}", c.index_topk)));
        }
        let gate = w.tensor("self_attn.indexer.index_kpool_compress_gate", &[head_dim, c.hidden_size])?;
        let position_bias = w.tensor("self_attn.indexer.index_kpool_compress_ape", &[size, head_dim])?;
        Ok(Self {
            compress_gate: Linear::new(w.backend(), gate)?,
            pools: KeyPools::new(w.backend(), position_bias.values()?, size)?,
            gates: layout.declare(1, head_dim),
        })
    }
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
            k_norm: Norm::layer(
                w.backend(),
                w.vector("self_attn.indexer.k_norm.weight", head_dim)?,
                w.vector("self_attn.indexer.k_norm.bias", head_dim)?,
                1e-6,
            )?,
            weights_proj: w.unquantized("self_attn.indexer.weights_proj", heads, c.hidden_size)?,
            keys: layout.declare(1, head_dim),
            pooling: c.pools_keys().then(|| Pooling::load(w, layout)).transpose()?,
            head_dim,
            top_k: c.index_topk,
        })
    }

    /// The paper's constant factors are left out, as they change no ranking.
    pub fn forward(
        &self,
        x: &Tensor,
        q_latent: &Tensor,
        ctx: &mut ForwardContext,
    ) -> Result<Option<Selection>> {
        let k = self.wk.forward(x)?.split_heads(self.head_dim)?;
        let mut q = self.wq_b.forward(q_latent)?.split_heads(self.head_dim)?;
        let weights = self.weights_proj.forward(x)?;
        let k = self.k_norm.forward(&k)?;
        if let Some(angles) = &ctx.angles {
            q = angles.rotate(&q)?;
        }
        self.write(x, &k, ctx)?;
        let keys = &ctx.cache[self.keys];
        match &self.pooling {
            Some(pooling) => pooling.pools.select(&q, &weights, keys, ctx.step, self.top_k),
            None => select_tokens(&q, &weights, keys, ctx.step, self.top_k),
        }
    }

    /// Runs only the part of `forward` that writes the cache.
    pub fn store(&self, x: &Tensor, ctx: &mut ForwardContext) -> Result<()> {
        let k = self.k_norm.forward(&self.wk.forward(x)?.split_heads(self.head_dim)?)?;
        self.write(x, &k, ctx)
    }

    fn write(&self, x: &Tensor, k: &Tensor, ctx: &mut ForwardContext) -> Result<()> {
        if let Some(pooling) = &self.pooling {
            let gates = pooling.compress_gate.forward(x)?.split_heads(self.head_dim)?;
            return pooling.pools.store(k, &gates, ctx.cache.both(self.keys, pooling.gates), ctx.step);
        }
        match &ctx.angles {
            Some(angles) => angles.rotate_and_store(None, k, &mut ctx.cache[self.keys]),
            None => ctx.cache[self.keys].write(k, ctx.step),
        }
    }
}
