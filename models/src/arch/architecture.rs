//! What an architecture must say about itself.

use crate::checkpoint::{Checkpoint, Names};
use crate::error::Result;
use crate::kv_cache::KvLayout;
use crate::layers::{Block, Rotary};
use crate::weights::Weights;

pub struct Architecture {
    pub names: Names,
    pub rotary: fn(&Checkpoint) -> Rotary,
    pub block: fn(&Weights, &mut KvLayout) -> Result<Block>,
}
