//! The end of a tower: joins each square of patches into one token of the text model's width.

use ruminate_kernels::ops::{Activation, Gate, Linear, Norm};
use ruminate_kernels::{Backend, Matrix, Tensor};

use super::block::{Mlp, StoredMlp};
use super::config::TowerKind;
use super::tensors::{StoredLinear, StoredNorm, TowerWeights};
use crate::error::Result;

pub enum StoredMerger {
    SmolVlm(StoredLinear),
    Qwen(Box<StoredMlp>),
    Glm(Box<StoredGlmMerger>),
}

pub struct StoredGlmMerger {
    /// A kernel of `[out, channel, y, x]`.
    convolution: StoredLinear,
    patches_per_token: usize,
    projection: StoredLinear,
    norm: StoredNorm,
    mlp: StoredMlp,
    out_width: usize,
}

pub enum Merger {
    SmolVlm(Box<Linear>),
    Qwen(Box<Mlp>),
    Glm(Box<GlmMerger>),
}

pub struct GlmMerger {
    convolution: Linear,
    projection: Linear,
    norm: Norm,
    gelu: Gate,
    mlp: Mlp,
}

impl StoredMerger {
    pub fn find(w: &TowerWeights) -> Result<Self> {
        let config = &w.config;
        let joined = config.width * config.patches_per_token();
        let out_width = w.out_width;
        Ok(match config.kind {
            TowerKind::SmolVlm => Self::SmolVlm(w.linear("mm.model.fc", out_width, joined)?),
            TowerKind::Qwen => Self::Qwen(Box::new(StoredMlp {
                gate: None,
                up: w.linear("mm.0", joined, joined)?,
                down: w.linear("mm.2", out_width, joined)?,
                activation: Activation::Gelu,
            })),
            TowerKind::Glm4 | TowerKind::Glm5 => {
                let kernel =
                    w.weight("mm.patch_merger", &[out_width, config.width, config.merge, config.merge])?;
                Self::Glm(Box::new(StoredGlmMerger {
                    convolution: w.with_bias("mm.patch_merger", kernel, out_width)?,
                    patches_per_token: config.patches_per_token(),
                    projection: w.linear("mm.model.fc", out_width, out_width)?,
                    norm: w.layer_norm("mm.post_norm", out_width, 1e-5)?,
                    mlp: StoredMlp::swiglu(w, "mm.", out_width)?,
                    out_width,
                }))
            }
        })
    }

    pub fn load(&self, backend: &Backend) -> Result<Merger> {
        Ok(match self {
            Self::SmolVlm(linear) => Merger::SmolVlm(linear.load(backend)?.into()),
            Self::Qwen(mlp) => Merger::Qwen(mlp.load(backend)?.into()),
            Self::Glm(glm) => Merger::Glm(Box::new(GlmMerger {
                convolution: glm.convolution.load_as(glm.kernel_by_patch()?, backend)?,
                projection: glm.projection.load(backend)?,
                norm: glm.norm.load(backend)?,
                gelu: Gate::new(backend, Activation::Gelu),
                mlp: glm.mlp.load(backend)?,
            })),
        })
    }
}

impl StoredGlmMerger {
    /// The kernel as `[out, y, x, channel]`, which makes the convolution a product with the joined patches.
    fn kernel_by_patch(&self) -> Result<Matrix> {
        let kernel = &self.convolution.weight;
        let stored = kernel.values()?;
        let joined = stored.len() / self.out_width;
        let mut reordered = Vec::with_capacity(stored.len());
        for row in stored.chunks(joined) {
            for patch in 0..self.patches_per_token {
                reordered.extend(row[patch..].iter().step_by(self.patches_per_token));
            }
        }
        Ok(Matrix::from_values(kernel.format(), joined, &reordered)?)
    }
}

impl Merger {
    /// `joined` has a row for each token, with its patches side by side.
    pub fn forward(&self, joined: &Tensor) -> Result<Tensor> {
        match self {
            Self::SmolVlm(linear) => Ok(linear.forward(joined)?),
            Self::Qwen(mlp) => mlp.forward(joined),
            Self::Glm(glm) => {
                let normed = glm.norm.forward(&glm.projection.forward(&glm.convolution.forward(joined)?)?)?;
                glm.mlp.forward(&glm.gelu.forward(&normed, &normed)?)
            }
        }
    }
}
