//! The settings of models in which some layers keep a recurrent state instead of attending.

use serde_json::{Map, Value};

const RECURRENT_TYPE: &str = "linear_attention";
/// GLM's attention layers are sparse, whichever of these types they are listed as.
const ATTENTION_TYPES: [&str; 3] = ["full_attention", "deepseek_sparse_attention", "indexed_attention"];
const DEFAULT_INTERVAL: usize = 4;

/// The keys that GLM nests in `linear_attn_config`, each with its name at the top level.
const NESTED_KEYS: [(&str, &str); 4] = [
    ("num_heads", "linear_num_heads"),
    ("head_dim", "linear_head_dim"),
    ("short_conv_kernel_size", "linear_conv_kernel_dim"),
    ("gate_lower_bound", "linear_lower_bound"),
];

/// GLM has one setting where Qwen has one for keys and one for values.
const SHARED_KEYS: [(&str, [&str; 2]); 2] = [
    ("linear_num_heads", ["linear_num_key_heads", "linear_num_value_heads"]),
    ("linear_head_dim", ["linear_key_head_dim", "linear_value_head_dim"]),
];

/// Brings both families' settings to the same names.
pub fn normalize(json: &mut Map<String, Value>) {
    let nested = json.remove("linear_attn_config").unwrap_or_default();
    for (inner, outer) in NESTED_KEYS {
        if !nested[inner].is_null() {
            json.insert(outer.into(), nested[inner].clone());
        }
    }
    for (one, both) in SHARED_KEYS {
        if let Some(value) = json.remove(one) {
            json.extend(both.map(|key| (key.to_owned(), value.clone())));
        }
    }
    // Qwen's axes always take turns, which GGUF has no key for.
    if let Some(Value::Object(rope)) = json.get_mut("rope_parameters") {
        rope.insert("mrope_interleaved".into(), true.into());
    }
}

/// Refuses the settings that only a hybrid's layers read.
pub fn refuse_in_non_hybrid(json: &mut Map<String, Value>) -> Result<(), String> {
    let kinds = json.get("layer_types").and_then(Value::as_array);
    if kinds.is_some_and(|kinds| kinds.iter().any(|kind| kind == RECURRENT_TYPE)) {
        return Err(format!(
            "`layer_types` has {RECURRENT_TYPE:?}, which this architecture does not support"
        ));
    }
    for key in ["hc_mult", "index_kpool"] {
        if let Some(value) = json.remove(key).filter(|value| *value != 1) {
            return Err(format!("`{key}` is {value}, but this architecture supports only 1"));
        }
    }
    Ok(())
}

/// Whether each layer is recurrent: as listed, or else all but the last of each interval.
pub fn recurrent_layers(
    kinds: Option<&[String]>,
    interval: Option<usize>,
    layers: usize,
) -> Result<Vec<bool>, String> {
    let is_recurrent = |layer: usize| {
        let Some(kinds) = kinds else {
            return Ok(!(layer + 1).is_multiple_of(interval.unwrap_or(DEFAULT_INTERVAL)));
        };
        match kinds.get(layer).map(String::as_str) {
            Some(RECURRENT_TYPE) => Ok(true),
            Some(kind) if ATTENTION_TYPES.contains(&kind) => Ok(false),
            Some(kind) => Err(format!(
                "`layer_types` has {kind:?}, which is not supported; the supported ones are {RECURRENT_TYPE}, {}",
                ATTENTION_TYPES.join(", ")
            )),
            None => Err(format!("`layer_types` lists {} layers, but must list all {layers}", kinds.len())),
        }
    };
    let recurrent = (0..layers).map(is_recurrent).collect::<Result<Vec<_>, _>>()?;
    if !recurrent.contains(&false) {
        return Err(
            "no layer attends, which is not supported; check `layer_types` and `full_attention_interval`"
                .into(),
        );
    }
    Ok(recurrent)
}
