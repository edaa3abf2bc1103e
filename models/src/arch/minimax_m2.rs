//! MiniMax-M2: a mixture of experts in every layer, and one norm across all heads.

use super::architecture::Architecture;
use crate::checkpoint::ArchInfo;
use crate::error::Result;
use crate::kv_cache::KvLayout;
use crate::layers::{Block, FeedForward, GroupedAttention, QkNorm, Rotary};
use crate::weights::{MixtureNames, Weights};

pub const ARCHITECTURE: Architecture = Architecture {
    info: ArchInfo {
        model_type: "minimax_m2",
        gguf_name: "minimax-m2",
        chat_format: "minimax-m2",
        gguf_tensors: &[(MIXTURE.gate, "ffn_gate_inp"), (MIXTURE.bias, "exp_probs_b.bias")],
        ..ArchInfo::DEFAULT
    },
    rotary: Some(|checkpoint| Rotary::leading(&checkpoint.config, 1.0, false)),
    block,
};

fn block(w: &Weights, layout: &mut KvLayout) -> Result<Block> {
    let mlp = FeedForward::mixture(w, &MIXTURE, w.config().intermediate_size, true)?;
    Block::load(w, GroupedAttention::load(w, layout, QkNorm::AcrossHeads)?, mlp)
}

const MIXTURE: MixtureNames = MixtureNames {
    gate: "block_sparse_moe.gate",
    bias: "block_sparse_moe.e_score_correction_bias",
    experts: "block_sparse_moe.experts",
    parts: ["w1", "w3", "w2"],
};
