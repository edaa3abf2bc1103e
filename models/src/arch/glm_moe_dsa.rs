//! GLM-5 to 5.3: as GLM-4.7-Flash, but attention sees only the tokens that an indexer picks.

use super::architecture::Architecture;
use crate::checkpoint::ArchInfo;
use crate::error::Result;
use crate::kv_cache::KvLayout;
use crate::layers::{Block, FeedForward, Indexer, LatentAttention};
use crate::weights::Weights;

pub const ARCHITECTURE: Architecture = Architecture {
    info: ArchInfo {
        model_type: "glm_moe_dsa",
        gguf_name: "glm-dsa",
        chat_format: "glm-5",
        ..ArchInfo::DEFAULT
    },
    rotary: super::glm4_moe_lite::ARCHITECTURE.rotary,
    block,
};

fn block(w: &Weights, layout: &mut KvLayout) -> Result<Block> {
    let indexer = has_indexer(w).then(|| Indexer::load(w, layout)).transpose()?;
    Block::load(w, LatentAttention::load(w, layout, indexer)?, FeedForward::glm(w)?)
}

/// A layer without an indexer reuses the selection of the last layer that has one.
pub fn has_indexer(w: &Weights) -> bool {
    let c = w.config();
    let layer = w.index();
    // No list covers the draft layer. Without an indexer it attends to all, as no layer comes before it.
    if layer == c.num_hidden_layers {
        return w.has("self_attn.indexer.wk.weight");
    }
    if let Some(kinds) = &c.indexer_types {
        return kinds.get(layer).is_none_or(|kind| kind == "full");
    }
    if let Some(pattern) = &c.index_topk_pattern {
        return pattern.as_bytes().get(layer) != Some(&b'S');
    }
    // Early GGUF files of GLM-5.2 do not say; only its context length tells it from GLM-5.1.
    let is_glm_5_2 = w.is_gguf() && !c.pools_keys() && c.max_position_embeddings >= 1 << 20;
    let every = c.index_topk_freq.unwrap_or(if is_glm_5_2 { 4 } else { 1 });
    let from = c.index_skip_topk_offset.unwrap_or(if is_glm_5_2 { 3 } else { 2 });
    (layer + 1).saturating_sub(from).is_multiple_of(every.max(1))
}
