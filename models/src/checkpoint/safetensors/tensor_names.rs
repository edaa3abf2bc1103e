//! What safetensors checkpoints call their tensors.
//!
//! Layers ask by the names of a text-only GLM. A model with a vision tower nests those under another name, and
//! Qwen keeps its draft layer apart, under `mtp`.

use crate::checkpoint::tensors::Tensors;

const NESTED_PREFIXES: [&str; 2] = ["model.language_model.", "model.text_model."];

/// The draft layer's tensors outside its block, as Qwen calls them.
const QWEN_DRAFT_TENSORS: &[(&str, &str)] = &[
    ("enorm.", "mtp.pre_fc_norm_embedding."),
    ("hnorm.", "mtp.pre_fc_norm_hidden."),
    ("eh_proj.", "mtp.fc."),
    ("shared_head.norm.", "mtp.norm."),
];

/// The stored name of a tensor that a layer asks for. The draft layer's index is `layers`.
pub fn tensor_name(tensors: &Tensors, layers: usize, layer: Option<usize>, name: &str) -> String {
    let has_embedding = |prefix: &&str| tensors.contains(&format!("{prefix}embed_tokens.weight"));
    let prefix = NESTED_PREFIXES.into_iter().find(has_embedding).unwrap_or("model.");
    match layer {
        Some(layer) if layer == layers && tensors.contains("mtp.fc.weight") => {
            let renamed = |(glm_name, qwen_name): &(&str, &str)| {
                Some(format!("{qwen_name}{}", name.strip_prefix(glm_name)?))
            };
            QWEN_DRAFT_TENSORS.iter().find_map(renamed).unwrap_or_else(|| format!("mtp.layers.0.{name}"))
        }
        Some(layer) => format!("{prefix}layers.{layer}.{name}"),
        None => name.replacen("model.", prefix, 1),
    }
}

/// A vision tower's tensors are read and counted apart from the text model's.
pub fn is_vision(name: &str) -> bool {
    name.split('.').any(|part| matches!(part, "visual" | "vision_model" | "connector"))
}
