//! The architectures. A new one is a file here and a line in the registry.

mod architecture;
mod glm4;
mod glm4_moe;
mod glm4_moe_lite;
mod glm5_next;
mod glm_moe_dsa;
mod llama;
mod minimax_m2;
mod qwen3;
mod qwen3_5;
mod qwen3_5_moe;
mod qwen3_moe;
mod smollm3;

use architecture::Architecture;

use crate::checkpoint::{ArchInfo, Checkpoint};

const ALL: &[&Architecture] = &[
    &glm4::ARCHITECTURE,
    &glm4_moe::ARCHITECTURE,
    &glm4_moe_lite::ARCHITECTURE,
    &glm5_next::ARCHITECTURE,
    &glm_moe_dsa::ARCHITECTURE,
    &llama::ARCHITECTURE,
    &minimax_m2::ARCHITECTURE,
    &qwen3::ARCHITECTURE,
    &qwen3_5::ARCHITECTURE,
    &qwen3_5_moe::ARCHITECTURE,
    &qwen3_moe::ARCHITECTURE,
    &smollm3::ARCHITECTURE,
];

/// What the readers of checkpoints need to know of each architecture.
pub fn supported() -> Vec<&'static ArchInfo> {
    ALL.iter().map(|architecture| &architecture.info).collect()
}

pub fn of(checkpoint: &Checkpoint) -> &'static Architecture {
    let found = ALL.iter().find(|architecture| architecture.info.model_type == checkpoint.model_type());
    found.expect("a checkpoint opens only if its architecture is here")
}
