//! What a block needs from each kind of attention.

use candle_core::Result;
use ruminate_kernels::Tensor;

use crate::layers::Pass;

pub trait SelfAttention: Send + Sync {
    fn forward(&self, x: &Tensor, pass: &mut Pass) -> Result<Tensor>;

    /// Only the part of `forward` that writes the cache. For a recurrent layer that is nearly all of it.
    fn store(&self, x: &Tensor, pass: &mut Pass) -> Result<()> {
        self.forward(x, pass).map(drop)
    }
}
