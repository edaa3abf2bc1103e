//! Qwen3, dense.

use super::architecture::Architecture;
use crate::checkpoint::Names;
use crate::error::Result;
use crate::kv_cache::KvLayout;
use crate::layers::{Block, FeedForward, GroupedAttention, QkNorm, Rotary};
use crate::weights::Weights;

pub const ARCHITECTURE: Architecture = Architecture {
    names: Names { model_type: "qwen3", gguf_name: "qwen3", chat_format: "qwen3", ..Names::USUAL },
    rotary: Some(|checkpoint| Rotary::front(&checkpoint.config, 1.0, false)),
    block,
};

fn block(w: &Weights, layout: &mut KvLayout) -> Result<Block> {
    Block::load(w, GroupedAttention::load(w, layout, QkNorm::PerHead)?, FeedForward::dense(w)?)
}
