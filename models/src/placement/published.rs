//! The sizes of the published models, for tests.

use super::sizes::{LayerSizes, ModelSizes};

/// The sizes of a published config, in weights and in values.
pub struct PublishedModel {
    layers: usize,
    dense_layers: usize,
    width: u64,
    attention: u64,
    dense_hidden: u64,
    experts: u64,
    expert_hidden: u64,
    cached_values: u64,
    positions: u64,
    /// The parameter count in billions, as the publisher gives it.
    pub parameters: u64,
}

pub const FLASH: PublishedModel = PublishedModel {
    layers: 47,
    dense_layers: 1,
    width: 2048,
    attention: 21_757_952,
    dense_hidden: 10240,
    experts: 64,
    expert_hidden: 1536,
    cached_values: 576,
    positions: 202_752,
    parameters: 30,
};
pub const AIR: PublishedModel = PublishedModel {
    layers: 46,
    dense_layers: 1,
    width: 4096,
    attention: 109_051_904,
    dense_hidden: 10944,
    experts: 128,
    expert_hidden: 1408,
    cached_values: 2048,
    positions: 131_072,
    parameters: 106,
};
pub const GLM_4_7: PublishedModel = PublishedModel {
    layers: 92,
    dense_layers: 3,
    width: 5120,
    attention: 136_314_880,
    dense_hidden: 12288,
    experts: 160,
    expert_hidden: 1536,
    cached_values: 2048,
    positions: 202_752,
    parameters: 355,
};
pub const GLM_5: PublishedModel = PublishedModel {
    layers: 78,
    dense_layers: 3,
    width: 6144,
    attention: 174_391_296,
    dense_hidden: 12288,
    experts: 256,
    expert_hidden: 2048,
    cached_values: 576 + 128,
    positions: 202_752,
    parameters: 744,
};
pub const MODELS: [PublishedModel; 4] = [FLASH, AIR, GLM_4_7, GLM_5];

impl PublishedModel {
    /// The sizes with experts of this many bits a weight, and the rest of at least 4.5, as in popular files.
    pub fn sizes_at(&self, bits: f64) -> ModelSizes {
        let bytes = |weights: u64, bits: f64| (weights as f64 * bits / 8.0) as u64;
        let layer = |index| {
            let is_dense = index < self.dense_layers;
            let always_used = 3 * self.width * if is_dense { self.dense_hidden } else { self.expert_hidden };
            let routed = if is_dense { 0 } else { self.experts * 3 * self.width * self.expert_hidden };
            LayerSizes {
                attention: bytes(self.attention + always_used, bits.max(4.5)),
                experts: bytes(routed, bits),
                token_bytes: 2 * self.cached_values,
                state_bytes: 0,
            }
        };
        ModelSizes {
            layers: (0..self.layers).map(layer).collect(),
            head: bytes(154_880 * self.width, bits.max(6.5)),
            positions: self.positions,
            is_converted: false,
        }
    }
}
