//! What a model's parts take once they are loaded, in bytes.

/// A placement leaves room for this many slots of recurrent state_bytes: two for a running sequence, and its snapshots.
pub const MIN_STATE_SLOTS: u64 = 8;

#[derive(Clone, Copy, Debug, Default)]
pub struct LayerSizes {
    /// Attention, and all else that every token uses: a dense MLP, a router, a shared expert.
    pub attention: u64,
    /// The routed experts.
    pub experts: u64,
    /// The cache of one token.
    pub token_bytes: u64,
    /// One slot of recurrent state.
    pub state_bytes: u64,
}

#[derive(Clone, Debug)]
pub struct ModelSizes {
    /// There is at least one layer.
    pub layers: Vec<LayerSizes>,
    /// The output head, which goes with the last layer. The embedding stays in its file, and is not counted.
    pub head: u64,
    /// The longest context.
    pub positions: u64,
    /// Whether weights are converted at load, so that they cannot be read from their file as needed.
    pub is_converted: bool,
}

impl ModelSizes {
    /// The cache of one token, in all layers.
    pub fn token_bytes(&self) -> u64 {
        self.layers.iter().map(|layer| layer.token_bytes).sum()
    }

    /// One slot of recurrent state, in all layers.
    pub fn state_bytes(&self) -> u64 {
        self.layers.iter().map(|layer| layer.state_bytes).sum()
    }

    /// The cache of this many tokens, with the fewest slots of state.
    pub fn cache(&self, tokens: u64) -> u64 {
        tokens.saturating_mul(self.token_bytes()).saturating_add(MIN_STATE_SLOTS * self.state_bytes())
    }

    pub fn weights(&self) -> u64 {
        self.without_experts() + self.experts(self.layers.len())
    }

    pub fn without_experts(&self) -> u64 {
        self.head + self.layers.iter().map(|layer| layer.attention).sum::<u64>()
    }

    /// The routed experts of this many leading layers.
    pub fn experts(&self, layers: usize) -> u64 {
        self.layers.iter().take(layers).map(|layer| layer.experts).sum()
    }
}
