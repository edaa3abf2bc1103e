//! GLM-4.7-Flash: latent attention and a mixture of experts.

use super::architecture::Architecture;
use crate::checkpoint::ArchInfo;
use crate::error::Result;
use crate::kv_cache::KvLayout;
use crate::layers::{Block, FeedForward, LatentAttention, Rotary};
use crate::weights::Weights;

pub const ARCHITECTURE: Architecture = Architecture {
    info: ArchInfo {
        model_type: "glm4_moe_lite",
        gguf_name: "deepseek2",
        chat_format: "glm-4.7",
        ..ArchInfo::DEFAULT
    },
    rotary: Some(|checkpoint| Rotary {
        dims: checkpoint.config.qk_rope_head_dim,
        interleaved: checkpoint.config.rope_interleave.unwrap_or(true),
    }),
    block,
};

fn block(w: &Weights, layout: &mut KvLayout) -> Result<Block> {
    Block::load(w, LatentAttention::load(w, layout, None)?, FeedForward::glm(w)?)
}
