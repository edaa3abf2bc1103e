//! The architectures. A new one is a file here and a line in the registry.

mod glm4;
mod glm4_moe;
mod glm4_moe_lite;
mod glm_moe_dsa;
mod llama;
mod minimax_m2;
mod qwen3;
mod qwen3_moe;
mod smollm3;

use crate::kv_cache::KvLayout;
use crate::layers::{Block, Rotary};
use crate::weights::Weights;
use crate::{Checkpoint, Result};

const ALL: &[&Architecture] = &[
    &glm4::ARCHITECTURE,
    &glm4_moe::ARCHITECTURE,
    &glm4_moe_lite::ARCHITECTURE,
    &glm_moe_dsa::ARCHITECTURE,
    &llama::ARCHITECTURE,
    &minimax_m2::ARCHITECTURE,
    &qwen3::ARCHITECTURE,
    &qwen3_moe::ARCHITECTURE,
    &smollm3::ARCHITECTURE,
];

pub struct Architecture {
    /// Its name in `config.json`.
    pub model_type: &'static str,
    /// Its name in GGUF.
    pub gguf_name: &'static str,
    /// The chat format of a checkpoint that ships no template.
    pub chat_format: &'static str,
    /// The tensors of a block whose GGUF names are not the usual ones.
    pub gguf_tensors: &'static [(&'static str, &'static str)],
    pub rotary: fn(&Checkpoint) -> Rotary,
    pub block: fn(&Weights, &mut KvLayout) -> Result<Block>,
}

impl Architecture {
    /// Looks `name` up by `spelling`, one of the two name fields.
    pub fn find(name: &str, spelling: fn(&Self) -> &'static str) -> Result<&'static Self, String> {
        ALL.iter().copied().find(|architecture| spelling(architecture) == name).ok_or_else(|| {
            let known: Vec<_> = ALL.iter().map(|architecture| spelling(architecture)).collect();
            format!("the architecture {name:?} is not supported; the supported ones are {}", known.join(", "))
        })
    }
}
