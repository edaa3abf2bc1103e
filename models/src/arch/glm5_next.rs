//! GLM-5.3-Flash: Kimi delta attention, with sparse latent attention in every fourth layer, on four residual streams.

use super::architecture::Architecture;
use super::glm_moe_dsa::has_indexer;
use crate::checkpoint::ArchInfo;
use crate::error::Result;
use crate::kv_cache::KvLayout;
use crate::layers::{Block, FeedForward, Indexer, KimiDelta, LatentAttention};
use crate::weights::Weights;

pub const ARCHITECTURE: Architecture = Architecture {
    info: ArchInfo {
        model_type: "glm5_next",
        gguf_name: "glm5-next",
        chat_format: "glm-5.3",
        is_hybrid: true,
        ..ArchInfo::DEFAULT
    },
    // The recurrent layers alone tell the order of the tokens.
    rotary: None,
    block,
};

fn block(w: &Weights, layout: &mut KvLayout) -> Result<Block> {
    let c = w.config();
    if c.qk_rope_head_dim != 0 {
        return Err(w.invalid("`qk_rope_head_dim` must be 0, as this architecture has no position embedding"));
    }
    // With one of these settings missing, the layers would still load, and compute something else.
    let given = [
        ("hc_mult", c.hc_mult > 0),
        ("index_kpool", c.index_kpool > 0),
        ("swiglu_limit", c.swiglu_limit.is_some()),
    ];
    if let Some((name, _)) = given.iter().find(|(_, is_given)| !is_given) {
        return Err(w.invalid(format!("`{name}` is missing")));
    }
    let mlp = FeedForward::glm(w)?;
    if c.is_recurrent(w.index()) {
        return Block::load(w, KimiDelta::load(w, layout)?, mlp);
    }
    let indexer = has_indexer(w).then(|| Indexer::load(w, layout)).transpose()?;
    Block::load(w, LatentAttention::with_inner_eps(w, layout, indexer, c.eps())?, mlp)
}
