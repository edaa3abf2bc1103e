//! GLM-4-0414 and GLM-Z1: dense, with a norm on each side of attention and of the MLP.

use super::architecture::Architecture;
use crate::checkpoint::ArchInfo;
use crate::error::Result;
use crate::kv_cache::KvLayout;
use crate::layers::{Block, FeedForward, GroupedAttention, QkNorm, Rotary};
use crate::weights::Weights;

pub const ARCHITECTURE: Architecture = Architecture {
    info: ArchInfo {
        model_type: "glm4",
        gguf_name: "glm4",
        chat_format: "glm-4.5",
        gguf_tensors: &[
            ("post_self_attn_layernorm", "post_attention_norm"),
            ("post_mlp_layernorm", "post_ffw_norm"),
        ],
        ..ArchInfo::DEFAULT
    },
    rotary: Some(|checkpoint| Rotary::leading(&checkpoint.config, 0.5, true)),
    block,
};

fn block(w: &Weights, layout: &mut KvLayout) -> Result<Block> {
    let mut block = Block::load(w, GroupedAttention::load(w, layout, QkNorm::None)?, FeedForward::dense(w)?)?;
    let norm = |name| w.norm(name, w.config().hidden_size).map(Some);
    block.attention_output_norm = norm("post_self_attn_layernorm")?;
    block.mlp_output_norm = norm("post_mlp_layernorm")?;
    Ok(block)
}
