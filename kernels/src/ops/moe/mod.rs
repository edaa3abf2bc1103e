//! A mixture of experts, from the router to the sum.

mod experts;
mod router;

use candle_core::Result;
pub use experts::{Experts, GatedMlp};
pub use router::Router;

use crate::storage::Tensor;

/// Each token's routed experts, plus the shared one if there is one.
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
        self.experts.forward(x, self.router.forward(x)?, self.shared.as_ref())
    }
}
