//! One pre-norm block of a tower, cut where it needs the keys of all patches.

use ruminate_kernels::ops::{Activation, Angles, Attention, Gate, Linear, Norm};
use ruminate_kernels::{Backend, KvRows, StepMetadata, Tensor};

use super::config::TowerKind;
use super::tensors::{StoredLinear, StoredNorm, TowerWeights};
use crate::error::Result;

pub struct StoredMlp {
    pub gate: Option<StoredLinear>,
    pub up: StoredLinear,
    pub down: StoredLinear,
    pub activation: Activation,
}

pub struct Mlp {
    /// Without a gate, the hidden values gate themselves.
    gate: Option<Linear>,
    up: Linear,
    down: Linear,
    activation: Gate,
}

impl StoredMlp {
    /// `prefix` comes before `gate`, `up` and `down` in the modules' names.
    pub fn swiglu(w: &TowerWeights, prefix: &str, width: usize) -> Result<Self> {
        let hidden = w.rows(&format!("{prefix}up"));
        Ok(Self {
            gate: Some(w.linear(&format!("{prefix}gate"), hidden, width)?),
            up: w.linear(&format!("{prefix}up"), hidden, width)?,
            down: w.linear(&format!("{prefix}down"), width, hidden)?,
            activation: Activation::Silu { limit: w.config.swiglu_limit },
        })
    }

    fn gelu(w: &TowerWeights, prefix: &str) -> Result<Self> {
        let width = w.config.width;
        let mut names = [format!("{prefix}up"), format!("{prefix}down")];
        // Older converters swapped the two names.
        if w.rows(&names[1]) != width {
            names.reverse();
        }
        let [up, down] = names;
        let hidden = w.rows(&up);
        Ok(Self {
            gate: None,
            up: w.linear(&up, hidden, width)?,
            down: w.linear(&down, width, hidden)?,
            activation: Activation::GeluTanh,
        })
    }

    pub fn load(&self, backend: &Backend) -> Result<Mlp> {
        Ok(Mlp {
            gate: self.gate.as_ref().map(|gate| gate.load(backend)).transpose()?,
            up: self.up.load(backend)?,
            down: self.down.load(backend)?,
            activation: Gate::new(backend, self.activation),
        })
    }
}

impl Mlp {
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let up = self.up.forward(x)?;
        let gate = self.gate.as_ref().map(|gate| gate.forward(x)).transpose()?;
        Ok(self.down.forward(&self.activation.forward(&up, gate.as_ref().unwrap_or(&up))?)?)
    }
}

pub struct StoredBlock {
    attention_norm: StoredNorm,
    qkv: [StoredLinear; 3],
    qk_norms: Option<[StoredNorm; 2]>,
    out: StoredLinear,
    mlp_norm: StoredNorm,
    mlp: StoredMlp,
    head_width: usize,
}

pub struct Block {
    pub attention_norm: Norm,
    qkv: [Linear; 3],
    qk_norms: Option<[Norm; 2]>,
    out: Linear,
    mlp_norm: Norm,
    mlp: Mlp,
    head_width: usize,
}

impl StoredBlock {
    pub fn find(w: &TowerWeights, layer: usize) -> Result<Self> {
        let name = |module: &str| format!("v.blk.{layer}.{module}");
        let width = w.config.width;
        let head_width = w.config.head_width();
        let square = |module| w.linear(&name(module), width, width);
        let qkv = if w.has(&name("attn_q")) {
            [square("attn_q")?, square("attn_k")?, square("attn_v")?]
        } else {
            let fused = w.linear(&name("attn_qkv"), 3 * width, width)?;
            [0, 1, 2].map(|part| fused.part(part * width..(part + 1) * width))
        };
        let head_norm = |module| w.norm(&name(module), head_width);
        let qk_norms = match w.config.kind {
            TowerKind::Glm5 => Some([head_norm("attn_q_norm")?, head_norm("attn_k_norm")?]),
            _ => None,
        };
        let mlp = match w.config.kind.is_glm() {
            true => StoredMlp::swiglu(w, &name("ffn_"), width)?,
            false => StoredMlp::gelu(w, &name("ffn_"))?,
        };
        Ok(Self {
            attention_norm: w.norm(&name("ln1"), width)?,
            qkv,
            qk_norms,
            out: square("attn_out")?,
            mlp_norm: w.norm(&name("ln2"), width)?,
            mlp,
            head_width,
        })
    }

    pub fn load(&self, backend: &Backend) -> Result<Block> {
        let [q, k, v] = &self.qkv;
        let qk_norms = match &self.qk_norms {
            Some([q_norm, k_norm]) => Some([q_norm.load(backend)?, k_norm.load(backend)?]),
            None => None,
        };
        Ok(Block {
            attention_norm: self.attention_norm.load(backend)?,
            qkv: [q.load(backend)?, k.load(backend)?, v.load(backend)?],
            qk_norms,
            out: self.out.load(backend)?,
            mlp_norm: self.mlp_norm.load(backend)?,
            mlp: self.mlp.load(backend)?,
            head_width: self.head_width,
        })
    }
}

impl Block {
    /// Stores the keys and values of some normed patches, and gives their queries.
    pub fn project(
        &self,
        normed: &Tensor,
        angles: Option<&Angles>,
        [keys, values]: &mut [KvRows; 2],
        step: &StepMetadata,
    ) -> Result<Tensor> {
        let by_head = |linear: &Linear| linear.forward(normed)?.split_heads(self.head_width);
        let mut q = by_head(&self.qkv[0])?;
        let mut k = by_head(&self.qkv[1])?;
        values.write(&by_head(&self.qkv[2])?, step)?;
        if let Some([q_norm, k_norm]) = &self.qk_norms {
            q = q_norm.forward(&q)?;
            k = k_norm.forward(&k)?;
        }
        let Some(angles) = angles else {
            keys.write(&k, step)?;
            return Ok(q);
        };
        angles.rotate_and_store(None, &k, keys)?;
        Ok(angles.rotate(&q)?)
    }

    /// The rest of the block, once every patch is stored. Gives the residual stream, and the MLP's update to it.
    pub fn attend(
        &self,
        residual: &Tensor,
        queries: &Tensor,
        [keys, values]: &[KvRows; 2],
        step: &StepMetadata,
    ) -> Result<(Tensor, Tensor)> {
        let scale = (self.head_width as f32).powf(-0.5);
        let mixed = Attention::grouped(keys, values, scale).forward(queries, None, step)?;
        let (residual, normed) =
            self.mlp_norm.add_norm(residual, &self.out.forward(&mixed.join_heads()?)?)?;
        Ok((residual, self.mlp.forward(&normed)?))
    }
}
