//! Reads a model's files: its config, its tokenizer, and the headers of its tensors. No weight is read until a
//! layer asks for it. A new file format is a folder here, and a branch in `file_format.rs`.

mod arch_info;
mod draft_layer;
mod file_format;
pub mod gguf;
pub mod safetensors;
mod summary;
mod tensors;
pub mod tokenizer;

use std::path::PathBuf;
use std::sync::Arc;

use serde::Deserialize;

pub use arch_info::{ArchInfo, SupportedArchs};
pub use file_format::open_path;
pub use summary::{LayerCacheSpec, MatrixRole, ModelSummary};
pub use tensors::{Tensors, map_file};
use tokenizer::Tokenizer;

use crate::config::Config;
use crate::error::{Error, Result};

/// The publisher's sampling defaults.
#[derive(Clone, Debug, Default, Deserialize)]
#[non_exhaustive]
pub struct GenerationConfig {
    pub do_sample: Option<bool>,
    pub temperature: Option<f32>,
    pub top_p: Option<f32>,
    pub top_k: Option<i64>,
    pub min_p: Option<f32>,
    pub repetition_penalty: Option<f32>,
}

pub struct Checkpoint {
    pub tokenizer: Arc<Tokenizer>,
    pub chat_template: Option<String>,
    /// The text of the tokens that a template may name.
    pub bos_token: Option<String>,
    pub eos_token: Option<String>,
    pub stop_tokens: Vec<u32>,
    pub generation: GenerationConfig,
    /// The folder or file, for messages.
    pub(crate) place: String,
    pub(crate) arch: &'static ArchInfo,
    pub(crate) config: Config,
    pub(crate) tensors: Tensors,
    /// All of `config.json`, if it has the settings of a vision tower.
    pub(crate) config_with_tower: Option<serde_json::Value>,
    is_gguf: bool,
    /// Files that hold only the draft layer, and are opened only if that is wanted.
    draft_shards: Vec<PathBuf>,
    draft_layer: DraftLayerUse,
}

/// What is to be done with a model's draft (MTP) layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DraftLayerUse {
    Skipped,
    /// The layer is loaded, unless it turns out to be incomplete or damaged.
    IfUsable,
    Required,
}

impl DraftLayerUse {
    /// Lets a fault of the layer pass with a warning, unless the layer is required.
    pub(crate) fn tolerate(self, error: Error) -> Result<()> {
        if self == Self::Required {
            return Err(error);
        }
        tracing::warn!("the draft layer is left out: {error}");
        Ok(())
    }
}

impl Checkpoint {
    pub fn model_type(&self) -> &'static str {
        self.arch.model_type
    }

    /// The name of the chat format to use if there is no template.
    pub fn default_chat_format(&self) -> &'static str {
        self.arch.chat_format
    }

    pub fn max_positions(&self) -> usize {
        self.config.max_position_embeddings
    }

    /// A hash that changes whenever the weights or the config do.
    pub fn fingerprint(&self) -> [u8; 32] {
        self.tensors.fingerprint()
    }

    /// The bytes of each file that has tensors.
    pub fn files(&self) -> impl Iterator<Item = &ruminate_kernels::Blob> {
        self.tensors.files()
    }

    pub fn draft_layer(&self) -> DraftLayerUse {
        self.draft_layer
    }

    pub(crate) fn is_gguf(&self) -> bool {
        self.is_gguf
    }

    pub(crate) fn is_tied(&self) -> bool {
        if self.is_gguf { !self.tensors.contains("output.weight") } else { self.config.tie_word_embeddings }
    }
}
