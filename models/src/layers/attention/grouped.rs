//! Grouped-query attention.

use candle_core::Result;
use ruminate_kernels::Tensor;
use ruminate_kernels::ops::{Activation, Attention, Gate, Linear, Norm};

use super::SelfAttention;
use crate::error;
use crate::kv_cache::{KvLayout, RowsId};
use crate::layers::ForwardContext;
use crate::weights::Weights;

/// How queries and keys are normalised before they rotate.
#[derive(Clone, Copy, PartialEq)]
pub enum QkNorm {
    None,
    PerHead,
    AcrossHeads,
}

/// The projection of queries or of keys.
struct QkProjection {
    linear: Linear,
    /// The norm, with the width that it normalises over.
    norm: Option<(Norm, usize)>,
}

pub struct GroupedAttention {
    q_proj: QkProjection,
    k_proj: QkProjection,
    v_proj: Linear,
    /// With an output gate, `q_proj` gives each head's query and then its gate.
    output_gate: Option<Gate>,
    o_proj: Linear,
    heads: usize,
    head_dim: usize,
    rotates: bool,
    keys: RowsId,
    values: RowsId,
}

impl GroupedAttention {
    pub fn load(w: &Weights, layout: &mut KvLayout, qk_norm: QkNorm) -> error::Result<Self> {
        Self::with_gate(w, layout, qk_norm, None)
    }

    /// Gated attention (Qiu et al., 2025): a sigmoid of the input scales each value of the output.
    pub fn gated(w: &Weights, layout: &mut KvLayout) -> error::Result<Self> {
        Self::with_gate(w, layout, QkNorm::PerHead, Some(Gate::new(w.backend(), Activation::Sigmoid)))
    }

    fn with_gate(
        w: &Weights,
        layout: &mut KvLayout,
        qk_norm: QkNorm,
        output_gate: Option<Gate>,
    ) -> error::Result<Self> {
        let c = w.config();
        let width = c.hidden_size;
        let head_dim = c.head_dim;
        let heads = c.num_attention_heads;
        let kv_heads = c.num_key_value_heads;
        let projection = |name: &str, linear: Linear, heads: usize| -> error::Result<_> {
            let norm_width = if qk_norm == QkNorm::PerHead { head_dim } else { heads * head_dim };
            let norm = (qk_norm != QkNorm::None)
                .then(|| w.norm(&format!("self_attn.{name}_norm"), norm_width))
                .transpose()?;
            Ok(QkProjection { linear, norm: norm.map(|norm| (norm, norm_width)) })
        };
        let rows_per_head = if output_gate.is_some() { 2 * head_dim } else { head_dim };
        let [q_proj, k_proj, v_proj] = w.qkv(heads * rows_per_head, kv_heads * head_dim)?;
        Ok(Self {
            q_proj: projection("q", q_proj, heads)?,
            k_proj: projection("k", k_proj, kv_heads)?,
            v_proj,
            output_gate,
            o_proj: w.linear("self_attn.o_proj", width, heads * head_dim)?,
            heads,
            head_dim,
            rotates: true,
            keys: layout.declare(kv_heads, head_dim),
            values: layout.declare(kv_heads, head_dim),
        })
    }

    /// Drops the position embedding (NoPE).
    pub fn without_rope(self) -> Self {
        Self { rotates: false, ..self }
    }

    fn write(&self, k: &Tensor, v: &Tensor, ctx: &mut ForwardContext) -> Result<()> {
        match &ctx.angles {
            Some(angles) if self.rotates => angles.rotate_and_store(None, k, &mut ctx.cache[self.keys])?,
            _ => ctx.cache[self.keys].write(k, ctx.step)?,
        }
        ctx.cache[self.values].write(v, ctx.step)
    }
}

impl QkProjection {
    /// Maps `[tokens, heads, head_dim]` to the same.
    fn normed(&self, y: Tensor) -> Result<Tensor> {
        match &self.norm {
            Some((norm, norm_width)) => norm.forward(&y.split_heads(*norm_width)?)?.reshape(y.shape()),
            None => Ok(y),
        }
    }
}

impl SelfAttention for GroupedAttention {
    fn forward(&self, x: &Tensor, ctx: &mut ForwardContext) -> Result<Tensor> {
        let projected = self.q_proj.linear.forward(x)?.reshape((x.dim(0)?, self.heads, ()))?;
        let k = self.k_proj.linear.forward(x)?.split_heads(self.head_dim)?;
        let v = self.v_proj.forward(x)?.split_heads(self.head_dim)?;
        let mut q = self.q_proj.normed(projected.narrow(2, 0, self.head_dim)?)?;
        let k = self.k_proj.normed(k)?;
        if self.rotates
            && let Some(angles) = &ctx.angles
        {
            q = angles.rotate(&q)?;
        }
        self.write(&k, &v, ctx)?;

        let scale = (self.head_dim as f32).powf(-0.5);
        let attention = Attention::grouped(&ctx.cache[self.keys], &ctx.cache[self.values], scale);
        let mut mixed = attention.forward(&q, None, ctx.step)?;
        if let Some(gate) = &self.output_gate {
            mixed = gate.forward(&mixed, &projected.narrow(2, self.head_dim, self.head_dim)?)?;
        }
        self.o_proj.forward(&mixed.join_heads()?)
    }

    fn store(&self, x: &Tensor, ctx: &mut ForwardContext) -> Result<()> {
        let k = self.k_proj.linear.forward(x)?.split_heads(self.head_dim)?;
        let v = self.v_proj.forward(x)?.split_heads(self.head_dim)?;
        self.write(&self.k_proj.normed(k)?, &v, ctx)
    }
}
