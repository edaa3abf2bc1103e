//! A tower's weights on their device. They arrive a block at a time, so that the first image stalls no reply.

use std::sync::Arc;

use ruminate_kernels::Backend;
use ruminate_kernels::ops::{Axis, Norm, Rope, RotaryPair};

use super::block::Block;
use super::config::{TowerConfig, TowerKind};
use super::files::Vision;
use super::merger::Merger;
use super::patch_embedding::PatchEmbedding;
use crate::error::Result;

const ROPE_BASE: f32 = 10_000.0;

pub struct Tower {
    pub(super) vision: Arc<Vision>,
    pub(super) backend: Backend,
    pub(super) embedding: PatchEmbedding,
    pub(super) rope: Option<Rope>,
    /// The blocks that are loaded so far.
    pub(super) blocks: Vec<Block>,
    pub(super) last_norm: Norm,
    pub(super) merger: Merger,
}

impl Tower {
    /// Loads all but the blocks.
    pub fn new(vision: Arc<Vision>, backend: &Backend) -> Result<Self> {
        let backend = backend.without_q8_cache();
        let config = &vision.weights.config;
        let has_rope = config.kind != TowerKind::SmolVlm;
        Ok(Self {
            embedding: vision.embedding.load(&backend)?,
            rope: has_rope.then(|| Rope::new(&backend, rotary_pairs(config), 1.0, false)).transpose()?,
            blocks: Vec::new(),
            last_norm: vision.last_norm.load(&backend)?,
            merger: vision.merger.load(&backend)?,
            backend,
            vision,
        })
    }

    /// Loads the next block. Returns false if there is none left.
    pub fn load_more(&mut self) -> Result<bool> {
        let Some(stored) = self.vision.blocks.get(self.blocks.len()) else { return Ok(false) };
        self.blocks.push(stored.load(&self.backend)?);
        self.backend.synchronize()?;
        Ok(true)
    }

    pub(super) fn config(&self) -> &TowerConfig {
        &self.vision.weights.config
    }
}

/// Half of the pairs turn by a patch's row, and half by its column.
fn rotary_pairs(config: &TowerConfig) -> Vec<RotaryPair> {
    let count = config.head_width() / 4;
    let on_axis = |axis| {
        (0..count)
            .map(move |pair| RotaryPair { frequency: ROPE_BASE.powf(-(pair as f32) / count as f32), axis })
    };
    on_axis(Axis::Row).chain(on_axis(Axis::Column)).collect()
}
