//! What the layers of one forward pass share.

use candle_core::Result;
use ruminate_kernels::ops::{Angles, Selection};
use ruminate_kernels::{PreparedStep, Tensor};

use crate::kv_cache::KvCache;

pub struct Pass<'a> {
    pub step: &'a PreparedStep<'a>,
    /// `None` in a model with no position embedding.
    pub angles: Option<Angles<'a>>,
    pub cache: &'a mut KvCache,
    /// The tokens that the latest indexer chose.
    pub selection: Option<Selection>,
}

pub trait SelfAttention: Send + Sync {
    fn forward(&self, x: &Tensor, pass: &mut Pass) -> Result<Tensor>;

    /// Only the part of `forward` that writes the cache. For a recurrent layer that is nearly all of it.
    fn store(&self, x: &Tensor, pass: &mut Pass) -> Result<()> {
        self.forward(x, pass).map(drop)
    }
}
