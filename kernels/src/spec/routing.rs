//! How a router turns its logits into experts and weights.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gating {
    Sigmoid,
    Softmax,
}

#[derive(Clone, Copy, Debug)]
pub struct RouterConfig {
    pub gating: Gating,
    pub top_k: usize,
    /// Whether the chosen scores are divided by their sum.
    pub normalize: bool,
    pub scale: f32,
}
