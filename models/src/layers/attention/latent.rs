//! Multi-head latent attention (DeepSeek-V2, section 2.1): the cache holds one short row per token, which all heads
//! share.

use candle_core::Result;
use ruminate_kernels::ops::{Attention, Linear, Norm};
use ruminate_kernels::{Format, Tensor};

use super::SelfAttention;
use super::indexer::Indexer;
use crate::error;
use crate::kv_cache::{KvLayout, RowsId};
use crate::layers::ForwardContext;
use crate::layers::rotary::yarn_gain;
use crate::weights::Weights;

/// The epsilon of the two inner norms in the reference code before GLM-5.3-Flash, whatever the config says.
const INNER_EPS: f32 = 1e-6;

pub struct LatentAttention {
    q_a_proj: Linear,
    q_a_layernorm: Norm,
    q_b_proj: Linear,
    kv_a_proj_with_mqa: Linear,
    kv_a_layernorm: Norm,
    k_up_transposed: Linear,
    v_up: Linear,
    o_proj: Linear,
    indexer: Option<Indexer>,
    rows: RowsId,
    kv_lora_rank: usize,
    nope_dim: usize,
    rope_dim: usize,
    scale: f32,
}

impl LatentAttention {
    pub fn load(w: &Weights, layout: &mut KvLayout, indexer: Option<Indexer>) -> error::Result<Self> {
        Self::with_inner_eps(w, layout, indexer, INNER_EPS)
    }

    pub fn with_inner_eps(
        w: &Weights,
        layout: &mut KvLayout,
        indexer: Option<Indexer>,
        eps: f32,
    ) -> error::Result<Self> {
        let c = w.config();
        let width = c.hidden_size;
        let heads = c.num_attention_heads;
        let kv_lora_rank = c.kv_lora_rank;
        let nope_dim = c.qk_nope_head_dim;
        let rope_dim = c.qk_rope_head_dim;
        let gain = yarn_gain(c, c.rope_parameters.mscale_all_dim.unwrap_or(0.0));
        let (k_up_transposed, v_up) = up_projections(w)?;
        Ok(Self {
            q_a_proj: w.linear("self_attn.q_a_proj", c.q_lora_rank, width)?,
            q_a_layernorm: w.norm_with_eps("self_attn.q_a_layernorm", c.q_lora_rank, eps)?,
            q_b_proj: w.linear("self_attn.q_b_proj", heads * (nope_dim + rope_dim), c.q_lora_rank)?,
            kv_a_proj_with_mqa: w.linear("self_attn.kv_a_proj_with_mqa", kv_lora_rank + rope_dim, width)?,
            kv_a_layernorm: w.norm_with_eps("self_attn.kv_a_layernorm", kv_lora_rank, eps)?,
            k_up_transposed,
            v_up,
            o_proj: w.linear("self_attn.o_proj", width, heads * c.v_head_dim)?,
            indexer,
            rows: layout.declare(1, kv_lora_rank + rope_dim),
            kv_lora_rank,
            nope_dim,
            rope_dim,
            scale: (gain * gain / ((nope_dim + rope_dim) as f64).sqrt()) as f32,
        })
    }

    /// A row is the normed latent and then, if the model has positions, the rotated rest of `compressed`.
    fn write(&self, latent: &Tensor, compressed: &Tensor, ctx: &mut ForwardContext) -> Result<()> {
        let rows = &mut ctx.cache[self.rows];
        match &ctx.angles {
            Some(angles) => angles.rotate_and_store(
                Some(latent),
                &compressed.narrow(2, self.kv_lora_rank, self.rope_dim)?,
                rows,
            ),
            None => rows.write(latent, ctx.step),
        }
    }
}

/// `W_UKᵀ` and `W_UV`. Newer GGUF files store them apart; other files have both in `kv_b_proj`, head after head.
fn up_projections(w: &Weights) -> error::Result<(Linear, Linear)> {
    let c = w.config();
    let heads = c.num_attention_heads;
    let kv_lora_rank = c.kv_lora_rank;
    let nope_dim = c.qk_nope_head_dim;
    let value_dim = c.v_head_dim;
    if w.has("self_attn.k_b_proj.weight") {
        let stored = |module, rows, cols| w.per_head(module, "all", w.stack(module, heads, rows, cols)?);
        let keys = stored("self_attn.k_b_proj", kv_lora_rank, nope_dim)?;
        return Ok((keys, stored("self_attn.v_b_proj", value_dim, kv_lora_rank)?));
    }
    let module = "self_attn.kv_b_proj";
    let both = w.stored(module, heads * (nope_dim + value_dim), kv_lora_rank)?;
    let fallback = if w.backend().is_exact() { Format::F32 } else { Format::F16 };
    let keys = both.chunks(nope_dim + value_dim).map(|head| head.slice(0..nope_dim).transposed(fallback));
    let values = both.chunks(nope_dim + value_dim).map(|head| head.slice(nope_dim..nope_dim + value_dim));
    let keys = w.per_head(module, "keys", keys.collect::<Result<_>>()?)?;
    Ok((keys, w.per_head(module, "values", values.collect())?))
}

impl SelfAttention for LatentAttention {
    fn forward(&self, x: &Tensor, ctx: &mut ForwardContext) -> Result<Tensor> {
        let q_latent = self.q_a_proj.forward(x)?;
        let compressed =
            self.kv_a_proj_with_mqa.forward(x)?.split_heads(self.kv_lora_rank + self.rope_dim)?;
        let latent = self.kv_a_layernorm.forward(&compressed.narrow(2, 0, self.kv_lora_rank)?)?; // [tokens, 1, rank]
        let q_latent = self.q_a_layernorm.forward(&q_latent)?;
        let q = self.q_b_proj.forward(&q_latent)?.split_heads(self.nope_dim + self.rope_dim)?;
        if let Some(indexer) = &self.indexer {
            ctx.selection = indexer.forward(x, &q_latent, ctx)?;
        }

        let q_pe = match &ctx.angles {
            Some(angles) => Some(angles.rotate(&q.narrow(2, self.nope_dim, self.rope_dim)?)?),
            None => None,
        };
        self.write(&latent, &compressed, ctx)?;

        let q_nope = q.narrow(2, 0, self.nope_dim)?;
        let attention =
            Attention::latent(&ctx.cache[self.rows], self.kv_lora_rank, self.scale, ctx.selection.as_ref());
        let up = [&self.k_up_transposed, &self.v_up];
        let values = attention.forward_projected(up, &q_nope, q_pe.as_ref(), ctx.step)?; // [tokens, heads, _]
        self.o_proj.forward(&values.join_heads()?)
    }

    fn store(&self, x: &Tensor, ctx: &mut ForwardContext) -> Result<()> {
        let compressed =
            self.kv_a_proj_with_mqa.forward(x)?.split_heads(self.kv_lora_rank + self.rope_dim)?;
        let latent = self.kv_a_layernorm.forward(&compressed.narrow(2, 0, self.kv_lora_rank)?)?;
        self.write(&latent, &compressed, ctx)?;
        self.indexer.as_ref().map_or(Ok(()), |indexer| indexer.store(x, ctx))
    }
}
