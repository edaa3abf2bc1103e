//! Refuses GGUF metadata and tensors that change what the weights mean, and that no layer here reads.
//!
//! Such a file has the usual tensors, so it would load, and answer nonsense.

use ruminate_kernels::Format;
use serde_json::{Map, Value, json};

use super::header::GgufHeader;

/// Words in a key that say that activations must be transformed to match the weights, as in `prism.hadamard.*`.
const TRANSFORMS: &[&str] = &[
    "hadamard",
    "fwht",
    "wht",
    "quarot",
    "spinquant",
    "rotation",
    "rotated",
    "transform",
    "transformed",
    "transposed",
    "permutation",
    "permuted",
    "folded",
];

/// An architecture's keys that scale, cap or mask something. Zero means that they do not.
const OFF_AT_ZERO: &[&str] = &[
    "attn_logit_softcapping",
    "router_logit_softcapping",
    "final_logit_softcapping",
    "use_parallel_residual",
    "attention.scale",
    "attention.clamp_kqv",
    "attention.max_alibi_bias",
    "attention.temperature_scale",
    "rope.scaling.alpha",
];

/// Factors, which also change nothing at one.
const OFF_AT_ONE: &[&str] = &[
    "logit_scale",
    "embedding_scale",
    "residual_scale",
    "attention.output_scale",
    "attention.value_scale",
    "rope.scale_linear",
    "rope.scaling.attn_factor",
];

pub fn check_metadata(metadata: &Map<String, Value>, architecture: &str) -> Result<(), String> {
    if metadata.get("general.type").is_some_and(|kind| kind == "adapter") {
        return Err("this is a LoRA adapter, not a model; use a file that has it merged in".into());
    }
    if let Some((key, _)) = metadata.iter().find(|(key, value)| names_a_transform(key) && !is_off(value)) {
        return Err(format!(
            "`{key}` says that the weights are stored transformed, which is not supported; use a plain GGUF \
             of this model"
        ));
    }
    let has_scaling_type = metadata.contains_key(&format!("{architecture}.rope.scaling.type"));
    for (key, value) in metadata {
        let Some(setting) = key.strip_prefix(architecture).and_then(|rest| rest.strip_prefix('.')) else {
            continue;
        };
        let is_no_factor = is_off(value) || value.as_f64() == Some(1.0);
        let is_harmless = match setting {
            "attention.causal" => !is_off(value),
            // llama.cpp's two names for the usual layout.
            "tensor_data_layout" => [json!("reference"), json!("Meta AI original pth")].contains(value),
            // Without a type, llama.cpp scales linearly.
            "rope.scaling.factor" => has_scaling_type || is_no_factor,
            _ if OFF_AT_ZERO.contains(&setting) => is_off(value),
            _ if OFF_AT_ONE.contains(&setting) => is_no_factor,
            _ => true,
        };
        if !is_harmless {
            return Err(format!("`{key}` is {value}, which ruminate does not apply; use a file without it"));
        }
    }
    Ok(())
}

fn names_a_transform(key: &str) -> bool {
    let key = key.to_lowercase();
    let has = |words: &[&str]| key.split(['.', '_', '-']).any(|word| words.contains(&word));
    has(TRANSFORMS) && !has(&["vision", "tokenizer"])
}

fn is_off(value: &Value) -> bool {
    match value {
        Value::Bool(is_on) => !is_on,
        Value::String(text) => matches!(&*text.to_lowercase(), "" | "none" | "identity" | "false" | "off"),
        Value::Array(values) => values.is_empty(),
        number => number.as_f64() == Some(0.0),
    }
}

/// Refuses a file with a tensor that ruminate cannot read, or would silently ignore.
pub fn check_tensors(header: &GgufHeader) -> Result<(), String> {
    for tensor in header.tensors.iter().filter(|tensor| !tensor.name.contains(".nextn.")) {
        if tensor.name.starts_with("rope_f") {
            return Err(format!(
                "tensor {:?} asks for a RoPE scaling other than YaRN, which is not supported",
                tensor.name
            ));
        }
        if is_unapplied_scale_or_bias(&tensor.name) {
            return Err(format!(
                "tensor {:?} is a scale or a bias that ruminate does not apply; use a file without it",
                tensor.name
            ));
        }
        if let Err(kind) = &tensor.format {
            let known: Vec<_> =
                Format::ALL.iter().filter(|&&format| format != Format::Fp8).map(Format::to_string).collect();
            return Err(format!(
                "tensor {:?} has the type {kind}, which is not supported; use a file made of {}",
                tensor.name,
                known.join(", ")
            ));
        }
    }
    Ok(())
}

/// llama.cpp applies these tensors where a file has them. No layer here asks for one, so it would be ignored.
fn is_unapplied_scale_or_bias(tensor: &str) -> bool {
    let is_unread_bias = tensor == "output.bias" || (tensor.contains(".ffn_") && tensor.ends_with(".bias"));
    tensor.ends_with(".scale") || is_unread_bias
}
