//! SmolLM3: Llama, with no position embedding in some layers.

use super::architecture::Architecture;
use crate::checkpoint::ArchInfo;
use crate::error::Result;
use crate::kv_cache::KvLayout;
use crate::layers::{Block, FeedForward, GroupedAttention, QkNorm};
use crate::weights::Weights;

/// GGUF does not record which layers rotate, so llama.cpp assumes the published interval too.
const NO_ROPE_INTERVAL: usize = 4;

pub const ARCHITECTURE: Architecture = Architecture {
    info: ArchInfo {
        model_type: "smollm3",
        gguf_name: "smollm3",
        chat_format: "smollm3",
        ..ArchInfo::DEFAULT
    },
    rotary: super::llama::ARCHITECTURE.rotary,
    block,
};

fn block(w: &Weights, layout: &mut KvLayout) -> Result<Block> {
    let attention = GroupedAttention::load(w, layout, QkNorm::None)?;
    let attention = if rotates(w)? { attention } else { attention.without_rope() };
    Block::load(w, attention, FeedForward::dense(w)?)
}

fn rotates(w: &Weights) -> Result<bool> {
    let config = w.config();
    let Some(layers) = &config.no_rope_layers else {
        let interval = config.no_rope_layer_interval.unwrap_or(NO_ROPE_INTERVAL);
        return Ok(!(w.index() + 1).is_multiple_of(interval));
    };
    // Despite its name, the list has a 1 for each layer that does rotate.
    let entry = layers.get(w.index()).ok_or_else(|| w.invalid("`no_rope_layers` must list every layer"))?;
    Ok(*entry != 0)
}
