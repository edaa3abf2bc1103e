//! GLM-4-0414, GLM-Z1, GLM-4.1V and 4.6V-Flash: dense, with a norm on each side of attention and of the MLP.

use super::architecture::Architecture;
use crate::checkpoint::ArchInfo;
use crate::error::Result;
use crate::kv_cache::KvLayout;
use crate::layers::{Block, FeedForward, GroupedAttention, QkNorm, Rotary};
use crate::weights::Weights;

pub const ARCHITECTURE: Architecture = Architecture {
    info: ArchInfo {
        model_type: "glm4",
        vision_types: &["glm4v"],
        gguf_name: "glm4",
        chat_format: "glm-4.5",
        gguf_tensors: &[
            ("post_self_attn_layernorm", "post_attention_norm"),
            ("post_mlp_layernorm", "post_ffw_norm"),
        ],
        ..ArchInfo::DEFAULT
    },
    rotary: Some(|checkpoint| {
        // For three axes, the GGUF converter reorders the rows of Q and K into halves.
        let has_halves = checkpoint.is_gguf() && checkpoint.config.rope_parameters.has_three_axes();
        Rotary::leading(&checkpoint.config, 0.5, !has_halves)
    }),
    block,
};

fn block(w: &Weights, layout: &mut KvLayout) -> Result<Block> {
    let mut block = Block::load(w, GroupedAttention::load(w, layout, QkNorm::None)?, FeedForward::dense(w)?)?;
    let norm = |name| w.norm(name, w.config().hidden_size).map(Some);
    block.attention_output_norm = norm("post_self_attn_layernorm")?;
    block.mlp_output_norm = norm("post_mlp_layernorm")?;
    Ok(block)
}
