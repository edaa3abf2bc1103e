//! Qwen3, dense.

use super::architecture::Architecture;
use crate::checkpoint::ArchInfo;
use crate::error::Result;
use crate::kv_cache::KvLayout;
use crate::layers::{Block, FeedForward, GroupedAttention, QkNorm, Rotary};
use crate::weights::Weights;

pub const ARCHITECTURE: Architecture = Architecture {
    info: ArchInfo { model_type: "qwen3", gguf_name: "qwen3", chat_format: "qwen3", ..ArchInfo::DEFAULT },
    rotary: Some(|checkpoint| Rotary::leading(&checkpoint.config, 1.0, false)),
    block,
};

fn block(w: &Weights, layout: &mut KvLayout) -> Result<Block> {
    Block::load(w, GroupedAttention::load(w, layout, QkNorm::PerHead)?, FeedForward::dense(w)?)
}
