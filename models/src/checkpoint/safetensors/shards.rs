//! Which files and tensors of a safetensors checkpoint are read.

use std::collections::BTreeSet;

use ruminate_kernels::Format;
use serde_json::Value;

use super::tensor_names::is_vision;
use crate::checkpoint::tensors::layer_of;

pub const INDEX: &str = "model.safetensors.index.json";

/// The files other than weights that are read if they exist.
pub const SMALL_FILES: [&str; 9] = [
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
    "tokenizer.json",
    INDEX,
];

/// The files in which an index lists the text model, or the single one.
pub fn weight_files(index: &Value) -> BTreeSet<&str> {
    files_with(index, |name| !is_vision(name))
}

/// The same for the vision tower.
pub fn tower_files(index: &Value) -> BTreeSet<&str> {
    files_with(index, is_vision)
}

fn files_with(index: &Value, is_wanted: fn(&str) -> bool) -> BTreeSet<&str> {
    match index["weight_map"].as_object() {
        Some(map) => {
            map.iter().filter(|(name, _)| is_wanted(name)).filter_map(|(_, file)| file.as_str()).collect()
        }
        None => ["model.safetensors"].into(),
    }
}

/// A shard that holds only the draft layer may be left out.
pub fn is_needed(index: &Value, file: &str, layers: usize) -> bool {
    let tensors = index["weight_map"].as_object().into_iter().flatten();
    let mut in_file = tensors.filter(|(name, shard)| *shard == file && !is_vision(name));
    index.is_null() || in_file.any(|(name, _)| layer_of(name, layers).is_none_or(|layer| layer < layers))
}

/// A tensor's format. An unreadable type is an error, or `None` if a model of this many layers can do without it.
pub fn tensor_format(name: &str, dtype: &str, layers: usize) -> Result<Option<Format>, String> {
    let is_weight = ["weight", "_proj", "experts"].iter().any(|word| name.contains(word));
    let is_draft_layer = layer_of(name, layers).is_some_and(|layer| layer >= layers);
    match dtype {
        "F32" => Ok(Some(Format::F32)),
        "F16" => Ok(Some(Format::F16)),
        "BF16" => Ok(Some(Format::BF16)),
        "F8_E4M3" => Ok(Some(Format::Fp8)),
        _ if !is_weight || is_draft_layer => Ok(None),
        _ => Err(format!(
            "tensor {name:?} has the type {dtype}, which is not supported; for weights that are packed, as in \
             NVFP4, MXFP4, AWQ or GPTQ, use a GGUF of this model, or its original"
        )),
    }
}
