//! The forms in which hybrid models are published, and what their files must say.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use candle_core::quantized::gguf_file::Value as MetaValue;
use candle_core::{D, DType, Tensor};
use ruminate_models::Checkpoint;
use serde_json::{Value, json};

use crate::support::files::{
    CheckpointCopy, Gguf, HYBRID_DENSE, HYBRID_GLM, HYBRID_MOE, checkpoint, path_str, read_json, write_files,
};
use crate::support::reference::assert_matches;
use crate::support::server::{Server, assert_contains, ruminate};

fn assert_gguf_matches(gguf: &Gguf, name: &str) {
    assert_matches(&write_files(&[("model.gguf".into(), gguf.bytes())]).1, name);
}

fn prompt_logprobs(model: &Path, name: &str) -> Vec<f64> {
    let prompt = &read_json(&checkpoint(name).join("expected.json"))["prompt"];
    let request = json!({"prompt": prompt, "max_tokens": 1, "temperature": 0, "echo": true, "logprobs": 0});
    let reply =
        Server::start(&["--model", path_str(model), "--dtype", "f32"]).post("/v1/completions", request);
    let logprobs = reply["choices"][0]["logprobs"]["token_logprobs"].as_array().unwrap();
    logprobs.iter().filter_map(Value::as_f64).collect()
}

#[test]
fn a_release_without_a_vision_tower_has_a_flat_config_and_plain_names() {
    let copy = CheckpointCopy::of(&checkpoint(HYBRID_MOE)).edit_tensors(|tensors| {
        let of_text = tensors.drain().filter(|(name, _)| !name.contains("visual"));
        *tensors = of_text.map(|(name, tensor)| (name.replace("language_model.", ""), tensor)).collect();
    });
    let copy = copy.edit_json("config.json", |config| {
        *config = config["text_config"].take();
        // `full_attention_interval` says the same.
        config["layer_types"] = Value::Null;
    });
    assert_matches(copy.folder(), HYBRID_MOE);
}

#[test]
fn the_outer_config_may_tie_the_head_to_the_embedding() {
    let tied = CheckpointCopy::of(&checkpoint(HYBRID_DENSE))
        .edit_tensors(|tensors| _ = tensors.remove("lm_head.weight"))
        .edit_json("config.json", |config| config["tie_word_embeddings"] = true.into());
    let copied = CheckpointCopy::of(&checkpoint(HYBRID_DENSE)).edit_tensors(|tensors| {
        let embedding = tensors["model.language_model.embed_tokens.weight"].clone();
        tensors.insert("lm_head.weight".into(), embedding);
    });
    assert_eq!(prompt_logprobs(tied.folder(), HYBRID_DENSE), prompt_logprobs(copied.folder(), HYBRID_DENSE));
}

#[test]
fn the_shards_of_the_vision_tower_and_the_draft_layer_need_not_be_there() {
    let copy = CheckpointCopy::of(&checkpoint(HYBRID_DENSE)).sharded(|name| match name {
        _ if name.starts_with("model.visual.") => "vision.safetensors",
        _ if name.starts_with("mtp.") => "mtp.safetensors",
        _ => "text.safetensors",
    });
    fs::remove_file(copy.file("vision.safetensors")).unwrap();
    Server::start(&["--model", path_str(copy.folder()), "--draft", "mtp"]);
    fs::remove_file(copy.file("mtp.safetensors")).unwrap();
    assert_matches(copy.folder(), HYBRID_DENSE);
}

#[test]
fn qwens_experts_may_come_one_by_one() {
    let copy = CheckpointCopy::of(&checkpoint(HYBRID_MOE)).edit_tensors(|tensors| {
        let stacked = tensors.keys().filter_map(|name| name.strip_suffix(".gate_up_proj"));
        let mixtures: Vec<String> = stacked.map(str::to_owned).collect();
        assert!(!mixtures.is_empty());
        for mixture in mixtures {
            let mut stacks = tensors.remove(&format!("{mixture}.gate_up_proj")).unwrap().chunk(2, 1).unwrap();
            stacks.push(tensors.remove(&format!("{mixture}.down_proj")).unwrap());
            for (part, stack) in ["gate", "up", "down"].into_iter().zip(stacks) {
                for expert in 0..stack.dim(0).unwrap() {
                    let weight = stack.get(expert).unwrap().force_contiguous().unwrap();
                    tensors.insert(format!("{mixture}.{expert}.{part}_proj.weight"), weight);
                }
            }
        }
    });
    assert_matches(copy.folder(), HYBRID_MOE);
}

/// A weight's FP8 codes, a scale for each `block_rows` rows of each matrix in it, and the values they stand for.
fn to_fp8(weight: &Tensor, block_rows: usize) -> candle_core::Result<[Tensor; 3]> {
    let weight = weight.to_dtype(DType::F32)?;
    let row_axis = weight.rank() - 2;
    let rows = weight.dim(row_axis)?;
    let mut blocks = Vec::new();
    for start in (0..rows).step_by(block_rows) {
        let block = weight.narrow(row_axis, start, block_rows.min(rows - start))?;
        let scale = (block.abs()?.max_keepdim(D::Minus1)?.max_keepdim(row_axis)? / 400.0)?;
        let codes = block.broadcast_div(&scale)?.to_dtype(DType::F8E4M3)?.to_dtype(DType::F32)?;
        let values = codes.broadcast_mul(&scale)?;
        blocks.push([codes, scale, values]);
    }
    let join =
        |part: usize| Tensor::cat(&blocks.iter().map(|block| &block[part]).collect::<Vec<_>>(), row_axis);
    Ok([join(0)?.to_dtype(DType::F8E4M3)?, join(1)?, join(2)?])
}

#[test]
fn fp8_weights_give_what_their_values_give() {
    // No matrix here has more than 128 columns.
    let is_rounded =
        |name: &str| ["in_proj_qkv", "q_proj", "experts."].iter().any(|part| name.contains(part));
    for (name, block_rows, suffix) in
        [(HYBRID_MOE, 128, "_scale_inv"), (HYBRID_MOE, 1, "_scale"), (HYBRID_GLM, 128, "_scale_inv")]
    {
        let mut stored = HashMap::new();
        let plain = CheckpointCopy::of(&checkpoint(name)).edit_tensors(|tensors| {
            for (name, tensor) in tensors.iter_mut().filter(|(name, _)| is_rounded(name)) {
                let [codes, scales, values] = to_fp8(tensor, block_rows).unwrap();
                stored.insert(name.clone(), codes);
                stored.insert(format!("{name}{suffix}"), scales);
                *tensor = values;
            }
        });
        assert!(!stored.is_empty());
        let fp8 = CheckpointCopy::of(&checkpoint(name)).edit_tensors(|tensors| tensors.extend(stored));
        let fp8 = fp8.edit_json("config.json", |config| {
            config["quantization_config"] = json!({"quant_method": "fp8"})
        });
        let expected = prompt_logprobs(plain.folder(), name);
        let actual = prompt_logprobs(fp8.folder(), name);
        assert_eq!(actual.len(), 150);
        for (actual, expected) in actual.into_iter().zip(expected) {
            assert!(
                (actual - expected).abs() < 2e-3,
                "{name}, {block_rows} rows a scale: {actual} for {expected}"
            );
        }
    }
}

#[test]
fn a_dense_gguf_may_keep_its_projections_apart_and_not_list_its_recurrent_layers() {
    let mut gguf = Gguf::of(HYBRID_DENSE);
    for layer in [0, 2, 4] {
        for (joined, first, second, first_rows) in
            [("attn_qkv_gate", "attn_qkv", "attn_gate", 320), ("ssm_beta_alpha", "ssm_beta", "ssm_alpha", 6)]
        {
            let name = |module| format!("blk.{layer}.{module}.weight");
            let both = gguf.tensors.remove(&name(joined)).unwrap();
            let second_rows = both.dim(0).unwrap() - first_rows;
            for (module, start, rows) in [(first, 0, first_rows), (second, first_rows, second_rows)] {
                gguf.tensors
                    .insert(name(module), both.narrow(0, start, rows).unwrap().force_contiguous().unwrap());
            }
        }
    }
    gguf.metadata.remove("qwen35.attention.recurrent_layers").unwrap();
    assert_gguf_matches(&gguf, HYBRID_DENSE);
}

#[test]
fn glms_gguf_may_have_the_other_architecture_name_and_fewer_keys() {
    let mut gguf = Gguf::of(HYBRID_GLM);
    // GLM-5.2's length, which must not be taken to mean that layers share indexers.
    gguf.set("glm5-next.context_length", 1 << 20);
    let kept = gguf
        .metadata
        .drain()
        .filter(|(key, _)| !key.ends_with("select_tail") && !key.ends_with("indexer.types"));
    gguf.metadata = kept.map(|(key, value)| (key.replace("glm5-next", "glm5next"), value)).collect();
    gguf.metadata.insert("general.architecture".into(), MetaValue::String("glm5next".into()));
    assert_gguf_matches(&gguf, HYBRID_GLM);
}

fn list<'a>(gguf: &'a mut Gguf, key: &str) -> &'a mut Vec<MetaValue> {
    let Some(MetaValue::Array(list)) = gguf.metadata.get_mut(key) else { panic!("{key} is no list") };
    list
}

fn open(gguf: &Gguf) -> Checkpoint {
    Checkpoint::open(path_str(&write_files(&[("model.gguf".into(), gguf.bytes())]).1)).unwrap()
}

#[test]
fn qwens_turn_ends_at_im_end_though_the_files_do_not_say_so() {
    const ID: u32 = 681;
    let copy = CheckpointCopy::of(&checkpoint(HYBRID_DENSE)).edit_json("tokenizer.json", |tokenizer| {
        let added = tokenizer["added_tokens"].as_array_mut().unwrap();
        added.iter_mut().find(|token| token["id"] == ID).unwrap()["content"] = "<|im_end|>".into();
    });
    let stop_tokens = Checkpoint::open(path_str(copy.folder())).unwrap().stop_tokens;
    // The other stop token is listed only in `text_config`.
    assert!(stop_tokens.contains(&ID) && stop_tokens.contains(&686), "{stop_tokens:?}");

    let mut gguf = Gguf::of(HYBRID_DENSE);
    list(&mut gguf, "tokenizer.ggml.tokens")[ID as usize] = MetaValue::String("<|im_end|>".into());
    assert!(open(&gguf).stop_tokens.contains(&ID));
}

#[test]
fn qwen35_splitting_keeps_a_mark_with_its_letter() {
    let mut gguf = Gguf::of(HYBRID_DENSE);
    // This joins `q` to the first byte of U+0301, if they are in one word.
    list(&mut gguf, "tokenizer.ggml.tokens")[679] = MetaValue::String("qÌ".into());
    *list(&mut gguf, "tokenizer.ggml.merges") = vec![MetaValue::String("q Ì".into())];
    for (splitting, is_joined) in [("qwen35", true), ("qwen2", false)] {
        gguf.metadata.insert("tokenizer.ggml.pre".into(), MetaValue::String(splitting.into()));
        let tokens = open(&gguf).tokenizer.encode_plain("q\u{301}").unwrap();
        assert_eq!(tokens.contains(&679), is_joined, "{splitting}: {tokens:?}");
    }
}

#[test]
fn doctor_counts_a_cache_for_the_attending_layers_and_a_state_for_the_others() {
    let model = checkpoint(HYBRID_DENSE);
    let said = |draft| {
        let mut doctor =
            ruminate(&["doctor", path_str(&model), "--device", "cpu", "--dtype", "f32", "--draft", draft]);
        String::from_utf8(doctor.output().unwrap().stdout).unwrap()
    };
    // Two layers keep a key and a value in 2 heads, each 32 values and a scale. Three keep 6 x 32 x 32 + 3 x 320.
    assert_contains(&said("off"), &["1.1 KB of cache a token", "state takes 0.1 MB"]);
    // The draft layer attends too.
    assert_contains(&said("auto"), &["1.6 KB of cache a token"]);
}

#[test]
fn doctor_promises_the_context_that_serve_gives() {
    // So many positions that memory decides, and states so large that their snapshots take much of it.
    let heads = 64;
    let width = 256;
    let values = heads * width;
    let channels = values + 2 * width;
    let copy = CheckpointCopy::of(&checkpoint(HYBRID_DENSE)).edit_json("config.json", |config| {
        let config = &mut config["text_config"];
        config["max_position_embeddings"] = (1u64 << 40).into();
        config["linear_num_key_heads"] = 1.into();
        config["linear_num_value_heads"] = heads.into();
        config["linear_key_head_dim"] = width.into();
        config["linear_value_head_dim"] = width.into();
    });
    let copy = copy.edit_tensors(|tensors| {
        for (name, tensor) in tensors {
            let Some((_, part)) = name.split_once("linear_attn.") else { continue };
            let mut dims = tensor.dims().to_vec();
            match part.trim_end_matches(".weight") {
                "in_proj_qkv" | "conv1d" => dims[0] = channels,
                "in_proj_z" => dims[0] = values,
                "out_proj" => dims[1] = values,
                "norm" => dims[0] = width,
                _ => dims[0] = heads,
            }
            *tensor = Tensor::zeros(dims, DType::BF16, tensor.device()).unwrap();
        }
    });
    let flags = ["--model", path_str(copy.folder()), "--device", "cpu"];
    let said = String::from_utf8(ruminate(&["doctor"]).args(flags).output().unwrap().stdout).unwrap();
    let promised = said.split_once("context of about ").unwrap().1.split(' ').next().unwrap();
    let status: Value = serde_json::from_str(&Server::start(&flags).get("/status")).unwrap();
    // Free memory varies from run to run. Leaving the snapshots out would double the promise.
    let ratio = promised.parse::<f64>().unwrap() / status["context_length"].as_f64().unwrap();
    assert!((0.7..1.4).contains(&ratio), "{said} {status}");
}
