//! A mixture of experts, from the router to the sum.

use candle_core::{Result, Tensor};

use super::experts::{Experts, GatedMlp};
use super::router::Router;

/// Each token's routed experts, plus the shared one if there is one.
///
/// Its body is that of each part in turn. Models see none of them, so a back end is free to fuse them here.
pub struct Mixture {
    router: Router,
    experts: Experts,
    shared: Option<GatedMlp>,
}

impl Mixture {
    pub fn new(router: Router, experts: Experts, shared: Option<GatedMlp>) -> Self {
        Self { router, experts, shared }
    }

    /// Maps `[tokens, width]` to the same.
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let routed = self.experts.forward(x, &self.router.forward(x)?)?;
        match &self.shared {
            Some(shared) => routed + shared.forward(x)?,
            None => Ok(routed),
        }
    }
}
