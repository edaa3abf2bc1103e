//! What a model's headers say of its size. It can be had from the hub without any weights.

use ruminate_kernels::{Format, RowShape, StateShape};

use super::tensors::layer_of;
use super::{Checkpoint, DraftLayerUse};
use crate::config::Config;

/// What a matrix is for, as far as that decides its format and device.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Head,
    Expert { layer: usize },
    Other { layer: usize },
}

pub struct Shape {
    name: String,
    pub format: Format,
    pub rows: usize,
    pub cols: usize,
}

/// What a layer keeps in the cache.
#[derive(Clone)]
pub struct Kept {
    /// For each token.
    pub rows: Vec<RowShape>,
    /// For each sequence.
    pub state: Option<StateShape>,
}

pub struct Outline {
    /// The file, folder or repository, for messages.
    pub(crate) place: String,
    /// Without the draft layer.
    own_layers: usize,
    /// Those that will be loaded, without their indexers.
    layers: Vec<Kept>,
    /// What the draft layer keeps, if it is loaded.
    draft_layer: Kept,
    positions: usize,
    /// What an indexer adds to its layer.
    indexer_rows: Vec<RowShape>,
    /// `None` for a GGUF, which says so by having no head of its own.
    is_tied: Option<bool>,
    shapes: Vec<Shape>,
}

impl Kept {
    fn by(layer: usize, config: &Config) -> Self {
        if config.is_recurrent(layer) {
            return Self { rows: Vec::new(), state: Some(config.state_shape()) };
        }
        let rows = match config.kv_lora_rank {
            0 => vec![RowShape { heads: config.num_key_value_heads, width: config.head_dim }; 2],
            rank => vec![RowShape { heads: 1, width: rank + config.qk_rope_head_dim }],
        };
        Self { rows, state: None }
    }
}

impl Outline {
    pub(crate) fn new(place: String, config: &Config, is_gguf: bool) -> Self {
        // One that pools keeps each token's gate beside its key.
        let rows_of_indexer = if config.pools_keys() { 2 } else { 1 };
        Self {
            place,
            own_layers: config.num_hidden_layers,
            layers: (0..config.num_hidden_layers).map(|layer| Kept::by(layer, config)).collect(),
            draft_layer: Kept::by(config.num_hidden_layers, config),
            positions: config.max_position_embeddings,
            indexer_rows: vec![RowShape { heads: 1, width: config.index_head_dim }; rows_of_indexer],
            is_tied: (!is_gguf).then_some(config.tie_word_embeddings),
            shapes: Vec::new(),
        }
    }

    pub fn max_positions(&self) -> usize {
        self.positions
    }

    pub(crate) fn has_draft_layer(&self) -> bool {
        self.shapes.iter().any(|shape| shape.name.contains(".eh_proj.") || shape.name == "mtp.fc.weight")
    }

    /// Says whether the draft layer will be loaded.
    pub fn count_draft_layer(&mut self, is_loaded: bool) {
        self.layers.truncate(self.own_layers);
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
            self.shapes.push(Shape { name, format, rows: elements / cols, cols });
        }
    }

    /// Each matrix that will be loaded.
    pub(crate) fn matrices(&self) -> impl Iterator<Item = (Role, &Shape)> {
        let has_head = || self.shapes.iter().any(|shape| shape.name == "output.weight");
        let is_tied = self.is_tied.unwrap_or_else(|| !has_head());
        self.shapes.iter().filter_map(move |shape| {
            let has = |word| shape.name.contains(word);
            let role = match layer_of(&shape.name, self.own_layers) {
                Some(layer) if layer >= self.layers.len() => return None,
                // The draft layer's copies of the embedding and the head.
                Some(_) if has("embed_tokens") || has("shared_head") => return None,
                Some(layer) if has("_exps.") || has(".experts.") => Role::Expert { layer },
                Some(layer) => Role::Other { layer },
                // The embedding stays in its file, and is loaded only where it is the head too.
                None if has("emb") == is_tied => Role::Head,
                None => return None,
            };
            Some((role, shape))
        })
    }

    /// What each layer keeps in the cache.
    pub(crate) fn kept(&self) -> Vec<Kept> {
        let mut layers = self.layers.clone();
        for (role, shape) in self.matrices() {
            if let Role::Other { layer } = role
                && ["indexer.wk.weight", "indexer.attn_k.weight"].iter().any(|key| shape.name.ends_with(key))
            {
                layers[layer].rows.extend(&self.indexer_rows);
            }
        }
        layers
    }
}

impl Checkpoint {
    pub fn outline(&self) -> Outline {
        let mut outline = Outline::new(self.place.clone(), &self.config, self.is_gguf());
        outline.count_draft_layer(self.draft_layer != DraftLayerUse::Skipped);
        for (name, format, rows, cols) in self.tensors.shapes() {
            outline.add(name.to_owned(), format, &[rows, cols]);
        }
        outline
    }
}
