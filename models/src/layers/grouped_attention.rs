//! Grouped-query attention.

use candle_core::Result;
use ruminate_kernels::Tensor;
use ruminate_kernels::ops::{Attention, Linear, RmsNorm};

use super::pass::{Pass, SelfAttention};
use crate::error;
use crate::kv_cache::{KvLayout, RowsId};
use crate::weights::Weights;

/// How queries and keys are normalised before they rotate.
#[derive(Clone, Copy, PartialEq)]
pub enum QkNorm {
    None,
    PerHead,
    AcrossHeads,
}

/// Queries or keys.
struct Projection {
    linear: Linear,
    /// With the width that it normalises over.
    norm: Option<(RmsNorm, usize)>,
}

pub struct GroupedAttention {
    q_proj: Projection,
    k_proj: Projection,
    v_proj: Linear,
    o_proj: Linear,
    head_dim: usize,
    rotates: bool,
    keys: RowsId,
    values: RowsId,
}

impl GroupedAttention {
    pub fn load(w: &Weights, layout: &mut KvLayout, qk_norm: QkNorm) -> error::Result<Self> {
        let c = w.config();
        let width = c.hidden_size;
        let head_dim = c.head_dim;
        let heads = c.num_attention_heads;
        let kv_heads = c.num_key_value_heads;
        let projection = |name: &str, linear: Linear, heads: usize| -> error::Result<_> {
            let span = if qk_norm == QkNorm::PerHead { head_dim } else { heads * head_dim };
            let norm = (qk_norm != QkNorm::None)
                .then(|| w.norm(&format!("self_attn.{name}_norm"), span))
                .transpose()?;
            Ok(Projection { linear, norm: norm.map(|norm| (norm, span)) })
        };
        let [q_proj, k_proj, v_proj] = w.qkv(heads * head_dim, kv_heads * head_dim)?;
        Ok(Self {
            q_proj: projection("q", q_proj, heads)?,
            k_proj: projection("k", k_proj, kv_heads)?,
            v_proj,
            o_proj: w.linear("self_attn.o_proj", width, heads * head_dim)?,
            head_dim,
            rotates: true,
            keys: layout.declare(kv_heads, head_dim),
            values: layout.declare(kv_heads, head_dim),
        })
    }

    /// For a layer with no position embedding (NoPE).
    pub fn without_rope(self) -> Self {
        Self { rotates: false, ..self }
    }

    fn write(&self, k: &Tensor, v: &Tensor, pass: &mut Pass) -> Result<()> {
        if self.rotates {
            pass.angles.rotate_and_store(None, k, &mut pass.cache[self.keys])?;
        } else {
            pass.cache[self.keys].write(k, pass.step)?;
        }
        pass.cache[self.values].write(v, pass.step)
    }
}

impl Projection {
    fn normed(&self, y: Tensor) -> Result<Tensor> {
        match &self.norm {
            Some((norm, span)) => norm.forward(&y.split_heads(*span)?)?.join_heads(),
            None => Ok(y),
        }
    }
}

impl SelfAttention for GroupedAttention {
    fn forward(&self, x: &Tensor, pass: &mut Pass) -> Result<Tensor> {
        let q = self.q_proj.linear.forward(x)?;
        let k = self.k_proj.linear.forward(x)?;
        let v = self.v_proj.forward(x)?.split_heads(self.head_dim)?;
        let mut q = self.q_proj.normed(q)?.split_heads(self.head_dim)?;
        let k = self.k_proj.normed(k)?.split_heads(self.head_dim)?;
        if self.rotates {
            q = pass.angles.rotate(&q)?;
        }
        self.write(&k, &v, pass)?;

        let scale = (self.head_dim as f32).powf(-0.5);
        let attention = Attention::grouped(&pass.cache[self.keys], &pass.cache[self.values], scale);
        self.o_proj.forward(&attention.forward(&q, None, pass.step)?.join_heads()?)
    }

    fn store(&self, x: &Tensor, pass: &mut Pass) -> Result<()> {
        let k = self.k_proj.linear.forward(x)?;
        let v = self.v_proj.forward(x)?.split_heads(self.head_dim)?;
        self.write(&self.k_proj.normed(k)?.split_heads(self.head_dim)?, &v, pass)
    }
}
