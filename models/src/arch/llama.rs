//! Llama, and so SmolLM2 and SmolVLM.

use super::architecture::Architecture;
use crate::checkpoint::ArchInfo;
use crate::error::Result;
use crate::kv_cache::KvLayout;
use crate::layers::{Block, FeedForward, GroupedAttention, QkNorm, Rotary};
use crate::weights::Weights;

pub const ARCHITECTURE: Architecture = Architecture {
    info: ArchInfo {
        model_type: "llama",
        vision_types: &["idefics3", "smolvlm"],
        gguf_name: "llama",
        chat_format: "chatml",
        ..ArchInfo::DEFAULT
    },
    // The GGUF converter reorders the rows of Q and K so that pairs are neighbours.
    rotary: Some(|checkpoint| Rotary::leading(&checkpoint.config, 1.0, checkpoint.is_gguf())),
    block,
};

fn block(w: &Weights, layout: &mut KvLayout) -> Result<Block> {
    Block::load(w, GroupedAttention::load(w, layout, QkNorm::None)?, FeedForward::dense(w)?)
}
