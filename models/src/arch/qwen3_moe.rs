//! Qwen3 with a mixture of experts.

use super::architecture::Architecture;
use crate::checkpoint::ArchInfo;
use crate::error::Result;
use crate::kv_cache::KvLayout;
use crate::layers::{Block, FeedForward, GroupedAttention, QkNorm};
use crate::weights::{MixtureNames, Weights};

pub const ARCHITECTURE: Architecture = Architecture {
    info: ArchInfo {
        model_type: "qwen3_moe",
        gguf_name: "qwen3moe",
        chat_format: "qwen3",
        ..ArchInfo::DEFAULT
    },
    rotary: super::qwen3::ARCHITECTURE.rotary,
    block,
};

fn block(w: &Weights, layout: &mut KvLayout) -> Result<Block> {
    let c = w.config();
    let sparse = !c.mlp_only_layers.contains(&w.index())
        && (w.index() + 1).is_multiple_of(c.decoder_sparse_step.unwrap_or(1));
    // GGUF has no key for `norm_topk_prob`, and every published model has it on.
    let normalize = c.norm_topk_prob.unwrap_or(w.is_gguf());
    let mlp = if sparse {
        FeedForward::mixture(w, &MixtureNames::DEFAULT, c.moe_intermediate_size, normalize)?
    } else {
        FeedForward::dense(w)?
    };
    Block::load(w, GroupedAttention::load(w, layout, QkNorm::PerHead)?, mlp)
}
