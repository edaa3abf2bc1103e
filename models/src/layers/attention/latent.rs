//! Multi-head latent attention (DeepSeek-V2, section 2.1), with the up-projections absorbed: the
//! cache holds one short row per token, which all heads share.

use candle_core::Result;
use ruminate_kernels::ops::{Attention, Linear, RmsNorm};
use ruminate_kernels::{Format, Tensor};

use super::SelfAttention;
use super::indexer::Indexer;
use crate::error;
use crate::kv_cache::{KvLayout, RowsId};
use crate::layers::Pass;
use crate::layers::rotary::yarn_gain;
use crate::weights::Weights;

/// Before GLM-5.3-Flash, the reference uses this for the two inner norms, whatever the config says.
const INNER_EPS: f32 = 1e-6;

pub struct LatentAttention {
    q_a_proj: Linear,
    q_a_layernorm: RmsNorm,
    q_b_proj: Linear,
    kv_a_proj_with_mqa: Linear,
    kv_a_layernorm: RmsNorm,
    k_up_transposed: Linear,
    v_up: Linear,
    o_proj: Linear,
    indexer: Option<Indexer>,
    rows: RowsId,
    rank: usize,
    nope: usize,
    rope: usize,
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
        let rank = c.kv_lora_rank;
        let nope = c.qk_nope_head_dim;
        let rope = c.qk_rope_head_dim;
        let gain = yarn_gain(c, c.rope_parameters.mscale_all_dim.unwrap_or(0.0));
        let (k_up_transposed, v_up) = up_projections(w)?;
        Ok(Self {
            q_a_proj: w.linear("self_attn.q_a_proj", c.q_lora_rank, width)?,
            q_a_layernorm: w.norm_with_eps("self_attn.q_a_layernorm", c.q_lora_rank, eps)?,
            q_b_proj: w.linear("self_attn.q_b_proj", heads * (nope + rope), c.q_lora_rank)?,
            kv_a_proj_with_mqa: w.linear("self_attn.kv_a_proj_with_mqa", rank + rope, width)?,
            kv_a_layernorm: w.norm_with_eps("self_attn.kv_a_layernorm", rank, eps)?,
            k_up_transposed,
            v_up,
            o_proj: w.linear("self_attn.o_proj", width, heads * c.v_head_dim)?,
            indexer,
            rows: layout.declare(1, rank + rope),
            rank,
            nope,
            rope,
            scale: (gain * gain / ((nope + rope) as f64).sqrt()) as f32,
        })
    }

    /// A row is the normed latent and then, if the model has positions, the rotated rest of `compressed`.
    fn write(&self, latent: &Tensor, compressed: &Tensor, pass: &mut Pass) -> Result<()> {
        let rows = &mut pass.cache[self.rows];
        match &pass.angles {
            Some(angles) => {
                angles.rotate_and_store(Some(latent), &compressed.narrow(2, self.rank, self.rope)?, rows)
            }
            None => rows.write(latent, pass.step),
        }
    }
}

/// Newer GGUF files have them ready; everything else has both in `kv_b_proj`, head after head.
fn up_projections(w: &Weights) -> error::Result<(Linear, Linear)> {
    let c = w.config();
    let heads = c.num_attention_heads;
    let rank = c.kv_lora_rank;
    let nope = c.qk_nope_head_dim;
    let value = c.v_head_dim;
    if w.has("self_attn.k_b_proj.weight") {
        let keys = w.per_head(w.stack("self_attn.k_b_proj", heads, rank, nope)?)?;
        return Ok((keys, w.per_head(w.stack("self_attn.v_b_proj", heads, value, rank)?)?));
    }
    let both = w.stored("self_attn.kv_b_proj", heads * (nope + value), rank)?;
    let fallback = if w.backend().is_exact() { Format::F32 } else { Format::F16 };
    let keys = both.chunks(nope + value).map(|head| head.slice(0..nope).transposed(fallback));
    let values = both.chunks(nope + value).map(|head| head.slice(nope..nope + value));
    Ok((w.per_head(keys.collect::<Result<_>>()?)?, w.per_head(values.collect())?))
}

impl SelfAttention for LatentAttention {
    fn forward(&self, x: &Tensor, pass: &mut Pass) -> Result<Tensor> {
        let q_latent = self.q_a_proj.forward(x)?;
        let compressed = self.kv_a_proj_with_mqa.forward(x)?.split_heads(self.rank + self.rope)?;
        let latent = self.kv_a_layernorm.forward(&compressed.narrow(2, 0, self.rank)?)?; // [tokens, 1, rank]
        let q = self
            .q_b_proj
            .forward_normed(&self.q_a_layernorm, &q_latent)?
            .split_heads(self.nope + self.rope)?;
        if let Some(indexer) = &self.indexer {
            pass.selection = indexer.forward(x, &self.q_a_layernorm.forward(&q_latent)?, pass)?;
        }

        let q_pe = match &pass.angles {
            Some(angles) => Some(angles.rotate(&q.narrow(2, self.nope, self.rope)?)?),
            None => None,
        };
        self.write(&latent, &compressed, pass)?;

        // q · (W_UK c) = (W_UKᵀ q) · c, so keys are never expanded.
        let q = self.k_up_transposed.forward(&q.narrow(2, 0, self.nope)?)?;
        let attention =
            Attention::latent(&pass.cache[self.rows], self.rank, self.scale, pass.selection.as_ref());
        let mixed = attention.forward(&q, q_pe.as_ref(), pass.step)?; // [tokens, heads, rank]
        self.o_proj.forward(&self.v_up.forward(&mixed)?.join_heads()?)
    }

    fn store(&self, x: &Tensor, pass: &mut Pass) -> Result<()> {
        let compressed = self.kv_a_proj_with_mqa.forward(x)?.split_heads(self.rank + self.rope)?;
        let latent = self.kv_a_layernorm.forward(&compressed.narrow(2, 0, self.rank)?)?;
        self.write(&latent, &compressed, pass)?;
        self.indexer.as_ref().map_or(Ok(()), |indexer| indexer.store(x, pass))
    }
}
