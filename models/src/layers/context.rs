//! What the layers of one forward pass share.

use ruminate_kernels::StepMetadata;
use ruminate_kernels::ops::{Angles, Selection};

use crate::kv_cache::KvCache;

pub struct ForwardContext<'a> {
    pub step: &'a StepMetadata<'a>,
    /// The RoPE angles, or `None` in a model with no position embedding.
    pub angles: Option<Angles<'a>>,
    pub cache: &'a mut KvCache,
    /// The tokens that the latest indexer chose.
    pub selection: Option<Selection>,
}
