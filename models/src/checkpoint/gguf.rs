//! GGUF checkpoints, translated into the names that safetensors checkpoints use.

use std::path::Path;

use ruminate_kernels::Format;
use serde_json::{Map, Value, json};

use super::contents::{Checkpoint, DraftLayerUse, GenerationConfig};
use super::gguf_header::{self, Header};
use super::gguf_tokenizer;
use super::names::{self, Names, Supported};
use super::tensors::{Tensors, map_file};
use crate::config::Config;
use crate::error::{Error, Result};

const TENSORS: &[(&str, &str)] = &[
    ("model.embed_tokens", "token_embd"),
    ("model.norm", "output_norm"),
    ("lm_head", "output"),
    ("input_layernorm", "attn_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.qkv_proj", "attn_qkv"),
    ("self_attn.o_proj", "attn_output"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("self_attn.q_a_proj", "attn_q_a"),
    ("self_attn.q_a_layernorm", "attn_q_a_norm"),
    ("self_attn.q_b_proj", "attn_q_b"),
    ("self_attn.kv_a_proj_with_mqa", "attn_kv_a_mqa"),
    ("self_attn.kv_a_layernorm", "attn_kv_a_norm"),
    ("self_attn.kv_b_proj", "attn_kv_b"),
    ("self_attn.k_b_proj", "attn_k_b"),
    ("self_attn.v_b_proj", "attn_v_b"),
    ("self_attn.indexer.wq_b", "indexer.attn_q_b"),
    ("self_attn.indexer.wk", "indexer.attn_k"),
    ("self_attn.indexer.k_norm", "indexer.k_norm"),
    ("self_attn.indexer.weights_proj", "indexer.proj"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.gate_up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
    ("mlp.gate", "ffn_gate_inp"),
    ("mlp.gate.e_score_correction_bias", "exp_probs_b.bias"),
    ("mlp.shared_experts.gate_proj", "ffn_gate_shexp"),
    ("mlp.shared_experts.up_proj", "ffn_up_shexp"),
    ("mlp.shared_experts.down_proj", "ffn_down_shexp"),
    ("experts.gate", "ffn_gate_exps"),
    ("experts.up", "ffn_up_exps"),
    ("experts.gate_up", "ffn_gate_up_exps"),
    ("experts.down", "ffn_down_exps"),
    ("enorm", "nextn.enorm"),
    ("hnorm", "nextn.hnorm"),
    ("eh_proj", "nextn.eh_proj"),
    ("shared_head.norm", "nextn.shared_head_norm"),
];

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
    ("n_routed_experts", "expert_count"),
    ("n_shared_experts", "expert_shared_count"),
    ("n_group", "expert_group_count"),
    ("num_experts_per_tok", "expert_used_count"),
    ("moe_intermediate_size", "expert_feed_forward_length"),
    ("first_k_dense_replace", "leading_dense_block_count"),
    ("norm_topk_prob", "expert_weights_norm"),
    ("routed_scaling_factor", "expert_weights_scale"),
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

/// The GGUF name of a tensor that a layer asks for.
pub fn tensor_name(names: &Names, layer: Option<usize>, name: &str) -> String {
    let suffix = [".weight", ".bias"].into_iter().find(|suffix| name.ends_with(suffix)).unwrap_or_default();
    let module = &name[..name.len() - suffix.len()];
    let renamed = names.gguf_tensors.iter().chain(TENSORS).find(|(ours, _)| *ours == module);
    let prefix = layer.map(|layer| format!("blk.{layer}.")).unwrap_or_default();
    format!("{prefix}{}{suffix}", renamed.map_or(module, |(_, theirs)| theirs))
}

/// For `stem-00002-of-00003.gguf`: the stem, 2 and 3.
pub fn split_of(name: &str) -> Option<(&str, usize, usize)> {
    let (front, count) = name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
    let (stem, part) = front.rsplit_once('-').filter(|(_, part)| part.len() == 5 && count.len() == 5)?;
    Some((stem, part.parse().ok()?, count.parse().ok().filter(|&count| count > 0)?))
}

/// Whether this is the first or only file of a language model.
pub fn begins_model(name: &str) -> bool {
    let file = name.rsplit('/').next().unwrap_or(name).to_lowercase();
    let is_importance_matrix = file.starts_with("imatrix") || file.ends_with("imatrix.gguf");
    // Later in a name, MTP means a whole model that has its draft layer too.
    let is_draft_head = file.starts_with("mtp-");
    let accessory = file.contains("mmproj") || is_importance_matrix || is_draft_head;
    file.ends_with(".gguf") && !accessory && split_of(name).is_none_or(|(_, part, _)| part == 1)
}

/// The names of all the files of the model that `name` belongs to.
pub fn parts(name: &str) -> Vec<String> {
    match split_of(name) {
        Some((stem, _, count)) => {
            (1..=count).map(|part| format!("{stem}-{part:05}-of-{count:05}.gguf")).collect()
        }
        None => vec![name.to_owned()],
    }
}

/// Says whether the tensors of one file can be honoured.
pub fn check_tensors(header: &Header) -> Result<(), String> {
    for tensor in header.tensors.iter().filter(|tensor| !tensor.name.contains(".nextn.")) {
        if tensor.name.starts_with("rope_f") {
            return Err(format!(
                "tensor {:?} asks for a RoPE scaling other than YaRN, which is not supported",
                tensor.name
            ));
        }
        if changes_a_product(&tensor.name) {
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

/// llama.cpp applies these where a file has them. No layer here asks for one, so its absence would go unnoticed.
fn changes_a_product(tensor: &str) -> bool {
    let is_unread_bias = tensor == "output.bias" || (tensor.contains(".ffn_") && tensor.ends_with(".bias"));
    tensor.ends_with(".scale") || is_unread_bias
}

/// Says whether the metadata can be honoured.
pub fn parse_config(
    metadata: &Map<String, Value>,
    supported: Supported,
) -> Result<(&'static Names, Config), String> {
    let name =
        metadata.get("general.architecture").and_then(Value::as_str).ok_or("it names no architecture")?;
    let names = names::find(supported, name, |names| names.gguf_name)?;
    gguf_tokenizer::dialect(metadata)?;
    let get = |key: &str| metadata.get(&format!("{name}.{key}"));
    let size = |key: &str| get(key).and_then(Value::as_u64);
    let renamed = |table: &[(&str, &str)]| -> Map<_, _> {
        table.iter().filter_map(|&(ours, theirs)| Some((ours.to_owned(), get(theirs)?.clone()))).collect()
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
        let kind = |full: &Value| if *full == true || *full == 1 { "full" } else { "shared" };
        set("indexer_types", kinds.iter().map(kind).collect());
    }
    if size("attention.kv_lora_rank").is_some() {
        // With the `_mla` keys there, the plain ones describe the cache instead of a head.
        let of_head = |key: &str| size(&format!("attention.{key}_mla")).or(size(&format!("attention.{key}")));
        let rotated = size("rope.dimension_count").unwrap_or(0);
        set("qk_rope_head_dim", rotated.into());
        set("qk_nope_head_dim", json!(of_head("key_length").and_then(|len| len.checked_sub(rotated))));
        set("v_head_dim", json!(of_head("value_length")));
    }
    Ok((names, Config::parse(json)?))
}

pub fn open(path: &Path, supported: Supported) -> Result<Checkpoint> {
    let place = path.display().to_string();
    let mut tensors = Tensors::new(place.clone(), Vec::new());
    let mut metadata = None;
    // It waits for the config's, as an unknown architecture explains an unknown tensor.
    let mut verdict = Ok(());
    let files = parts(&place);
    for file in &files {
        if !Path::new(file).exists() {
            return Err(Error::at(
                file,
                "this part of the model is missing; download all of its parts into one folder",
            ));
        }
        let bytes = map_file(Path::new(file))?;
        let header = gguf_header::parse(&bytes).map_err(|error| Error::at(file, error))?;
        verdict = verdict.and(check_tensors(&header).map_err(|cause| Error::at(file, cause)));
        bytes.release();
        tensors.begin_file(file.clone(), bytes);
        for tensor in header.tensors {
            tensors.add(tensor.name, tensor.format, tensor.dims, tensor.start, tensor.len)?;
        }
        metadata.get_or_insert(header.metadata);
    }
    let metadata = metadata.expect("a model has at least one file");
    let number = |key: &str| metadata.get(key).and_then(Value::as_u64);
    let blame = |cause| Error::at(&place, cause);
    if let Some(count) = number("split.count").filter(|&count| count > files.len() as u64) {
        return Err(blame(format!(
            "this is one of {count} parts; keep their names, which end in \
             -00001-of-{count:05}.gguf and so on"
        )));
    }

    let (names, mut config) = parse_config(&metadata, supported).map_err(blame)?;
    verdict?;
    if let Some(&[rows, _]) = tensors.dims("token_embd.weight") {
        config.vocab_size = config.vocab_size.max(rows.min(1 << 20));
    }
    let tokenizer = gguf_tokenizer::build(&metadata, config.vocab_size).map_err(blame)?;
    let token = |kind: &str| number(&format!("tokenizer.ggml.{kind}_token_id")).map(|id| id as u32);
    let text = |kind| {
        Some(String::from_utf8_lossy(tokenizer.token_bytes().get(token(kind)? as usize)?).into_owned())
    };
    let sampling = |key: &str| {
        metadata.get(&format!("general.sampling.{key}")).and_then(Value::as_f64).map(|value| value as f32)
    };
    Ok(Checkpoint {
        chat_template: metadata.get("tokenizer.chat_template").and_then(Value::as_str).map(str::to_owned),
        bos_token: text("bos"),
        eos_token: text("eos"),
        stop_tokens: ["eos", "eot", "eom"].into_iter().filter_map(token).collect(),
        generation: GenerationConfig {
            do_sample: None,
            temperature: sampling("temp"),
            top_p: sampling("top_p"),
            top_k: sampling("top_k").map(|k| k as i64),
            min_p: sampling("min_p"),
            repetition_penalty: sampling("penalty_repeat"),
        },
        tokenizer: tokenizer.into(),
        place,
        names,
        config,
        tensors,
        gguf: true,
        draft_shards: Vec::new(),
        draft_layer: DraftLayerUse::Skipped,
    })
}
