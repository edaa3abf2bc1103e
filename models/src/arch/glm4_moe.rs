//! GLM-4.5, 4.5-Air, 4.6, 4.7, 4.5V and 4.6V: grouped-query attention and a mixture of experts.

use super::architecture::Architecture;
use crate::checkpoint::ArchInfo;
use crate::error::Result;
use crate::kv_cache::KvLayout;
use crate::layers::{Block, FeedForward, GroupedAttention, QkNorm, Rotary};
use crate::weights::Weights;

pub const ARCHITECTURE: Architecture = Architecture {
    info: ArchInfo {
        model_type: "glm4_moe",
        vision_types: &["glm4v_moe"],
        gguf_name: "glm4moe",
        chat_format: "glm-4.7",
        gguf_tensors: &[("post_attention_layernorm", "post_attention_norm")],
        ..ArchInfo::DEFAULT
    },
    rotary: Some(|checkpoint| Rotary::leading(&checkpoint.config, 0.5, false)),
    block,
};

fn block(w: &Weights, layout: &mut KvLayout) -> Result<Block> {
    // GGUF has no key for `use_qk_norm`.
    let normed = w.config().use_qk_norm || w.has("self_attn.q_norm.weight");
    let attention = GroupedAttention::load(w, layout, if normed { QkNorm::PerHead } else { QkNorm::None })?;
    Block::load(w, attention, FeedForward::glm(w)?)
}
