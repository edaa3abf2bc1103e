//! GGUF metadata, translated into the settings of a `config.json`.

use serde_json::{Map, Value, json};

use super::{tokenizer, unsupported};
use crate::checkpoint::arch_info::{self, ArchInfo, SupportedArchs};
use crate::config::Config;

/// Names that other converters gave an architecture, each with llama.cpp's.
const ARCHITECTURE_ALIASES: &[(&str, &str)] = &[("glm5next", "glm5-next"), (OLLAMA_GLM_FLASH, "deepseek2")];
const OLLAMA_GLM_FLASH: &str = "glm4moelite";

const SETTINGS: &[(&str, &str)] = &[
    ("max_position_embeddings", "context_length"),
    ("hidden_size", "embedding_length"),
    ("intermediate_size", "feed_forward_length"),
    ("num_attention_heads", "attention.head_count"),
    ("num_key_value_heads", "attention.head_count_kv"),
    ("head_dim", "attention.key_length"),
    ("sliding_window", "attention.sliding_window"),
    ("rms_norm_eps", "attention.layer_norm_rms_epsilon"),
    ("rotary_dim", "rope.dimension_count"),
    ("q_lora_rank", "attention.q_lora_rank"),
    ("kv_lora_rank", "attention.kv_lora_rank"),
    ("index_n_heads", "attention.indexer.head_count"),
    ("index_head_dim", "attention.indexer.key_length"),
    ("index_topk", "attention.indexer.top_k"),
    ("index_kpool", "attention.indexer.kpool"),
    ("index_kpool_always_select_tail", "attention.indexer.kpool_select_tail"),
    ("n_routed_experts", "expert_count"),
    ("n_shared_experts", "expert_shared_count"),
    ("n_group", "expert_group_count"),
    ("num_experts_per_tok", "expert_used_count"),
    ("moe_intermediate_size", "expert_feed_forward_length"),
    ("shared_expert_intermediate_size", "expert_shared_feed_forward_length"),
    ("first_k_dense_replace", "leading_dense_block_count"),
    ("norm_topk_prob", "expert_weights_norm"),
    ("norm_topk_prob", "norm_top_k_prob"),
    ("routed_scaling_factor", "expert_weights_scale"),
    ("full_attention_interval", "full_attention_interval"),
    ("linear_conv_kernel_dim", "ssm.conv_kernel"),
    ("linear_num_key_heads", "ssm.group_count"),
    ("linear_num_value_heads", "ssm.time_step_rank"),
    ("linear_key_head_dim", "ssm.state_size"),
    ("linear_head_dim", "kda.head_dim"),
    ("linear_lower_bound", "kda.gate_lower_bound"),
    ("hc_mult", "hyper_connection.count"),
    ("hc_sinkhorn_iters", "hyper_connection.sinkhorn_iterations"),
    ("hc_eps", "hyper_connection.epsilon"),
];

const ROPE_SETTINGS: &[(&str, &str)] = &[
    ("rope_theta", "rope.freq_base"),
    ("mrope_section", "rope.dimension_sections"),
    ("rope_type", "rope.scaling.type"),
    ("factor", "rope.scaling.factor"),
    ("original_max_position_embeddings", "rope.scaling.original_context_length"),
    ("attention_factor", "rope.scaling.yarn_attn_factor"),
    ("beta_fast", "rope.scaling.yarn_beta_fast"),
    ("beta_slow", "rope.scaling.yarn_beta_slow"),
    ("truncate", "rope.scaling.yarn_truncate"),
];

/// Finds the architecture and its config, or says which setting is not supported.
pub fn parse(
    metadata: &Map<String, Value>,
    supported: SupportedArchs,
) -> Result<(&'static ArchInfo, Config), String> {
    let name =
        metadata.get("general.architecture").and_then(Value::as_str).ok_or("it names no architecture")?;
    let canonical_name =
        ARCHITECTURE_ALIASES.iter().find(|(other, _)| *other == name).map_or(name, |(_, usual)| usual);
    let arch = arch_info::find(supported, canonical_name, |arch| arch.gguf_name)?;
    unsupported::check_metadata(metadata, name)?;
    tokenizer::pre_tokenizer(metadata)?;
    let get = |key: &str| metadata.get(&format!("{name}.{key}"));
    let size = |key: &str| get(key).and_then(Value::as_u64);
    let renamed = |table: &[(&str, &str)]| -> Map<_, _> {
        table
            .iter()
            .filter_map(|&(config_key, gguf_key)| Some((config_key.to_owned(), get(gguf_key)?.clone())))
            .collect()
    };
    let mut json = renamed(SETTINGS);
    let mut rope = renamed(ROPE_SETTINGS);
    if let Some(tenth) = get("rope.scaling.yarn_log_multiplier").and_then(Value::as_f64) {
        rope.extend(["mscale", "mscale_all_dim"].map(|key| (key.to_owned(), json!(10.0 * tenth))));
    }
    let mut set = |key: &str, value: Value| json.insert(key.into(), value);
    set("rope_parameters", rope.into());
    set("vocab_size", json!(metadata.get("tokenizer.ggml.tokens").and_then(Value::as_array).map(Vec::len)));
    let layers =
        size("block_count").and_then(|count| count.checked_sub(size("nextn_predict_layers").unwrap_or(0)));
    set("num_hidden_layers", json!(layers));
    let scoring = match size("expert_gating_func") {
        None | Some(0) => Value::Null,
        Some(1) => "softmax".into(),
        Some(2) => "sigmoid".into(),
        Some(other) => other.into(),
    };
    set("scoring_func", scoring);
    if let Some(kinds) = get("attention.indexer.types").and_then(Value::as_array) {
        let kind = |full: &Value| if is_set(full) { "full" } else { "shared" };
        set("indexer_types", kinds.iter().map(kind).collect());
    }
    set("swiglu_limit", swiglu_limit([get("swiglu_clamp_exp"), get("swiglu_clamp_shexp")])?);
    if size("attention.kv_lora_rank").is_some() {
        json.extend(latent_settings(name, size));
    }
    if arch.is_hybrid {
        json.extend(recurrent_settings(get));
    }
    let mut config = Config::parse(json, arch.is_hybrid)?;
    // Converters reorder the value heads unless the file says otherwise.
    config.has_tiled_value_heads = get("ssm.v_head_reordered").is_none_or(is_set);
    Ok((arch, config))
}

fn is_set(flag: &Value) -> bool {
    *flag == true || *flag == 1
}

/// GGUF lists the limit for each layer, and for routed and shared experts apart. Zero stands for no limit.
fn swiglu_limit(lists: [Option<&Value>; 2]) -> Result<Value, String> {
    let mut limits = Vec::new();
    for list in lists {
        match list {
            Some(Value::Array(each)) => limits.extend(each.iter().map(Value::as_f64)),
            one => limits.push(one.map_or(Some(0.0), Value::as_f64)),
        }
    }
    limits.dedup();
    match limits[..] {
        [Some(limit)] => Ok(json!((limit != 0.0).then_some(limit))),
        _ => Err("`swiglu_clamp_exp` and `swiglu_clamp_shexp` must give one limit for all layers".into()),
    }
}

/// The widths of a head of latent attention.
fn latent_settings(architecture: &str, size: impl Fn(&str) -> Option<u64>) -> Map<String, Value> {
    // With the `_mla` keys there, the plain ones describe the cache instead of a head. ollama swaps them.
    let head_width = |key: &str| {
        let mla = size(&format!("attention.{key}_mla")).filter(|_| architecture != OLLAMA_GLM_FLASH);
        mla.or(size(&format!("attention.{key}")))
    };
    let rope_dim = size("rope.dimension_count").unwrap_or(0);
    let nope_dim = head_width("key_length").and_then(|width| width.checked_sub(rope_dim));
    Map::from_iter([
        ("qk_rope_head_dim".into(), json!(rope_dim)),
        ("qk_nope_head_dim".into(), json!(nope_dim)),
        ("v_head_dim".into(), json!(head_width("value_length"))),
    ])
}

/// The settings of recurrent layers that need more than a new name.
fn recurrent_settings<'a>(get: impl Fn(&str) -> Option<&'a Value>) -> Map<String, Value> {
    let size = |key: &str| get(key).and_then(Value::as_u64);
    let list = |key: &str| get(key).and_then(Value::as_array);
    let kind = |is_recurrent: bool| if is_recurrent { "linear_attention" } else { "full_attention" };
    let mut json = Map::new();
    // A recurrent layer has no KV heads.
    if let Some(heads) = list("attention.head_count_kv") {
        if heads.contains(&json!(0)) {
            json.insert("layer_types".into(), heads.iter().map(|heads| kind(*heads == 0)).collect());
        }
        json.insert("num_key_value_heads".into(), json!(heads.iter().filter_map(Value::as_u64).max()));
    }
    if let Some(flags) = list("attention.recurrent_layers") {
        json.insert("layer_types".into(), flags.iter().map(|flag| kind(is_set(flag))).collect());
    }
    if let (Some(width), Some(heads)) = (size("ssm.inner_size"), size("ssm.time_step_rank")) {
        json.insert("linear_value_head_dim".into(), json!(width.checked_div(heads)));
    }
    if get("kda.head_dim").is_some() {
        json.insert("linear_num_heads".into(), json!(size("attention.head_count")));
    }
    json
}
