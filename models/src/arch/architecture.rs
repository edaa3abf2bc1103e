//! What an architecture must say about itself.

use crate::checkpoint::{ArchInfo, Checkpoint};
use crate::error::Result;
use crate::kv_cache::KvLayout;
use crate::layers::{Block, Rotary};
use crate::weights::Weights;

pub struct Architecture {
    pub info: ArchInfo,
    /// The RoPE layout, or `None` for a model with no position embedding.
    pub rotary: Option<fn(&Checkpoint) -> Rotary>,
    pub block: fn(&Weights, &mut KvLayout) -> Result<Block>,
}
