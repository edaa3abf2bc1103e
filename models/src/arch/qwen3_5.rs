//! Qwen3.5, 3.6 and 3.8, dense: gated delta layers, with gated attention in every fourth.

use super::architecture::Architecture;
use crate::checkpoint::ArchInfo;
use crate::error::Result;
use crate::kv_cache::KvLayout;
use crate::layers::{Block, DeltaNet, FeedForward, GroupedAttention, Rotary};
use crate::weights::Weights;

pub const ARCHITECTURE: Architecture = Architecture {
    info: ArchInfo {
        model_type: "qwen3_5",
        gguf_name: "qwen35",
        chat_format: "qwen3.5",
        gguf_tensors: &[("post_attention_layernorm", "post_attention_norm")],
        end_of_turn: Some("<|im_end|>"),
        is_hybrid: true,
        has_zero_centered_norms: true,
        ..ArchInfo::DEFAULT
    },
    rotary: Some(|checkpoint| Rotary::leading(&checkpoint.config, 0.25, false)),
    block: |w, layout| block_with(w, layout, FeedForward::dense(w)?),
};

pub fn block_with(w: &Weights, layout: &mut KvLayout, mlp: FeedForward) -> Result<Block> {
    if w.config().is_recurrent(w.index()) {
        Block::load(w, DeltaNet::load(w, layout)?, mlp)
    } else {
        Block::load(w, GroupedAttention::gated(w, layout)?, mlp)
    }
}
