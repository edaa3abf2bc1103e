//! A tower's tensors, under their GGUF names whatever the file, and the ops that are made of them.

use std::ops::Range;

use ruminate_kernels::ops::{Linear, Norm};
use ruminate_kernels::{Backend, Matrix};

use super::config::{TowerConfig, TowerKind};
use crate::checkpoint::Tensors;
use crate::error::Result;

/// Each part of a safetensors name, and what it becomes. They are replaced in this order.
const RENAMED: &[(&str, &str)] = &[
    ("vision_model.", ""),
    ("model.", ""),
    ("visual.", ""),
    ("connector.modality_projection.proj", "mm.model.fc"),
    ("blocks.", "v.blk."),
    ("encoder.layers.", "v.blk."),
    ("patch_embed.proj", "v.patch_embd"),
    ("embeddings.patch_embedding", "v.patch_embd"),
    ("embeddings.position_embedding", "v.position_embd"),
    ("pos_embed", "v.position_embd"),
    ("post_conv_layernorm", "v.norm_embd"),
    ("post_layernorm", "v.post_ln"),
    ("layer_norm", "ln"),
    (".norm1", ".ln1"),
    (".norm2", ".ln2"),
    ("self_attn.", "attn."),
    ("attn.proj", "attn.out"),
    ("_proj.", "."),
    ("attn.", "attn_"),
    ("linear_fc", "fc"),
    ("mlp.fc1", "ffn_up"),
    ("mlp.fc2", "ffn_down"),
    ("mlp.", "ffn_"),
    ("downsample", "mm.patch_merger"),
    ("merger.norm", "v.post_ln"),
    ("merger.fc1", "mm.0"),
    ("merger.fc2", "mm.2"),
    ("merger.proj", "mm.model.fc"),
    ("merger.post_projection_norm", "mm.post_norm"),
    ("merger.gate", "mm.gate"),
    ("merger.up", "mm.up"),
    ("merger.down", "mm.down"),
];

pub fn gguf_name(stored: &str) -> String {
    RENAMED.iter().fold(stored.to_owned(), |name, (part, renamed)| name.replace(part, renamed))
}

pub struct TowerWeights {
    pub config: TowerConfig,
    pub tensors: Tensors,
    /// The text model's width.
    pub out_width: usize,
}

impl TowerWeights {
    pub fn has(&self, module: &str) -> bool {
        self.tensors.contains(&format!("{module}.weight"))
    }

    /// The outputs of a module. An MLP's width is taken from here, as files misstate it.
    pub fn rows(&self, module: &str) -> usize {
        self.tensors.dims(&format!("{module}.weight")).and_then(|dims| dims.first().copied()).unwrap_or(0)
    }

    pub fn weight(&self, module: &str, dims: &[usize]) -> Result<Matrix> {
        self.tensors.matrix(&format!("{module}.weight"), dims)
    }

    fn bias(&self, module: &str, len: usize) -> Result<Option<Matrix>> {
        let name = format!("{module}.bias");
        self.tensors.contains(&name).then(|| self.tensors.matrix(&name, &[len])).transpose()
    }

    pub fn linear(&self, module: &str, rows: usize, cols: usize) -> Result<StoredLinear> {
        self.with_bias(module, self.weight(module, &[rows, cols])?, rows)
    }

    /// `weight` with the module's bias for its `rows` outputs, if there is one.
    pub fn with_bias(&self, module: &str, weight: Matrix, rows: usize) -> Result<StoredLinear> {
        Ok(StoredLinear { weight, bias: self.bias(module, rows)?, rows: 0..rows })
    }

    /// The norm that the tower's blocks use.
    pub fn norm(&self, module: &str, len: usize) -> Result<StoredNorm> {
        match self.config.kind {
            TowerKind::Glm4 | TowerKind::Glm5 => {
                Ok(StoredNorm { weight: self.weight(module, &[len])?, bias: None, eps: self.config.eps })
            }
            TowerKind::SmolVlm | TowerKind::Qwen => self.layer_norm(module, len, self.config.eps),
        }
    }

    pub fn layer_norm(&self, module: &str, len: usize, eps: f32) -> Result<StoredNorm> {
        let bias = self.tensors.matrix(&format!("{module}.bias"), &[len])?;
        Ok(StoredNorm { weight: self.weight(module, &[len])?, bias: Some(bias), eps })
    }
}

/// A projection whose shapes have been checked, and whose bytes are still in their file.
#[derive(Clone)]
pub struct StoredLinear {
    pub weight: Matrix,
    bias: Option<Matrix>,
    rows: Range<usize>,
}

impl StoredLinear {
    /// One projection of a fused module.
    pub fn part(&self, rows: Range<usize>) -> Self {
        Self { weight: self.weight.slice(rows.clone()), bias: self.bias.clone(), rows }
    }

    pub fn load(&self, backend: &Backend) -> Result<Linear> {
        self.load_as(self.weight.clone(), backend)
    }

    /// Loads the bias with a weight that was made from the stored one.
    pub fn load_as(&self, weight: Matrix, backend: &Backend) -> Result<Linear> {
        let bias = self.bias.as_ref().map(Matrix::values).transpose()?;
        Ok(Linear::with_bias(backend, vec![weight], bias.as_ref().map(|bias| &bias[self.rows.clone()]))?)
    }
}

/// The same for a norm.
pub struct StoredNorm {
    weight: Matrix,
    bias: Option<Matrix>,
    eps: f32,
}

impl StoredNorm {
    pub fn load(&self, backend: &Backend) -> Result<Norm> {
        let weight = self.weight.values()?;
        Ok(match &self.bias {
            Some(bias) => Norm::layer(backend, weight, bias.values()?, self.eps)?,
            None => Norm::rms(backend, weight, self.eps)?,
        })
    }
}
