//! Qwen3.5, 3.6 and 3.8 with a mixture of experts in every layer, beside a shared one that has a gate.

use super::architecture::Architecture;
use super::qwen3_5;
use crate::checkpoint::ArchInfo;
use crate::error::Result;
use crate::kv_cache::KvLayout;
use crate::layers::{Block, FeedForward};
use crate::weights::Weights;

pub const ARCHITECTURE: Architecture = Architecture {
    info: ArchInfo { model_type: "qwen3_5_moe", gguf_name: "qwen35moe", ..qwen3_5::ARCHITECTURE.info },
    rotary: qwen3_5::ARCHITECTURE.rotary,
    block,
};

fn block(w: &Weights, layout: &mut KvLayout) -> Result<Block> {
    let c = w.config();
    if c.norm_topk_prob == Some(false) {
        return Err(w.invalid("`norm_topk_prob` is false, but this architecture always normalises"));
    }
    let gate = w.stored("mlp.shared_expert_gate", 1, c.hidden_size)?;
    let shared = w.gated_mlp("mlp.shared_expert", c.shared_expert_intermediate_size)?;
    let mlp = FeedForward::with_shared_expert(w, shared.with_output_gate(w.backend(), &gate)?)?;
    qwen3_5::block_with(w, layout, mlp)
}
