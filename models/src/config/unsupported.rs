//! Settings that would change a model's answers, and that no layer here reads.

use serde_json::Value;

pub fn refuse(json: &Value) -> Result<(), String> {
    if json["quantization"]["bits"].is_number() {
        return Err("these weights are quantised for MLX; use a GGUF of this model, or its original".into());
    }
    let supported = serde_json::json!({
        "hidden_act": ["silu", "swish"],
        "n_group": [0, 1],
        "moe_layer_freq": [1],
        "mlp_bias": [false],
        "use_sliding_window": [false],
        "indexer_rope_interleave": [true],
        "attn_output_gate": [true],
        "output_gate_type": ["silu", "swish"],
        "mtp_use_dedicated_embeddings": [false],
        "mhc": [true],
        "mla_use_nope": [true],
        "index_kpool_compress": [true],
        "index_kpool_always_select_tail": [true],
        "qk_norm_type": ["per_layer"],
        "shared_intermediate_size": [0],
        "scoring_func": ["sigmoid", "softmax"],
        "rope_parameters.rope_type": ["default", "none", "yarn"],
        "quantization_config.quant_method": ["fp8", "compressed-tensors"],
        "quantization_config.format": ["float-quantized"],
        "quantization_config.transform_config": [null, {}],
        "quantization_config.weight_block_size": [null, [128, 128]],
    });
    for (name, allowed) in supported.as_object().into_iter().flatten() {
        let value = json.pointer(&format!("/{}", name.replace('.', "/")));
        if let Some(value) = value
            && allowed.as_array().is_some_and(|allowed| !allowed.contains(value))
        {
            return Err(format!(
                "`{name}` is {value}, which is not supported; the supported values are {allowed}"
            ));
        }
    }
    match json.get("sliding_window") {
        Some(window) if json.get("use_sliding_window").is_none() && *window != 0 => {
            Err(format!("`sliding_window` is {window}, but only full attention is supported"))
        }
        _ => Ok(()),
    }
}
