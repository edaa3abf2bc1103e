//! What a model's headers say of its size, which the hub can tell without sending any weights.

use ruminate_kernels::{Format, RowShape, StateShape};

use super::tensors::layer_of;
use super::{Checkpoint, DraftLayerUse};
use crate::config::Config;

/// What a matrix is for, as far as that decides its format and device.
#[derive(Clone, Copy, PartialEq)]
pub enum MatrixRole {
    Head,
    Expert { layer: usize },
    Other { layer: usize },
}

pub struct MatrixInfo {
    name: String,
    pub format: Format,
    pub rows: usize,
    pub cols: usize,
}

/// What a layer keeps in the cache.
#[derive(Clone)]
pub struct LayerCacheSpec {
    /// The rows stored for each token.
    pub rows: Vec<RowShape>,
    /// The recurrent state stored for each sequence.
    pub state_bytes: Option<StateShape>,
}

pub struct ModelSummary {
    /// The file, folder or repository, for messages.
    pub(crate) location: String,
    /// The number of layers, without the draft layer.
    num_hidden_layers: usize,
    /// The caches of the layers that will be loaded, without their indexers' rows.
    layers: Vec<LayerCacheSpec>,
    /// The draft layer's cache, if that layer is loaded.
    draft_layer: LayerCacheSpec,
    max_positions: usize,
    /// What an indexer adds to its layer.
    indexer_rows: Vec<RowShape>,
    /// Whether the head is the embedding. `None` for a GGUF, which shows it by having no head of its own.
    is_tied: Option<bool>,
    matrices: Vec<MatrixInfo>,
    /// The size of the vision tower's weights, where the summary was read with them.
    pub tower_bytes: u64,
}

impl MatrixInfo {
    fn is_indexer_keys(&self) -> bool {
        ["indexer.wk.weight", "indexer.attn_k.weight"].iter().any(|key| self.name.ends_with(key))
    }
}

impl LayerCacheSpec {
    fn for_layer(layer: usize, config: &Config) -> Self {
        if config.is_recurrent(layer) {
            return Self { rows: Vec::new(), state_bytes: Some(config.state_shape()) };
        }
        let rows = match config.kv_lora_rank {
            0 => vec![RowShape { heads: config.num_key_value_heads, width: config.head_dim }; 2],
            rank => vec![RowShape { heads: 1, width: rank + config.qk_rope_head_dim }],
        };
        Self { rows, state_bytes: None }
    }
}

impl ModelSummary {
    pub(crate) fn new(location: String, config: &Config, is_gguf: bool) -> Self {
        // An indexer that pools keeps each token's gate beside its key.
        let indexer_row_count = if config.pools_keys() { 2 } else { 1 };
        Self {
            location,
            num_hidden_layers: config.num_hidden_layers,
            layers: (0..config.num_hidden_layers)
                .map(|layer| LayerCacheSpec::for_layer(layer, config))
                .collect(),
            draft_layer: LayerCacheSpec::for_layer(config.num_hidden_layers, config),
            max_positions: config.max_position_embeddings,
            indexer_rows: vec![RowShape { heads: 1, width: config.index_head_dim }; indexer_row_count],
            is_tied: (!is_gguf).then_some(config.tie_word_embeddings),
            matrices: Vec::new(),
            tower_bytes: 0,
        }
    }

    pub fn max_positions(&self) -> usize {
        self.max_positions
    }

    pub(crate) fn has_draft_layer(&self) -> bool {
        self.matrices.iter().any(|matrix| matrix.name.contains(".eh_proj.") || matrix.name == "mtp.fc.weight")
    }

    pub(crate) fn has_indexer(&self) -> bool {
        self.matrices.iter().any(MatrixInfo::is_indexer_keys)
    }

    /// Sets whether the draft layer counts as loaded.
    pub fn set_draft_layer_loaded(&mut self, is_loaded: bool) {
        self.layers.truncate(self.num_hidden_layers);
        if is_loaded {
            self.layers.push(self.draft_layer.clone());
        }
    }

    /// Vectors are too small to count, and absurd shapes are refused when they load.
    pub(crate) fn add(&mut self, name: String, format: Format, dims: &[usize]) {
        let elements = dims.iter().try_fold(1usize, |product, &dim| product.checked_mul(dim));
        if let Some(elements @ 1..0x100_0000_0000) = elements
            && let [_, .., cols] = *dims
        {
            self.matrices.push(MatrixInfo { name, format, rows: elements / cols, cols });
        }
    }

    /// Each matrix that will be loaded.
    pub(crate) fn loaded_matrices(&self) -> impl Iterator<Item = (MatrixRole, &MatrixInfo)> {
        let has_head = || self.matrices.iter().any(|matrix| matrix.name == "output.weight");
        let is_tied = self.is_tied.unwrap_or_else(|| !has_head());
        self.matrices.iter().filter_map(move |matrix| {
            let has = |word| matrix.name.contains(word);
            let role = match layer_of(&matrix.name, self.num_hidden_layers) {
                Some(layer) if layer >= self.layers.len() => return None,
                // The draft layer's copies of the embedding and the head.
                Some(_) if has("embed_tokens") || has("shared_head") => return None,
                Some(layer) if has("_exps.") || has(".experts.") => MatrixRole::Expert { layer },
                Some(layer) => MatrixRole::Other { layer },
                // The embedding stays in its file, and is loaded only where it is the head too.
                None if has("emb") == is_tied => MatrixRole::Head,
                None => return None,
            };
            Some((role, matrix))
        })
    }

    /// What each layer keeps in the cache.
    pub(crate) fn cache_specs(&self) -> Vec<LayerCacheSpec> {
        let mut layers = self.layers.clone();
        for (role, matrix) in self.loaded_matrices() {
            if let MatrixRole::Other { layer } = role
                && matrix.is_indexer_keys()
            {
                layers[layer].rows.extend(&self.indexer_rows);
            }
        }
        layers
    }
}

impl Checkpoint {
    pub fn summary(&self) -> ModelSummary {
        let mut summary = ModelSummary::new(self.place.clone(), &self.config, self.is_gguf());
        summary.set_draft_layer_loaded(self.draft_layer != DraftLayerUse::Skipped);
        for (name, format, rows, cols) in self.tensors.shapes() {
            summary.add(name.to_owned(), format, &[rows, cols]);
        }
        summary
    }
}
