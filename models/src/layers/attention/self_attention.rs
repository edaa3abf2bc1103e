//! What a block needs from each kind of attention.

use candle_core::Result;
use ruminate_kernels::Tensor;

use crate::layers::ForwardContext;

pub trait SelfAttention: Send + Sync {
    fn forward(&self, x: &Tensor, ctx: &mut ForwardContext) -> Result<Tensor>;

    /// Runs only the part of `forward` that writes the cache. For a recurrent layer that is nearly all of it.
    fn store(&self, x: &Tensor, ctx: &mut ForwardContext) -> Result<()> {
        self.forward(x, ctx).map(drop)
    }
}
